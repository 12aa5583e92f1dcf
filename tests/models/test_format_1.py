"""Models of all six families, with unusual options, that the first release saved together with its outputs."""

import json

import pytest
import timm
import torch
from support import ROOT, TINY, gradients
from torch.testing import assert_close

from timm_rope_vit import set_attention_backend


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("backend", ["auto", "math"])
def test_the_logits_and_gradients_are_the_same(name, backend):
    set_attention_backend(backend)
    folder = ROOT / "tests/frozen/format1" / name
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    saved = {key: torch.tensor(values) for key, values in json.loads((folder / "outputs.json").read_text()).items()}
    for height, width in [(5, 6), (19, 26), (101, 107)]:
        logits = model(torch.arange(2.0 * 3 * height * width).sin().view(2, 3, height, width))
        norms = torch.stack([gradient.norm() for gradient in gradients(logits, parameters)])
        assert_close(logits, saved[f"logits {height}x{width}"], rtol=0, atol=1e-5)
        assert_close(norms, saved[f"gradient norms {height}x{width}"], rtol=1e-4, atol=1e-5)
