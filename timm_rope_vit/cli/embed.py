"""Write one vector for each image, or its whole feature map, into a NumPy file."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from .arguments import add_images, model_files

if TYPE_CHECKING:
    from torch import Tensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_images(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz", help="gets `embeddings` and `paths`")
    parser.add_argument(
        "--dense", action="store_true", help="write `features_N`, (rows, columns, width), of image N at its own size"
    )
    parser.add_argument("--picture", action="store_true", help="with --dense, also draw each map as FILE-N.png")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier files")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.finding import expand_folders
    from timm_rope_vit.system.staging import Inputs, new_file, staged

    if args.picture and not args.dense:
        raise ValueError("--picture draws a feature map. Add --dense.")
    files = expand_folders(args.images)
    inputs = Inputs([*files, *model_files(args.model)])
    out = new_file(args.out, ".npz", args.overwrite, inputs)
    names = [f"{out.stem}-{index}.png" for index in range(len(files))] if args.picture else []
    pictures = [new_file(out.with_name(name), ".png", args.overwrite, inputs) for name in names]
    with staged(out, *pictures) as draft, draft.open("wb") as stream:
        results = _results(args, files)
        drafts = [draft.with_name(name) for name in names]
        count, summary = _write_maps(results, stream, drafts) if args.dense else _write_vectors(results, stream)
    drawn = f", and their pictures from {pictures[0]} on" if pictures else ""
    print(f"Wrote {out}: {count:,} {summary}{drawn}.")
    return int(count < len(files))


def _results(args: argparse.Namespace, files: list[str]) -> Iterator[tuple["Tensor", str]]:
    """Each image's outputs. One that cannot be used is reported, and the others go on."""
    from tqdm import tqdm

    from timm_rope_vit import convert
    from timm_rope_vit.data.images import UnreadableImageError
    from timm_rope_vit.hub.pixels import adopt_white_level
    from timm_rope_vit.inference import dense, running
    from timm_rope_vit.inference.embed import embedder
    from timm_rope_vit.models.backbone import Backbone
    from timm_rope_vit.system.devices import usable_device

    device, model = usable_device(args.device), running.open_model(args.model)
    if args.dense:
        model = model if isinstance(model, Backbone) else convert(model)  # timm's own take one size
        assert isinstance(model, Backbone)
        transform, forward = dense.dense_transform(model), dense.dense_features(model)
    else:
        transform = running.native_transform(model) if args.native else running.eval_transform(model)
        forward = embedder(model)
    adopt_white_level(model, files)
    samples, is_empty = zip(files, files, strict=True), True
    results = running.run_on_files(model.to(device), samples, transform, args.batch_size, forward)
    for outputs, file in tqdm(results, "Embedding", len(files), unit="image", disable=None):
        if isinstance(outputs, UnreadableImageError):
            tqdm.write(str(outputs), file=sys.stderr)
        else:
            is_empty = False
            yield outputs, file
    if is_empty:
        raise ValueError("None of the images can be used, so nothing was written.")


def _write_vectors(results: Iterator[tuple["Tensor", str]], stream: IO[bytes]) -> tuple[int, str]:
    import numpy as np

    # A view could keep all tokens of its batch.
    vectors, paths = zip(*((vector.numpy().copy(), file) for vector, file in results), strict=True)
    if len({vector.shape for vector in vectors}) > 1:
        raise ValueError("This model does not pool, so its width follows the image. Leave out --native.")
    np.savez(stream, embeddings=np.stack(vectors), paths=np.array(paths))
    return len(paths), f"embeddings of width {len(vectors[0]):,}"


def _write_maps(results: Iterator[tuple["Tensor", str]], stream: IO[bytes], pictures: list[Path]) -> tuple[int, str]:
    """One at a time, whereas `np.savez` would need all of them in memory."""
    from zipfile import ZipFile

    import numpy as np

    from timm_rope_vit.inference.dense import enlarged, principal_picture

    paths = []
    with ZipFile(stream, "w") as archive:
        for index, (features, file) in enumerate(results):
            paths.append(file)
            with archive.open(f"features_{index}.npy", "w", force_zip64=True) as entry:
                np.save(entry, features.numpy())
            if pictures:
                enlarged(principal_picture(features)).save(pictures[index])
        with archive.open("paths.npy", "w") as entry:
            np.save(entry, np.array(paths))
    return len(paths), "feature maps"
