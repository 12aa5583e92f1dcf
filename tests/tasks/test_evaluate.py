import json
import shutil
from pathlib import Path

import pytest
from support import photos, small

from timm_rope_vit import export


@pytest.fixture(autouse=True)
def _beside_a_fitted_model(_in_a_new_folder, tmp_path, cli):
    export(small("vit_relbias_tiny"), "base")
    cli("prepare", photos(tmp_path / "photos", "plain", per_class=10), "data")
    assert cli("fit", "data", "model", "--model", "base")[0] == 0


@pytest.fixture
def evaluate(cli):
    def run(data, *flags, model="model"):
        code, out, err = cli("evaluate", model, data, "--json", "result", "--overwrite", *flags)
        assert code == 0, err
        result = json.loads(Path("result.json").read_text())
        assert all(remark in out for remark in result["remarks"])
        return result

    return run


def test_the_images_that_trained_the_model_are_known_under_any_name(cli, evaluate):
    def counts(result):
        return result["split"], result["images"], result["seen_images"]

    assert counts(evaluate("data")) == ("validation", 6, 0)
    assert counts(evaluate("photos")) == (None, 6, 24)
    assert "trained on all of these" in cli("evaluate", "model", "data/train")[2]
    cli("convert", "model", "copy", "--rope", "mixed")
    assert counts(evaluate("photos", model="copy")) == (None, 6, 24)
    Path("model/seen_images.txt").unlink()
    assert counts(evaluate("photos")) == (None, 30, None)


def test_classes_match_by_name_in_a_test_split_that_lacks_one_and_adds_one(tmp_path, evaluate):
    for split in ("train", "test"):
        photos(tmp_path / "new" / split, "plain", per_class=4)
    Path("new/test/blue").rename("new/test/pink")
    Path("new/test/red/0.png").rename("new/test/green/red.png")
    Path("new/test/red/1.png").write_bytes(b"")
    result = evaluate("new")
    assert (result["split"], result["images"], result["top1"]) == ("test", 7, pytest.approx(600 / 7))
    assert (result["balanced_accuracy"], result["majority_share"]) == (90, pytest.approx(500 / 7))
    assert [(own["name"], own["recall"]) for own in result["classes"]] == [("green", 80), ("red", 100)]
    assert [(Path(own["image"]).name, own["guess"]) for own in result["mistakes"]] == [("red.png", "red")]
    assert all(
        words in " ".join(result["remarks"]) for words in ("lacks: pink", "cannot be read", "1 of the model's 3")
    )


def test_a_table_labels_the_images(tmp_path, evaluate):
    Path("flat").mkdir()
    files = sorted(photos(tmp_path / "new", "plain").glob("*/*"))
    rows = [f"{Path(shutil.copy(file, f'flat/{i}.png')).name},{file.parent.name}" for i, file in enumerate(files)]
    Path("labels.csv").write_text("\n".join(["image,label", *rows]))
    result = evaluate("flat", "--labels", "labels.csv")
    assert (result["images"], result["top1"]) == (18, 100)


def test_a_report_names_the_users_own_files(tmp_path, cli, evaluate):
    for split in ("train", "test"):
        photos(tmp_path / "new" / split, "plain", per_class=4)
    Path("new/test/red/0.png").rename("new/test/green/mine.png")
    cli("prepare", "new", "new-data")
    assert [mistake["image"] for mistake in evaluate("new-data")["mistakes"]] == ["new/test/green/mine.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["base", "data"], "does not name its classes"),
        (["model", "nowhere"], "no folder nowhere"),
        (["model", "other"], "are not the model's"),
        (["model", "data", "--json", "model/config.json", "--overwrite"], "is an input"),
        (["model", "data", "--json", "a.txt", "--html", "a.txt"], "the same file"),
    ],
)
def test_bad_input_is_named(tmp_path, cli, arguments, message):
    photos(tmp_path / "other", "rotated")
    code, _, err = cli("evaluate", *arguments)
    assert (code, message in err) == (1, True)
