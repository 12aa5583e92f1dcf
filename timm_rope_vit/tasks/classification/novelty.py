"""Tell a photo of something else by its distance from every class. A softmax cannot, since it only compares them."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from ...formats.notes import read_note, write_note
from ...models.features import backbone_of
from ...models.timm_api import TimmModel

_SHARE_MARKED = 0.02  # of known photos
_FEWEST_HELD_OUT = 6
_ROUNDING = 0.002  # of a cosine, under bf16 and with centres in 16 bits


class Novelty(NamedTuple):
    centres: Tensor  # (classes, width), of unit length
    threshold: float  # a photo whose cosine to each centre is lower is marked

    @classmethod
    def of(cls, model: TimmModel) -> "Novelty | None":
        if not (note := read_note(model.pretrained_cfg, "novelty")):
            return None
        threshold, encoded = note.split()
        centres = np.frombuffer(base64.b64decode(encoded), "<f2").astype(np.float32)
        return cls(torch.from_numpy(centres).view(-1, model.num_features), float(threshold))

    def marks(self, summary: Tensor) -> bool:
        return bool(familiarity(summary, self.centres) < self.threshold)


def record_novelty(model: TimmModel, centres: Tensor, held_out: Tensor) -> None:
    """`held_out` is the familiarity of known photos that the centres did not come from. Too few give no threshold."""
    if (count := len(held_out)) < _FEWEST_HELD_OUT:
        return
    # A few photos do not reach into the tail, so it is also predicted from their spread.
    predicted = held_out.mean() + stats.t.ppf(_SHARE_MARKED, count - 1) * held_out.std() * (1 + 1 / count) ** 0.5
    threshold = min(float(held_out.quantile(_SHARE_MARKED)), float(predicted)) - _ROUNDING
    encoded = base64.b64encode(centres.numpy().astype("<f2").tobytes()).decode()
    write_note(model.pretrained_cfg, "novelty", f"{threshold:.4f} {encoded}")


def summaries_of(model: TimmModel, features: Tensor, size: Sequence[int]) -> Tensor:
    """(images, width), whatever the model's pooling: the class token, or else the mean patch."""
    if getattr(model, "has_class_token", False):
        return features[:, 0]
    return backbone_of(model).as_feature_map(features, size).mean(dim=(1, 2))


def centres_of(summaries: Tensor, targets: Tensor) -> Tensor:
    sums = summaries.new_zeros(int(targets.max()) + 1, summaries.shape[1])
    return F.normalize(sums.index_add(0, targets, F.normalize(summaries, dim=-1)), dim=-1)


def familiarity(summaries: Tensor, centres: Tensor) -> Tensor:
    return (F.normalize(summaries, dim=-1) @ centres.T).amax(dim=-1)
