"""A logistic head on features. Cross-validation chooses its regularisation and calibrates its probabilities."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

Fold = tuple[np.ndarray, np.ndarray]  # the indices to fit on, and those to hold out

_FOLDS = 5
_CS = (1e-3, 1e-2, 1e-1, 1.0)  # scikit-learn's inverse strength, strongest first: each fit starts from the one before
_UNVALIDATED_C = 1e-1
_ENOUGH_TO_CHOOSE = 2000  # held-out images; a larger set chooses on its first folds alone
_LOG_SHARPNESS = (-3.0, 4.0)  # the range of the factor on the logits


class Head(NamedTuple):
    weight: np.ndarray  # (classes, width)
    bias: np.ndarray
    # (images, classes), from heads that saw neither the image nor its group. NaN where those could not know its class.
    probabilities: np.ndarray


def fit_head(features: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> Head:
    """Each class counts alike, however rare. Every number up to the largest must be among `targets`."""
    scaler = StandardScaler().fit(features)
    scale = scaler.scale_ + 0.1 * np.median(scaler.scale_)  # a nearly constant feature must not get a huge weight
    features = features - scaler.mean_.astype(features.dtype)
    features /= scale.astype(features.dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # stopping early only regularises a little more
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        c, logits = _cross_validate(features, targets, _folds(targets, groups))
        weight, bias = _coefficients(_classifier(c).fit(features, targets))
    sharpness = _sharpness(logits, targets)
    weight = weight / scale
    probabilities = np.exp(log_softmax(sharpness * logits, axis=1))
    return Head(sharpness * weight, sharpness * (bias - weight @ scaler.mean_), probabilities)


def _folds(targets: np.ndarray, groups: np.ndarray) -> list[Fold]:
    """Each holds out only images of classes that it is fitted on."""
    count = min(_FOLDS, len(np.unique(groups)), np.bincount(targets).max())
    if count < 2:
        return []
    folds = []
    for fitted, held_out in StratifiedGroupKFold(count, shuffle=True, random_state=0).split(targets, targets, groups):
        known = np.unique(targets[fitted])
        held_out = held_out[np.isin(targets[held_out], known)]
        if len(known) > 1 and len(held_out):
            folds.append((fitted, held_out))
    return folds


def _cross_validate(features: np.ndarray, targets: np.ndarray, folds: list[Fold]) -> tuple[float, np.ndarray]:
    """The best C, and each image's logits under it from the fold that held the image out."""

    def held_out_logits(cs: tuple[float, ...], folds: list[Fold]) -> np.ndarray:
        logits = np.full((len(cs), len(targets), targets.max() + 1), np.nan, np.float32)
        for fitted, held_out in folds:
            classifier, own_features = _classifier(cs[0]), features[fitted]
            for c, of_c in zip(cs, logits, strict=True):
                # C weighs a sum over the images. Unscaled, a fold's logits would be smaller than the final head's.
                classifier.set_params(C=c * len(targets) / len(fitted))
                weight, bias = _coefficients(classifier.fit(own_features, targets[fitted]))
                of_c[held_out] = -np.inf
                of_c[np.ix_(held_out, classifier.classes_)] = features[held_out] @ weight.T + bias
        return logits

    if not folds:
        return _UNVALIDATED_C, held_out_logits((_UNVALIDATED_C,), [])[0]
    choosing = 1 + np.searchsorted(np.cumsum([len(held_out) for _, held_out in folds]), _ENOUGH_TO_CHOOSE)
    candidates = held_out_logits(_CS, folds[:choosing])
    best = int(np.argmin([_balanced_loss(logits, targets) for logits in candidates]))
    (remaining,) = held_out_logits((_CS[best],), folds[choosing:])
    return _CS[best], np.where(np.isnan(remaining), candidates[best], remaining)


def _classifier(c: float) -> LogisticRegression:
    return LogisticRegression(C=c, class_weight="balanced", warm_start=True, tol=1e-3)


def _coefficients(classifier: LogisticRegression) -> tuple[np.ndarray, np.ndarray]:
    """One row for each class. For two classes, scikit-learn keeps only their difference."""
    weight, bias = classifier.coef_, classifier.intercept_
    if len(weight) > 1:
        return weight, bias
    return np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2


def _balanced_loss(logits: np.ndarray, targets: np.ndarray) -> float:
    """After calibration, so that a strong regularisation is not faulted for its small logits."""
    sharpness = _sharpness(logits, targets)
    logits, targets = _of_held_out(logits, targets)
    return float(np.average(_losses(sharpness * logits, targets), weights=compute_sample_weight("balanced", targets)))


def _sharpness(logits: np.ndarray, targets: np.ndarray) -> float:
    """The factor under which the held-out probabilities are truest: the inverse of a temperature."""
    logits, targets = _of_held_out(logits, targets)
    if not len(targets):
        return 1.0
    best = minimize_scalar(lambda log: _losses(np.exp(log) * logits, targets).mean(), bounds=_LOG_SHARPNESS)
    return float(np.exp(best.x))


def _losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Cross-entropy with Platt's doubt, since n right answers do not show that the next is certain."""
    doubt = 1 / (len(targets) + 2)
    log_right = log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(targets)), targets]
    log_wrong = np.log(-np.expm1(np.minimum(log_right, -1e-300)))
    return -(1 - doubt) * log_right - doubt * log_wrong


def _of_held_out(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    was_held_out = ~np.isnan(logits[:, 0])
    return logits[was_held_out], targets[was_held_out]
