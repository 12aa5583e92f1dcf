import numpy as np
import pytest
import torch
import torch.nn.functional as F

from timm_rope_vit.tasks.classification.head import Bags, fit_head, folds_of, held_out_logits, sharpness_of


def clouds(counts, spread, seed, width=24):
    """Points around one centre for each class. The centres do not depend on the seed."""
    centres = np.random.default_rng(0).normal(size=(len(counts), width))
    targets = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed + 1).normal(size=(len(targets), width))
    return torch.tensor(50 + centres[targets] + spread * noise).float(), torch.tensor(targets)


def fitted(features, targets, groups=None):
    """A function from features to calibrated probabilities."""
    bags = Bags.of(features[:, None], torch.device("cpu"))
    folds = folds_of(targets.numpy(), list(map(str, range(len(targets)) if groups is None else groups)))
    state, factor = fit_head(bags, targets, sharpness_of(held_out_logits(bags, targets, folds), targets))
    return lambda new: (factor * F.linear(new, **state)).softmax(dim=1)


@pytest.mark.parametrize(("classes", "count", "tolerance"), [(2, 300, 0.04), (6, 100, 0.04), (4, 12, 0.1)])
def test_the_probabilities_are_true_of_new_points(classes, count, tolerance):
    features, targets = clouds([1000] * classes, 2.5, seed=10)
    gaps = []
    for seed in range(3):
        confidences, guesses = fitted(*clouds([count] * classes, 2.5, seed))(features).max(dim=1)
        gaps.append(confidences.mean() - (guesses == targets).float().mean())
    assert abs(np.mean(gaps)) < tolerance


@pytest.mark.parametrize("classes", [2, 4])
def test_a_few_points_of_noise_give_confidence_near_chance(classes):
    confidences = []
    for seed in range(16):
        points = torch.randn(300, 24, generator=torch.Generator().manual_seed(seed))
        targets = torch.arange(classes).repeat(3 + seed % 2)
        confidences.append(float(fitted(points[: len(targets)], targets)(points[50:]).amax(dim=1).mean()))
    assert np.mean(confidences) < 1 / classes + 0.05
    assert sum(confidence > 0.7 for confidence in confidences) <= 1


def test_a_rare_class_is_found():
    guesses = fitted(*clouds([400, 10], 2, seed=0))(clouds([0, 500], 2, seed=1)[0]).argmax(dim=1)
    assert (guesses == 1).float().mean() > 0.7


def test_copies_within_a_group_do_not_make_a_guess_look_certain():
    groups, new = np.arange(300) // 5, torch.randn(200, 80)
    features, targets = torch.randn(60, 80)[groups], (torch.arange(60) % 2)[groups]
    grouped, ungrouped = (fitted(features, targets, own)(new).amax(dim=1).mean() for own in (groups, None))
    assert grouped < 0.65 and ungrouped > 0.8


@pytest.mark.parametrize("counts", [[1, 1], [1, 9], [1, 2, 8], [2, 2], [2500, 30, 1]], ids=str)
def test_any_numbers_of_points_give_a_head_that_knows_every_class(counts):
    features, targets = clouds(counts, 0.1, seed=0)
    features[:, 0] = 3  # a constant feature
    assert torch.equal(fitted(features, targets)(features).argmax(dim=1), targets)


def test_one_odd_patch_decides_under_lighting_that_varies_far_more():
    draw = torch.Generator().manual_seed(0)
    lighting, defect = torch.randn(2, 48, generator=draw)
    targets = torch.arange(440) % 2
    patches = torch.randn(440, 30, 48, generator=draw) + 10 * torch.randn(440, 1, 1, generator=draw) * lighting
    patches[:, 7] += 3 * targets[:, None] * defect
    bags = Bags.of([own[: 20 + index % 11] for index, own in enumerate(patches[:40])], torch.device("cpu"))
    state, _ = fit_head(bags, targets[:40], 1.0)
    scores = F.linear(patches[40:], **state)
    assert (scores.logsumexp(dim=1).argmax(dim=1) == targets[40:]).float().mean() > 0.8
    assert (scores[1::2, :, 1].argmax(dim=1) == 7).float().mean() > 0.9
