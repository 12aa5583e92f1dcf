"""How closely a student follows its teacher. Cosines give every token the same say, whatever its norm."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..hub.outputs import has_projection, task_of
from ..models.backbone import Backbone
from .batches import Views
from .outputs import Outputs, outputs_of
from .targets import Targets

_POOLED_WEIGHT = 0.3
_LOGITS_WEIGHT = 0.35
_BRANCH_WEIGHT = 8.0


def loss_of(student: Backbone, ours: Outputs, theirs: Outputs) -> Tensor:
    loss = 1 - _cosine_of_maps(ours.patches, theirs.patches)
    loss = loss + _POOLED_WEIGHT * (1 - _cosine(ours.pooled, theirs.pooled))
    if ours.branch_maps is not None and theirs.branch_maps is not None:
        cosine = _cosine_of_maps(ours.branch_maps.flatten(0, 1), theirs.branch_maps.flatten(0, 1))
        loss = loss + _BRANCH_WEIGHT * (1 - cosine)
    if ours.branch_prefixes is not None and theirs.branch_prefixes is not None and ours.branch_prefixes.numel():
        cosine = _cosine(ours.branch_prefixes.flatten(0, 1), theirs.branch_prefixes.flatten(0, 1))
        loss = loss + _BRANCH_WEIGHT * _POOLED_WEIGHT * (1 - cosine)
    if student.num_classes > 0:  # a divergence of the probabilities would let a few crops drown the rest
        return loss + _LOGITS_WEIGHT * F.mse_loss(ours.logits, theirs.logits) / (theirs.logits.square().mean() + 1e-6)
    return loss


@torch.no_grad()
def agreement(student: Backbone, targets: Targets, batches: Iterable[Views]) -> dict[str, float]:
    """Means over batches of one size, by the names under which they are reported."""
    teacher, rows = targets.teacher, []
    for views in batches:
        ours, theirs = outputs_of(student, views.student), targets(views.teacher)
        row = {"cosine of the patches": _cosine_of_maps(ours.patches, theirs.patches)}
        row["cosine of the pooled vector"] = _cosine(ours.pooled, theirs.pooled)
        if has_projection(teacher):
            row["cosine of the projection"] = _cosine(ours.logits, theirs.logits)
        elif _classifies(teacher):
            row["share with the same top class"] = (ours.logits.argmax(-1) == theirs.logits.argmax(-1)).float().mean()
        rows.append(row)
    return {name: torch.stack([row[name] for row in rows]).mean().item() for name in rows[0]}


def lowest_cosine(scores: dict[str, float]) -> float:
    """Of the `agreement`'s cosines, or NaN if training diverged."""
    return torch.tensor([score for name, score in scores.items() if name.startswith("cosine")]).min().item()


def _classifies(model: Backbone) -> bool:
    return model.num_classes > 1 and task_of(model) == "classification"


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    return F.cosine_similarity(a, b, dim=1).mean()


def _cosine_of_maps(a: Tensor, b: Tensor) -> Tensor:
    """Of two maps of one scene, (images, width, rows, columns), on the coarser of their grids."""
    if a.shape != b.shape:
        grid = [min(sides) for sides in zip(a.shape[2:], b.shape[2:], strict=True)]
        a, b = (F.interpolate(F.normalize(x, dim=1), grid, mode="bilinear", antialias=True) for x in (a, b))
    return _cosine(a, b)
