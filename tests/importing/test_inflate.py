"""An inflated model gives a still clip the source's own output for the image."""

import pytest
import timm
import torch
import transformers_models
from support import TINY, gradients, sharpen, small
from torch.testing import assert_close

from timm_rope_vit import AxialRope, convert, register_encoding

VIT = {"embed_dim": 48, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": (16, 24)}
SWIN = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "patch_size": 2, "window_size": 4, "img_size": 16}


def still(images, frames):
    return images[:, :, None].repeat(1, 1, frames, 1, 1)


def inflated(model, depth=2, **options):
    return convert(model, patch_size=(depth, *model.patch_embed.patch_size), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in TINY),
        ("vit_rope_axial_tiny", {"abs_pos": True, "rope_coords": "rescaled", "rope_axes": "yx", "reg_tokens": 2}),
        ("vit_rope_axial_tiny", {"rope_coords": "centered", "dynamic_img_pad": False}),
        ("vit_relbias_tiny", {"window_size": 3, "global_attn_indexes": [1]}),
        ("vit_relbias_tiny", {"rel_bias": "alibi", "rope_coords": "rescaled"}),
        ("swin_rope_axial_tiny", {"abs_pos": True, "depths": [2, 1, 2], "num_heads": [1, 2, 2], "global_pool": ""}),
        ("swinv2_relbias_tiny", {"pretrained_window_sizes": [3, 0]}),
    ],
)
def test_one_of_ours_at_any_size(name, options):
    model = small(name, **options)
    converted = inflated(model, 3)
    for size in ((16, 16), (27, 18)):
        x = torch.randn(2, 3, *size)
        assert_close(converted(still(x, 3)).flatten(1), model(x).flatten(1), rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "name",
    [
        "vit_small_patch14_reg4_dinov2",
        "vit_small_patch16_dinov3",
        "beit_base_patch16_224",
        "vit_relpos_small_patch16_224",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_timms(name):
    model = sharpen(timm.create_model(name, **(SWIN if "swin" in name else VIT), num_classes=5))
    x = torch.randn(2, 3, *model.patch_embed.img_size)
    assert_close(inflated(model)(still(x, 2)), model(x), rtol=0, atol=5e-5)


@pytest.mark.parametrize(("case", "patch"), [("dinov2", 4), ("swinv2", 2)])
def test_transformers_live_and_by_the_command(case, patch, cli, tmp_path):
    model, x = transformers_models.build(case), torch.randn(2, 3, 16, 16)
    folder = transformers_models.save(model, tmp_path / "image")
    code, printed, _ = cli("convert", "--patch-size", 2, patch, patch, folder, tmp_path / "video")
    assert code == 0 and "still clip" in printed
    saved = timm.create_model(f"local-dir:{tmp_path / 'video'}", pretrained=True).eval()
    assert saved.pretrained_cfg["label_names"] == transformers_models.LABELS
    for converted in (saved, convert(type(model).from_pretrained(folder), patch_size=(2, patch, patch))):
        assert_close(converted(still(x, 2)), model(x).logits, rtol=0, atol=5e-5)


def test_the_nominal_depth_and_the_window_are_eight_patches_unless_asked():
    model, x = small("swin_relbias_tiny"), torch.randn(1, 3, 16, 16)
    assert inflated(model).patch_embed.img_size == (16, 16, 16)
    assert inflated(model).window_sizes == [(8, 4, 4)] * 2
    shallow = inflated(model, window_size=(2, 4, 4), abs_pos=True)
    assert shallow.window_sizes == [(2, 4, 4)] * 2
    assert_close(shallow(still(x, 2)), model(x), rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_rope_axial_tiny"])
def test_everything_that_could_tell_time_gets_a_gradient(name):
    model = inflated(small(name), 1)
    freqs = [parameter for key, parameter in model.named_parameters() if key.endswith("freqs")]
    assert len(freqs) >= 2
    assert all(gradient[2].all() for gradient in gradients(model(torch.randn(2, 3, 4, 16, 16)), freqs))


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_rope_axial_tiny"])
def test_it_sees_the_order_of_frames_from_the_start(name):
    model, x = inflated(small(name), 1), torch.randn(2, 3, 4, 16, 16)
    assert (model(x) - model(x.flip(2))).abs().max() > 1e-3


def test_another_patch_width_must_be_explicit():
    model = small("vit_relbias_tiny", abs_pos=True)
    with pytest.raises(ValueError, match=r"resamples the source's stem, which \(2, 4, 4\) would keep.*exact=False"):
        convert(model, patch_size=(2, 8, 8))
    with pytest.warns(UserWarning, match="needs fine-tuning"):
        converted = convert(model, patch_size=(2, 8, 8), exact=False)
    model.set_input_size(patch_size=8)
    x = torch.randn(1, 3, 16, 16)
    assert_close(converted(still(x, 2)), model(x), rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    ("name", "options", "request_", "message"),
    [
        ("vit_rope_axial_tiny", {}, {"rope": "axial"}, "Leave out rope"),
        ("vit_rope_mixed_tiny", {}, {"patch_size": 8}, "set_input_size"),
        ("vit_rope_mixed_tiny", {}, {"patch_size": (0, 4, 4)}, "patch_size must be"),
        ("vit_rope_mixed_tiny", {}, {"window_size": (8, 2, 2)}, "changes what each patch sees"),
        ("vit_rope_mixed_tiny", {"patch_size": (1, 4, 4)}, {}, "inflates an image model"),
        ("vit_rope_mixed_tiny", {"pyramid": True}, {}, "pyramid"),
        ("vit_relbias_sam_base", {"global_attn_indexes": [1], "window_size": 2}, {}, "Run it on each frame"),
    ],
)
def test_refusals_name_a_remedy(name, options, request_, message):
    with pytest.raises(ValueError, match=message):
        convert(small(name, **options), **{"patch_size": (2, 4, 4)} | request_)


def test_a_registered_encoding_and_a_hook_are_refused():
    register_encoding("rope", "flat")(lambda spec: AxialRope(spec.head_dim))
    with pytest.raises(ValueError, match="'flat' is a registered encoding"):
        inflated(small("vit_rope_axial_tiny", rope="flat"))
    hooked = small("vit_rope_axial_tiny")
    hooked.blocks[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(ValueError, match="differs from the source"):
        inflated(hooked)
