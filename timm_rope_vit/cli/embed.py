"""Write one vector for each image into a NumPy file."""

import argparse
import sys
from pathlib import Path

from .arguments import add_images


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_images(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz", help="gets `embeddings` and `paths`")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier file")


def run(args: argparse.Namespace) -> int:
    import numpy as np
    from tqdm import tqdm

    from timm_rope_vit.data.finding import expand_folders
    from timm_rope_vit.data.images import UnreadableImageError
    from timm_rope_vit.inference import running
    from timm_rope_vit.inference.embed import embedder
    from timm_rope_vit.staging import new_file, staged

    out = new_file(args.out, ".npz", args.overwrite)
    device, files = running.usable_device(args.device), expand_folders(args.images)
    model = running.open_model(args.model).to(device)
    transform = running.native_transform(model) if args.native else running.eval_transform(model)
    results = running.run_on_files(model, zip(files, files, strict=True), transform, args.batch_size, embedder(model))
    paths, vectors = [], []
    with staged(out) as draft, draft.open("wb") as stream:
        for vector, file in tqdm(results, "Embedding", len(files), unit="image", disable=None):
            if isinstance(vector, UnreadableImageError):
                tqdm.write(str(vector), file=sys.stderr)
            else:
                paths.append(file)
                vectors.append(vector.numpy().copy())  # a view could keep all tokens of its batch
        if not paths:
            raise ValueError("None of the images can be read, so nothing was written.")
        if len({vector.shape for vector in vectors}) > 1:
            raise ValueError("This model does not pool, so its width follows the image. Leave out --native.")
        np.savez(stream, embeddings=np.stack(vectors), paths=np.array(paths))
    print(f"Wrote {out}: {len(paths):,} embeddings of width {len(vectors[0]):,}.")
    return int(len(paths) < len(files))
