"""Distil one of our own weights from its source, and write its update. Each takes an hour or more of one core.

PHOTOS is a folder of 2,455 photos, shrunk to at most 1,000 px, from these GitHub repositories:
  ajschumacher/imagen            imagen, less n04154565_17948, which is among the photos that we score on
  BIDS/BSDS500                   BSDS500/data/images
  lightly-ai/coco128_yolo        images
  ZhengyuZhao/Targeted-Transfer  dataset/images, the last 700 in dataset/images.csv
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from forgetting import PositionPenalty
from packing import continue_from, save_update, update_of
from tiling import TiledTargets

import timm_rope_vit
from timm_rope_vit.distillation.batches import Shape
from timm_rope_vit.distillation.training import RATES_AT_LOW_RANK, Rates, Recipe
from timm_rope_vit.formats.notes import read_note
from timm_rope_vit.models.own_weights import SOURCES, repository_of


def scaled(rates: Rates, factor: float) -> Rates:
    return {part: factor * rate for part, rate in rates.items()}


ONE_TILE, NINE_TILES = Shape((224, 224), (224, 224)), Shape((448, 448), (448, 448))
TABLE_RATES = {".rel_bias.": 3e-2, ".up": 6e-4, ".down": 6e-4, "": 5e-4}
IN_WINDOWS = Recipe(
    rank=24,
    rates=TABLE_RATES,
    shapes=(ONE_TILE, NINE_TILES, ONE_TILE, ONE_TILE._replace(side_by_side=4)),
    targets=TiledTargets,
)
FORGETTING = IN_WINDOWS._replace(rates=scaled(TABLE_RATES, 0.5), penalty=PositionPenalty().of_step)
ON_LARGE_CROPS = Recipe(rank=16, rates=scaled(RATES_AT_LOW_RANK, 0.6), least_crop=0.65)
AT_224 = {"steps": 1200, "recipe": Recipe(rank=16), "rope": "axial", "window_size": 0}
STAGES: dict[str, list[dict[str, Any]]] = {  # the arguments of `distil`; each stage goes on from the one before
    "vit_relbias_dinov2_small.lvd142m_distilled": [
        {"steps": 900, "recipe": IN_WINDOWS},
        {"steps": 240, "recipe": FORGETTING, "seed": 1},
    ],
    "vit_rope_axial_small.augreg_distilled": [AT_224],
    "vit_rope_axial_small.anysize": [
        AT_224,
        {"steps": 900, "size_range": (80, 576), "recipe": Recipe(rank=16)},
        {"steps": 1000, "size_range": (96, 544), "recipe": ON_LARGE_CROPS, "seed": 1},
    ],
    "vit_rope_axial_tiny.anysize": [{"steps": 2100, "size_range": (80, 576), "recipe": Recipe(rank=56)}],
}


def make_update(name: str, photos: Path, folder: Path, device: str | None) -> Path:
    source, earlier = timm_rope_vit.convert(SOURCES[name]), None
    for number, settings in enumerate(STAGES[name], 1):
        file, checkpoint = (folder / f"{name}.{number}{ending}.safetensors" for ending in ("", ".unfinished"))
        if not file.exists():
            recipe = settings["recipe"]._replace(start=earlier and partial(continue_from, earlier))
            student = timm_rope_vit.distil(
                source, photos, device=device, checkpoint=checkpoint, **settings | {"recipe": recipe}
            )
            print(read_note(student.pretrained_cfg, "distilled"))
            save_update(update_of(student, source.state_dict()), source.state_dict(), repository_of(name), file)
        checkpoint.unlink(missing_ok=True)
        earlier = file
    return file


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=STAGES)
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("folder", type=Path, help="where each stage is written; a stopped run resumes there")
    parser.add_argument("--device", help="default: a GPU if there is one")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"Wrote {make_update(args.name, args.photos, args.folder, args.device)}.")
