import numpy as np
import pytest
from scipy.special import softmax

from timm_rope_vit.fitting.linear import fit_head


def clouds(counts, spread, seed, width=24):
    """Points around one centre for each class. The centres do not depend on the seed."""
    centres = np.random.default_rng(0).normal(size=(len(counts), width))
    targets = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed + 1).normal(size=(len(targets), width))
    return (50 + centres[targets] + spread * noise).astype(np.float32), targets


def probabilities(head, features):
    return softmax(features @ head.weight.T + head.bias, axis=1)


@pytest.mark.parametrize("classes", [2, 6])
@pytest.mark.parametrize("seed", range(2))
def test_the_probabilities_are_true_of_new_points(classes, seed):
    features, targets = clouds([600 // classes] * classes, 3, seed)
    head = fit_head(features, targets, np.arange(600))
    features, targets = clouds([1000] * classes, 3, seed + 10)
    found = probabilities(head, features)
    assert found.max(axis=1).mean() == pytest.approx((found.argmax(axis=1) == targets).mean(), abs=0.04)


def test_a_rare_class_is_found():
    features, targets = clouds([400, 10], 2, seed=0)
    head = fit_head(features, targets, np.arange(410))
    features, _ = clouds([0, 500], 2, seed=1)
    assert (probabilities(head, features).argmax(axis=1) == 1).mean() > 0.7


def test_copies_within_a_group_do_not_make_a_guess_look_certain():
    draw, groups = np.random.default_rng(0), np.arange(300) // 5
    features, targets = draw.normal(size=(60, 80))[groups], (np.arange(60) % 2)[groups]
    new = draw.normal(size=(200, 80))
    confidence = [
        probabilities(fit_head(features, targets, own), new).max(axis=1).mean() for own in (groups, np.arange(300))
    ]
    assert confidence[0] < 0.65 and confidence[1] > 0.8


@pytest.mark.parametrize("counts", [[1, 1], [1, 9], [1, 2, 8], [2, 2], [2500, 30, 1]], ids=str)
def test_any_numbers_of_points_give_a_head_that_knows_every_class(counts):
    features, targets = clouds(counts, 0.1, seed=0)
    features[:, 0] = 3  # a constant feature
    head = fit_head(features, targets, np.arange(len(targets)))
    assert (probabilities(head, features).argmax(axis=1) == targets).all()
    assert np.isnan(head.probabilities[np.array(counts)[targets] == 1]).all()
