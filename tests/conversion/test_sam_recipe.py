"""The code of docs/sam.md, as written, against transformers' own SAM."""

import copy
import re

import peft
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from support import ROOT
from torch.testing import assert_close
from transformers_models import small_sam

from timm_rope_vit import convert

pytestmark = pytest.mark.ci
WRAPPER, MASKS, LORA = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sam.md").read_text(), re.DOTALL)
NAME = "facebook/sam-vit-base"


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(WRAPPER, names := {"__name__": "snippets"})
    return names


@torch.no_grad()
def test_real_weights_give_the_same_embedding_and_masks(page):
    Image.fromarray(load_sample_image("flower.jpg")).save("photo.jpg")
    embeddings = []

    def record(module, inputs, output):
        if type(module).__name__ in ("Encoder", "SamVisionEncoder"):
            embeddings.append(output.last_hidden_state)

    with torch.nn.modules.module.register_module_forward_hook(record):
        exec(MASKS, page)
        inputs = page["inputs"]
        logits = transformers.SamModel.from_pretrained(NAME)(**inputs).pred_masks
    (masks,) = page["processor"].post_process_masks(logits, inputs["original_sizes"], inputs["reshaped_input_sizes"])
    ours, theirs = embeddings
    differing = (page["masks"] != masks).sum().item()
    print("largest difference:", (ours - theirs).abs().max().item(), "differing pixels:", differing)
    assert ours.shape == (1, 256, 64, 64)
    assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert 0.01 < masks.float().mean() < 0.5
    assert differing <= 1e-5 * masks.numel()  # a logit at zero may round either way

    with pytest.warns(UserWarning, match="leaves out|do_pad"):
        converted = convert(NAME)
    named = page["sam"].vision_encoder.backbone
    assert_close(converted.state_dict(), named.state_dict(), rtol=0, atol=0)
    assert torch.equal(converted(corner := inputs["pixel_values"][..., :240, :64]), named(corner))
    for key in ("architecture", "input_size", "crop_mode", "crop_pct", "interpolation", "mean", "std", "license"):
        assert converted.pretrained_cfg[key] == pytest.approx(named.pretrained_cfg[key]), key


@pytest.mark.filterwarnings("ignore:No preprocessor_config.json", "ignore:Only a backbone")
def test_lora_learns_what_it_would_in_transformers_encoder_and_reloads(page):
    theirs, target = small_sam(), (torch.rand(2, 1, 1, 20, 20) > 0.5).float()
    inputs = {"pixel_values": torch.randn(2, 3, 20, 20), "input_points": 20 * torch.rand(2, 1, 1, 2)}
    ours = copy.deepcopy(theirs)
    ours.vision_encoder = page["Encoder"](convert(ours))
    untuned = copy.deepcopy(ours)

    @torch.no_grad()  # a model that trains takes another kernel than a frozen one
    def logits(model):
        return model.eval()(**inputs).pred_masks

    def tune(sam, code):
        torch.manual_seed(0)
        exec(code, names := page | {"sam": sam, "batches": [(inputs, target)] * 5})
        return logits(names["tuned"])

    expected = tune(theirs, re.sub(".*set_grad_checkpointing.*", "", LORA))
    assert_close(actual := tune(ours, LORA), expected, rtol=0, atol=1e-5)
    assert (actual - logits(untuned)).abs().max() > 1e-4
    assert_close(logits(peft.PeftModel.from_pretrained(untuned, "sam-lora")), actual, rtol=0, atol=1e-6)
