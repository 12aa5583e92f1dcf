"""Run a frozen backbone once, and train a pixel head on crops. Without held-out masks, also cross-validate it."""

import io
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.model_selection import GroupKFold
from torch import Tensor, nn
from tqdm import tqdm

from ...data.dataset import Dataset
from ...data.images import opened
from ...data.masks.values import UNPAINTED
from ...data.prepared import image_id
from ...data.rows import Row
from ...hub.inputs import record_training, takes_naflex
from ...importing.describe import describe
from ...inference.running import Runner
from ...models.features import backbone_of
from ...models.segmenter import Segmenter
from ...system.wording import counted
from ..interface import Fitted
from .card import record_values
from .painted_cells import Crops, PaintedCells
from .scales import choose_scales
from .scoring import HELD_OUT_MASKS, confusion_of, mean_iou, totals_of
from .segment import classes_of

MAX_TRAINING_PIXELS = 300_000_000  # each takes up to 13 bytes with a ViT-S, and twice that for a moment

_HEAD_CHANS = 16
_CROPS, _CROP_SIDE = 8, 84
_STEPS_AT_A_MEGAPIXEL, _FEWEST_STEPS = 380, 100  # the steps grow with the fourth root of the pixels
_FOLDS, _SHARE_OF_STEPS_IN_A_FOLD = 3, 0.3
_PEAK_RATE, _WEIGHT_DECAY, _WARM_UP_SHARE = 7e-3, 0.05, 0.1
_JITTER = 0.2  # of contrast and brightness, in the standard deviations of normalised pixels
_OFFSET = 0.5  # of each crop's features, in their standard deviations; new images drift from the painted ones
_CLEAR_GAIN = 1.5  # of mIoU, for which the head does without that offset


def fit(runner: Runner, dataset: Dataset, seed: int, scales: Sequence[float] = ()) -> Fitted:
    assert dataset.masks is not None
    if not takes_naflex(runner.model):
        raise ValueError("A segmenter needs a ViT, but this backbone is a Swin. Leave out `model`, or choose a ViT.")
    backbone, rows = backbone_of(runner.model), dataset.only("train").rows
    _check_size(rows)
    masks = [dataset.masks.read(row) for row in rows]
    if all(mask.min() == UNPAINTED for mask in masks):
        raise ValueError("Nothing is painted in the training masks. Run `timm-rope-vit prepare` again.")
    scales = sorted(set(scales)) or choose_scales(masks, max(backbone.patch_embed.patch_size))
    arguments = {"pixel_head_chans": _HEAD_CHANS, "pixel_head_scales": scales, "num_classes": len(dataset.classes)}
    model = cast(Segmenter, describe(backbone).create(pretrained=True, **arguments).eval())
    record_training(model, "segmentation", {"crop_pct": 1.0, "crop_mode": "squash"})
    model.pretrained_cfg.update(label_names=dataset.classes, label_descriptions=None)
    record_values(model, dataset.masks.values)

    cells = PaintedCells(Runner(model, runner.hardware), rows, masks)
    steps = max(round(_STEPS_AT_A_MEGAPIXEL * (cells.classes.numel() / 1e6) ** 0.25), _FEWEST_STEPS)
    folds = _folds(rows, masks)
    needs_score = len(rows) == len(dataset.rows)
    offset, held_out = _cross_validate(model, cells, masks, folds if needs_score else folds[:1], steps)
    _train(model, cells, range(len(rows)), steps, offset, "Fitting")

    images = f"{counted(len(rows), 'painted image')} of {len(dataset.classes):,} classes"
    seen_at = " and ".join(f"{scale:g}" for scale in scales)
    summary = f"A pixel head on a frozen backbone, fitted on {images}. It sees them at the scales {seen_at}."
    if not (needs_score and folds):
        return Fitted(model, summary)
    by_id: dict[str, Any] = {image_id(rows[index].file): own for index, own in held_out.items()}
    file = io.BytesIO()
    np.savez_compressed(file, **by_id)
    return Fitted(model, summary, local_files={HELD_OUT_MASKS: file.getvalue()})


def _check_size(rows: Sequence[Row]) -> None:
    pixels = 0
    for row in rows:
        with opened(row.file) as stored:
            pixels += math.prod(stored.size)
    if not 0 < pixels <= MAX_TRAINING_PIXELS:
        raise ValueError(
            f"fit takes up to {MAX_TRAINING_PIXELS:,} pixels of training images, but there are {pixels:,}. "
            "Prepare some tens of varied images, or crop them to what is painted."
        )


def _folds(rows: Sequence[Row], masks: Sequence[np.ndarray]) -> list[tuple[list[int], list[int]]]:
    painted = np.flatnonzero([mask.min() != UNPAINTED for mask in masks])
    groups = [rows[index].group for index in painted.tolist()]
    count = min(_FOLDS, len(set(groups)))
    splits = GroupKFold(count).split(painted, groups=groups) if count > 1 else ()
    return [(painted[fitted].tolist(), painted[held_out].tolist()) for fitted, held_out in splits]


def _cross_validate(
    model: Segmenter,
    cells: PaintedCells,
    masks: Sequence[np.ndarray],
    folds: Sequence[tuple[list[int], list[int]]],
    steps: int,
) -> tuple[float, dict[int, np.ndarray]]:
    """The offset to train with, and each image's classes from a briefly trained head that has not seen it.

    Those heads all have the usual offset, whichever wins, so that the choice cannot flatter their score.
    """

    def held_out_classes(fitted: list[int], held_out: list[int], offset: float) -> dict[int, np.ndarray]:
        _train(model, cells, fitted, round(_SHARE_OF_STEPS_IN_A_FOLD * steps), offset, "Validating")
        with torch.no_grad():
            padded = {index: classes_of(model, *cells.whole(index)[:2]) for index in held_out}
        return {index: own[: masks[index].shape[0], : masks[index].shape[1]] for index, own in padded.items()}

    if not folds:
        return _OFFSET, {}
    guesses = {index: own for fold in folds for index, own in held_out_classes(*fold, _OFFSET).items()}
    without = held_out_classes(*folds[0], 0.0)
    usual_score, score_without = (
        mean_iou(totals_of(sum(confusion_of(masks[index], own[index], model.num_classes) for index in without)))
        for own in (guesses, without)
    )
    return 0.0 if score_without > usual_score + _CLEAR_GAIN else _OFFSET, guesses


@torch.enable_grad()
def _train(model: Segmenter, cells: PaintedCells, images: Sequence[int], steps: int, offset: float, title: str) -> None:
    """Train the model's head anew."""
    head = nn.ModuleList([model.pixel_head, model.head]).train()
    for module in head.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    spreads = []
    for scale in range(len(model.scales)):  # the features' statistics are known, and a few crops would only blur them
        norm = cast(nn.BatchNorm2d, model.pixel_head.get_submodule(f"project.{scale}.0").eval())
        spread, norm.running_mean = cells.statistics(scale)
        norm.running_var = spread.square()
        spreads.append(offset * spread[:, None, None])
    is_fused = cells.pixels.device.type in ("cpu", "cuda")
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=_WEIGHT_DECAY, fused=is_fused)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_RATE, steps, pct_start=_WARM_UP_SHARE)
    side = min(math.ceil(_CROP_SIDE / cells.classes.shape[1]), int(cells.grids.max()))
    batches = cells.anchors(list(images), steps * _CROPS).split(_CROPS)
    for step, anchors in enumerate(tqdm(batches, title, unit="step", disable=None, leave=False)):
        maps, pixels, classes = _varied(cells.around(anchors, side), spreads, is_mirrored=step % 2 == 1)
        F.cross_entropy(model.decode(maps, pixels), classes, ignore_index=UNPAINTED).backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    head.eval()


def _varied(crops: Crops, offsets: Sequence[Tensor], is_mirrored: bool) -> Crops:
    """`offsets` is the spread of the one offset that each crop's features get, for each scale."""
    *maps, pixels, classes = (part.flip(-1) if is_mirrored else part for part in (*crops.maps, *crops[1:]))
    maps = [own + spread * torch.randn_like(own[:, :, :1, :1]) for own, spread in zip(maps, offsets, strict=True)]
    contrast, brightness = _JITTER * torch.randn(2, len(pixels), 1, 1, 1, device=pixels.device)
    tint = _JITTER / 2 * torch.randn_like(pixels[:, :, :1, :1])
    return Crops(maps, pixels * contrast.exp() + (brightness + tint), classes)
