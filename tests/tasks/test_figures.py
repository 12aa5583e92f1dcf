"""Each task's figures against scikit-learn's, and its interval against simulations whose truth is known."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from timm_rope_vit.data.masks.values import UNPAINTED
from timm_rope_vit.data.rows import Row
from timm_rope_vit.tasks.classification.scoring import ClassifierEvaluation, Scored
from timm_rope_vit.tasks.segmentation.scoring import ScoredImage, SegmenterEvaluation, confusion_of, mean_iou, totals_of

SHARED = {"names": list("abcdefg"), "remarks": [], "seen_images": 0, "levels": None}


def rows_of(count, groups):
    return [Row(str(index), groups=() if groups is None else (str(groups[index]),)) for index in range(count)]


def classified(targets, guesses, groups=None):
    answers = zip(rows_of(len(targets), groups), map(int, targets), map(int, guesses), strict=True)
    return ClassifierEvaluation(**SHARED, answers=[Scored(*answer, 0.5) for answer in answers])


def with_hits(hits, groups=None):
    return classified([1] * len(hits), hits, groups)


def segmented(confusions, groups=None):
    images = map(ScoredImage, rows_of(len(confusions), groups), map(totals_of, confusions))
    return SegmenterEvaluation(**SHARED, each_image=list(images), confusion=sum(confusions), worst=[], colours=[])


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("count", [9, 40, 300])
def test_a_classifiers_figures_are_scikit_learns_and_scipys(count):
    draw = np.random.default_rng(count)
    targets = draw.integers(5, size=count)
    guesses = np.where(draw.random(count) < 0.6, targets, draw.integers(7, size=count))
    result = classified(targets, guesses)
    assert result.top1 == pytest.approx(100 * metrics.accuracy_score(targets, guesses))
    assert result.balanced_accuracy == pytest.approx(100 * metrics.balanced_accuracy_score(targets, guesses))
    assert result.majority_share == pytest.approx(100 * np.bincount(targets).max() / count)
    wilson = binomtest(int((targets == guesses).sum()), count).proportion_ci(method="wilson")
    assert result.interval == pytest.approx([100 * end for end in wilson])
    matrix = metrics.confusion_matrix(targets, guesses, labels=range(7))
    expected = [(i, row.sum(), row[i], matrix[:, i].sum()) for i, row in enumerate(matrix) if row.any()]
    assert sorted(result.classes) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_segmenters_figures_are_scikit_learns(seed):
    draw = np.random.default_rng(seed)
    painted = draw.choice([0, 1, 3, UNPAINTED], (5, 12, 16)).astype(np.uint8)
    guessed = np.where(draw.random(painted.shape) < 0.3, draw.integers(4, size=painted.shape), painted % 5)
    result = segmented([confusion_of(*maps, 7) for maps in zip(painted, guessed.astype(np.uint8), strict=True)])
    pairs = painted[painted != UNPAINTED], guessed[painted != UNPAINTED]
    assert result.miou == pytest.approx(100 * metrics.jaccard_score(*pairs, average="macro"))
    assert [own.iou for own in sorted(result.classes)] == pytest.approx(
        100 * metrics.jaccard_score(*pairs, average=None)
    )
    assert result.pixel_accuracy == pytest.approx(100 * metrics.accuracy_score(*pairs))
    assert sorted(result.classes)[1].area_error == pytest.approx(
        100 * (np.sum(pairs[1] == 1) / np.sum(pairs[0] == 1) - 1)
    )


@pytest.mark.parametrize("is_even", [True, False])
@pytest.mark.parametrize("count", [2, 3, 5, 10, 30])
def test_the_interval_of_top1_covers_the_truth_with_any_number_of_groups(count, is_even):
    draw, covers = np.random.default_rng(count), []
    for _ in range(300):
        groups = np.repeat(range(count), 30 if is_even else draw.geometric(1 / 15, count) + 1)
        low, high = with_hits(draw.random(len(groups)) < draw.beta(4, 1, count)[groups], groups).interval
        covers.append(low <= 80 <= high)
    assert np.mean(covers) >= 0.93


def confusions_of_groups(draw, count):
    """Three images a group, of three classes whose areas vary, and with an accuracy for each group."""
    areas = draw.dirichlet([8, 3, 1], 3 * count) * 10_000
    accuracy = draw.beta(4, 1, count).repeat(3)[:, None, None]
    return list(areas[:, :, None] * (accuracy * np.eye(3) + (1 - accuracy) * (1 - np.eye(3)) / 2))


@pytest.mark.parametrize("count", [2, 3, 5, 10, 30])
def test_the_interval_of_miou_covers_the_truth_with_any_number_of_groups(count):
    draw = np.random.default_rng(count)
    truth = mean_iou(totals_of(sum(confusions_of_groups(draw, 10_000))))
    intervals = [segmented(confusions_of_groups(draw, count), np.arange(3 * count) // 3).interval for _ in range(400)]
    assert np.mean([low <= truth <= high for low, high in intervals]) >= 0.93
    assert count < 30 or np.mean(np.diff(intervals)) < 18


def test_one_group_gives_no_interval_and_the_reason():
    for result in (with_hits([True, False], "aa"), segmented(confusions_of_groups(np.random.default_rng(0), 1), "aaa")):
        assert (result.interval, "gives no interval, since" in result.in_words()) == (None, True)


def test_two_patients_who_agree_by_chance_prove_little():
    low, _ = with_hits(np.arange(100) % 10 > 0, np.arange(100) // 50).interval
    assert low < 50


@pytest.mark.parametrize(
    ("lost", "won", "is_clear"), [(0, 0, False), (5, 0, False), (6, 0, True), (30, 20, False), (0, 9, False)]
)
def test_only_a_loss_beyond_chance_is_clear(lost, won, is_clear):
    before = np.array([True] * lost + [False] * won, bool)
    assert with_hits([*~before, True]).is_clearly_worse_than(with_hits([*before, True])) == is_clear
