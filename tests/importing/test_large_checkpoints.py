"""SAM, SwinV2 and RelPos checkpoints, and converting into windows, with timm and transformers as the oracles."""

import pytest
import timm
import torch
import transformers
from support import SMALL_VIT, from_state, gradients, sharpen, small
from timm.models._hub import save_for_hf
from torch.testing import assert_close
from transformers_models import SAM as THEIR_SAM
from transformers_models import build, save, small_sam

from timm_rope_vit import convert
from timm_rope_vit.importing.sources import load_model

VIT = SMALL_VIT | {"img_size": (16, 24)}
SAM = SMALL_VIT | {"img_size": 20, "window_size": 3, "global_attn_indexes": [1], "neck_chans": 8}
NARROW = {"embed_dim": 8, "depths": (2, 2, 2, 2), "num_heads": (1, 2, 2, 4)}
SWIN = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "patch_size": 2, "window_size": 8, "img_size": (32, 8)}
SOURCES = {
    "sam": ("samvit_base_patch16", SAM),
    "sam-options": ("samvit_base_patch16", SAM | {"use_abs_pos": False, "init_values": 0.1, "qk_norm": True}),
    "sam-global": ("samvit_base_patch16", SAM | {"window_size": 0, "use_rel_pos": False, "global_pool": "max"}),
    "swinv2": ("swinv2_tiny_window8_256", SWIN),
    "swinv2-transferred": ("swinv2_base_window12to16_192to256", SWIN | {"qkv_bias": False, "act_layer": "relu"}),
    "relpos": ("vit_relpos_small_patch16_224", VIT),
    "relpos-class": ("vit_relpos_medium_patch16_cls_224", VIT | {"rel_pos_type": "mlp_swin"}),
    "relpos-shared": ("vit_srelpos_small_patch16_224", VIT),
    "relpos-post-norm": ("vit_relpos_small_patch16_rpn_224", VIT),
    "relpos-table": ("vit_relpos_small_patch16_224", VIT | {"rel_pos_type": "bias"}),
    "relpos-table-class": ("vit_relpos_base_patch16_clsgap_224", VIT | {"rel_pos_type": "bias"}),
}
encoder_only = pytest.mark.filterwarnings("ignore:No preprocessor_config.json", "ignore:Only a backbone")


def source(case, **changes):
    name, arguments = SOURCES[case]
    return sharpen(timm.create_model(name, num_classes=5, **arguments | changes))


def reloaded(model, folder):
    save_for_hf(model, folder, safe_serialization=True)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def assert_same(ours, theirs):
    assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", SOURCES)
def test_timms_models_keep_their_function_and_take_rope(case, tmp_path):
    theirs = source(case)
    x = torch.randn(2, 3, *theirs.patch_embed.img_size)
    for model in (convert(theirs), rotated := convert(theirs, rope="mixed"), reloaded(rotated, tmp_path)):
        assert_same(model(x), theirs(x))
        assert_same(model.forward_features(x), theirs.forward_features(x))
    freqs = [parameter for key, parameter in rotated.named_parameters() if key.endswith("freqs")]
    assert all(gradient.any() for gradient in gradients(rotated(x), freqs))


@torch.no_grad()
def test_swinv2s_largest_logits_leak_through_the_mask_as_timms_do():
    theirs, x = source("swinv2", window_size=2, img_size=16).double(), torch.randn(8, 3, 16, 16).double()
    for key, parameter in theirs.named_parameters():
        if key.endswith("logit_scale"):
            parameter.fill_(5)
    assert_same(convert(theirs).forward_features(x), theirs.forward_features(x))


def test_timms_sam_is_matched_at_other_sizes():
    theirs = source("sam")
    for x in (torch.randn(1, 3, 36, 12), torch.randn(1, 3, 8, 8)):
        assert_same(convert(theirs).forward_features(x), theirs.forward_features(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_rope": True, "use_rel_pos": False}, "use_rope"),
        ({"neck_chans": 0}, "without a neck"),
        ({"head_hidden_size": 8}, "head_hidden_size"),
    ],
)
def test_a_sam_that_we_cannot_build_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        convert(source("sam", **changes))


@encoder_only
def test_transformers_sam_converts_whole_or_alone_saved_or_live(tmp_path):
    whole, x = small_sam(), torch.randn(2, 3, 20, 20)
    alone = sharpen(transformers.SamVisionModel(transformers.SamVisionConfig(**THEIR_SAM)))
    for name, theirs in {"whole": whole, "alone": alone}.items():
        theirs.save_pretrained(tmp_path / name)
        for origin in (theirs, tmp_path / name):
            assert_same(convert(origin, rope="mixed").forward_features(x), theirs.vision_encoder(x).last_hidden_state)
    assert convert(whole.vision_encoder).pretrained_cfg["architecture"] == "vit_relbias_sam_base"


def test_sams_files_load_in_timms_metas_and_transformers_layouts():
    theirs, x = source("sam"), torch.randn(1, 3, 20, 20)
    stated = SAM | {"norm_eps": 1e-5}
    metas = {f"image_encoder.{k.replace('mlp.fc', 'mlp.lin')}": v for k, v in theirs.state_dict().items()}
    for state in (theirs.state_dict(), metas | {"mask_decoder.iou_token.weight": torch.zeros(1, 8)}):
        assert_same(from_state("vit_relbias_sam_base", state, **stated)(x), theirs(x))
    with pytest.warns(UserWarning, match="does not record its norm_eps"):
        from_state("vit_relbias_sam_base", metas, **SAM)

    whole = small_sam()
    stated |= {"num_classes": 0, "mlp_ratio": 1.5, "norm_eps": THEIR_SAM["layer_norm_eps"], "act_layer": "relu"}
    ours = from_state("vit_relbias_sam_base", whole.state_dict(), **stated)
    assert_same(ours.forward_features(x), whole.get_image_embeddings(x))


@pytest.mark.parametrize("tag", [name.split(".")[1] for name in timm.list_pretrained("swinv2_relbias_base.*")])
@torch.no_grad()
def test_a_swinv2_tag_brings_its_windows_and_a_save_keeps_them(tag, publish, tmp_path):
    name = f"swinv2_relbias_base.{tag}"
    theirs = sharpen(timm.create_model(timm.get_pretrained_cfg(name).hf_hub_id.removeprefix("timm/"), **NARROW))
    publish(theirs.state_dict())
    ours, x = timm.create_model(name, pretrained=True, **NARROW).eval(), torch.randn(1, 3, *theirs.patch_embed.img_size)
    assert_same(logits := ours(x), theirs(x))
    ours.pretrained_cfg["tag"] = None  # the saved arguments must suffice
    assert torch.equal(reloaded(ours, tmp_path)(x), logits)


def test_a_swinv2_takes_another_window_as_timms_does(publish):
    theirs, x = source("swinv2", window_size=4, img_size=32), torch.randn(1, 3, 32, 32)
    publish(theirs.state_dict())
    overlay = {"pretrained_cfg_overlay": {"num_classes": 5}}
    ours = timm.create_model("swinv2_relbias_tiny", pretrained=True, **SWIN | {"window_size": 4}, **overlay)
    assert_same(ours.eval()(x), theirs(x))
    wide = source("swinv2", img_size=32)
    wide.load_state_dict(theirs.state_dict())
    with pytest.warns(UserWarning, match="window_size=4 changes what each patch sees"):
        assert_same(convert(wide, window_size=4, exact=False)(x), theirs(x))


def test_the_dinov2_pyramid_is_transformers_dinov2(publish):
    theirs = build("dinov2-bare", use_swiglu_ffn=False, qkv_bias=True, mlp_ratio=4, layer_norm_eps=1e-6)
    publish(theirs.state_dict())
    ours = timm.create_model("vit_pyramid_dinov2_small", pretrained=True, **SMALL_VIT).eval()
    for x in (torch.randn(1, 3, 16, 16), torch.randn(1, 3, 8, 36)):
        assert_same(ours.forward_features(x), theirs(x).last_hidden_state)


def test_the_rope_pyramid_loads_navers_weights(publish):
    theirs = sharpen(timm.create_model("vit_small_patch16_rope_mixed_224", **SMALL_VIT))
    publish(theirs.state_dict())
    ours, x = timm.create_model("vit_pyramid_rope_mixed_small", pretrained=True, **SMALL_VIT), torch.randn(1, 3, 16, 16)
    assert_same(ours.eval()(x), theirs(x))


def test_the_command_adds_windows_and_a_pyramid(cli, tmp_path):
    folder = save(theirs := build("dinov2"), tmp_path / "source")
    flags = ("--window-size", 4, "--global-attn-indexes", 1, "--pyramid")
    assert cli("convert", folder, tmp_path / "out", *flags)[::2] == (0, "")
    ours, fits, larger = load_model(str(tmp_path / "out")), torch.randn(1, 3, 16, 12), torch.randn(1, 3, 64, 64)
    assert ours.is_windowed == [True, False]
    assert_same(ours(fits), theirs(fits).logits)
    assert not torch.allclose(ours(larger), theirs(larger).logits, atol=1e-3)
    assert_same(convert(ours, window_size=0)(larger), theirs(larger).logits)
    maps = load_model(str(tmp_path / "out"), features_only=True)(larger)
    assert [y.shape[-1] for y in maps] == [16, 8, 4, 2]


@pytest.mark.parametrize(
    ("case", "request_", "message"),
    [
        ("relpos", {"window_size": 5}, r"grid of \(4, 6\) patches, window_size=5 changes.*exact=False"),
        ("sam", {"window_size": 5}, "exact=False"),
        ("sam", {"global_attn_indexes": []}, "exact=False"),
        ("swinv2", {"window_size": 2}, "exact=False"),
        ("swinv2", {"global_attn_indexes": [0]}, "Leave out global_attn_indexes"),
        ("relpos", {"global_attn_indexes": [0]}, "Pass window_size too"),
        ("relpos", {"window_size": 6, "global_attn_indexes": [2]}, "below depth=2"),
        ("relpos", {"window_size": -1}, "window_size"),
    ],
)
def test_windows_that_change_the_function_or_mean_nothing_are_refused(case, request_, message):
    with pytest.raises(ValueError, match=message):
        convert(source(case), **request_)


def test_inexact_windows_keep_the_weights():
    whole, x = small("vit_rope_mixed_tiny"), torch.randn(1, 3, 16, 16)
    expected = small("vit_rope_mixed_tiny", window_size=2)
    expected.load_state_dict(whole.state_dict())
    with pytest.warns(UserWarning, match="needs fine-tuning"):
        assert torch.equal(convert(whole, window_size=2, exact=False)(x), expected(x))
    with pytest.warns(UserWarning, match="needs fine-tuning"):
        assert convert(source("sam"), window_size=2, exact=False).blocks[0].attn.rel_bias.rows.shape == (3, 16)
