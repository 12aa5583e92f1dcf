"""Top-1 accuracy of real weights over image sizes: `sweep` on ours, beside timm and transformers on the same weights.

PHOTOS is a checkout of github.com/EliSchwartz/imagenet-sample-images, which has one photo per class, in class order.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from scipy.stats import binomtest
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from timm_rope_vit.cli.arguments import size as parse_size
from timm_rope_vit.data.images import read_image
from timm_rope_vit.evaluation.labelling import files_by_folder, label_files
from timm_rope_vit.evaluation.sweep import sweep
from timm_rope_vit.importing.sources import load_model
from timm_rope_vit.inference.running import eval_transform

MODELS = {  # our source, timm's architecture, and the repository that holds the weights
    "swin": ("swin_relbias_tiny.ms_hf_in1k", "swin_tiny_patch4_window7_224", "microsoft/swin-tiny-patch4-window7-224"),
    "vit": ("google/vit-base-patch16-224", "vit_base_patch16_224", "google/vit-base-patch16-224"),
}
BATCH = 4


def timm_model(architecture: str, ours: Any, size: tuple[int, int]) -> Callable[[Tensor], Tensor]:
    """timm's model with our weights, as `create_model(..., pretrained=True, img_size=size)` would adapt them."""
    state = {key: value for key, value in ours.state_dict().items() if not key.endswith((".window", "_grid"))}
    for key in [key for key in state if key.endswith("rel_bias.table")]:
        state[key.replace("rel_bias.table", "relative_position_bias_table")] = state.pop(key).flatten(1).t()
    if "pos_embed" in state:  # our class token already holds its embedding
        state["pos_embed"] = torch.nn.functional.pad(state["pos_embed"], (0, 0, 1, 0))
    norm = {"norm_layer": partial(torch.nn.LayerNorm, eps=ours.norm.eps)}
    return timm.create_model(architecture, True, None, {"state_dict": state}, img_size=size, **norm).eval()


def transformers_model(repository: str) -> Callable[[Tensor], Tensor]:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)  # its Swin remembers a small map
    return lambda images: model(images, interpolate_pos_encoding=True).logits


def sweep_with_logits(source: str, backbone: type, data: Path, size: tuple[int, int]) -> tuple[float, Tensor]:
    logits: list[Tensor] = []
    with register_module_forward_hook(lambda module, _, out: logits.append(out) if type(module) is backbone else None):
        (result,) = sweep([source], data, [size], batch_size=BATCH)
    return result.top1, torch.cat(logits)


@torch.inference_mode()
def compare(model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, our_logits: Tensor) -> str:
    """The accuracy, the photos that only this model or only ours gets right, and McNemar's exact test of those."""
    try:
        if torch.allclose(model(images[:BATCH]), our_logits[:BATCH], rtol=0, atol=1e-3):
            return "same logits"
    except RuntimeError:
        return "crashes"
    theirs = torch.cat([model(batch) for batch in images.split(BATCH)]).argmax(1) == labels
    ours = our_logits.argmax(1) == labels
    won, lost = int((theirs & ~ours).sum()), int((ours & ~theirs).sum())
    p = binomtest(won, won + lost).pvalue if won + lost else 1
    return f"{100 * theirs.float().mean():.1f} (+{won} -{lost}, p = {p:.2g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--every", type=int, default=4, help="use every n-th photo (default: %(default)s)")
    parser.add_argument("--sizes", type=parse_size, nargs="+", required=True)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    source, architecture, repository = MODELS[args.model]
    ours = load_model(source)
    with tempfile.TemporaryDirectory() as folder:
        data, photos = Path(folder), sorted(args.photos.resolve().glob("*.JPEG"))
        for photo in photos[:: args.every]:
            (wordnet_id := data / photo.name.partition("_")[0]).mkdir()
            (wordnet_id / photo.name).symlink_to(photo)
        samples, output_of = label_files(files_by_folder(data), ours, None)
        files, labels = [sample.file for sample in samples], [output_of[sample.label] for sample in samples]
        print(f"| {len(files)} photos | ours | timm | transformers |\n|---|---|---|---|")
        for size in args.sizes:
            top1, logits = sweep_with_logits(source, type(ours), data, size)
            transform = eval_transform(ours, size)
            images = torch.stack([transform(read_image(file, 3)) for file in files])
            others = timm_model(architecture, ours, size), transformers_model(repository)
            cells = [compare(model, images, torch.tensor(labels), logits) for model in others]
            print(f"| {size[0]} x {size[1]} | {top1:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
