import math

import oracles
import pytest
import torch
from torch.testing import assert_close

from timm_rope_vit import AxialRope, MixedRope


@pytest.mark.parametrize("axes", ["xy", "yx"])
@pytest.mark.parametrize(
    ("coords", "coordinate"),
    [
        ("index", lambda i, side, trained: i),
        ("rescaled", lambda i, side, trained: i * trained / side),
        ("centered", lambda i, side, trained: 2 * math.pi * (2 * (i + 0.5) / side - 1)),
    ],
)
def test_axial_angles(axes, coords, coordinate):
    freqs = oracles.axial_freqs(16, 37.0, axes)
    expected = [coordinate(x, 5, 7) * freqs[0] + coordinate(y, 3, 2) * freqs[1] for y, x in oracles.grid_places(3, 5)]
    assert_close(AxialRope(16, 37.0, axes, coords, grid=(2, 7))((3, 5)), torch.stack(expected).float())


def test_mixed_starts_as_axial_turned_by_one_angle_per_head():
    start = torch.complex(*MixedRope(16, 4, theta=10).freqs.detach().double())
    turns = start / torch.complex(*oracles.axial_freqs(16, 10))
    assert_close(turns, (turns[:, :1] / turns[:, :1].abs()).expand_as(turns), rtol=1e-6, atol=1e-6)
    assert len(turns[:, 0].angle().round(decimals=3).unique()) == 4


@pytest.mark.parametrize("make", [lambda **dd: AxialRope(16, **dd), lambda **dd: MixedRope(16, 2, **dd)])
def test_angles_stay_float32(make):
    rope = make()
    expected = rope((40, 50))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(rope((40, 50)), expected)
    assert torch.equal(rope.to(torch.bfloat16)((40, 50)), expected)
    assert rope.half().freqs.dtype == make(dtype=torch.bfloat16).freqs.dtype == torch.float32


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"head_dim": 6}, "multiple of 4"),
        ({"theta": 0}, "positive"),
        ({"axes": "ij"}, "rope_axes must be one of"),
        ({"coords": "scaled"}, "rope_coords must be one of"),
        ({"coords": "rescaled"}, "training grid"),
    ],
)
def test_bad_arguments_are_named(kwargs, message):
    with pytest.raises(ValueError, match=message):
        AxialRope(**{"head_dim": 8} | kwargs)


@pytest.mark.parametrize("rope", [AxialRope(16), MixedRope(16, 2)])
def test_frequencies_that_a_trainer_has_rounded_are_refused(rope):
    with pytest.raises(ValueError, match=r"fully_shard on each attn\.rope"):
        torch.func.functional_call(rope, {"freqs": rope.freqs.bfloat16()}, ((40, 50),))
