"""The code of docs/sam.md, as written, against transformers' own SAM."""

import copy
import re

import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from support import ROOT
from torch.testing import assert_close
from transformers_models import small_sam

from timm_rope_vit import convert, speed_up_sam

pytestmark = pytest.mark.ci
MASKS, SHAPES, LORA = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sam.md").read_text(), re.DOTALL)
NAME = "facebook/sam-vit-base"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def iou(a, b):
    return (a & b).sum(dim=(-2, -1)) / (a | b).sum(dim=(-2, -1))


@torch.no_grad()
def test_real_weights_give_the_same_masks_and_put_them_in_the_same_place_at_other_shapes():
    Image.fromarray(load_sample_image("flower.jpg")).save("photo.jpg")
    exec(MASKS + SHAPES, page := {"__name__": "snippets"})
    page["sam"] = transformers.SamModel.from_pretrained(NAME)
    expected = page["masks_at"]([320, 210], transformers.SamProcessor.from_pretrained(NAME))
    assert 0.01 < expected.float().mean() < 0.5
    assert (page["masks"] != expected).sum() <= 1e-5 * expected.numel()  # a logit at zero may round either way
    flower = expected.sum(dim=(2, 3)).argmax()
    assert iou(page["unpadded_masks"], expected)[0, flower] > 0.95
    assert iou(page["smaller_masks"], expected)[0, flower] > 0.9


@torch.no_grad()
def test_the_named_encoder_is_transformers_own():
    with pytest.warns(UserWarning, match="leaves out|do_pad"):
        converted = convert(NAME, coords="index")
    named = timm.create_model("vit_relbias_sam_base", pretrained=True)
    assert_close(converted.state_dict(), named.state_dict(), rtol=0, atol=0)
    for key in ("architecture", "input_size", "crop_mode", "crop_pct", "interpolation", "mean", "std", "license"):
        assert converted.pretrained_cfg[key] == pytest.approx(named.pretrained_cfg[key]), key
    sam, strip = speed_up_sam(transformers.SamModel.from_pretrained(NAME)), torch.randn(1, 3, 48, 1024)
    assert_close(converted.forward_features(strip), sam.get_image_embeddings(strip), rtol=0, atol=1e-3)


@pytest.mark.parametrize("do_pad", [True, False])
def test_the_pipeline_finds_masks(do_pad):
    photo, size = Image.fromarray(load_sample_image("flower.jpg")).reduce(8), {"height": 20, "width": 20}
    options = {"points_per_crop": 2, "pred_iou_thresh": 0, "stability_score_thresh": 0}

    def generate(sam, do_pad):
        processor = transformers.SamImageProcessor(size={"longest_edge": 20}, pad_size=size, do_pad=do_pad)
        return transformers.pipeline("mask-generation", sam, image_processor=processor)(photo, **options)["masks"]

    theirs = small_sam()
    masks = generate(speed_up_sam(copy.deepcopy(theirs)), do_pad)
    assert {mask.shape for mask in masks} == {photo.size[::-1]}
    if do_pad:
        assert_close(masks, generate(theirs, do_pad))


def test_lora_learns_what_it_would_in_stock_sam_and_loads_there():
    theirs, target = small_sam(), (torch.rand(2, 1, 1, 20, 20) > 0.5).float()
    inputs = {"pixel_values": torch.randn(2, 3, 20, 20), "input_points": 20 * torch.rand(2, 1, 1, 2)}
    ours, untuned = speed_up_sam(copy.deepcopy(theirs)), theirs(**inputs).pred_masks

    def tune(sam):
        torch.manual_seed(0)
        exec(LORA, {"torch": torch, "sam": sam, "batches": [(inputs, target)] * 5})
        return transformers.SamModel.from_pretrained("tuned-sam")(**inputs).pred_masks

    assert_close(actual := tune(ours), tune(theirs), rtol=0, atol=1e-4)
    assert (actual - untuned).abs().max() > 1e-3
