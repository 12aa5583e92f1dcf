"""The images under DATA/CLASS/, each with the output that a model should give for it."""

import warnings
from pathlib import Path

from timm.utils import natural_key

from ..data.finding import list_images
from ..data.labelled import Sample
from ..data.matching import match_classes
from ..data.source.split_names import SplitNames
from ..data.source.structure import Tree
from ..hub.tasks import class_names, task_of
from ..models.timm_api import TimmModel

Folders = dict[tuple[str, ...], list[Path]]  # the folders from DATA down -> the images there


def files_by_folder(data: Path) -> Folders:
    """The images of one split."""
    images = list_images(data, ignore=_is_result)
    tree = Tree(data, images)
    if splits := {split: folder for folder, split in tree.splits(SplitNames()).items()}:
        example = data.joinpath(*splits.get("validation", splits.get("test", ())))
        raise ValueError(f"{data} holds several splits. Give the one to evaluate on, such as {example}.")
    files: Folders = {}
    for file in sorted(images, key=lambda file: natural_key(str(file))):
        files.setdefault(tree.folder_of(file), []).append(file)
    if loose := files.pop((), None):
        if not files:
            raise ValueError(f"The images in {data} have no classes. Give a folder with one subfolder per class.")
        warnings.warn(f"Skipped {len(loose)} of the images in {data}, which are in no class's folder.", stacklevel=2)
    return files


def _is_result(path: Path) -> bool:
    """Whether a sweep wrote this, since its results may lie among its data."""
    return path.name in ("sweep.md", "sweep.csv", "sweep.unfinished.csv") or (
        path.name == "sweep.png" and path.with_suffix(".csv").exists()
    )


def label_files(files: Folders, model: TimmModel, limit: int | None) -> tuple[list[Sample], dict[str, int]]:
    """The images, and the output that bears each of their labels; `limit` takes an even spread."""
    names = class_names(model)
    if task_of(model) == "regression":
        raise ValueError("sweep measures accuracy, but this model predicts values.")
    if task_of(model) == "segmentation":
        raise ValueError("sweep measures a classifier. Score a segmenter with `timm-rope-vit evaluate`.")
    if names is None:
        names = sorted({folders[-1] for folders in files}, key=natural_key)  # timm's order, which training used
        if len(names) != model.num_classes:
            raise ValueError(f"There are {len(names)} classes, but the model has {model.num_classes} unnamed ones.")
    output_of = match_classes({folder for folders in files for folder in folders}, names)
    samples = []
    for folders, images in files.items():
        # train.py takes the innermost folder for the class, and `prepare` the outermost that is no wrapper.
        label = next((name for name in (folders[-1], *folders) if name in output_of), None)
        if label is None:
            raise ValueError(
                f"The model has no class {folders[-1]!r}, or has several. Name the folders like its own, "
                f"such as {names[0]!r}."
            )
        samples += [Sample(str(file), label) for file in images]
    count = min(limit or len(samples), len(samples))
    return [samples[i * len(samples) // count] for i in range(count)], output_of
