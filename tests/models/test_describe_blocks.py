"""What a model says of its blocks is what hooks see in a forward pass."""

import math

import pytest
import torch
from designs import DESIGNS, model_of, volume_model
from support import TINY
from torch.testing import assert_close


@pytest.mark.parametrize("design", [*DESIGNS, TINY[1], TINY[4]])
@torch.no_grad()
def test_names_grids_and_strides_are_those_of_a_pass(design):
    model, size = (model_of(design), (19, 42)) if design in DESIGNS else (volume_model(design), (5, 19, 42))
    x, seen = torch.randn(1, 3, *size), []
    infos = model.describe_blocks(size)
    for info in infos:
        assert model.get_submodule(info.name) is info.block
        info.block.register_forward_pre_hook(lambda block, inputs: seen.append((block, *inputs)))
    features = model.forward_features(x)

    to_whole = math.ceil if model.patch_embed.pad else math.floor
    for info, (block, tokens, layout) in zip(infos, seen, strict=True):
        assert block is info.block
        assert tuple(layout.grid) == info.encoding_grid
        assert math.prod(tokens.shape[1:-1]) == layout.num_prefix + math.prod(info.grid)
        assert info.grid == tuple(to_whole(side / stride) for side, stride in zip(size, info.stride, strict=True))
        assert (layout.tiles is not None) == (info.window_mode == "overlapping")
        assert (layout.windows is not None) == (info.window_mode in ("padded", "shifted"))

    feature_map = model.as_feature_map(features, size)
    assert feature_map.shape == (1, *infos[-1].grid, model.num_features)
    if design != "sam":  # whose map is that of the neck
        (last,) = model.forward_intermediates(x, 1, norm=True, intermediates_only=True)
        assert_close(feature_map, last.movedim(1, -1))
