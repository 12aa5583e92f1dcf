"""The manual's claim that a three-axis model learns time."""

import moving_digits
import pytest
import torch


def test_a_clip_moves_as_its_label_says_and_a_shuffled_one_holds_four_of_its_places():
    digits = torch.rand(1, 8, 8)
    x, labels = moving_digits.clips(digits, 16, shuffle=False)
    assert set(labels.tolist()) == {0, 1}
    for clip, label in zip(x[:, 0], labels.tolist(), strict=True):
        assert torch.equal(clip[1:], clip[:-1].roll(2 if label else -2, dims=-1))
    for clip in moving_digits.clips(digits, 16, shuffle=True)[0][:, 0]:
        assert len(clip.unique(dim=0)) == 4
        assert all(any(torch.equal(frame, clip[0].roll(shift, -1)) for shift in range(0, 12, 2)) for frame in clip)


@pytest.mark.ci
@pytest.mark.parametrize(("shuffle", "low", "high"), [(False, 95, 100), (True, 45, 55)])
def test_a_vit_tells_the_direction_only_from_frames_in_order(shuffle, low, high):
    assert low <= moving_digits.train_and_score(moving_digits.MODELS["vit"](), shuffle, steps=200) <= high
