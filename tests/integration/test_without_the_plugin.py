"""A model with real weights classifies real photos, by its card's code, where this package is not installed."""

import json
import re
from pathlib import Path

import pytest
import sklearn.datasets
import torch
from environments import python_with
from support import run

from timm_rope_vit import convert, export

pytestmark = pytest.mark.ci
PHOTOS = sorted(Path(sklearn.datasets.__file__).with_name("images").glob("*.jpg"))
IS_ABSENT = "import importlib.util\nassert not any(map(importlib.util.find_spec, {}))\n"


@pytest.fixture
def source(tmp_path):
    """AugReg's ViT-S, with a rotation that changes its outputs."""
    model = convert("vit_small_patch16_224.augreg_in21k_ft_in1k", rope="mixed")
    for block in model.blocks:
        torch.nn.init.normal_(block.attn.rope.freqs, std=0.01)
    export(model, tmp_path / "source")
    return tmp_path / "source"


def exported(cli, source, format):
    """The folder, its card's code, and what `predict` says of each photo."""
    out = source.with_name("out")
    assert cli("convert", source, out, "--format", format)[0] == 0
    code = re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    results = json.loads(cli("predict", source, *PHOTOS, "--json")[1])
    best = [result["classes"][0] for result in results]
    assert len({guess["label"] for guess in best}) == len(PHOTOS) == 2
    return out, code, best


def test_stock_timm_and_transformers_classify(cli, source, tmp_path):
    out, code, best = exported(cli, source, "timm")
    code = IS_ABSENT.format(["timm_rope_vit"]) + code
    code += """
import json, sys, transformers
from PIL import Image
by_timm = [model(transform(Image.open(file))[None]).softmax(dim=1).max().item() for file in sys.argv[1:]]
by_pipeline = [guesses[0] for guesses in transformers.pipeline("image-classification", model="out")(sys.argv[1:])]
print(json.dumps([by_timm, by_pipeline]))
"""
    python = python_with(tmp_path / "env", "timm", "transformers")
    by_timm, by_pipeline = json.loads(run(python, "-c", code, *PHOTOS, cwd=out.parent))
    assert by_timm == pytest.approx([guess["probability"] for guess in best], abs=1e-3)
    assert [guess["label"] for guess in by_pipeline] == [guess["label"] for guess in best]
    assert [guess["score"] for guess in by_pipeline] == pytest.approx(by_timm, abs=1e-3)


def test_onnxruntime_classifies_without_torch(cli, source, tmp_path):
    out, code, best = exported(cli, source, "onnx")
    python = python_with(tmp_path / "env", "onnxruntime", "pillow")
    for photo, guess in zip(PHOTOS, best, strict=True):
        (out / "photo.jpg").write_bytes(photo.read_bytes())
        printed = run(python, "-c", IS_ABSENT.format(["torch", "timm_rope_vit"]) + code, cwd=out)
        assert printed.strip() == guess["label"]
