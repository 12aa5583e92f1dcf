"""Top-1 over image sizes, of our weights beside their source in stock timm, with a paired bootstrap interval.

PHOTOS is a clone of EliSchwartz/imagenet-sample-images. The sources have probably seen those photos, so only the
differences mean anything. Sizes up to 224 px take every second photo, and larger ones every fifth.
With --tuned, PHOTOS has one folder per class, and larger sizes take every second photo.
Finished sizes are kept in WORK, and not repeated.
"""

import argparse
from pathlib import Path
from urllib.parse import quote

import numpy as np
import timm
import torch
from scipy.stats import bootstrap

from timm_rope_vit import read_image
from timm_rope_vit.cli.arguments import size
from timm_rope_vit.hub.outputs import class_names
from timm_rope_vit.inference.overlay import new_figure
from timm_rope_vit.inference.transforms import eval_transform

SIZES = [(side, side) for side in (96, 128, 160, 224, 288, 384, 512)] + [(224, 448)]


@torch.no_grad()
def hits_of(model: torch.nn.Module, photos: Path, files: list[Path], sides: tuple[int, int]) -> np.ndarray:
    """A photo's class begins its path below PHOTOS."""
    transform, guesses = eval_transform(model, sides), []
    for start in range(0, len(files), 8):
        images = [transform(read_image(photos / file)) for file in files[start : start + 8]]
        guesses += model(torch.stack(images)).argmax(dim=1)
    names = class_names(model)
    return np.array([str(file).startswith(names[guess]) for file, guess in zip(files, guesses, strict=True)])


def draw(scores: dict[tuple[int, int], np.ndarray], names: list[str], file: Path) -> None:
    squares = [height for height, width in scores if height == width]
    figure = new_figure(7, 3.6)
    axes = figure.subplots()
    for index, (name, style) in enumerate(zip(names, ("o--", "o-"), strict=True)):
        axes.plot(squares, [scores[side, side][index] for side in squares], style, label=name)
    axes.set(xscale="log", xlabel="Image size (px)", ylabel="Top-1 (%)")
    axes.set_xticks(squares, squares)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--width", choices=("small", "tiny"), default="small")
    parser.add_argument("--tuned", nargs=2, metavar=("SOURCE", "OURS"), help="the folders of two fine-tuned models")
    parser.add_argument("--sizes", type=size, nargs="+", default=SIZES)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    names = [f"vit_{args.width}_patch16_224.augreg_in21k_ft_in1k", f"vit_rope_axial_{args.width}.anysize"]
    if args.tuned:
        names = [f"local-dir:{folder}" for folder in args.tuned]
    models = [timm.create_model(name, pretrained=True, dynamic_img_size=True).eval() for name in names]
    found = args.photos.rglob("*.jpg") if args.tuned else args.photos.glob("*.JPEG")
    photos = sorted(file.relative_to(args.photos) for file in found)
    step_when_small, step_when_large = (1, 2) if args.tuned else (2, 5)
    scores = {}
    args.work.mkdir(exist_ok=True)
    for sides in args.sizes:
        files = photos[:: step_when_small if max(sides) <= 224 else step_when_large]
        kept = [args.work / f"{quote(name, safe='')} {sides}.npy" for name in names]
        for model, file in zip(models, kept, strict=True):
            if not file.exists():
                np.save(file, hits_of(model, args.photos, files, sides))
        source, ours = hits = 100.0 * np.stack([np.load(file) for file in kept])
        low, high = bootstrap([ours - source], np.mean, method="percentile", rng=0).confidence_interval
        scores[sides] = hits.mean(axis=1)
        print(f"{sides}: {source.mean():.1f} -> {ours.mean():.1f} ({low:+.1f} to {high:+.1f})", flush=True)
    if args.plot:
        draw(scores, names, args.plot)
