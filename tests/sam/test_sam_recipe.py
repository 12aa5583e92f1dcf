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

from timm_rope_vit import convert, sam_processor, speed_up_sam

pytestmark = pytest.mark.ci
MASKS, SMALLER, LORA = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sam.md").read_text(), re.DOTALL)
NAME = "facebook/sam-vit-base"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def iou(a, b):
    return (a & b).sum(dim=(-2, -1)) / (a | b).sum(dim=(-2, -1))


@torch.no_grad()
def test_real_weights_give_the_stock_masks_up_to_the_edge_and_at_another_size():
    photo = Image.fromarray(load_sample_image("china.jpg")[:360])
    photo.save("photo.jpg")
    exec(MASKS + SMALLER, page := {"__name__": "snippets"})
    stock, processor = transformers.SamModel.from_pretrained(NAME), transformers.SamProcessor.from_pretrained(NAME)
    inputs = processor(Image.open("photo.jpg"), input_boxes=[[page["box"]]], return_tensors="pt")
    logits = stock(**inputs, multimask_output=False).pred_masks
    (expected,) = processor.post_process_masks(logits, inputs["original_sizes"], inputs["reshaped_input_sizes"])
    assert 0.05 < expected.float().mean() < 0.5 and expected[..., -10:, :].any()  # it reaches the padded edge
    assert iou(page["masks"], expected) > 0.99
    assert iou(page["smaller_masks"], expected) > 0.95

    square = {"height": 512, "width": 512}
    by_hand = transformers.SamProcessor.from_pretrained(NAME, do_pad=False, size={"longest_edge": 512}, pad_size=square)
    assert torch.equal(page["masks_in"](page["box"], by_hand), page["smaller_masks"])


@torch.no_grad()
def test_the_named_encoder_is_transformers_own():
    with pytest.warns(UserWarning, match="leaves out|do_pad"):
        converted = convert(NAME, coords="index")
    named = timm.create_model("vit_relbias_sam_base", pretrained=True)
    assert_close(converted.state_dict(), named.state_dict(), rtol=0, atol=0)
    for key in ("architecture", "input_size", "crop_mode", "crop_pct", "interpolation", "mean", "std", "license"):
        assert converted.pretrained_cfg[key] == pytest.approx(named.pretrained_cfg[key]), key
    # The stock size would be slow, and both encoders stretch their positions alike.
    sam, x = speed_up_sam(transformers.SamModel.from_pretrained(NAME)), torch.randn(1, 3, 224, 224)
    assert_close(named.eval().forward_features(x), sam.get_image_embeddings(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize("crops_n_layers", [0, 1])
def test_the_pipeline_finds_the_masks_that_it_finds_with_padding(crops_n_layers):
    """The photo and its crops lack less than the margin, so skipping the padding changes nothing."""
    photo = Image.fromarray(load_sample_image("flower.jpg")[:, :500]).reduce(8)
    options = {"points_per_crop": 2, "pred_iou_thresh": 0, "stability_score_thresh": 0, "crops_nms_thresh": 1}
    transformers.SamImageProcessor().save_pretrained("stock")
    unpadded = sam_processor("stock", 32).image_processor
    padded = transformers.SamImageProcessor(size={"longest_edge": 32}, pad_size={"height": 32, "width": 32})
    sam = speed_up_sam(small_sam())

    def generate(processor):
        pipeline = transformers.pipeline("mask-generation", sam, image_processor=processor)
        return pipeline(photo, crops_n_layers=crops_n_layers, **options)["masks"]

    masks = generate(unpadded)
    assert {mask.shape for mask in masks} == {photo.size[::-1]}
    assert_close(masks, generate(padded))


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
