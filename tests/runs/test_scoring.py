"""`export` against runs whose data was read and scored by timm, as train.py does it."""

import json
import pickle

import pytest
from huggingface_hub import ModelCard
from support import fit_run, photos

from timm_rope_vit.runs import scoring

COLOURS = ["blue", "green", "red"]
RUN = "output/train/data/model_best.pth.tar"  # named like its data set, as runs often are


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    return split_photos(tmp_path / "data", "plain")


@pytest.fixture
def train(tmp_path):
    return lambda data_dir="data", **arguments: fit_run(tmp_path / RUN, data_dir, experiment="data", **arguments)


@pytest.fixture
def export(tmp_path, cli):
    return lambda *flags: cli("export", (tmp_path / RUN).parent, tmp_path / "out", *flags)


@pytest.fixture
def exported(tmp_path, export):
    """The class names, the stated score and the card's text."""

    def run(*flags):
        code, _, err = export(*flags)
        assert code == 0, err
        card = ModelCard.load(tmp_path / "out/README.md")
        score = card.data.eval_results[0].metric_value if card.data.eval_results else None
        assert ("**Score" in card.text) == (score is not None)
        return json.loads((tmp_path / "out/config.json").read_text())["pretrained_cfg"]["label_names"], score, card.text

    return run


def split_photos(root, kind):
    for split in ("train", "validation"):
        photos(root / split, kind)
    return root


@pytest.fixture
def prepared(tmp_path, cli):
    assert cli("prepare", split_photos(tmp_path / "photos", "plain"), "data")[0] == 0
    return tmp_path / "data"


@pytest.mark.parametrize("metric", ["top1", "loss", None])
def test_a_prepared_folder_is_scored_again(prepared, train, exported, metric):
    train(eval_metric=metric)
    names, score, text = exported()
    assert (names, score, "on 18 validation images" in text, "unchecked" in text) == (COLOURS, 100, True, False)
    assert exported("--no-check", "--overwrite")[1] is None


def test_the_score_of_other_data_is_called_unchecked(data, train, exported):
    train(metric=71.5)
    _, score, text = exported()
    assert (score, "is unchecked" in text) == (71.5, True)


@pytest.mark.parametrize("layout", ["unsplit", "train and test"])
def test_a_score_on_training_images_is_never_stated(data, train, exported, layout):
    if layout == "train and test":  # train.py then validates on both
        (data / "validation").rename(data / "test")
    assert train("data/train" if layout == "unsplit" else "data") == 100
    names, score, text = exported()
    assert (names, score, "lay apart from its training images" in text) == (COLOURS, None, True)


@pytest.mark.parametrize(
    ("labels", "is_right"), [("blue green red", True), ("B G R", True), ("blue red green", False), ("G green R", True)]
)
def test_given_labels_are_checked_where_they_name_folders(tmp_path, prepared, train, export, labels, is_right):
    train()
    (tmp_path / "labels.txt").write_text(labels.replace(" ", "\n"))
    assert (export("--labels", "labels.txt")[0] == 0) == is_right


@pytest.mark.parametrize("output", ["", "absolute"])
def test_a_run_from_inside_its_data(tmp_path, data, cli, monkeypatch, output):
    monkeypatch.chdir(data)
    run = tmp_path / "runs/one" if output else data / "output/train/one"
    fit_run(run / "model_best.pth.tar", ".", output=output and str(run.parent))
    monkeypatch.chdir(data if output else tmp_path)
    assert "top1 of 100.00" in cli("export", run, tmp_path / "out")[1]
    assert json.loads((tmp_path / "out/config.json").read_text())["pretrained_cfg"]["label_names"] == COLOURS


def test_a_class_map_that_merges_folders(tmp_path, data, train, exported, cli):
    (tmp_path / "map.pkl").write_bytes(pickle.dumps({"red": 0, "blue": 1, "green": 1}))
    train(class_map="map.pkl")
    assert exported()[:2] == (["red", "blue, green"], 100)
    assert "| 100.0 |" in cli("sweep", "out", "--data", data / "validation", "--sizes", 16)[1]


def test_a_class_map_with_blank_lines(tmp_path, data, train, exported):
    (tmp_path / "map.txt").write_text("red\n\nblue\ngreen\n\n")
    train(class_map="map.txt")
    assert exported()[:2] == (["red", "unused 1", "blue", "green"], 100)


def test_a_score_whose_images_are_gone_is_not_stated(tmp_path, data, train, exported):
    train()
    data.rename(tmp_path / "moved")
    (tmp_path / "labels.txt").write_text("\n".join(COLOURS))
    _, score, text = exported("--labels", "labels.txt")
    assert (score, "No score is stated" in text) == (None, True)
    assert exported("--labels", "labels.txt", "--data", "moved", "--overwrite")[1] == 100


def test_a_multilabel_score_is_stated_as_unchecked(data, train, exported):
    train(task="multilabel", eval_metric=None, metric=71.5)
    _, score, text = exported()
    assert (score, "Score (map)" in text, "unchecked" in text) == (71.5, True, True)


def test_only_a_seeded_sample_is_scored(prepared, train, exported, monkeypatch):
    monkeypatch.setattr(scoring, "SAMPLE_SIZE", 7)
    train()
    text = exported()[2]
    assert "on 7 validation images" in text
    assert exported("--overwrite")[2] == text


@pytest.mark.ci
@pytest.mark.parametrize(
    ("splits", "score"),
    [(("train", "validation"), 100), (("train", "train[12:]"), None)],
)
def test_a_hugging_face_data_set(tmp_path, data, train, exported, monkeypatch, splits, score):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    names = ["red", "blue", "green"]
    features = datasets.Features(photo=datasets.Image(), colour=datasets.ClassLabel(names=names))
    for split in ("train", "validation"):
        files = sorted(data.glob(f"{split}/*/*"), key=lambda file: file.name)
        columns = {"photo": [{"bytes": f.read_bytes()} for f in files], "colour": [f.parent.name for f in files]}
        datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / f"sets/colours/{split}.parquet")
    keys = {"input_key": "photo", "target_key": "colour"}
    train(None, dataset="hfds/sets/colours", train_split=splits[0], val_split=splits[1], **keys)
    monkeypatch.chdir(data)
    assert exported()[:2] == (names, score)


@pytest.mark.parametrize("text", ["\ufeffblue\ngreen\nred\n", "Blue\ngreen\nred\n"])
def test_a_class_that_the_map_hid_from_training_stops_the_export(tmp_path, prepared, train, export, text):
    (tmp_path / "map.txt").write_text(text, encoding="utf-8")
    assert train(class_map="map.txt") == 100
    code, _, err = export()
    assert (code, "nothing was written" in err, (tmp_path / "out").exists()) == (1, True, False)
