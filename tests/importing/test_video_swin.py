"""torchvision's Video Swin, with torchvision as the oracle."""

from urllib.error import URLError

import pytest
import timm
import torch
from support import gradients, sharpen
from torch.testing import assert_close
from torchvision.models import video
from torchvision.models.swin_transformer import PatchMergingV2

from timm_rope_vit import convert

SHAPE = {"patch_size": [2, 2, 3], "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": [4, 3, 2]}


def source(**kwargs):
    return sharpen(video.SwinTransformer3d(**SHAPE | {"num_classes": 5, "mlp_ratio": 2.5} | kwargs))


@pytest.mark.parametrize(
    "size",
    [(16, 12, 12), (8, 24, 12), (24, 12, 36), (15, 11, 10), (6, 12, 24), (1, 12, 12)],
    ids=["nominal", "one window deep", "larger", "partial patches", "shallower than a window", "one frame"],
)
def test_outputs_and_gradients_match_where_maps_are_whole_windows(size):
    model, x = source(), torch.randn(2, 3, *size, requires_grad=True)
    ours, theirs = convert(model, rope="mixed")(x), model(x)
    assert_close(ours, theirs, rtol=0, atol=2e-5)
    assert_close(gradients(ours, [x]), gradients(theirs, [x]), rtol=0, atol=2e-5)


def test_on_a_map_narrower_than_the_window_we_keep_each_offsets_bias_and_torchvision_does_not():
    one_stage = {"depths": [2], "num_heads": [2]}
    model, fitted = source(**one_stage), source(**one_stage, window_size=[4, 2, 2])
    state = {key: tensor for key, tensor in model.state_dict().items() if not key.endswith("index")}
    for key in [key for key in state if key.endswith("table")]:
        state[key] = state[key].view(7, 5, 3, 2)[:, 1:-1].flatten(0, 2)  # the offsets that two rows can have
    fitted.load_state_dict(state, strict=False)
    x = torch.randn(2, 3, 8, 4, 6)
    assert_close(convert(model)(x), fitted(x), rtol=0, atol=2e-5)
    assert (model(x) - fitted(x)).abs().max() > 1e-2


def test_three_stages_no_head_and_the_rates():
    model = source(depths=[2, 1, 2], num_heads=[1, 2, 2], dropout=0.2, attention_dropout=0.1, stochastic_depth_prob=0.3)
    model.head = torch.nn.Identity()
    converted, x = convert(model), torch.randn(1, 3, 8, 24, 24)
    assert_close(converted(x), model(x), rtol=0, atol=5e-5)
    rates = {key: rate for key, rate in converted._model_args.items() if key.endswith("_rate")}
    assert rates == pytest.approx({"proj_drop_rate": 0.2, "attn_drop_rate": 0.1, "drop_path_rate": 0.3})


def test_what_we_lack_or_cannot_see_is_refused():
    with pytest.raises(ValueError, match="no option for PatchMergingV2"):
        convert(source(downsample_layer=PatchMergingV2))
    model = source()
    model.features[0][1].attn.shift_size = [1, 1, 1]
    with pytest.raises(ValueError, match="differs from the source"):
        convert(model)
    with pytest.raises(ValueError, match="changes what each patch sees"):
        convert(source(), window_size=(2, 3, 2))


def test_its_file_loads_by_our_name(tmp_path):
    model, x = source(), torch.randn(1, 3, 16, 12, 12)
    torch.save(model.state_dict(), tmp_path / "swin3d.pth")
    options = SHAPE | {"mlp_ratio": 2.5, "img_size": (16, 12, 12), "pretrained": True}
    options["pretrained_cfg_overlay"] = {"file": tmp_path / "swin3d.pth", "num_classes": 5}
    assert_close(timm.create_model("swin_relbias_tiny", **options).eval()(x), model(x), rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match="Pass the window that it was trained with"):
        timm.create_model("swin_relbias_tiny", **options | {"window_size": 3})
    with pytest.raises(ValueError, match=r"three axes. Pass patch_size=\(2, 2, 3\)"):
        timm.create_model("swin_relbias_tiny", **options | {"patch_size": 2, "window_size": 3, "img_size": 12})


def test_a_failed_download_says_where_the_file_belongs(cli, monkeypatch, tmp_path):
    def offline(url, weights_only=False, **_):
        assert weights_only
        raise URLError("offline")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", offline)
    code, _, errors = cli("convert", "swin3d_t", tmp_path / "out")
    assert code and "put that file in" in errors and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_command_takes_swin3d_t_by_name(cli, monkeypatch, tmp_path):
    model, weights = sharpen(video.swin3d_t()), video.Swin3D_T_Weights.DEFAULT
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: model.state_dict())
    assert cli("convert", "swin3d_t", tmp_path / "out")[0] == 0
    converted = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    assert converted.patch_embed.img_size == (32, 224, 224)
    assert converted.pretrained_cfg["label_names"] == weights.meta["categories"]
    config, preset = timm.data.resolve_model_data_config(converted), weights.transforms()
    assert [config[key] for key in ("mean", "std")] == [preset.mean, preset.std]
    assert config["crop_pct"] == preset.crop_size[0] / preset.resize_size[0]
    assert config["interpolation"] == preset.interpolation.value
    with torch.no_grad():
        x = torch.randn(1, 3, 2, 224, 224)  # the command itself has compared a clip of 32 frames
        assert_close(converted(x), model(x), rtol=0, atol=2e-4)
