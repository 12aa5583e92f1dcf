import csv
import json

import pytest
import timm
from PIL import Image
from support import COMMAND, image_folder, python, run, save_run, small

from timm_rope_vit.inference.sweep import labelled_files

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


def test_run_registers_the_models_and_hides_the_checkouts_timm(tmp_path):
    (tmp_path / "timm.py").write_text("raise ImportError")
    (tmp_path / "script.py").write_text("import sys, timm; print(timm.is_model(sys.argv[2]), sys.argv[1])")
    assert run(COMMAND, "run", tmp_path / "script.py", "--help", "vit_relbias_tiny").split() == ["True", "--help"]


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
        ("config.json", '{"model_type": "vit"}', "not timm's"),
        ("config.json", "{", "damaged"),
        ("model.safetensors", "x", "damaged"),
    ],
)
def test_a_damaged_or_foreign_folder_is_one_line(cli, exported, tmp_path, file, content, message):
    exported("vit_rope_axial_tiny", "model")
    (tmp_path / "model" / file).write_text(content)
    code, _, err = cli("predict", "model", "image.png")
    assert (code, len(err.splitlines()), message in err) == (1, 1, True)


def test_sweep_compares_rules_and_matches_a_plain_loop(cli, exported, data, tmp_path):
    vit = exported("vit_rope_mixed_tiny", "=vit")
    exported("swin_relbias_tiny", "swin")
    rules = ("--coords", "index", "rescaled", "--windows", "fixed", "scaled")
    arguments = ("sweep", "=vit", "swin", "--data", data, "--sizes", 16, "24x40", *rules)
    assert cli(*arguments)[0] == 0
    rows = list(csv.DictReader((tmp_path / "sweep/sweep.csv").read_text().splitlines()))
    assert [(row["model"], row["coords"] or row["windows"]) for row in rows[::2]] == [
        ("'=vit", "index"),
        ("'=vit", "rescaled"),
        ("swin", "fixed"),
        ("swin", "scaled"),
    ]
    scaled = timm.create_model("local-dir:swin", pretrained=True, window_size=(6, 10)).eval()
    for row, model in ((rows[1], vit), (rows[7], scaled)):
        names = model.pretrained_cfg["label_names"]
        hits = [names[probabilities(model, file, (24, 40)).argmax()] == file.parent.name for file in data.glob("*/*")]
        assert float(row["top1"]) == pytest.approx(100 * sum(hits) / 20)
    assert "| 16 | 24x40 |" in (tmp_path / "sweep/sweep.md").read_text()
    assert Image.open(tmp_path / "sweep/sweep.png").width > 500
    assert "--overwrite" in cli(*arguments)[2]


def test_sweep_matches_folders_to_outputs_by_name(exported, data):
    model = exported("vit_rope_mixed_tiny", "model")
    (data / "b b").rename(data.parent / "aside")
    names = model.pretrained_cfg["label_names"]
    assert {(file.split("/")[-2], names[index]) for file, index in labelled_files(data, model, None)} == {
        (name, name) for name in CLASSES if name != "b b"
    }
    (data / "ç").rename(data / "c\N{COMBINING CEDILLA}")
    assert sum(names[index] == "ç" for _, index in labelled_files(data, model, None)) == 4
    (data / "d").rename(data / "z")
    with pytest.raises(ValueError, match="no class 'z'"):
        labelled_files(data, model, None)


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_rope_mixed_tiny"])
def test_attention_draws_a_panel_per_block(cli, exported, data, name):
    exported(name, "model")
    arguments = ("attention", "model", data / "d/0.png", "--blocks", 0, 1, "--pixel", 3, 12)
    assert cli(*arguments)[0] == 0
    assert Image.open("attention.png").width == 3 * 360
    assert "--overwrite" in cli(*arguments)[2]
