import numpy as np
import pytest
from sklearn.metrics import accuracy_score, jaccard_score

from timm_rope_vit.data.labelled import Sample
from timm_rope_vit.data.masks.paints import UNPAINTED
from timm_rope_vit.evaluation.overlaps import Overlaps


def noisy_maps(draw, images):
    painted = draw.choice([0, 1, 3, UNPAINTED], (images, 12, 16)).astype(np.uint8)
    is_wrong = draw.random(painted.shape) < draw.uniform(0.1, 0.5, (images, 1, 1))
    guesses = draw.integers(4, size=painted.shape)
    return painted, np.where(is_wrong | (painted == UNPAINTED), guesses, painted).astype(np.uint8)


def overlaps_of(painted, guessed, group=None):
    overlaps = Overlaps(6)
    for index, maps in enumerate(zip(painted, guessed, strict=True)):
        overlaps.add(Sample(str(index), "", group), *maps)
    return overlaps


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_are_scikit_learns(seed):
    painted, guessed = noisy_maps(np.random.default_rng(seed), 20)
    overlaps, pairs = overlaps_of(painted, guessed), (painted[painted != UNPAINTED], guessed[painted != UNPAINTED])
    assert overlaps.mean_iou == pytest.approx(100 * jaccard_score(*pairs, average="macro"))
    assert [own.iou for own in sorted(overlaps.classes)] == pytest.approx(100 * jaccard_score(*pairs, average=None))
    assert overlaps.pixel_accuracy == pytest.approx(100 * accuracy_score(*pairs))
    assert [shown.overlap.mean_iou for shown in overlaps.worst] == sorted(own.mean_iou for own in overlaps.images)[:12]


def test_the_interval_of_four_images_holds_the_truth_as_often_as_it_says():
    draw = np.random.default_rng(0)
    truth = overlaps_of(*noisy_maps(draw, 2000)).mean_iou
    intervals = [overlaps_of(*noisy_maps(draw, 4)).interval for _ in range(400)]
    assert 0.9 < np.mean([low < truth < high for low, high in intervals]) < 0.99


def test_one_scene_gives_no_interval():
    assert overlaps_of(*noisy_maps(np.random.default_rng(0), 4), group="scene").interval is None
