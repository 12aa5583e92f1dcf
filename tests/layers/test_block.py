import pytest
import torch
from support import sharpen
from timm.layers import Mlp
from timm.models import vision_transformer
from torch.testing import assert_close

from timm_rope_vit import Attention
from timm_rope_vit.layers.block import Block
from timm_rope_vit.layout.layout import grid_layout


@pytest.mark.parametrize("post_norm", [False, True])
def test_a_block_equals_timms(post_norm):
    theirs = sharpen((vision_transformer.ResPostBlock if post_norm else vision_transformer.Block)(16, 2, qkv_bias=True))
    ours, x = (
        Block(Attention(16, 2), Mlp(16, 64), lambda: torch.nn.LayerNorm(16), torch.nn.Identity, 0.0, post_norm),
        torch.randn(2, 6, 16),
    )
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x, grid_layout(x, [2, 3], 0, None, None)), theirs(x), rtol=1e-4, atol=1e-4)
