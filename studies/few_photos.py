"""Classifiers from a few photos: `fit`, the printed fine-tune, and fastai's `fine_tune(8)`, on the same images.

CLONE is a clone of one of these GitHub repositories:
  fruit   marcusklasson/GroceryStoreDataset       tiles  abin24/Magnetic-tile-defect-datasets.
  rsscn7  palewithout/RSSCN7                      trash  congduytran12/Trash-Classification-
Half of each class's groups may be trained on, and the other half gives the test photos, which choose nothing. The
routes run the commands that `prepare` prints, so for "tuned" TIMM must name a clone of timm. "strangers" counts the
marks on the test photos of the other sets in WORK, and "peaks" the tiles whose evidence lies on the defect.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import random
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.stats import binomtest

import timm_rope_vit
from timm_rope_vit.cli import main

AUGREG = "vit_small_patch16_224.augreg_in21k_ft_in1k"
SHOTS, TESTS = 15, 30  # photos of a class; `prepare` holds out a fifth of the first
FRUIT = ("Apple", "Lemon", "Nectarine", "Orange", "Peach", "Satsumas")
Groups = list[list[Path]]


def core_seconds() -> float:
    """The processor time of this program and its children, which other work on the machine does not lengthen."""
    return sum(os.times()[:4])


def command(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if main([os.path.expandvars(str(word)) for word in words]):
            raise SystemExit(f"{words} failed.")
    return printed.getvalue()


def exposures_of_tiles(folder: Path) -> Groups:
    """Neighbouring numbers show one tile."""
    groups, last = [], -1000
    for number, file in sorted((int(file.stem.split("_")[2]), file) for file in folder.glob("Imgs/*.jpg")):
        groups += [[]] if number - last > 100 else []
        groups[-1].append(file)
        last = number
    return groups


def classes_of(name: str, clone: Path) -> dict[str, Groups]:
    if name == "tiles":
        return {folder.name: exposures_of_tiles(folder) for folder in sorted(clone.glob("MT_*"))}
    if name == "fruit":
        return {kind: [[file] for file in sorted(clone.glob(f"dataset/t*/Fruit/{kind}/**/*.jpg"))] for kind in FRUIT}
    folders = sorted(
        {file.parent for file in (clone / "dataset-resized" if name == "trash" else clone).glob("*/*.jpg")}
    )
    return {folder.name: [[file] for file in sorted(folder.glob("*.jpg"))] for folder in folders}


def divide(classes: dict[str, Groups]) -> None:
    """Write photos/CLASS/scene_N/ and test/CLASS/scene_N/, with as many groups as there are."""
    numbers = itertools.count()
    for name, groups in classes.items():
        draw = random.Random(0)
        draw.shuffle(groups)
        for group in groups:
            draw.shuffle(group)
        for part, own, count in (("photos", groups[0::2], SHOTS), ("test", groups[1::2], TESTS)):
            folders = [Path(part, name, f"scene_{next(numbers)}") for _ in own]
            turns = (zip(folders, turn, strict=True) for turn in itertools.zip_longest(*own))
            for folder, file in [pair for turn in turns for pair in turn if pair[1]][:count]:
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder)


def our_route(route: str) -> None:
    """A fine-tune's seconds leave out those of `fit`, which must have run."""
    folder = "data-fit" if route == "fit" else "data-model"
    fit, train, export, _ = (shlex.split(line)[1:] for line in Path("commands.txt").read_text().splitlines())
    start = core_seconds()
    for words in [fit] if route == "fit" else [train, export]:
        print(command(*words)[-700:])
    seconds = core_seconds() - start
    command("evaluate", folder, "test", "--json", f"{route}.json", "--overwrite")
    scores = json.loads(Path(f"{route}.json").read_text())
    marked = f"{scores.get('unfamiliar')} of {scores['images']} marked"
    print(f"{route}: {scores['top1']:.1f} {np.round(scores['interval'], 1)} in {seconds:.0f} s; {marked}", flush=True)


def share(title: str, hits: list[bool]) -> None:
    interval = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    print(f"{title}: {100 * np.mean(hits):.1f} {np.round(100 * np.array(interval), 1)} of {len(hits)}", flush=True)


def strangers() -> None:
    others = [folder for folder in sorted(Path.cwd().parent.glob("*/test")) if folder.parent != Path.cwd()]
    files = [file for folder in others for file in sorted(folder.rglob("*.jpg"))[::9]]
    share("Strangers marked", [result.unfamiliar for result in timm_rope_vit.predict("data-fit", files)])


def peaks(clone: Path) -> None:
    """Among tiles with a defect that get the right class, those whose best patch touches it. Any patch is chance."""
    hits, chances = [], []
    files = [file for file in sorted(Path("test").rglob("*.jpg")) if file.parts[1] != "MT_Free"]
    for file, result in zip(files, timm_rope_vit.predict("data-fit", files), strict=True):
        mask = Image.open(clone / file.parts[1] / "Imgs" / f"{file.stem}.png").convert("F")
        touches = np.asarray(mask.resize(result.evidence.shape[::-1], Image.Resampling.BOX)) > 0
        if result.label == file.parts[1] and touches.any():
            hits.append(bool(touches.flat[result.evidence.argmax()]))
            chances.append(touches.mean())
    share(f"Peaks on a defect, where chance gives {100 * np.mean(chances):.1f}", hits)


def fastai_route() -> None:
    """Its documented defaults, on the split that `prepare` made."""
    from fastai.vision import all as fastai

    batch_size = min(64, len(list(Path("data/train").glob("*/*"))) // 4)
    start = core_seconds()
    transforms = {"item_tfms": fastai.Resize(224), "batch_tfms": fastai.aug_transforms()}
    loaders = fastai.ImageDataLoaders.from_folder(
        "data", valid="validation", bs=batch_size, num_workers=0, **transforms
    )
    learner = fastai.vision_learner(loaders, AUGREG)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(8)
        seconds, files = core_seconds() - start, sorted(Path("test").rglob("*.jpg"))
        guesses = learner.get_preds(dl=loaders.test_dl(files))[0].argmax(dim=1).tolist()
    hits = [loaders.vocab[guess] == file.parts[1] for guess, file in zip(guesses, files, strict=True)]
    share(f"fastai in {seconds:.0f} s", hits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=("fruit", "rsscn7", "tiles", "trash"))
    parser.add_argument("clone", type=Path, metavar="CLONE")
    parser.add_argument("work", type=Path, metavar="WORK", help="a folder for the data and the models")
    parser.add_argument(
        "--routes", nargs="+", choices=("fit", "tuned", "fastai", "strangers", "peaks"), default=["fit"]
    )
    args = parser.parse_args()
    clone = args.clone.resolve()
    (args.work / args.set).mkdir(parents=True, exist_ok=True)
    os.chdir(args.work / args.set)
    if not Path("data").exists():
        divide(classes_of(args.set, clone))
        lines = command("prepare", "photos", "data").splitlines()
        Path("commands.txt").write_text("\n".join(line for line in lines if line.startswith("  timm-rope")))
    torch.manual_seed(0)
    others = {"fastai": fastai_route, "strangers": strangers, "peaks": partial(peaks, clone)}
    for route in args.routes:
        others.get(route, partial(our_route, route))()
