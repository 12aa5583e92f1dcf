"""The manual's claim that a three-axis model learns time."""

import moving_digits
import pytest
import torch
from support import among


def test_a_clip_moves_as_its_label_says_and_a_shuffled_one_holds_four_of_its_places():
    digits = torch.rand(1, 8, 8)
    x, labels = moving_digits.clips(digits, 16, shuffle=False)
    assert set(labels.tolist()) == {0, 1}
    for clip, label in zip(x[:, 0], labels.tolist(), strict=True):
        assert torch.equal(clip[1:], clip[:-1].roll(2 if label else -2, dims=-1))
    for clip in moving_digits.clips(digits, 16, shuffle=True)[0][:, 0]:
        assert len(clip.unique(dim=0)) == 4
        assert all(any(torch.equal(frame, clip[0].roll(shift, -1)) for shift in range(0, 12, 2)) for frame in clip)


@pytest.mark.parametrize("name", among(moving_digits.MODELS, ci=["inflated"]))
def test_each_model_learns_the_direction(name):
    assert moving_digits.train_and_score(moving_digits.MODELS[name]()) >= 95


@pytest.mark.ci
def test_a_bag_of_frames_is_at_chance():
    assert 45 <= moving_digits.train_and_score(moving_digits.MODELS["vit"](), shuffle=True) <= 55
