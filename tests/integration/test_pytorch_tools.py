"""Tools that look into a model, or replay it, get the same function."""

from functools import partial

import pytest
import timm
import torch
from monai.data import MetaTensor
from support import SMALL_SWIN, SMALL_VIT, TINY, VITS, gradients, sharpen, small
from timm.optim import Adahessian
from timm.utils import AttentionExtract
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torchvision.models.feature_extraction import create_feature_extractor

from timm_rope_vit import convert, set_attention_backend


def first(model, suffix):
    return next((name, module) for name, module in model.named_modules() if name.endswith(suffix))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("name", TINY)
def test_adahessian_takes_the_step_that_it_takes_on_the_formula(name):
    def after_a_step(backend):
        torch.manual_seed(0)
        set_attention_backend(backend)
        model = small(name).double()
        optimizer = Adahessian(model.parameters(), lr=0.01)
        model(torch.randn(2, 3, 12, 20, dtype=torch.float64)).sin().sum().backward(create_graph=True)
        optimizer.step()
        return [optimizer.state[parameter]["exp_hessian_diag_sq"] for parameter in model.parameters()]

    assert_close(after_a_step("auto"), after_a_step("math"))


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("saved", ["products", "everything"])
def test_selective_checkpointing(name, saved):
    def policy(ctx, op, *args, **kwargs):
        is_product = op in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
        return CheckpointPolicy.MUST_SAVE if is_product or saved == "everything" else CheckpointPolicy.PREFER_RECOMPUTE

    model, x = small(name).train(), torch.randn(1, 3, 104, 100)
    context = partial(create_selective_checkpoint_contexts, policy)
    actual = checkpoint(model, x, use_reentrant=False, context_fn=context)
    assert_close(gradients(actual, model.parameters()), gradients(model(x), model.parameters()))


@pytest.mark.parametrize("method", ["fx", "hook"])
@pytest.mark.parametrize("switch", ["math", "set_fused_attn"])
@pytest.mark.parametrize(
    "theirs", ["vit_small_patch16_rope_mixed_224", "beit_base_patch16_224", "swin_tiny_patch4_window7_224"]
)
def test_attention_extract_sees_what_it_sees_in_timm(theirs, switch, method, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("timm.layers.config._USE_FUSED_ATTN", 0)  # what set_fused_attn(False) does, for this block only
        source = sharpen(timm.create_model(theirs, **SMALL_SWIN if "swin" in theirs else SMALL_VIT))
        model = convert(source)
    if switch == "math":
        model = convert(source)
        set_attention_backend("math")
    x = torch.randn(2, 3, 16, 16)
    expected, actual = AttentionExtract(source, method="hook")(x), AttentionExtract(model, method=method)(x)
    assert [key.replace("softmax", "attn_drop") for key in actual] == list(expected)
    assert_close(list(actual.values()), list(expected.values()))


@pytest.mark.parametrize("name", TINY)
def test_torchvisions_feature_extractor_reaches_qkv_at_any_size(name):
    options = {"global_pool": "map", "reg_tokens": 1, "patch_drop_rate": 0.3} if name in VITS else {}
    model, seen = small(name, abs_pos=True, qk_norm=True, drop_path_rate=0.1, rope_coords="rescaled", **options), []
    node, qkv = first(model, "attn.qkv")
    extractor = create_feature_extractor(model, {node: "qkv", "head" if name in VITS else "head.fc": "logits"})
    for x in (torch.randn(2, 3, 16, 16), torch.randn(1, 3, 21, 37)):
        with qkv.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            logits = model(x)
        assert_close(extractor(x), {"qkv": seen[-1], "logits": logits})


@pytest.mark.parametrize("name", ["vit_rope_mixed_tiny", "swin_rope_axial_tiny"])
@pytest.mark.parametrize("where", ["patch_embed.proj", "attn.qkv", "attn.rope", "mlp.fc1", "mlp.act"])
@torch.no_grad()
def test_a_hook_sees_one_call_whose_output_nothing_overwrites(name, where):
    model, seen = small(name), []
    layer = first(model, where)[1]
    layer.register_forward_hook(lambda module, inputs, output: seen.append((inputs, output)))
    model(torch.randn(5, 3, 18, 22))
    ((inputs, output),) = seen
    assert torch.equal(layer.forward(*inputs), output)


@pytest.mark.parametrize("theirs", ["vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2"])
@pytest.mark.parametrize("kind", ["boolean", "additive", "keys"])
def test_attn_mask_means_what_it_does_in_timm(theirs, kind):
    source = sharpen(timm.create_model(theirs, num_classes=5, **SMALL_VIT))
    model, x, tokens = convert(source), torch.randn(2, 3, 16, 16), source.num_prefix_tokens + 16
    mask = {
        "boolean": (torch.rand(tokens, tokens) > 0.5) | torch.eye(tokens).bool(),
        "additive": torch.randn(2, 2, tokens, tokens),
        "keys": torch.arange(tokens) < torch.tensor([9, 14])[:, None, None, None],
    }[kind]
    assert not torch.allclose(model(x, mask), model(x))
    for method in ("forward", "forward_features", "forward_intermediates"):
        assert_close(getattr(model, method)(x, attn_mask=mask), getattr(source, method)(x, attn_mask=mask))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in TINY), (TINY[2], {"window_size": 3})])
def test_a_trace_with_gradients_passes_its_own_check(name, options):
    model, other = small(name, **options), torch.randn(3, 3, 21, 30)
    assert_close(torch.jit.trace(model, torch.randn(2, 3, 16, 16))(other), model(other), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", TINY)
def test_a_tensor_subclass_trains(name):
    model, x = small(name), torch.randn(2, 3, 104, 100)
    actual, expected = model(MetaTensor(x)), model(x)
    assert_close(
        (actual.as_tensor(), *gradients(actual, model.parameters())),
        (expected, *gradients(expected, model.parameters())),
        rtol=1e-3,
        atol=1e-4,
        allow_subclasses=True,
    )
