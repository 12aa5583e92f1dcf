import json

import pytest
import timm
import torch
from support import SMALL_VIT, sharpen, small
from torch.testing import assert_close

from timm_rope_vit import convert, export


@pytest.mark.parametrize(
    ("name", "text", "meaning"),
    [
        ("vit_rope_axial_tiny", {"abs_pos": "false", "qk_norm": "True"}, {"abs_pos": False, "qk_norm": True}),
        ("vit_rope_axial_tiny", {"norm_eps": "1e-2", "rope_theta": "10"}, {"norm_eps": 0.01, "rope_theta": 10}),
        ("vit_relbias_tiny", {"init_values": "None", "depth": "1"}, {"init_values": None, "depth": 1}),
        ("swin_relbias_tiny", {"depths": "[1, 2]", "window_size": "(2, 3)"}, {"depths": [1, 2], "window_size": (2, 3)}),
    ],
)
def test_a_value_that_arrives_as_text_gets_its_meaning(name, text, meaning):
    model, expected, x = small(name, **text), small(name, **meaning), torch.randn(1, 3, 16, 20)
    model.load_state_dict(expected.state_dict())
    assert_close(model(x), expected(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"abs_pos": "maybe"}, "abs_pos must be true or false"),
        ({"norm_eps": "1e-5x"}, "norm_eps must be a number"),
        ({"embed_dim": "1.5"}, "embed_dim must be a whole number"),
        ({"depths": "2,2"}, "depths must be a list"),
        ({"window_size": 10_000}, "more than 262,144 tokens"),
    ],
)
def test_other_values_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        small("swin_relbias_tiny", **options)


@pytest.mark.parametrize(
    "argument",
    [
        *({"depth": -1}, {"reg_tokens": -1}, {"patch_drop_rate": 1}, {"drop_path_rate": 1.5}, {"drop_rate": -0.1}),
        *({"depth": 10**6}, {"img_size": 10**6}, {"num_heads": 0}, {"embed_dim": 10**6}, {"num_classes": 10**9}),
        *({"img_size": 30_000}, {"mlp_ratio": float("nan")}),
    ],
    ids=str,
)
def test_a_number_out_of_range_is_refused_by_name(argument):
    with pytest.raises(ValueError, match=f"^{next(iter(argument))} "):
        small("vit_relbias_tiny", **argument)


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "test_vit"])
@pytest.mark.parametrize(
    "change", [{"model_args": {"depth": 10**6}}, {"pretrained_cfg": {"input_size": [3, 10**6, 9]}}]
)
def test_a_strangers_folder_is_refused_at_a_stated_limit(tmp_path, cli, name, change):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "pretrained_cfg": {}} | change))
    assert "must lie between" in cli("predict", tmp_path, "image.png")[2]


@pytest.mark.parametrize(
    "arguments",
    [
        {"rope_temperature": 7.0, "rope_grid_indexing": "ij"},
        {"ref_feat_shape": (3, 2), "num_reg_tokens": 2, "use_abs_pos_emb": True, "no_embed_class": True},
        {"rope_type": "cat", "scale_mlp": True, "use_pre_transformer_norm": True, "rope_grid_offset": 0.0},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_timms_arguments_mean_what_they_do_in_timm_and_survive_saving(arguments, tmp_path):
    theirs = sharpen(timm.create_model("vit_small_patch16_rope_224", num_classes=5, **SMALL_VIT | arguments))
    model, x = small("vit_rope_axial_tiny", **arguments), torch.randn(2, 3, 16, 16)
    weights = {key: value for key, value in convert(theirs).state_dict().items() if ".rope." not in key}
    assert all(".rope." in key for key in model.load_state_dict(weights, strict=False).missing_keys)
    assert_close(model(x), theirs(x), rtol=0, atol=1e-4)
    export(model, tmp_path / "saved")
    assert_close(timm.create_model(f"local-dir:{tmp_path / 'saved'}", pretrained=True).eval()(x), model(x))
    assert_close(convert(model)(x), model(x))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight_init": "jax"}, TypeError, "weight_init='jax'. Weights start as with timm's default"),
        ({"rope_type": "dinov3"}, TypeError, 'rope_coords="centered"'),
        ({"use_fc_norm": True}, TypeError, "Pass fc_norm"),
        ({"rope_temperature": 10, "rope_theta": 20}, ValueError, "Pass one of the two"),
    ],
)
def test_timms_other_arguments_get_our_equivalent(arguments, error, message):
    with pytest.raises(error, match=message):
        small("vit_rope_axial_tiny", **{"weight_init": "skip"} | arguments)


@pytest.mark.parametrize(
    ("name", "indices", "message"),
    [
        ("vit_relbias_dinov2_small", [2, 5, 8, 11], "4 levels of its pyramid.*pass pyramid=False"),
        ("vit_rope_axial_tiny", [12], "12 blocks, 0 to 11"),
        ("swin_relbias_tiny", 5, "4 stages"),
    ],
)
def test_out_indices_beyond_the_maps_are_named(name, indices, message):
    with pytest.raises(ValueError, match=message):
        timm.create_model(name, features_only=True, out_indices=indices, device="meta")
