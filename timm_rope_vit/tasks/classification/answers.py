"""All that a classifier says of an image: its logits, where they come from, and whether it knows such images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from ...inference.transforms import sees_whole_image
from ...models.backbone import Backbone
from ...models.features import backbone_of
from ...models.timm_api import TimmModel
from .novelty import Novelty, summaries_of

_TINT, _OPACITY = (255, 170, 0), 0.5


class Answer(NamedTuple):
    logits: Tensor
    evidence: np.ndarray | None  # (rows, columns): each patch's score for the best class
    is_unfamiliar: bool | None  # None if the model has no threshold


class Answering:
    """A `Head` for a `Runner`, and the reading of its outputs."""

    def __init__(self, model: TimmModel, is_whole: bool | None = None) -> None:
        self.model, self.novelty = model, Novelty.of(model)
        has_patch_scores = isinstance(model, Backbone) and model.global_pool in ("lse", "avg", "token_avg")
        self.has_evidence = has_patch_scores and (is_whole or sees_whole_image(model))

    def __call__(self, features: Tensor, size: Sequence[int]) -> list[Tensor]:
        logits = self.model.forward_head(features)
        nothing = logits[:, :0]
        evidence = self._patch_scores(features, size, logits.argmax(dim=1)) if self.has_evidence else nothing
        return [logits, evidence, summaries_of(self.model, features, size) if self.novelty else nothing]

    def read(self, outputs: list[Tensor]) -> Answer:
        logits, evidence, summary = outputs
        is_unfamiliar = self.novelty.marks(summary) if self.novelty else None
        return Answer(logits, evidence.numpy() if self.has_evidence else None, is_unfamiliar)

    def _patch_scores(self, features: Tensor, size: Sequence[int], best: Tensor) -> Tensor:
        model = backbone_of(self.model)
        patches, norm = model.as_feature_map(features, size), getattr(model, "fc_norm", nn.Identity())
        patches = patches if model.global_pool == "token_avg" else norm(patches)
        weight = model.get_classifier().state_dict()["weight"][best, -patches.shape[-1] :]  # a class token's come first
        return torch.einsum("brcw,bw->brc", patches, weight)


def draw_evidence(photo: Image.Image, evidence: np.ndarray, caption: str = "") -> Image.Image:
    """The photo, tinted where its patches score high, with a ring around the highest."""
    typical = np.median(evidence)
    heat = ((evidence - typical) / max(evidence.max() - typical, 1e-9)).clip(min=0) ** 2
    opacity = Image.fromarray((255 * _OPACITY * heat).astype(np.uint8)).resize(photo.size, Image.Resampling.BILINEAR)
    picture = Image.composite(Image.new("RGB", photo.size, _TINT), photo.convert("RGB"), opacity)
    y, x = (np.array(np.unravel_index(evidence.argmax(), evidence.shape)) + 0.5) / evidence.shape * photo.size[::-1]
    radius = max(photo.height / len(evidence), 6)
    ring = (x - radius, y - radius, x + radius, y + radius)
    draw = ImageDraw.Draw(picture)
    draw.ellipse(ring, outline="#ff3b1d", width=max(round(radius / 6), 2))
    draw.text((4, 2), caption, "white", font_size=max(photo.width // 32, 9), stroke_width=2, stroke_fill="black")
    return picture
