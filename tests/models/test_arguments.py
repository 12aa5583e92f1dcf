import json

import pytest
import timm
import torch
from support import small
from timm.models._hub import save_for_hf
from torch.testing import assert_close

from timm_rope_vit.hub.folder import model_arguments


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


def test_a_saved_model_reads_its_text_as_it_was_read_when_it_was_saved(tmp_path):
    x = torch.randn(1, 3, 16, 16)
    off, on = small("vit_rope_axial_tiny", abs_pos="false"), small("vit_rope_axial_tiny", abs_pos=True)
    save_for_hf(off, tmp_path / "now", safe_serialization=True)
    save_for_hf(on, tmp_path / "format 1", safe_serialization=True)
    config = json.loads((tmp_path / "format 1/config.json").read_text())
    config["model_args"]["abs_pos"] = "false"  # which was true
    (tmp_path / "format 1/config.json").write_text(json.dumps(config))
    for model, folder in ((off, "now"), (on, "format 1")):
        for _ in range(2):
            reloaded = timm.create_model(f"local-dir:{tmp_path / folder}", pretrained=True).eval()
            assert torch.equal(reloaded(x), model(x))
            assert model_arguments(reloaded)["abs_pos"] == (model is on)
            save_for_hf(reloaded, tmp_path / folder, safe_serialization=True)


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
