"""Run a frozen backbone over whole photos, choose how to pool its features, and fit a head on them."""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from ...data.dataset import Dataset
from ...data.errors import UnreadableImageError
from ...data.images import opened
from ...data.rows import Row
from ...hub.inputs import record_training, takes_naflex
from ...inference.running import Runner
from ...inference.transforms import whole_transform
from ...models.features import backbone_of
from ...models.vit import VisionTransformer
from ...system.timm_private import update_model_args
from ...system.wording import counted, listed
from ..interface import Fitted, Suspect
from .head import Bags, Fold, fit_head, folds_of, held_out_logits, losses_of, sharpness_of
from .novelty import centres_of, familiarity, record_novelty, summaries_of

_FEW_PATCHES, _MANY_PATCHES = 256, 1024
_PROBE_IMAGES, _PROBE_CLASSES = 200, 20  # on which the designs are compared
_MAX_KEPT_PATCHES = 2**19  # 0.8 GB for a ViT-S
_MAX_CLASSES_BY_PATCH = 100  # each scores every patch
_SIGNIFICANCE = 0.025


class Design(NamedTuple):
    patches: int | None  # None for a backbone that takes no NaFlex input
    by_patch: bool  # score each patch, rather than their pooled vector

    def __str__(self) -> str:
        if self.patches is None:
            return "It sees each photo whole, resized to a square."
        pooling = "scores each and pools by log-sum-exp" if self.by_patch else "pools them before it scores"
        return f"It sees each photo whole, in up to {self.patches:,} patches, and {pooling}."


class Features(NamedTuple):
    """Of one image."""

    summary: Tensor  # (width,)
    pooled: Tensor  # (1, the head's width)
    patches: Tensor | None  # (patches, width), in 16 bits


class Trial(NamedTuple):
    """A design, cross-validated on some images."""

    rows: list[Row]
    bags: Bags
    targets: Tensor
    folds: list[Fold]
    logits: Tensor  # held out, and calibrated
    sharpness: float


def fit(runner: Runner, dataset: Dataset, seed: int) -> Fitted:
    model, classes, dataset = backbone_of(runner.model), dataset.classes, dataset.only("train")
    _check_classes(classes, dataset.rows)
    can_join = getattr(model, "has_class_token", False) and isinstance(model.fc_norm, nn.Identity)
    model.reset_classifier(0, "token_avg" if can_join and model.global_pool != "map" else None)
    rows = _class_by_class(dataset.rows, seed)
    design, features = _choose(runner, rows, classes)
    kept = rows[: _MAX_KEPT_PATCHES // design.patches] if design.by_patch and design.patches else rows
    features |= _extract(runner, [row for row in kept if row not in features], design.patches, design.by_patch)
    features = {row: features[row] for row in kept if row in features}
    _check_classes(classes, features)

    trial = _try(design, features, classes, runner.hardware.device)
    state, factor = fit_head(trial.bags, trial.targets, trial.sharpness)
    model.reset_classifier(len(classes), "lse" if design.by_patch else None)
    if design.by_patch:  # a factor inside the log-sum-exp would change the answers
        cast(VisionTransformer, model).lse_scale = factor
        update_model_args(model, lse_scale=factor)
    else:
        state = {key: factor * tensor for key, tensor in state.items()}
    model.get_classifier().load_state_dict(state)
    record_training(model, "classification", {"max_seq_len": design.patches, "crop_pct": 1.0, "crop_mode": "squash"})
    model.pretrained_cfg.update(label_names=classes, label_descriptions=None)
    _record_novelty(runner, torch.stack([own.summary for own in features.values()]), trial)

    images = f"{counted(len(features), 'image')} of {len(classes):,} classes"
    summary = f"A linear head on a frozen backbone, fitted on {images}. {design}"
    if not trial.folds:
        summary += " Too few images were unrelated to cross-validate it, so its probabilities are not calibrated."
    return Fitted(model, summary, suspects=_suspects(trial, classes))


def _check_classes(classes: Sequence[str], rows: Collection[Row]) -> None:
    labels, remedy = {str(row.label) for row in rows}, "Correct your photos, and run `timm-rope-vit prepare` again."
    if len(labels) < 2:
        raise ValueError(f"A classifier needs training images of two classes, but there are {len(labels)}. {remedy}")
    if strangers := sorted(labels - set(classes)):
        raise ValueError(f"classes.txt lacks these classes: {listed(strangers)}. {remedy}")
    if empty := [name for name in classes if name not in labels]:
        raise ValueError(f"These classes have no training image that can be read: {listed(empty)}. {remedy}")


def _class_by_class(rows: Sequence[Row], seed: int) -> list[Row]:
    """One of each class in turn, so that any first part is a balanced sample."""
    by_class = defaultdict(list)
    for row in random.Random(seed).sample(rows, len(rows)):
        by_class[row.label].append(row)
    return [row for turn in zip_longest(*by_class.values()) for row in turn if row]


def _choose(runner: Runner, rows: list[Row], classes: list[str]) -> tuple[Design, dict[Row, Features]]:
    """The first design, unless a later one is clearly better on held-out images. Also its features so far."""
    if not takes_naflex(runner.model):
        return Design(None, False), {}
    probed = list(dict.fromkeys(str(row.label) for row in rows))[:_PROBE_CLASSES]
    probe = [row for row in rows if row.label in probed][:_PROBE_IMAGES]
    # Scores by patch find small things, but they need every patch in memory, or else a sample of the images.
    poolings = [True, False] if len(rows) * _FEW_PATCHES <= _MAX_KEPT_PATCHES else [False, True]
    poolings = poolings if len(classes) <= _MAX_CLASSES_BY_PATCH else [False]
    best: tuple[Design, dict[Row, Features], Tensor] | None = None
    for patches in _patch_counts(runner, probe):
        features = _extract(runner, probe, patches, keeps_patches=True)
        _check_classes(probed, features)
        for design in (Design(patches, by_patch) for by_patch in poolings):
            trial = _try(design, features, probed, runner.hardware.device)
            losses = losses_of(trial.logits, trial.targets)
            if best is None or _is_clearly_lower(losses, best[2], trial.rows):
                best = design, features, losses
    assert best is not None
    return best[0], best[1]


def _patch_counts(runner: Runner, rows: Sequence[Row]) -> list[int]:
    """More patches than a photo has pixels for would show nothing new."""
    pixels = 0
    for row in rows:
        with suppress(UnreadableImageError), opened(row.file) as stored:
            pixels = max(pixels, math.prod(stored.size))
    own_patches = pixels / math.prod(backbone_of(runner.model).patch_embed.patch_size)
    return [_FEW_PATCHES, _MANY_PATCHES] if own_patches > _FEW_PATCHES else [_FEW_PATCHES]


def _is_clearly_lower(losses: Tensor, others: Tensor, rows: Sequence[Row]) -> bool:
    """A paired t-test, in which each group counts once."""
    _, groups = np.unique([row.group for row in rows], return_inverse=True)
    gains = np.bincount(groups, (others - losses).nan_to_num().numpy())
    return gains.std() > 0 and stats.ttest_1samp(gains, 0, alternative="greater").pvalue < _SIGNIFICANCE


def _extract(runner: Runner, rows: Sequence[Row], patches: int | None, keeps_patches: bool) -> dict[Row, Features]:
    model = backbone_of(runner.model)

    def head(features: Tensor, size: Sequence[int]) -> list[Tensor]:
        outputs = [summaries_of(model, features, size), model.forward_head(features, pre_logits=True)[:, None]]
        if keeps_patches:
            outputs.append(model.get_submodule("fc_norm")(model.as_feature_map(features, size)).flatten(1, 2).half())
        return outputs

    results = runner.run_rows(rows, whole_transform(model, patches), head, "Embedding")
    return {row: Features(own[0], own[1], own[2] if keeps_patches else None) for row, own in results}


def _try(design: Design, features: dict[Row, Features], classes: list[str], device: torch.device) -> Trial:
    rows, output_of = list(features), {name: output for output, name in enumerate(classes)}
    bags = [own.patches if design.by_patch and own.patches is not None else own.pooled for own in features.values()]
    standardised, targets = Bags.of(bags, device), torch.tensor([output_of[str(row.label)] for row in rows])
    folds = folds_of(targets.numpy(), [row.group for row in rows])
    logits = held_out_logits(standardised, targets, folds)
    sharpness = sharpness_of(logits, targets)
    return Trial(rows, standardised, targets, folds, sharpness * logits, sharpness)


def _record_novelty(runner: Runner, summaries: Tensor, trial: Trial) -> None:
    held_out = [
        familiarity(summaries[own], centres_of(summaries[rest], trial.targets[rest])) for rest, own in trial.folds
    ]
    record_novelty(runner.model, centres_of(summaries, trial.targets), torch.cat([torch.empty(0), *held_out]))


def _suspects(trial: Trial, classes: Sequence[str]) -> list[Suspect]:
    probabilities = trial.logits.softmax(dim=1)
    own, (best, guesses) = probabilities[torch.arange(len(trial.rows)), trial.targets], probabilities.max(dim=1)
    doubted = (own < best).nonzero()[:, 0].tolist()  # false for NaN
    suspects = [Suspect(trial.rows[i].name, float(own[i]), classes[int(guesses[i])]) for i in doubted]
    return sorted(suspects, key=lambda suspect: suspect.probability)
