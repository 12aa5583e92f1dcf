"""Downloaded weights, against transformers' own models and processors on a real photo."""

import json

import pytest
import timm
import torch
import transformers
import yaml
from PIL import Image
from sklearn.datasets import load_sample_image
from support import ROOT
from torch.testing import assert_close

from timm_rope_vit import convert

pytestmark = pytest.mark.ci
SWIN, VIT, DINOV2 = "microsoft/swin-tiny-patch4-window7-224", "google/vit-base-patch16-224", "facebook/dinov2-small"
REGISTERS, AUGREG = "facebook/dinov2-with-registers-small", "vit_small_patch16_224.augreg_in21k_ft_in1k"
PHOTO = Image.fromarray(load_sample_image("flower.jpg")).crop((0, 0, 636, 427))  # both libraries crop it alike


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def pixels(model, repository):
    """The photo from transformers' processor, which our preprocessing must match within two grey levels."""
    expected = transformers.AutoImageProcessor.from_pretrained(repository)(PHOTO, return_tensors="pt").pixel_values
    config = timm.data.resolve_model_data_config(model)
    assert_close(
        timm.data.create_transform(**config)(PHOTO)[None], expected, rtol=0, atol=2.01 / 255 / min(config["std"])
    )
    return expected


def assert_within_a_thousandth(ours, theirs):
    print("largest difference:", (ours - theirs).abs().max().item())
    assert_close(ours, theirs, rtol=0, atol=1e-3)


def inflated_on_a_still_clip(model, images):
    """The model with patches two frames deep, and the images as clips of two frames."""
    return convert(model, patch_size=(2, *model.patch_embed.patch_size)), torch.stack((images, images), dim=2)


def test_microsofts_swin_loads_by_name_and_adapts():
    model = timm.create_model("swin_relbias_tiny.ms_hf_in1k", pretrained=True).eval()
    theirs, x = transformers.AutoModelForImageClassification.from_pretrained(SWIN), pixels(model, SWIN)
    assert_within_a_thousandth(model(x), theirs(x).logits)
    converted = convert(SWIN, rope="mixed")
    assert_within_a_thousandth(converted(x), theirs(x).logits)
    inflated, clip = inflated_on_a_still_clip(model, x)
    assert_within_a_thousandth(inflated(clip), theirs(x).logits)
    assert timm.data.resolve_model_data_config(converted) == timm.data.resolve_model_data_config(model)
    assert converted.pretrained_cfg["license"] == model.pretrained_cfg["license"] == "apache-2.0"

    options = {"pretrained": True, "features_only": True, "in_chans": 1, "img_size": 96}
    maps = timm.create_model("swin_relbias_tiny.ms_hf_in1k", **options).eval()(x[:, :1])
    expected = theirs.swin(x[:, :1].expand(-1, 3, -1, -1)).last_hidden_state
    assert_close(model.norm(maps[-1]).flatten(1, 2), expected, rtol=0, atol=1e-3)


def test_googles_vit_names_the_same_class(cli, tmp_path):
    model, theirs = convert(VIT, rope="mixed"), transformers.AutoModelForImageClassification.from_pretrained(VIT)
    x = pixels(model, VIT)
    assert_within_a_thousandth(model(x), logits := theirs(x).logits)
    inflated, clip = inflated_on_a_still_clip(model, x)
    assert_within_a_thousandth(inflated(clip), logits)
    PHOTO.save(tmp_path / "flower.png")
    code, printed, errors = cli("predict", VIT, tmp_path / "flower.png", "--json")
    assert (code, errors) == (0, "")
    assert json.loads(printed)[0]["classes"][0]["label"] == theirs.config.id2label[int(logits.argmax())]


def test_dinov2_keeps_its_features_unless_rope_starts_at_full_strength():
    theirs = transformers.AutoModel.from_pretrained(DINOV2)
    model = convert(DINOV2, rope="mixed", rel_bias="table")
    windowed = timm.create_model("vit_pyramid_dinov2_small", pretrained=True).eval()
    x = pixels(model, DINOV2)
    for images in (x, torch.nn.functional.interpolate(x, 518)):
        expected = theirs(images).last_hidden_state
        for ours in (model, windowed):
            assert_within_a_thousandth(ours.forward_features(images), expected)
    inflated = convert(DINOV2, patch_size=(2, 14, 14))
    assert_within_a_thousandth(inflated.forward_features(torch.stack((x, x), dim=2)), theirs(x).last_hidden_state)
    with pytest.warns(UserWarning, match="needs fine-tuning"):
        rotated = convert(theirs, rope="axial", exact=False)
    assert rotated.pretrained_cfg["license"] == "apache-2.0"
    similarity = torch.cosine_similarity(rotated.forward_features(x), model.forward_features(x), dim=-1).mean()
    print("cosine similarity with axial RoPE:", similarity.item())
    assert similarity < 0.5


def test_dinov2_with_registers_keeps_its_features():
    model, theirs = convert(REGISTERS, rope="mixed"), transformers.AutoModel.from_pretrained(REGISTERS)
    x = pixels(model, REGISTERS)
    assert_within_a_thousandth(model.forward_features(x), theirs(x).last_hidden_state)


def test_timms_augreg_vit_keeps_its_logits_and_preprocessing():
    model, theirs = convert(AUGREG, rope="mixed"), timm.create_model(AUGREG, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(theirs)
    assert timm.data.resolve_model_data_config(model) == config
    x = timm.data.create_transform(**config)(PHOTO)[None]
    assert_close(model(x), theirs(x), rtol=0, atol=1e-4)

    by_name = timm.create_model("vit_rope_mixed_ape_small.augreg_in21k_ft_in1k", pretrained=True).eval()
    default = timm.create_model(yaml.safe_load((ROOT / "configs/finetune_vit.yaml").read_text())["model"])
    assert timm.data.resolve_model_data_config(by_name) == timm.data.resolve_model_data_config(default) == config
    assert_close(by_name(x), theirs(x), rtol=0, atol=1e-4)
