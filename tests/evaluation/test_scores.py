import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics

from timm_rope_vit.data.labelled import Sample
from timm_rope_vit.evaluation.scores import score

OUTPUT_OF = {str(output): output for output in range(7)}


def scored(logits, targets, groups=None):
    samples = [Sample("", str(int(target)), groups and groups[index]) for index, target in enumerate(targets)]
    return score(zip(logits, samples, strict=True), OUTPUT_OF)


def with_hits(hits, groups=None):
    return scored(torch.eye(2)[[int(hit) for hit in hits]], [1] * len(hits), groups)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("count", [9, 40, 300])
def test_the_figures_are_scikit_learns_and_scipys(count):
    targets = torch.randint(5, (count,))
    logits = torch.randn(count, 7) + 2 * torch.eye(7)[targets]
    scores, guesses = scored(logits, targets), logits.argmax(dim=1)
    assert scores.top1 == pytest.approx(100 * metrics.accuracy_score(targets, guesses))
    assert scores.balanced_accuracy == pytest.approx(100 * metrics.balanced_accuracy_score(targets, guesses))
    assert scores.majority_share == pytest.approx(100 * targets.bincount().max() / count)
    wilson = binomtest(int((targets == guesses).sum()), count).proportion_ci(method="wilson")
    assert scores.interval == pytest.approx([100 * end for end in wilson])
    matrix = metrics.confusion_matrix(targets, guesses, labels=range(7))
    expected = [(i, row.sum(), row[i], matrix[:, i].sum()) for i, row in enumerate(matrix) if row.any()]
    assert sorted(scores.classes) == expected


@pytest.mark.parametrize("right", [0, 7, 10])
def test_a_patients_ten_copies_count_as_one_image(right):
    hits = np.arange(10) < right
    copies = with_hits(hits.repeat(10), [f"patient {index // 10}" for index in range(100)])
    assert copies.interval == pytest.approx(with_hits(hits).interval)


@pytest.mark.parametrize(
    ("lost", "won", "is_clear"), [(0, 0, False), (5, 0, False), (6, 0, True), (30, 20, False), (0, 9, False)]
)
def test_only_a_loss_beyond_chance_is_clear(lost, won, is_clear):
    before = np.array([True] * lost + [False] * won, bool)
    assert with_hits([*~before, True]).is_clearly_worse_than(with_hits([*before, True])) == is_clear
