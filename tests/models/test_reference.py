"""NAVER's checkpoint layouts, against logits that we computed with the authors' code.

A case holds a published file's keys and shapes, and the logits that the original model gave when `weight` filled them.
"""

import json
import math
import zlib

import numpy as np
import pytest
import timm
import torch
from support import ROOT
from torch.testing import assert_close

CASES = ["vit_rope_axial_small", "vit_rope_axial_ape_small", "vit_rope_mixed_small"]
CASES += ["swin_rope_axial_tiny", "swin_rope_mixed_tiny"]


def noise(name, shape):
    """Standard normal values that depend on the name alone. RandomState's stream is frozen."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def weight(key, shape, constants):
    """Values scaled so that attention is sharp enough for a wrong position to change the logits."""
    for suffix, values in constants.items():
        if key.endswith(suffix):
            return torch.tensor(values).expand(shape).clone()
    values = noise(key, shape)
    if key.endswith("weight"):
        return 1 + 0.1 * values if len(shape) == 1 else values / math.sqrt(math.prod(shape[1:]))
    if "gamma" in key:
        return 0.5 + 0.1 * values
    return 0.1 * values if key.endswith("bias") else 0.3 * values


@pytest.mark.ci
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_the_authors_layout_gives_the_authors_logits(name, publish):
    case = json.loads((ROOT / f"tests/frozen/reference/{name}.json").read_text())
    tagged = f"{name}.naver_original_in1k" if name.startswith("vit") else f"{name}.naver_in1k"
    assert timm.get_pretrained_cfg(tagged).hf_hub_id == case["published"]
    publish({"model": {key: weight(key, shape, case.get("constants", {})) for key, shape in case["layout"].items()}})
    for run in case["runs"]:
        model, expected = timm.create_model(tagged, pretrained=True, **run["kwargs"]).eval(), run["logits"]
        logits = model(noise("image", [1, 3, *run["size"]]))[0, : len(expected)]
        assert_close(logits, torch.tensor(expected), rtol=0, atol=2e-4)
