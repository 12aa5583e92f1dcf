"""Read what timm's train.py leaves behind: which checkpoint to keep, and whether its score is the EMA's."""

import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..formats.wrappers import without_wrappers
from ..system.timm_private import load_weights_only

_LAST = "last.pth.tar"
_STANDARD_ERRORS = 2  # by which an earlier epoch must beat the last


@dataclass(frozen=True)
class Checkpoint:
    file: Path
    args: Namespace  # train.py's arguments
    weights: dict[str, Tensor]
    is_ema: bool
    epoch: int  # from 0, as train.py counts
    score: float | None  # the value of `metric`; recovery checkpoints have none

    @property
    def task(self) -> str:
        return "multilabel" if getattr(self.args, "task", None) == "multilabel" else "classification"

    @property
    def was_chosen_by_score(self) -> bool:
        return self.file.name != _LAST

    @property
    def saw_whole_images(self) -> bool:
        """Whether it trained on them, though train.py always validates on a crop."""
        return min(getattr(self.args, "scale", None) or [0]) >= 1

    @property
    def metric(self) -> str:
        if not self.args.val_split:
            return "training loss"
        return self.args.eval_metric or ("map" if self.task == "multilabel" else "top1")  # None is the task's default

    @property
    def base_folder(self) -> Path | None:
        """The model folder from which the run began, if it did and that is still there."""
        name = self.args.model
        return self.locate(name.removeprefix("local-dir:"), "config.json") if name.startswith("local-dir:") else None

    def locate(self, path: str, holding: str = "") -> Path | None:
        """Find a path among the arguments, preferring a place that holds the entry `holding`.

        A relative one began where train.py ran. A relative --output shows where that was; else it is here,
        or above the run.
        """
        run = self.file.resolve().parent
        output = Path(
            getattr(self.args, "output", "") or "output/train", getattr(self.args, "experiment", "") or run.name
        )
        shows_origin = not output.is_absolute() and run.parts[-len(output.parts) :] == output.parts
        roots = [run.parents[len(output.parts) - 1]] if shows_origin and output.parts else []
        places = [root / path for root in (*roots, Path.cwd(), *run.parents) if (root / path).exists()]
        return next((place for place in places if (place / holding).exists()), places[0] if places else None)


def checkpoint_to_export(run: Path, count_validation_images: Callable[[Checkpoint], int | None]) -> Checkpoint:
    """The checkpoint `run` itself, or that folder's last one, unless validation shows an earlier one to be better.

    On a few images an early epoch often scores best by luck. Only for an accuracy can that luck be estimated.
    """
    if run.is_file():
        return _read(run)
    best = best_checkpoint(run)
    if not (run / _LAST).is_file():
        return best
    last = _read(run / _LAST)
    if last.epoch == best.epoch:
        return last
    if best.metric not in ("top1", "top5") or best.score is None or last.score is None:
        return best
    if (images := count_validation_images(best)) is None:
        return best
    standard_error = math.sqrt(sum(score * (100 - score) for score in (best.score, last.score)) / images)
    return best if best.score - last.score > _STANDARD_ERRORS * standard_error else last


def best_checkpoint(run: Path) -> Checkpoint:
    if not (run / "model_best.pth.tar").is_file():
        runs = sorted(str(file.parent) for file in run.glob("*/model_best.pth.tar"))
        hint = (
            f"Choose one of its runs: {', '.join(runs)}." if runs else "Give train.py's output folder or a checkpoint."
        )
        raise FileNotFoundError(f"There is no model_best.pth.tar in {run}. {hint}")
    best = _read(run / "model_best.pth.tar")
    if best.args.resume:  # train.py may forget its best score on resuming, and then overwrites model_best
        sign = -1 if "loss" in best.metric else 1
        for other in map(_read, sorted(run.glob("checkpoint-*.pth.tar"))):
            if other.metric == best.metric and sign * ((other.score or 0) - (best.score or 0)) > 0:
                best = other
    return best


def _read(file: Path) -> Checkpoint:
    try:
        saved: Any = load_weights_only(str(file), mmap=True)
    except (RuntimeError, OSError) as error:
        raise ValueError(
            f"Cannot read {file}: it is damaged, is no PyTorch checkpoint, or holds objects that are unsafe to "
            "unpickle. Use another checkpoint of the run."
        ) from error
    if not isinstance(saved, dict) or not isinstance(saved.get("args"), Namespace) or "state_dict" not in saved:
        raise ValueError(
            f"{file} lacks train.py's arguments, so its model and preprocessing are unknown. "
            "Use a checkpoint as train.py wrote it."
        )
    args = saved["args"]
    # train.py ranks checkpoints by the EMA's score whenever it validates the EMA.
    is_ema = "state_dict_ema" in saved and bool(args.val_split) and not args.model_ema_force_cpu
    weights = without_wrappers(saved["state_dict_ema" if is_ema else "state_dict"])
    return Checkpoint(file, args, weights, is_ema, saved["epoch"], saved.get("metric"))
