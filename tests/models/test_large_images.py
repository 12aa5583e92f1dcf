"""Windowed ViTs, SAM's and SwinV2's parts and pyramids can do what the other models can."""

import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from designs import SAM
from support import TINY, VITS, among, gradients, small, small_args
from timm.models._hub import save_for_hf
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

import timm_rope_vit
from timm_rope_vit import attention_maps, register_encoding, set_attention_backend
from timm_rope_vit.layers import registry

DESIGNS = {
    "windows": (TINY[1], {"window_size": (3, 4), "global_attn_indexes": [1], "rel_bias": "table", "reg_tokens": 1}),
    "sam": (TINY[2], SAM | {"window_size": 3, "global_attn_indexes": [1], "rope": "mixed"}),
    "relpos": (TINY[2], {"rel_bias": "mlp", "rel_bias_dim": 8, "post_norm": True}),
    "swinv2": (TINY[4], {"rel_bias": "mlp", "rel_bias_dim": 8, "post_norm": True, "cosine_attn": True}),
    "pyramid": (TINY[0], {"pyramid": True, "features_only": True, "patch_size": 7, "window_size": 3}),
}
CLASSIFIERS = [design for design in DESIGNS if design != "pyramid"]
SIZES = [(16, 16), (5, 6), (37, 21), (104, 101)]


def model_of(design, **options):
    name, arguments = DESIGNS[design]
    return small(name, **arguments | options)


def flat(output):
    return torch.cat([y.flatten(1) for y in output], 1) if isinstance(output, list | tuple) else output


@pytest.mark.parametrize("design", among(DESIGNS, quick=["windows", "sam"]))
def test_any_size_in_eager_mode_torchscript_and_plain_math(design):
    model = model_of(design)
    scripted = torch.jit.script(model)
    for size in SIZES:
        x = torch.randn(2, 3, *size)
        set_attention_backend("math")
        expected = flat(model(x))
        set_attention_backend("auto")
        actual = flat(model(x))
        assert_close(flat(scripted(x)), expected, rtol=1e-4, atol=1e-4)
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        for got, want in zip(
            gradients(actual, model.parameters()), gradients(expected, model.parameters()), strict=True
        ):
            assert_close(got, want, rtol=0, atol=1e-3 * (1 + want.abs().max().item()))


@pytest.mark.parametrize("design", CLASSIFIERS)
def test_fx_autocast_an_empty_batch_and_checkpointing(design):
    model, x = model_of(design), torch.randn(2, 3, 104, 101)
    expected = model(x)
    assert_close(create_feature_extractor(model, {"head.fc" if "swin" in design else "head": "y"})(x)["y"], expected)
    assert model(x[:0]).shape == (0, 5)
    model.set_grad_checkpointing()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(x)
    assert_close(mixed.float(), expected, rtol=0, atol=0.15)
    assert all(gradient.isfinite().all() for gradient in gradients(mixed, model.parameters()))


@pytest.mark.parametrize("design", CLASSIFIERS)
def test_it_reloads_after_resizing_and_pruning(design, tmp_path):
    model, x = model_of(design), torch.randn(1, 3, 24, 40)
    expected = model(x)
    model.set_input_size((24, 40))
    assert_close(model(x), expected)
    for step in ("resized", "pruned"):
        save_for_hf(model, tmp_path / step, safe_serialization=True)
        assert torch.equal(timm.create_model(f"local-dir:{tmp_path / step}", pretrained=True).eval()(x), model(x))
        model.prune_intermediate_layers([0], prune_norm=True)


@pytest.mark.parametrize("design", among(DESIGNS, ci=["windows", "sam"]))
def test_one_compiled_graph(design):
    torch.compiler.reset()
    model, x = model_of(design), torch.randn(2, 3, 104, 101)
    actual, expected = flat(torch.compile(model, backend="aot_eager", fullgraph=True)(x)), flat(model(x))
    for got, want in zip(*((y, *gradients(y, model.parameters())) for y in (actual, expected)), strict=True):
        assert_close(got, want, rtol=0, atol=1e-3 * (1 + want.abs().max().item()))


@pytest.mark.parametrize("design", among(DESIGNS))
def test_one_onnx_file_serves_other_sizes(design, tmp_path):
    model, free = model_of(design), torch.export.Dim.DYNAMIC
    example, shapes = (torch.randn(2, 3, 70, 80),), ({0: free, 2: free, 3: free},)
    torch.onnx.export(model, example, file := tmp_path / "model.onnx", input_names=["x"], dynamic_shapes=shapes)
    session = onnxruntime.InferenceSession(file)
    for size in SIZES:
        x = torch.randn(1, 3, *size)
        actual = flat([torch.from_numpy(y) for y in session.run(None, {"x": x.numpy()})])
        assert_close(actual, flat(model(x)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("design", CLASSIFIERS)
def test_attention_maps_lie_on_the_grid(design):
    maps = attention_maps(model_of(design), torch.randn(1, 3, 28, 32), blocks=0, query=(0, 0))
    ((weights,),) = maps.values()
    window = {"windows": (3, 4), "sam": (3, 3), "relpos": (7, 8), "swinv2": (4, 4)}[design]
    seen = torch.zeros((14, 16) if design == "swinv2" else (7, 8), dtype=torch.bool)
    seen[: window[0], : window[1]] = True
    assert torch.equal(weights.sum(dim=0) > 0, seen)


def test_sams_padding_takes_weight_that_no_patch_gets():
    maps = attention_maps(model_of("sam"), torch.randn(1, 3, 28, 32), blocks=0, query=(27, 31))["blocks.0"]
    assert torch.equal(maps[0].sum(dim=0).nonzero(), torch.tensor([[6, 6], [6, 7]]))
    assert (maps.sum(dim=(2, 3)) < 0.99).all()


@pytest.mark.parametrize("name", VITS)
def test_an_image_that_fits_one_window_is_seen_whole_and_a_larger_one_is_not(name):
    source = small(name, abs_pos=True, rope_coords="rescaled")
    windowed = small(name, abs_pos=True, rope_coords="rescaled", window_size=5)
    windowed.load_state_dict(source.state_dict())
    fits, larger = torch.randn(1, 3, 20, 13), torch.randn(1, 3, 20, 40)
    assert torch.equal(windowed(fits), source(fits))
    assert not torch.allclose(windowed(larger), source(larger), atol=1e-3)


@pytest.mark.parametrize("patch", [14, 16])
def test_a_new_pyramid_is_the_blocks_features_normalised_and_resized(patch):
    arguments = small_args(TINY[1]) | {"patch_size": patch, "depth": 8}
    plain, x = small(TINY[1], **arguments), torch.randn(1, 3, 224, 448)
    overlay = {"state_dict": plain.state_dict(), "num_classes": 5}
    pyramid = timm.create_model(
        TINY[1], pretrained=True, pretrained_cfg_overlay=overlay, pyramid=True, features_only=True, **arguments
    )
    assert (pyramid.feature_info.reduction(), pyramid.feature_info.channels()) == ([4, 8, 16, 32], [32] * 4)
    blocks = plain.forward_intermediates(x, [1, 3, 5, 7], intermediates_only=True)
    for stride, actual, block in zip((4, 8, 16, 32), pyramid(x), blocks, strict=True):
        normed = F.layer_norm(block.movedim(1, -1), [32], eps=1e-6).movedim(-1, 1)
        expected = F.interpolate(normed, (224 // stride, 448 // stride), mode="bilinear", antialias=True)
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert [y.shape[2:] for y in pyramid(x[..., :33, :50])] == [(9, 13), (5, 7), (3, 4), (2, 2)]


def test_some_levels_of_a_pyramid_leave_no_parameter_unused():
    model = model_of("pyramid", depth=4, out_indices=(0, 2))
    assert model.feature_info.reduction() == [4, 16]
    assert len(model.model.blocks) == 3
    assert all(gradient.any() for gradient in gradients(flat(model(torch.randn(1, 3, 32, 32))), model.parameters()))


@pytest.mark.parametrize("name", ["mlp", "decomposed", "alibi"])
def test_a_program_keeps_an_encoding_whose_name_we_took_later(name, monkeypatch):
    monkeypatch.setitem(registry._factories, "rel_bias", dict(registry._factories["rel_bias"]))
    register_encoding("rel_bias", name)(lambda spec: torch.nn.Identity())
    assert isinstance(small(TINY[2], rel_bias=name).blocks[0].attn.rel_bias, torch.nn.Identity)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model_of("sam", class_token=True), "no prefix tokens"),
        (lambda: model_of("windows", global_attn_indexes=[2]), "below depth=2"),
        (lambda: model_of("windows", window_mode="shifted"), "window_mode must be one of"),
        (lambda: model_of("windows", window_size=10_000), "more than 262,144 tokens"),
        (lambda: model_of("pyramid", feature_cls="hook"), "cannot make a pyramid"),
        (lambda: model_of("sam")(torch.zeros(1, 3, 8, 8), torch.ones(4, 4).bool()), "serves neither attn_mask"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_pixel_in_a_dropped_edge_means_the_last_patch():
    model, x = model_of("sam", dynamic_img_pad=False), torch.randn(1, 3, 27, 27)
    assert_close(attention_maps(model, x, query=(5, 26)), attention_maps(model, x, query=(5, 23)))


@pytest.mark.parametrize("size", [(16, 16), (21, 30)])
def test_a_swin_with_sams_term_serves_a_batch(size):
    model, x = small(TINY[5], rel_bias="decomposed"), torch.randn(3, 3, *size)
    assert_close(model(x), torch.cat([model(image[None]) for image in x]))


def test_a_stem_replaced_by_one_for_other_channels_is_used():
    model = small(TINY[0])
    model.patch_embed.proj = torch.nn.Conv2d(5, 32, 4, 4)
    assert model(torch.randn(1, 5, 16, 16)).shape == (1, 5)


def test_resizing_keeps_which_of_sams_tables_train():
    model = model_of("sam")
    bias = model.blocks[1].attn.rel_bias
    bias.columns.requires_grad_(False)
    model.set_input_size(24)
    assert (len(bias.rows), bias.rows.requires_grad, bias.columns.requires_grad) == (11, True, False)


@pytest.mark.parametrize("output_stride", [8, 16, 32])
def test_a_pyramid_is_no_coarser_than_its_output_stride(output_stride, tmp_path):
    options = {"pyramid": True, "features_only": True}
    model, x = small("vit_rope_axial_tiny", output_stride=output_stride, **options), torch.randn(1, 3, 64, 96)
    strides = [min(stride, output_stride) for stride in (4, 8, 16, 32)]
    assert model.feature_info.reduction() == strides
    assert [y.shape[2:] for y in model(x)] == [(64 // stride, 96 // stride) for stride in strides]
    small("vit_rope_axial_tiny", **options).load_state_dict(model.state_dict())
    timm_rope_vit.export(model, tmp_path / "m")
    assert_close(timm.create_model(f"local-dir:{tmp_path}/m", pretrained=True).eval()(x), model(x))


@pytest.mark.parametrize(
    ("name", "reason"), [("swin_relbias_tiny", "no dilated form"), ("vit_rope_axial_tiny", "pass pyramid=True")]
)
def test_other_models_say_why_they_have_no_output_stride(name, reason):
    with pytest.raises(ValueError, match=reason):
        small(name, features_only=True, output_stride=16)


def test_a_swin_with_pyramid_gives_the_same_maps_channels_first(tmp_path):
    model, x = small("swin_rope_mixed_tiny"), torch.randn(1, 3, 24, 40)
    timm_rope_vit.export(model, tmp_path / "last")
    timm_rope_vit.export(timm_rope_vit.convert(model, pyramid=True), tmp_path / "first")
    last, first = (timm.create_model(f"local-dir:{tmp_path}/{n}", True, features_only=True) for n in ("last", "first"))
    assert [y.shape for y in last(x)] == [(1, 12, 20, 16), (1, 6, 10, 32)]
    assert_close(first.eval()(x), [y.movedim(-1, 1) for y in last.eval()(x)])
