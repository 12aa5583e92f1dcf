"""Every model runs without `ops/fast`, and a plain image crosses few files."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from designs import DESIGNS, SIZES, images_of, model_of, padded
from support import gradients, small
from torch.testing import assert_close

import timm_rope_vit
from timm_rope_vit import set_attention_backend

PACKAGE = Path(timm_rope_vit.__file__).parent
SOURCES = {file.relative_to(PACKAGE).as_posix(): file.read_text() for file in PACKAGE.rglob("*.py")}
DOORS = {"ops/dispatch.py": "fast_attention", "ops/gather.py": "permute_rows"}


def block_fast_paths(monkeypatch):
    for file, name in DOORS.items():
        monkeypatch.delattr(f"timm_rope_vit.{file.removesuffix('.py').replace('/', '.')}.{name}")


def test_the_fast_paths_have_no_other_door():
    imported = [
        (file, name.name)
        for file, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
        if "fast" in [*(node.module or "").split("."), name.name]
    ]
    assert sorted(imported) == sorted(DOORS.items())


@pytest.mark.parametrize("design", DESIGNS)
def test_the_formula_alone_gives_what_the_fast_paths_give(design, monkeypatch):
    def results():
        logits = model(x, image_sizes=sizes)
        return logits, gradients(logits, [parameter for name, parameter in model.named_parameters() if "attn." in name])

    model, (x, sizes) = model_of(design), padded(images_of(SIZES[:2]))
    expected = results()
    block_fast_paths(monkeypatch)
    with pytest.raises(NameError):
        results()
    with monkeypatch.context() as patch:  # as a script or an exported graph runs it: in tiles, and on SDPA
        patch.setattr("timm_rope_vit.ops.backend.current_mode", lambda inputs: "script")
        assert_close(results(), expected, rtol=1e-3, atol=1e-4)
    set_attention_backend("math")
    assert_close(results(), expected, rtol=1e-3, atol=1e-4)


def test_a_plain_image_crosses_few_files_on_the_math_back_end():
    model, x, files = small("vit_rope_mixed_tiny"), torch.randn(1, 3, 16, 16), set()
    set_attention_backend("math")
    sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
    try:
        model(x)
    finally:
        sys.setprofile(None)
    assert 0 < sum(file.is_relative_to(PACKAGE) for file in files) <= 12


def test_few_lines_ask_about_torchscript():
    assert 0 < sum(source.count("is_scripting()") for source in SOURCES.values()) <= 10
