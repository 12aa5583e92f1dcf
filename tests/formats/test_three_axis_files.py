"""Three-axis models through `timm.create_model`: saved, and loaded with other arguments."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import from_state, small, small_args
from torch.testing import assert_close

from timm_rope_vit import convert, export

SIZE = (6, 16, 24)
MODELS = {
    "vit_rope_mixed_tiny": {"patch_size": (2, 4, 4), "abs_pos": True, "rel_bias": "table"},
    "swin_relbias_tiny": {"patch_size": (2, 2, 2), "window_size": (2, 4, 3), "rope": "axial", "num_heads": [1, 2]},
}


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    """A model, and a function that loads its export."""
    torch.manual_seed(0)
    model = small(request.param, img_size=SIZE, **MODELS[request.param])
    export(model, folder := tmp_path_factory.mktemp("clips") / "model", labels=list("abcde"))
    return model, lambda **options: timm.create_model(f"local-dir:{folder}", pretrained=True, **options).eval()


def test_it_comes_back_whole(saved):
    model, load = saved
    copy, x = load(), torch.randn(2, 3, 9, 13, 22)
    assert torch.equal(copy(x), model(x))
    assert copy.patch_embed.img_size == SIZE
    assert timm.data.resolve_model_data_config(copy)["input_size"] == (3, 16, 24)  # a frame's
    assert_close(convert(copy, rope="mixed")(x), model(x), rtol=0, atol=2e-5)


def test_features_only_and_another_head(saved):
    model, load = saved
    x = torch.randn(1, 3, *SIZE)
    features = load(features_only=True, out_indices=[0, 1])
    expected = model.forward_intermediates(x, intermediates_only=True)
    is_last = getattr(features, "output_fmt", None) == "NHWC"  # as timm's Swin gives them
    assert_close([y.movedim(-1, 1) if is_last else y for y in features(x)], expected)
    assert [y.shape[1:3] for y in expected] == [(channels, 3) for channels in features.feature_info.channels()]
    other = load(num_classes=2)
    assert other(x).shape == (1, 2)
    assert torch.equal(other.forward_features(x), model.forward_features(x))


def test_other_channels_keep_the_stem(saved, caplog, tmp_path):
    model, load = saved
    x = torch.randn(1, 3, *SIZE)
    grey = load(in_chans=1)
    assert_close(grey(x[:, :1]), model(x[:, :1].expand_as(x)), rtol=0, atol=2e-5)
    assert_close(load(in_chans=6)(torch.cat((x, x), dim=1)), model(x), rtol=0, atol=2e-5)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    export(grey, tmp_path / "grey")
    assert torch.equal(
        timm.create_model(f"local-dir:{tmp_path / 'grey'}", pretrained=True).eval()(x[:, :1]), grey(x[:, :1])
    )


def test_another_img_size_stores_what_the_model_would_resample(saved, tmp_path):
    model, load = saved
    x, resized = torch.randn(1, 3, 10, 24, 12), load()
    resized.set_input_size((10, 24, 12))
    export(resized, tmp_path / "resized")
    again = timm.create_model(f"local-dir:{tmp_path / 'resized'}", pretrained=True).eval()
    for other in (load(img_size=(10, 24, 12)), load(img_size="(10, 24, 12)"), again):
        assert other.patch_embed.img_size == (10, 24, 12)
        assert tuple(other.pretrained_cfg["input_size"]) == (3, 24, 12)
        assert_close(other(x), model(x), rtol=0, atol=2e-5)


def test_a_patch_may_change_its_height_and_width_but_not_its_depth(saved):
    model, load = saved
    _, tall, wide = model.patch_embed.patch_size
    larger, x = load(patch_size=(2, 2 * tall, 2 * wide)), torch.randn(1, 3, 4, 1, 1)  # frames of one colour each
    expected = model.patch_embed(x.expand(-1, -1, -1, tall, wide))
    assert_close(larger.patch_embed(x.expand(-1, -1, -1, 2 * tall, 2 * wide)), expected, rtol=0, atol=1e-3)
    with pytest.raises(ValueError, match="not its depth"):
        load(patch_size=(4, tall, wide))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [SIZE, (10, 24, 12)])
def test_a_checkpoint_loads_at_its_own_size_and_at_another(name, size, tmp_path):
    model, x = small(name, img_size=SIZE, **MODELS[name]), torch.randn(1, 3, *size)
    save_file(model.state_dict(), file := tmp_path / "clips.safetensors")
    options = small_args(name) | MODELS[name] | {"img_size": size}
    assert_close(timm.create_model(name, checkpoint_path=file, **options).eval()(x), model(x), rtol=0, atol=2e-5)


def test_text_arguments_build_and_save(tmp_path):
    model = small("swin_rope_mixed_tiny", patch_size="(2, 2, 2)", window_size="[2, 4, 4]", img_size="[4, 16, 16]")
    assert (model.patch_embed.patch_size, model.window_sizes) == ((2, 2, 2), [(2, 4, 4)] * 2)
    export(model, tmp_path / "model")
    x = torch.randn(1, 3, 4, 16, 16)
    assert torch.equal(timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()(x), model(x))


def test_an_image_models_weights_point_to_convert(publish):
    with pytest.raises(ValueError, match=r"convert\(model, patch_size=\(2, 4, 4\)\)"):
        from_state("vit_rope_mixed_tiny", small("vit_rope_mixed_tiny").state_dict(), patch_size=(2, 4, 4))
    publish(timm.create_model("swin_tiny_patch4_window7_224", embed_dim=8, num_heads=[1] * 4).state_dict())
    with pytest.raises(ValueError, match=r"convert\(model, patch_size=\(2, 4, 4\)\)"):
        timm.create_model("swin_relbias_tiny", pretrained=True, patch_size=(2, 4, 4), embed_dim=8, num_heads=[1] * 4)
