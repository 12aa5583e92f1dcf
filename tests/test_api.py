"""The commands as functions."""

import argparse
import inspect
import itertools
import sys
from dataclasses import fields
from importlib import import_module

import numpy as np
import pytest
import torch
from PIL import Image
from support import photos, python, small

import timm_rope_vit
from timm_rope_vit import embed, evaluate, fit, predict, prepare
from timm_rope_vit.data.readers.options import SourceOptions
from timm_rope_vit.system.devices import uses_bf16


@pytest.fixture
def fitted(tmp_path, monkeypatch, few_patches, capsys):
    monkeypatch.chdir(tmp_path)
    data = prepare(photos(tmp_path / "photos", "plain", per_class=10), "data")
    yield fit(data, "model", model=small("vit_relbias_tiny"))
    assert tuple(capsys.readouterr()) == ("", "")


@pytest.mark.parametrize("name", ["prepare", "fit", "evaluate", "predict", "embed", "push"])
def test_a_function_takes_what_its_command_takes(name):
    import_module(f"timm_rope_vit.cli.{name}").add_arguments(parser := argparse.ArgumentParser(add_help=False))
    parameters = inspect.signature(getattr(timm_rope_vit, name)).parameters
    names = {*parameters, *(field.name for field in fields(SourceOptions) if "options" in parameters)} - {"options"}
    assert {action.dest for action in parser._actions} - {"json"} == names - {"json"}
    positional = [name for name, own in parameters.items() if own.kind == own.POSITIONAL_OR_KEYWORD]
    assert [action.dest for action in parser._actions if not action.option_strings] == positional


def test_the_results_are_typed_and_a_notebook_gets_the_page(fitted):
    result = evaluate("model", "data")
    assert (result.top1, result.images, result.interval) == (100, 6, fitted.evaluation.interval)
    assert result._repr_html_().startswith('<iframe srcdoc="&lt;!doctype html&gt;')


def test_files_pillow_images_and_arrays_give_the_same(fitted):
    image = Image.open("photos/red/0.png")
    images = ["photos/red/0.png", image, np.asarray(image), "gone.png"]
    *results, failure = predict(fitted.model, images)
    assert [(own.image, own.label) for own in results] == [("photos/red/0.png", "red"), (None, "red"), (None, "red")]
    assert "No such file" in failure.error
    first, *others, _ = (own.features for own in embed("model", images))
    assert all(np.allclose(first, other, atol=1e-5) for other in others)
    assert next(predict("model", itertools.repeat(image), batch_size=2)).label == "red"


def test_embed_sees_the_edges_unless_it_is_told_to_crop():
    model = small("vit_relbias_tiny")
    wide = np.zeros((2, 16, 64, 3), np.uint8)
    wide[1, :, :8] = 255
    for crop in (False, True):
        plain, marked = (own.features for own in embed(model, wide, crop=crop))
        assert np.allclose(plain, marked) == crop


def test_bf16_runs_only_the_backbone_and_a_model_works_in_either_precision(fitted):
    dtypes = {}
    for name in ("blocks.0.mlp.fc1", "head"):
        fitted.model.get_submodule(name).register_forward_hook(
            lambda _, x, y, name=name: dtypes.update({name: y.dtype})
        )
    (narrow,) = predict(fitted.model, "photos/red/0.png", precision="bf16")
    assert dtypes == {"blocks.0.mlp.fc1": torch.bfloat16, "head": torch.float32}
    (wide,) = predict(fitted.model, "photos/red/0.png", precision="float32")
    assert set(dtypes.values()) == {torch.float32}
    assert narrow.classes[0] == pytest.approx(wide.classes[0], abs=0.01)
    saved = fit("data", "narrow", model="model", precision="bf16").model
    assert {parameter.dtype for parameter in saved.parameters()} == {torch.float32}
    assert evaluate("narrow", "data", precision="float32").top1 == 100


@pytest.mark.parametrize("is_native", [False, True])
def test_bf16_is_the_default_only_where_it_is_native(monkeypatch, is_native):
    monkeypatch.setattr("timm_rope_vit.system.devices.cpu_has_bf16", lambda: is_native)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation: is_native or including_emulation)
    assert [uses_bf16(torch.device(name), "auto") for name in ("cpu", "cuda", "mps")] == [is_native, is_native, False]


@pytest.mark.parametrize(
    "command",
    [
        "fit a b",
        "evaluate a b",
        "predict a b",
        "embed a b --out c",
        "distil a b c",
        "sweep a --data b --sizes 8",
        "export a b",
    ],
)
def test_every_command_takes_the_gpu(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda check_available: torch.device("cuda:99"))
    assert "--device cuda:99 cannot be used" in cli(*command.split())[2]


@pytest.mark.ci
def test_loading_a_model_imports_none_of_the_tools():
    code = "import sys, timm; before = set(sys.modules); import timm_rope_vit; print(*set(sys.modules) - before)"
    packages = {name.partition(".")[0] for name in python(code).split()} - set(sys.stdlib_module_names)
    assert packages <= {"timm_rope_vit", "timm", "torch", "einops", "safetensors", "huggingface_hub"}
