import csv
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
from huggingface_hub import ModelCard
from PIL import Image
from support import SMALL_VIT, TINY, among, contents, marked_strips, photos, small
from torch.testing import assert_close

from timm_rope_vit import export, predict


@pytest.fixture(autouse=True)
def _beside_a_backbone(_in_a_new_folder):
    export(small("vit_relbias_tiny"), "base", license="mit")


@pytest.fixture
def fit(cli):
    return lambda *flags: cli("fit", "data", "model", "--model", "base", *flags)


@pytest.fixture
def data(tmp_path, cli):
    assert cli("prepare", photos(tmp_path / "photos", "plain", per_class=15), "data")[0] == 0
    return tmp_path / "data"


@pytest.mark.parametrize("kind", ["plain", "rotated", "16 bits", "transparent", "four bands"])
def test_the_fitted_model_labels_the_photos_as_they_were_saved(tmp_path, cli, fit, kind):
    cli("prepare", photos(tmp_path / "photos", kind, per_class=10), "data")
    code, out, err = fit()
    assert (code, err, "top1 of 100.00" in out) == (0, "", True)
    results = json.loads(cli("predict", "model", photos(tmp_path / "new", kind), "--json")[1])
    assert [result["classes"][0]["label"] for result in results] == [Path(r["image"]).parent.name for r in results]


@pytest.mark.parametrize("name", among(TINY, quick=["vit_rope_axial_tiny", "swin_relbias_tiny"]))
def test_only_the_head_changes(data, fit, name):
    export(base := small(name), "base", overwrite=True)
    assert fit()[0] == 0
    fitted = timm.create_model("local-dir:model", pretrained=True).state_dict()
    backbone = {key: tensor for key, tensor in base.state_dict().items() if not key.startswith("head.")}
    assert_close({key: fitted[key] for key in backbone}, backbone, rtol=0, atol=0)


def test_it_sees_the_edges_shows_where_it_looked_and_marks_other_photos(cli, fit):
    model = timm.create_model("vit_rope_axial_tiny", **SMALL_VIT | {"depth": 1, "init_values": 0})
    export(model, "base", overwrite=True)
    marked_strips("photos", 30, seed=0)
    ends = marked_strips("new", 20, seed=1)
    cli("prepare", "photos", "data")
    assert "whole, in up to 16 patches" in fit()[1]
    results = list(predict("model", "new", out="shown", csv="answers"))
    assert [result.label for result in results] == [Path(result.image).parent.name for result in results]
    assert [result.evidence.argmax() for result in results] == [7 * ends[result.image] for result in results]
    assert sum(result.unfamiliar for result in results) <= 1
    shown = np.asarray(Image.open("shown/a/2-evidence.jpg").convert("L"), float)
    assert shown[8:, 48:].mean() != pytest.approx(shown[8:, :16].mean(), abs=3)

    Image.new("RGB", (40, 40), "white").save("=other.png")
    out = cli("predict", "model", "=other.png", "gone.png", "--csv", "answers.csv", "--overwrite")[1]
    first, second = csv.DictReader(Path("answers.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (first["image"], first["unfamiliar"], "unfamiliar" in out) == ("'=other.png", "True", True)
    assert (second["label"], "No such file" in second["error"]) == ("", True)

    fitted = timm.create_model("local-dir:model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(fitted))
    guesses = [fitted(transform(Image.open(file))[None]).argmax() for file in ends]
    assert guesses == [index % 2 for index in range(20)]  # timm's own transform crops nothing either


def test_past_the_patches_that_fit_in_memory_each_photo_is_one_vector(data, fit, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.tasks.classification.fitting._MAX_KEPT_PATCHES", 100)
    monkeypatch.setattr("timm_rope_vit.tasks.classification.fitting._is_clearly_lower", lambda *_: False)
    assert "on 36 images of 3 classes. It sees each photo whole, in up to 16 patches, and pools them" in fit()[1]
    monkeypatch.setattr("timm_rope_vit.tasks.classification.fitting._is_clearly_lower", lambda *_: True)
    assert "on 6 images of 3 classes" in fit("--overwrite")[1]


def test_the_card_holds_no_name_from_the_disk(tmp_path, cli):
    cli("prepare", photos(tmp_path / "dr-who", "plain"), "clinic-jones")
    Path("base").rename("private-base")
    cli("fit", "clinic-jones", "model", "--model", "private-base")
    cli("convert", "model", "copy")
    for file in (*Path("model").glob("[Rc]*"), *Path("copy").glob("[Rc]*")):
        assert not re.search("jones|dr-who|private", file.read_text()), file


def test_the_card_scores_the_test_split_and_its_code_prints_a_label(tmp_path, cli, fit, capsys):
    for split, count in (("train", 10), ("test", 4)):
        photos(tmp_path / "photos" / split, "plain", count)
    (tmp_path / "photos/test/red/0.png").rename("photos/test/blue/wrong.png")
    cli("prepare", "photos", "data")
    fit()
    card = ModelCard.load("model/README.md")
    assert (card.data.eval_results[0].metric_value, card.data.license) == (pytest.approx(1100 / 12, abs=1e-3), "mit")
    words = "12 test images, which chose nothing. The 95% interval is 64.6 to 98.5, and the balanced accuracy"
    assert f"{words} is 93.3." in card.text

    Image.open("photos/test/green/0.png").save("photo.jpg")
    exec("\n".join(re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)), {})
    assert capsys.readouterr().out == "green\n"


def test_planted_errors_lead_the_list_of_labels_to_check(data, fit):
    planted = set()
    for true, wrong in (("red", "blue"), ("green", "red")):
        file = min((data / "train" / true).iterdir())
        file.rename(data / "train" / wrong / file.name)
        planted.add((f"photos/{true}/{file.name.partition('-')[0]}.png", true))
    assert set(re.findall(r"%  (\S+) looks like (\S+)", fit()[1])[:2]) == planted


def test_a_damaged_file_and_a_class_of_one_image_cost_nothing_else(data, cli, fit):
    for file in sorted((data / "train/red").iterdir())[1:]:
        file.unlink()
    (data / "train/blue/cut short.png").write_bytes(b"\x89PNG")
    code, out, err = fit()
    assert (code, "cut short.png" in err, "25 images of 3 classes" in out, "100.00" in out) == (0, True, True, True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: [shutil.rmtree(data / "train" / name) for name in ("red", "blue")], "two classes"),
        (lambda data: [file.write_bytes(b"") for file in (data / "train/red").iterdir()], "can be read: red"),
        (lambda data: (data / "train/red").rename(data / "train/pink"), "lacks these classes: pink"),
        (lambda data: (data / "prepared.json").unlink(), "timm-rope-vit prepare"),
    ],
)
def test_bad_data_is_named_and_leaves_the_earlier_model(tmp_path, data, fit, damage, message):
    fit()
    assert "--overwrite" in fit()[2]
    before = contents(tmp_path / "model")
    damage(data)
    code, _, err = fit("--overwrite")
    assert (code, message in err, contents(tmp_path / "model")) == (1, True, before)


def test_cross_validation_gets_the_groups_that_prepare_found(tmp_path, cli, fit, monkeypatch):
    files = sorted(photos(tmp_path / "photos", "plain", per_class=10).glob("*/*"))
    rows = [f"{f.parent.name}/{f.name},{f.parent.name},{f.parent.name}{int(f.stem) // 2}" for f in files]
    Path("labels.csv").write_text("\n".join(["image,label,patient", *rows]))
    cli("prepare", "photos", "data", "--labels", "labels.csv", "--group-column", "patient")
    given = []

    def stop(targets, groups):
        given.extend(groups)
        raise KeyboardInterrupt

    monkeypatch.setattr("timm_rope_vit.tasks.classification.fitting.folds_of", stop)
    assert (fit()[0], Path("model").exists()) == (130, False)
    assert list(Counter(given).values()) == [2] * 12
