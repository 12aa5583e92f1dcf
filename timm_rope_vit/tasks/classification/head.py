"""A logistic head on frozen features, whose probabilities cross-validation calibrates.

An image is a bag of vectors: its patches, or one pooled vector. Each gets a linear score, and these are pooled by
log-sum-exp. Each class counts alike, however rare.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...models.pooling import log_mean_exp

Fold = tuple[np.ndarray, np.ndarray]  # the indices to fit on, and those to hold out

_FOLDS = 5
_PENALTY = 5.0  # on the squared weights of standardised features, against the sum of the images' losses
_SHRINKAGE = 4.0  # added to each direction's variance before patches are whitened; a feature's own is about one
_TEMPERATURE = 2.0  # of the log-sum-exp; at one, a single patch would decide too much of a whole scene
_ITERATIONS_ON_PATCHES, _ITERATIONS_ON_VECTORS = 25, 60
_IMAGES_AT_ONCE = 64
_SHARPNESSES = torch.logspace(-2, 0.7, 55)
_USUAL_SHARPNESS, _USUAL_SPREAD = 1.5, 0.3  # of heads on real photos; the second is of its logarithm
_UNVALIDATED_SHARPNESS = 0.3
_DOUBT = 1.6  # over the classes, the prior of a head that knows nothing; luck goes further with fewer


class Bags(NamedTuple):
    vectors: Tensor  # (images, slots, width): the features, less `mean`, times `transform`
    valid: Tensor  # (images, slots)
    mean: Tensor
    transform: Tensor

    @classmethod
    def of(cls, bags: Sequence[Tensor], device: torch.device) -> "Bags":
        """From (vectors, width) for each image."""
        vectors = pad_sequence(list(bags), batch_first=True).to(device).float()
        valid = (torch.arange(vectors.shape[1]) < torch.tensor(list(map(len, bags)))[:, None]).to(device)
        mean = vectors.sum(dim=(0, 1)) / valid.sum()
        vectors.sub_(mean).mul_(valid[..., None])
        spread = torch.linalg.vector_norm(vectors, dim=(0, 1)) / valid.sum().sqrt()
        scale = spread + 0.1 * spread.median() + 1e-6  # a nearly constant feature must not get a huge weight
        vectors.div_(scale)
        has_patches = vectors.shape[1] > 1
        whitening = _whitening(vectors.flatten(0, 1), int(valid.sum())) if has_patches else torch.eye(len(mean))
        whitening = whitening.to(device) / _TEMPERATURE
        for some in vectors.split(_IMAGES_AT_ONCE):
            some.copy_(some @ whitening)
        return cls(vectors, valid, mean, whitening / scale[:, None])

    def logits(self, weight: Tensor, bias: Tensor) -> Tensor:
        return _TEMPERATURE * log_mean_exp(F.linear(self.vectors, weight, bias), self.valid)


def _whitening(patches: Tensor, count: int) -> Tensor:
    """Damp the few directions in which all patches vary most, such as the lighting, and keep the mean variance."""
    variances, directions = torch.linalg.eigh((patches.T @ patches / count).cpu())
    gains = (variances + _SHRINKAGE).rsqrt()
    return directions * gains / (variances * gains.square()).mean().sqrt().clamp(min=1e-6)


def folds_of(targets: np.ndarray, groups: Sequence[str]) -> list[Fold]:
    """Each holds out whole groups, and only images of classes that it is fitted on."""
    count = min(_FOLDS, len(set(groups)), np.bincount(targets).max())
    if count < 2:
        return []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        splits = list(StratifiedGroupKFold(count, shuffle=True, random_state=0).split(targets, targets, groups))
    folds = [(fitted, held_out[np.isin(targets[held_out], targets[fitted])]) for fitted, held_out in splits]
    return [(fitted, held_out) for fitted, held_out in folds if len(set(targets[fitted])) > 1 and len(held_out)]


def fit_head(bags: Bags, targets: Tensor, sharpness: float) -> tuple[dict[str, Tensor], float]:
    """The state of a linear layer on the features as the backbone gives them, and the factor of its pooled scores."""
    weight, bias = _fit(bags, targets, np.arange(len(targets)))
    weight = weight @ bags.transform.T
    return {"weight": weight, "bias": bias - weight @ bags.mean}, sharpness * _TEMPERATURE


def held_out_logits(bags: Bags, targets: Tensor, folds: Sequence[Fold]) -> Tensor:
    """(images, classes), from heads that saw neither the image nor its group. NaN where there is no such head."""
    logits = torch.full((len(targets), int(targets.max()) + 1), torch.nan)
    for fitted, held_out in folds:
        logits[held_out] = bags.logits(*_fit(bags, targets, fitted))[held_out].cpu()
    return logits


def sharpness_of(logits: Tensor, targets: Tensor) -> float:
    """The factor that makes the logits' probabilities true: the median of its posterior, given the held-out ones.

    A few right answers may be luck. So the prior has room for a head that knows nothing, whose sharpness is the least.
    """
    if logits.isnan().all():
        return _UNVALIDATED_SHARPNESS
    log_likelihoods = torch.stack([-losses_of(sharpness * logits, targets).nansum() for sharpness in _SHARPNESSES])
    doubt = _DOUBT / logits.shape[1]
    usual = (-((_SHARPNESSES / _USUAL_SHARPNESS).log() / _USUAL_SPREAD).square() / 2).softmax(dim=0)
    prior = (1 - doubt) * usual + 1e-5
    prior[0] = doubt
    posterior = (log_likelihoods + prior.log()).softmax(dim=0)
    return float(_SHARPNESSES[posterior.cumsum(dim=0) >= 0.5][0])


def losses_of(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


@torch.enable_grad()
def _fit(bags: Bags, targets: Tensor, fitted: np.ndarray) -> tuple[Tensor, Tensor]:
    """The other images get a weight of zero, since a copy without them would double the memory."""
    (_, slots, width), device, classes = bags.vectors.shape, bags.vectors.device, int(targets.max()) + 1
    shares = torch.zeros(len(targets))
    shares[fitted] = 1 / targets[fitted].bincount()[targets[fitted]]
    shares, targets = (shares / shares.sum()).to(device), targets.to(device)
    weight = torch.zeros(classes, width, device=device, requires_grad=True)
    bias = torch.zeros(classes, device=device, requires_grad=True)
    iterations = _ITERATIONS_ON_VECTORS if slots == 1 else _ITERATIONS_ON_PATCHES
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=iterations, history_size=20, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = losses_of(bags.logits(weight, bias), targets) @ shares + _PENALTY / len(targets) * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return weight.detach(), bias.detach()
