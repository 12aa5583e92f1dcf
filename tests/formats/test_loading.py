import re

import pytest
import timm
import torch
from support import SMALL_SWIN, SMALL_VIT, SWINS, TINY, from_state, sharpen, small
from torch.testing import assert_close

from timm_rope_vit.models.own_weights import SOURCES

TIMM_TWINS = {
    "vit_rope_axial_small": "vit_small_patch16_rope_224",
    "vit_rope_mixed_small": "vit_small_patch16_rope_mixed_224",
    "vit_rope_axial_ape_small": "vit_small_patch16_rope_ape_224",
    "vit_rope_mixed_ape_small": "vit_small_patch16_rope_mixed_ape_224",
    "vit_relbias_base": "beit_base_patch16_224",
    "swin_relbias_tiny": "swin_tiny_patch4_window7_224",
}
TIMM_HOSTED = {  # one tag per entrypoint
    name.split(".")[0]: name
    for name in timm.list_models(module="entrypoints", pretrained=True)
    if timm.get_pretrained_cfg(name).hf_hub_id.startswith("timm/") and name not in SOURCES
}.values()


def stated(name):
    """What the twin's file cannot show."""
    if "_rope" not in name:
        return {}
    return {"rope_axes": "xy"} | ({"rope_theta": 100} if "axial" in name else {})


def twin(name, **kwargs):
    shape = SMALL_SWIN if name.startswith("swin") else SMALL_VIT
    return sharpen(timm.create_model(TIMM_TWINS[name], num_classes=5, **shape | kwargs))


@pytest.mark.parametrize("name", TIMM_TWINS)
@pytest.mark.parametrize("size", [(16, 16), (16, 32), (8, 8)])
def test_timms_layouts_give_timms_logits(name, size):
    source, x = twin(name, img_size=size), torch.randn(2, 3, *size)
    assert_close(from_state(name, source.state_dict(), img_size=size, **stated(name))(x), source(x), rtol=0, atol=2e-5)


def test_the_original_swin_layout_loads():
    source, x = twin("swin_relbias_tiny"), torch.randn(2, 3, 16, 16)
    tensors = source.state_dict() | dict(source.named_buffers())
    original = {k.replace("1.downsample", "0.downsample").replace("head.fc", "head"): v for k, v in tensors.items()}
    assert_close(from_state("swin_relbias_tiny", {"model": original})(x), source(x), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", TIMM_TWINS)
def test_published_layouts_adapt_classes_channels_size_and_pooling(name):
    state, grey = twin(name).state_dict(), torch.randn(1, 1, 24, 40)
    expected = from_state(name, state, **stated(name)).forward_features(grey.expand(-1, 3, -1, -1))
    adapted = from_state(name, state, num_classes=7, in_chans=1, img_size=(24, 40), **stated(name))
    assert adapted(grey).shape == (1, 7)
    assert_close(adapted.forward_features(grey), expected, rtol=1e-4, atol=1e-4)
    assert all(grid.tolist() == [4, 4] for key, grid in adapted.state_dict().items() if key.endswith("train_grid"))
    for pool in ("", "max"):
        model = from_state(name, state, global_pool=pool, patch_size=8, **stated(name))
        norm = next(tensor for key, tensor in model.state_dict().items() if re.match("(fc_)?norm.weight", key))
        assert torch.equal(norm, state.get("norm.weight", state.get("fc_norm.weight")))


def test_every_published_checkpoint_points_at_its_source():
    cfgs = {name: timm.get_pretrained_cfg(name) for name in timm.list_models(module="entrypoints", pretrained=True)}
    assert len(cfgs) == 2 * 12 + 6 + 11 + 4 + 10 + 3 + 12 + 3 + 6 + 1 + 4
    sources = {cfg.hf_hub_id for cfg in cfgs.values()}
    assert len(sources) == len(cfgs) - 6 - 1  # the RoPE pyramids share those of other names, as do two of our tags
    assert sources >= {f"timm/{name}" for name in timm.list_models(module="swin_transformer_v2", pretrained=True)}
    expected = {
        "vit_relbias_sam_huge.sa1b": ("facebook/sam-vit-huge", 1.0, "apache-2.0"),
        "vit_pyramid_dinov2_large.lvd142m": ("facebook/dinov2-large", 1.0, "apache-2.0"),
        "vit_rope_axial_small.naver_in1k": ("timm/vit_small_patch16_rope_224.naver_in1k", 0.9, "apache-2.0"),
        "vit_rope_mixed_ape_large.naver_in1k": (
            "timm/vit_large_patch16_rope_mixed_ape_224.naver_in1k",
            0.9,
            "apache-2.0",
        ),
        "vit_rope_axial_ape_base.naver_original_in1k": (
            "naver-ai/rope_axial_ape_deit_base_patch16_LS",
            0.9,
            "apache-2.0",
        ),
        "swin_rope_mixed_base.naver_in1k": ("naver-ai/swin_rope_mixed_base_patch4_window7_224", 0.875, "unknown"),
        "swin_relbias_base.ms_hf_in1k": ("microsoft/swin-base-patch4-window7-224", 1.0, "apache-2.0"),
        "swin_relbias_large.ms_in22k": ("timm/swin_large_patch4_window7_224.ms_in22k", 0.9, "mit"),
        "vit_relbias_large.beitv2_in1k_ft_in1k": ("timm/beitv2_large_patch16_224.in1k_ft_in1k", 0.95, "apache-2.0"),
    }
    assert {name: (cfgs[name].hf_hub_id, cfgs[name].crop_pct, cfgs[name].license) for name in expected} == expected


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
@pytest.mark.parametrize("name", TIMM_HOSTED)
def test_every_timm_hosted_checkpoint_has_the_shapes_of_its_entrypoint(name, publish):
    repo = timm.get_pretrained_cfg(name).hf_hub_id
    publish(timm.create_model(repo.removeprefix("timm/"), device="meta").state_dict())
    model = timm.create_model(name, pretrained=True, device="meta")
    assert model.num_classes == timm.get_pretrained_cfg(repo.removeprefix("timm/")).num_classes


def test_a_model_without_weights_names_those_with():
    with pytest.raises(RuntimeError, match="vit_rope_mixed_base, vit_rope_mixed_large, vit_rope_mixed_small"):
        timm.create_model("vit_rope_mixed_tiny", pretrained=True)


@pytest.mark.parametrize(
    ("name", "trained", "built", "message"),
    [
        ("vit_rope_axial_tiny", {"rope_theta": 10_000}, {}, "trained with rope_theta=10000 and rope_axes='xy'"),
        ("swin_rope_axial_tiny", {"rope_axes": "yx"}, {}, "trained with rope_theta=50 and rope_axes='yx'"),
        ("vit_rope_axial_tiny", {"rope": "mixed"}, {}, "axial or mixed"),
        ("vit_rope_mixed_tiny", {}, {"num_heads": 4}, "num_heads"),
        ("vit_rope_axial_tiny", {"rope_coords": "centered"}, {}, "train_grid"),
    ],
)
def test_other_position_arguments_are_refused(name, trained, built, message):
    state = small(name, **trained).state_dict()
    with pytest.raises((ValueError, RuntimeError), match=message):
        small(name, **built).load_state_dict(state)
    with pytest.raises(ValueError, match=message):
        from_state(name, state, num_classes=3, **built)


def test_a_tag_knows_its_theta(publish):
    source, x = twin("vit_rope_axial_small"), torch.randn(2, 3, 16, 16)
    publish(source.state_dict())
    arguments = SMALL_VIT | {"pretrained": True, "pretrained_cfg_overlay": {"num_classes": 5}}
    assert_close(timm.create_model("vit_rope_axial_small", **arguments).eval()(x), source(x), rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match="trained with rope_theta=100 "):
        timm.create_model("vit_rope_axial_small", rope_theta=10, **arguments)


@pytest.mark.parametrize("name", SWINS)
def test_another_window_is_refused_unless_asked_for(name):
    state = small(name, window_size=(2, 5)).state_dict()
    with pytest.raises(ValueError, match=r"trained with window_size=\(2, 5\)"):
        small(name, window_size=(5, 2)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"trained with window_size=\(2, 5\)"):
        from_state(name, state, window_size=None)


def test_mixed_frequencies_come_from_the_checkpoint():
    model, x = small("vit_rope_mixed_tiny"), torch.randn(1, 3, 16, 16)
    assert torch.equal(from_state("vit_rope_mixed_tiny", model.state_dict(), rope_theta=7, rope_axes="yx")(x), model(x))


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_checkpoint_cast_to_16_bits_loads(name, dtype):
    model, x = small(name, abs_pos=True).to(dtype).float(), torch.randn(1, 3, 16, 16)
    state = {key: tensor.to(dtype) for key, tensor in model.state_dict().items()}
    assert_close(from_state(name, state, abs_pos=True)(x), model(x), rtol=0, atol=0.02 if "mixed" in name else 0)


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("adapt", [{}, {"num_classes": 3}, {"features_only": True}])
def test_a_checkpoint_that_does_not_fit_is_refused_whatever_the_head(name, adapt):
    state = small(name).state_dict()
    with pytest.raises(ValueError, match=r"lacks .*mlp\.fc2\.weight"):
        from_state(name, {k: v for k, v in state.items() if not k.endswith("1.mlp.fc2.weight")}, **adapt)
    with pytest.raises(ValueError, match="has extra pos_embed"):
        from_state(name, small(name, abs_pos=True).state_dict(), **adapt)
    with pytest.raises(ValueError, match="does not fit"):
        from_state(name, timm.create_model("test_resnet").state_dict(), **adapt)
    with pytest.raises(RuntimeError, match="size mismatch"):
        from_state(name, state, mlp_ratio=2, **adapt)


def test_a_vit_trained_without_rope_is_not_taken_for_one():
    plain = timm.create_model("deit3_small_patch16_224", num_classes=5, **SMALL_VIT)
    with pytest.raises(ValueError, match='If not, pass rope="none"'):
        from_state("vit_rope_axial_ape_small", plain.state_dict())


def test_a_truncated_file_is_refused(tmp_path):
    def load():
        overlay = {"file": str(file), "num_classes": 5}
        return timm.create_model(TINY[0], pretrained=True, pretrained_cfg_overlay=overlay, **SMALL_VIT)

    state = small(TINY[0]).state_dict()
    torch.save(state, file := tmp_path / "weights.pth")
    assert_close(load().state_dict(), state)
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(RuntimeError, match="failed reading zip archive"):
        load()
