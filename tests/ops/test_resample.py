import random

import numpy as np
import pytest
import torch
from timm.layers import resample_abs_pos_embed
from torch.testing import assert_close

from timm_rope_vit.ops.resample import resample_embedding, resample_map, resample_offsets, resample_table


def two_grids(seed):
    draw = random.Random(seed)
    return [(draw.randint(1, 15), draw.randint(2, 15)) for _ in range(2)]


@pytest.mark.parametrize("seed", range(12))
def test_embedding_is_resampled_as_in_timm(seed):
    old, new = two_grids(seed)
    embedding = torch.randn(1, old[0] * old[1], 3)
    expected = resample_abs_pos_embed(embedding, list(new), list(old), num_prefix_tokens=0)
    assert_close(resample_embedding(embedding, old, new), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_an_offset_keeps_its_fraction_of_the_side(seed):
    old, new = two_grids(seed)
    table = torch.randn(2, 2 * old[0] - 1, 2 * old[1] - 1)
    expected = table.numpy()
    for axis, (stored, side) in enumerate(zip(old, new, strict=True), 1):
        wanted, known = np.arange(1 - side, side) * stored / side, np.arange(1 - stored, stored)
        expected = np.apply_along_axis(lambda line, at, xs: np.interp(at, xs, line), axis, expected, wanted, known)
    assert_close(resample_table(table, new), torch.from_numpy(expected).float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_embedding_without_antialiasing_is_resampled_as_in_torch(seed):
    old, new = two_grids(seed)
    planes = torch.randn(1, 3, *old)
    expected = torch.nn.functional.interpolate(planes, new, mode="bicubic").flatten(2).mT
    assert_close(resample_embedding(planes.flatten(2).mT, old, new, antialias=False), expected, rtol=1e-5, atol=1e-5)


def test_autocast_rounds_neither():
    table, embedding = torch.randn(2, 5, 7), torch.randn(1, 12, 3)
    expected = resample_table(table, (5, 6)), resample_embedding(embedding, (3, 4), (5, 6))
    with torch.autocast("cpu", torch.bfloat16):
        actual = resample_table(table, (5, 6)), resample_embedding(embedding, (3, 4), (5, 6))
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_sams_tables_stretch_linearly(seed):
    (old, new), _ = two_grids(seed)
    vectors = torch.randn(2 * old - 1, 3)
    expected = torch.nn.functional.interpolate(vectors.t()[None], 2 * new - 1, mode="linear")[0].t()
    assert_close(resample_offsets(vectors, [new], 0), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("stride", [4, 8, 16, 32])
def test_a_map_is_resized_as_in_torch_and_keeps_its_place_in_the_image(stride):
    x, size = torch.randn(1, 2, 16, 32), [224 // stride, 448 // stride]
    expected = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
    assert_close(resample_map(x, size, [stride / 14] * 2), expected, rtol=1e-5, atol=1e-5)
    assert_close(resample_map(x, [3, 5], [stride / 14] * 2), expected[..., :3, :5], rtol=1e-5, atol=1e-5)
