import oracles
import pytest
import timm
import torch
from support import SWINS, TINY, small
from torch.testing import assert_close

from timm_rope_vit import attention_maps, set_attention_backend


def oracle_weights(model, name, images):
    """(heads, tokens, tokens) of the first image, from the float64 loop."""
    layer, inputs = model.get_submodule(name).attn, []
    with layer.register_forward_pre_hook(lambda module, arguments: inputs.extend(arguments)):
        model(images)
    if name.startswith("layers."):
        return oracles.window_attention(layer, inputs[0][0], (4, 4), shifted=name.endswith("1"))[1]
    return oracles.attention(layer, inputs[0][0], oracles.grid_places(3, 4, 1))[1]


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("backend", ["auto", "math"])
@torch.no_grad()
def test_maps_are_the_true_attention(name, backend):
    set_attention_backend(backend)
    model, x = small(name, img_size=(10, 14)).double(), torch.randn(1, 3, 10, 14, dtype=torch.float64)
    maps = {query: attention_maps(model, x, query=query) for query in ("all", "mean", (9, 5))}
    assert len(maps["all"]) == (4 if name in SWINS else 2)
    for block, dense in maps["all"].items():
        weights, prefix = oracle_weights(model, block, x), int(name not in SWINS)
        assert_close(dense[0].flatten(3).flatten(1, 2), weights[:, prefix:, prefix:])
        assert_close(maps["mean"][block], dense.mean(dim=(2, 3)))
        stride = 2 if block.startswith("layers.0") else 4
        assert_close(maps[9, 5][block], dense[:, :, 9 // stride, 5 // stride])
        if prefix:
            assert_close(attention_maps(model, x, query="class")[block][0].flatten(1), weights[:, 0, 1:])


def test_chosen_blocks_and_a_model_left_as_it_was():
    model, x = small(SWINS[0], drop_path_rate=0.5), torch.randn(2, 3, 16, 16)
    expected = attention_maps(model, x)
    chosen = attention_maps(model.train(), x, blocks=[1, -1])
    assert_close(chosen, {name: expected[name] for name in ("layers.0.blocks.1", "layers.1.blocks.1")})
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert all(getattr(module, "fused_attn", True) for module in model.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"blocks": 4}, "blocks 0 to 3"), ({"query": "class"}, "no class token"), ({"query": (16, 0)}, "pixel")],
)
def test_misuse_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        attention_maps(small(SWINS[0]), torch.zeros(1, 3, 16, 16), **options)
    with pytest.raises(ValueError, match="convert this"):
        attention_maps(timm.create_model("test_vit"), torch.zeros(1, 3, 16, 16))
