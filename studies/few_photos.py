"""Classifiers from a few photos: `fit`, the printed fine-tune, and fastai's `fine_tune(8)`, on the same images.

A SET is a folder with one subfolder of photos per class, at any depth. Each class gives SHOTS photos to `prepare`, and
others to two parts that no route sees: "choice", for choosing defaults, and "test", for reporting. The routes run the
commands that `prepare` prints, so TIMM must name a clone of timm. Finished runs are kept in WORK, and not repeated.

The manual's sets are photos from these GitHub repositories: nairshanker/Final_RICEproject_ImageRecognition_flowers,
marcusklasson/GroceryStoreDataset (six kinds of fruit), palewithout/RSSCN7 and congduytran12/Trash-Classification-.
"""

import argparse
import contextlib
import io
import json
import os
import random
import shlex
import shutil
from pathlib import Path

import numpy as np
import torch

from timm_rope_vit.cli import main

AUGREG = "vit_small_patch16_224.augreg_in21k_ft_in1k"
PER_PART = 30  # photos of a class
Result = dict[str, list[bool] | float]  # the hits on each part that has been scored, and the route's seconds


def core_seconds() -> float:
    """The processor time of this program and its children, which other work on the machine does not lengthen."""
    return sum(os.times()[:4])


def command(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if main([os.path.expandvars(str(word)) for word in words]):
            raise SystemExit(f"{words} failed.")
    return printed.getvalue()


def divide(photos: Path, shots: int, folder: Path) -> None:
    for own in sorted({file.parent for file in photos.rglob("*.jpg")}):
        files = sorted(own.glob("*.jpg"))
        random.Random(0).shuffle(files)
        parts = {"test": files[:PER_PART], "choice": files[PER_PART : 2 * PER_PART]}
        for part, chosen in (parts | {"photos": files[2 * PER_PART :][:shots]}).items():
            (folder / part / own.name).mkdir(parents=True, exist_ok=True)
            for file in chosen:
                shutil.copy(file, folder / part / own.name)


def hits_of(model: str, part: str) -> list[bool]:
    command("evaluate", model, part, "--json", "scores.json", "--overwrite")
    wrong = {mistake["image"] for mistake in json.loads(Path("scores.json").read_text())["mistakes"]}
    return [str(file) not in wrong for file in sorted(Path(part).glob("*/*"))]


def our_routes(model: str | None, flags: list[str], parts: list[str]) -> dict[str, Result]:
    """`flags` go to train.py, after the printed ones. The fine-tune's seconds include those of `fit`."""
    printed = command("prepare", "photos", "data", *(["--model", model] if model else []))
    fit, train, export, _ = (shlex.split(line)[1:] for line in printed.splitlines() if line.startswith("  timm-rope"))
    results, seconds = {}, 0.0
    for route, commands, folder in (("fit", [fit], "data-fit"), ("tuned", [train + flags, export], "data-model")):
        start = core_seconds()
        for words in commands:
            command(*words)
        seconds += core_seconds() - start
        results[route] = {"seconds": seconds} | {part: hits_of(folder, part) for part in parts}
    return results


def fastai_route(parts: list[str]) -> dict[str, Result]:
    """Its documented defaults, on the split that `prepare` made."""
    from fastai.vision import all as fastai

    command("prepare", "photos", "data")
    batch_size = min(64, len(list(Path("data/train").glob("*/*"))) // 4)
    start = core_seconds()
    transforms = {"item_tfms": fastai.Resize(224), "batch_tfms": fastai.aug_transforms()}
    loaders = fastai.ImageDataLoaders.from_folder(
        "data", valid="validation", bs=batch_size, num_workers=0, **transforms
    )
    learner = fastai.vision_learner(loaders, AUGREG)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(8)
        result: Result = {"seconds": core_seconds() - start}
        for part in parts:
            files = sorted(Path(part).glob("*/*"))
            guesses = learner.get_preds(dl=loaders.test_dl(files))[0].argmax(dim=1).tolist()
            result[part] = [
                loaders.vocab[guess] == file.parent.name for guess, file in zip(guesses, files, strict=True)
            ]
    return {"tuned": result}


def measure(work: Path, photos: Path, shots: int, model: str | None, flags: list[str], parts: list[str]) -> None:
    name = " ".join([model or "default", *flags]).replace("/", "_")
    file = (work / f"{photos.name} {shots}" / f"{name}.json").resolve()
    if file.exists():
        return
    folder, home = file.with_name(f"{name}.scratch"), Path.cwd()
    shutil.rmtree(folder, ignore_errors=True)
    divide(photos, shots, folder)
    torch.manual_seed(0)
    os.chdir(folder)
    file.write_text(json.dumps(fastai_route(parts) if model == "fastai" else our_routes(model, flags, parts)))
    os.chdir(home)
    shutil.rmtree(folder)


def with_interval(values: np.ndarray) -> str:
    """A mean in percent, and its 95% interval by the normal approximation."""
    mean, radius = 100 * values.mean(), 196 * values.std() / len(values) ** 0.5
    return f"{mean:5.1f} ({mean - radius:.1f} to {mean + radius:.1f})"


def report(work: Path, part: str) -> None:
    for file in sorted(work.glob("*/*.json")):
        routes = json.loads(file.read_text())
        hits = {route: np.array(result[part], float) for route, result in routes.items() if part in result}
        cells = [f"{route} {with_interval(own)} in {routes[route]['seconds']:.0f} s" for route, own in hits.items()]
        if len(hits) == 2:
            cells.append(f"gain {with_interval(hits['tuned'] - hits['fit'])}")
        if hits:
            print(f"{file.parent.name}, {file.stem}, n={len(hits['tuned'])}:", "; ".join(cells))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("sets", type=Path, nargs="*", metavar="SET")
    parser.add_argument("--shots", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--model", help='a backbone for `prepare --model`, or "fastai"')
    parser.add_argument("--flags", type=shlex.split, default=[], help='for train.py, as in --flags="--lr 1e-4"')
    parser.add_argument("--parts", nargs="+", choices=("choice", "test"), default=["test"])
    args = parser.parse_args()
    for photos in args.sets:
        for shots in args.shots:
            measure(args.work, photos, shots, args.model, args.flags, args.parts)
    for part in args.parts:
        report(args.work, part)
