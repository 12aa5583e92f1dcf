import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import COMMAND, image_folder, python, run, save_run, small, small_args
from timm.models._hub import save_for_hf

import timm_rope_vit
from timm_rope_vit.cli import main

CLASSES = ["=a", "b b", "ç", "d", "e"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return image_folder(tmp_path / "data", CLASSES) / "validation"


@pytest.fixture
def exported(tmp_path, data, cli):
    def export(name, folder):
        save_run(tmp_path / "run.pth.tar", small(name), name, data.parent, crop_pct=1.0)
        assert cli("export", tmp_path / "run.pth.tar", folder)[0] == 0
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()

    return export


def probabilities(model, file, size):
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, *size)}
    return model(timm.data.create_transform(**config)(Image.open(file))[None])[0].softmax(0)


def test_help_does_not_load_torch():
    code = """
import runpy, sys
sys.modules["torch"] = None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
    assert "predict" in python(code, COMMAND, "--help")
    assert "--push" in python(code, COMMAND, "export", "--help")


@pytest.mark.ci
def test_run_registers_the_models_and_hides_the_checkouts_timm(tmp_path):
    (tmp_path / "timm.py").write_text("raise ImportError")
    (tmp_path / "script.py").write_text("import sys, timm; print(timm.is_model(sys.argv[2]), sys.argv[1])")
    assert run(COMMAND, "run", tmp_path / "script.py", "--help", "vit_relbias_tiny").split() == ["True", "--help"]


@pytest.mark.parametrize(
    ("flags", "has_gpu", "device"),
    [("", False, "cpu"), ("", True, "cuda"), ("--device mps", False, "mps"), ("-c own.yaml", False, "cuda")],
)
def test_timms_scripts_get_the_cpu_only_if_nothing_else_is_there_or_chosen(
    cli, tmp_path, monkeypatch, flags, has_gpu, device
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["timm-rope-vit"])
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    Path("own.yaml").write_text("device: xla")  # train.py would make this its default
    Path("train.py").write_text(
        "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('--device', default='cuda')\n"
        "print(parser.parse_known_args()[0].device)"
    )
    assert cli("run", "train.py", *flags.split())[1] == f"{device}\n"


def test_list_shows_sizes_weights_and_licences(cli):
    rows = [line.split() for line in cli("list", "relbias_tiny")[1].splitlines()]
    assert ["swin_relbias_tiny", "28.3M", "ms_in1k", "mit"] in rows
    assert ["vit_relbias_tiny", "5.7M", "-", "-"] in rows


@pytest.mark.parametrize("native", [False, True])
def test_predict_names_classes_and_goes_on_past_a_bad_file(cli, exported, tmp_path, native):
    model = exported("vit_rope_axial_tiny", "model")
    Image.effect_noise((37, 22), 60).convert("RGB").save("good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:200])
    code, out, err = cli("predict", "model", "cut.png", "gone.png", "good.png", "--json", *["--native"] * native)
    assert code == 1
    assert [line.split(":")[0] for line in err.splitlines()] == ["cut.png", "gone.png"]
    expected = probabilities(model, "good.png", (22, 37) if native else (16, 16)).tolist()
    actual = {entry["label"]: entry["probability"] for entry in json.loads(out)[2]["classes"]}
    assert actual == pytest.approx(dict(zip(model.pretrained_cfg["label_names"], expected, strict=True)), abs=1e-6)
    code, out, _ = cli("predict", "model", "good.png", "--top", 1, *["--native"] * native)
    assert (code, out.splitlines()[1].split("%")[1].strip()) == (0, max(actual, key=actual.get))


@pytest.mark.parametrize(
    ("model", "message"), [("nope", "not a folder"), ("data", "export"), ("vit_relbias_tiny", "No pretrained weights")]
)
def test_a_model_that_cannot_load_is_one_line(cli, data, model, message):
    code, _, err = cli("predict", model, "image.png")
    assert (code, len(err.splitlines()), message in err) == (1, 1, True)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"name": "mine"}', "config.json"),
        ("config.json", "{", "damaged"),
        ("model.safetensors", "x", "damaged"),
    ],
)
def test_a_damaged_or_foreign_folder_is_one_line(cli, exported, tmp_path, file, content, message):
    exported("vit_rope_axial_tiny", "model")
    (tmp_path / "model" / file).write_text(content)
    code, _, err = cli("predict", "model", "image.png")
    assert (code, len(err.splitlines()), message in err) == (1, 1, True)


def test_a_model_of_timms_that_has_one_size_is_sent_to_convert(cli, data):
    save_for_hf(timm.create_model("test_vit", num_classes=5, dynamic_img_size=False), "plain", safe_serialization=True)
    for command in (["predict", "plain", data, "--native"], ["sweep", "plain", "--data", data, "--sizes", 16]):
        code, _, err = cli(*command)
        assert (code, "cannot run at 16 x 16" in err, "timm-rope-vit convert" in err) == (1, True, True)


def test_the_image_commands_refuse_a_three_axis_model(cli, data):
    name, image = "vit_rope_axial_tiny", data / "d/0.png"
    model = small(name, patch_size=(2, 4, 4))
    save_for_hf(model, "clips", safe_serialization=True)
    checkpoint = save_run(Path("run"), model, name, data, model_kwargs=small_args(name) | {"patch_size": (2, 4, 4)})
    for command in (
        ["predict", "clips", image],
        ["attention", "clips", image],
        ["sweep", "clips", "--data", data, "--sizes", 16],
        ["export", checkpoint, "out"],
    ):
        code, out, err = cli(*command)
        assert (code, out, len(err.splitlines()), "takes clips or volumes" in err) == (1, "", 1, True)
    assert not Path("out").exists()


def test_predict_takes_a_folder_and_a_device(cli, exported, data):
    exported("vit_rope_axial_tiny", "model")
    Image.open(data / "d/0.png").save(data / "d/0.webp", lossless=True)
    (data / "d/._0.png").write_text("made by macOS")
    code, out, err = cli("predict", "model", data / "d", "--json", "--device", "cpu")
    found = {Path(entry["image"]).name: entry["classes"] for entry in json.loads(out)}
    assert (code, err, list(found)) == (0, "", ["0.png", "0.webp", "1.png", "2.png", "3.png"])
    assert found["0.png"] == found["0.webp"]
    assert "--device cuda:99 cannot be used" in cli("predict", "model", data, "--device", "cuda:99")[2]


@pytest.mark.parametrize(
    ("task", "outputs", "expected"),
    [
        ("multilabel", [0.0, 2.0, 1.0], ["88.1% b", "73.1% c", "50.0% a"]),
        ("regression", [-0.5, 37.0, 2.0], ["-0.5 a", "37 b", "2 c"]),
        (None, [37.0], ["37 a"]),
    ],
)
def test_predict_gives_sigmoids_or_values_by_the_recorded_task(cli, data, task, outputs, expected):
    model = small("vit_rope_axial_tiny", num_classes=len(outputs))
    model.head.load_state_dict({"weight": torch.zeros_like(model.head.weight), "bias": torch.tensor(outputs)})
    timm_rope_vit.export(model, "model", labels=list("abc"[: len(outputs)]), task=task)
    lines = cli("predict", "model", data / "d/0.png")[1].splitlines()[1:]
    assert [" ".join(line.split()) for line in lines] == expected


def test_a_name_outside_the_outputs_encoding_is_escaped(exported, data):
    exported("vit_rope_axial_tiny", "model")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as pipe:
        assert main(["predict", "model", str(data / "d/0.png")]) == 0
    assert rb"\xe7" in pipe.buffer.getvalue()


def test_attention_colours_the_window_that_a_pixel_sees(cli, exported):
    exported("swin_rope_mixed_tiny", "model")  # its first windows are the picture's quarters
    Image.effect_noise((64, 64), 20).save("grey.png")
    assert cli("attention", "model", "grey.png", "--blocks", 0, "--pixel", 10, 50)[0] == 0
    red, green, _ = np.asarray(Image.open("attention.png").convert("RGB"), dtype=int)[:, 360:].transpose(2, 0, 1)
    is_hot = red > green + 10
    top, bottom, left, right = slice(50, 200), slice(230, 380), slice(20, 170), slice(190, 340)
    assert is_hot[top, right].mean() > 0.3
    assert not (is_hot[top, left].any() or is_hot[bottom].any())


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_rope_mixed_tiny"])
def test_attention_draws_a_panel_per_block(cli, exported, data, name):
    exported(name, "model")
    arguments = ("attention", "model", data / "d/0.png", "--blocks", 0, 1, "--pixel", 3, 12)
    assert cli(*arguments)[0] == 0
    assert Image.open("attention.png").width == 3 * 360
    assert "--overwrite" in cli(*arguments)[2]


def test_native_warns_once_far_from_the_trained_size(cli, exported):
    exported("vit_rope_axial_tiny", "model")
    for side in (20, 40, 50):
        Image.new("RGB", (side, side)).save(f"{side}.png")
    assert cli("predict", "model", "20.png", "--native")[2] == ""
    (line,) = cli("predict", "model", "20.png", "40.png", "50.png", "--native")[2].splitlines()
    assert "40 x 40, but the model was trained at 16 x 16" in line
