"""What `export` makes of a run that began from a fitted model."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import ModelCard
from support import photos, save_run, small

from timm_rope_vit import evaluate, export
from timm_rope_vit.formats.notes import read_note
from timm_rope_vit.runs.checkpoints import checkpoint_to_export

NAME = "vit_relbias_tiny"


@pytest.fixture
def fitted(tmp_path, monkeypatch, cli, few_patches):
    monkeypatch.chdir(tmp_path)
    export(small(NAME, global_pool="token"), "base")
    for split in ("train", "test"):
        photos(tmp_path / "photos" / split, "plain", per_class=10)
    cli("prepare", "photos", "data")
    cli("fit", "data", "data-fit", "--model", "base")
    return timm.create_model("local-dir:data-fit", pretrained=True)


def save(model, file, metric):
    inherited = {"model_kwargs": {}, "mean": None, "std": None, "pretrained": True, "scale": [1.0, 1.0]}
    save_run(Path("run", file), model, "local-dir:data-fit", "data", metric=metric, **inherited)


def test_the_card_scores_the_test_split_and_the_training_images_stay_known(fitted, cli):
    for file in ("model_best.pth.tar", "last.pth.tar"):
        save(fitted, file, 100.0)
    code, out, err = cli("export", "run", "out")
    assert (code, err, "from last.pth.tar" in out) == (0, "", True)
    assert "100.00 on 30 test images, which chose nothing" in ModelCard.load("out/README.md").text
    assert "trained on 24 of the images" in cli("evaluate", "out", "photos/train")[1]


@pytest.mark.parametrize(("file", "chose"), [("model_best.pth.tar", "the epoch"), ("last.pth.tar", "nothing")])
def test_without_a_test_split_the_card_says_what_validation_chose(fitted, cli, file, chose):
    Path("data/test").rename("elsewhere")
    save(fitted, file, 100.0)
    assert f"6 validation images, which chose {chose}." in cli("export", f"run/{file}", "out")[1]
    assert ("chose the model's epoch" in cli("evaluate", "out", "data")[1]) == (chose != "nothing")


def test_images_that_the_run_or_its_start_saw_are_never_scored(fitted, cli):
    save(fitted, "last.pth.tar", 100.0)
    save(fitted, "model_best.pth.tar", 100.0)
    shutil.rmtree("photos/test")
    for copy in sorted(Path("data/train/red").iterdir())[:7]:
        Path("photos/test/red").mkdir(parents=True, exist_ok=True)
        Path("photos/train/red", f"{copy.name[0]}.png").rename(f"photos/test/red/{copy.name[0]}.png")
    assert cli("prepare", "photos", "data", "--overwrite")[0] == 0
    out = cli("export", "run", "out")[1]
    assert ("test images" in out, "validation images" in out) == (False, True), out
    for model in ("out", "data-fit"):
        assert "trained on all of these" in cli("evaluate", model, "data")[2]
        assert "trained on all of these" in cli("sweep", model, "--data", "data", "--sizes", 16)[2]


def test_a_fine_tuned_model_sees_whole_photos_and_has_a_threshold_of_its_own(fitted, cli):
    with torch.no_grad():
        fitted.cls_token.neg_()
    save(fitted, "model_best.pth.tar", 100.0)
    cli("export", "run", "out")
    cfg = timm.create_model("local-dir:out").pretrained_cfg
    assert (cfg["crop_mode"], cfg["crop_pct"]) == ("squash", 1)
    assert read_note(cfg, "novelty") not in (None, read_note(fitted.pretrained_cfg, "novelty"))
    assert evaluate("out", "data").unfamiliar <= 2


@torch.no_grad()
def test_a_fine_tune_that_is_worse_than_its_start_is_called_so(fitted, cli, tmp_path):
    fitted.head.bias[0] += 1000
    save(fitted, "model_best.pth.tar", 100 / 3)
    code, _, err = cli("export", "run", "out")
    assert (code, "fell from 100.0 to 33.3" in err, f"Use {tmp_path / 'data-fit'}" in err) == (0, True, True)


@pytest.mark.parametrize(
    ("best", "last", "images", "metric", "kept"),
    [
        (90, 80, 20, "top1", "last"),
        (90, 40, 20, "top1", "model_best"),
        (90, 80, 2000, "top1", "model_best"),
        (90, 80, None, "top1", "model_best"),
        (0.2, 0.3, 20, "loss", "model_best"),
    ],
)
def test_an_earlier_epoch_must_be_better_beyond_luck(tmp_path, best, last, images, metric, kept):
    for epoch, (name, score) in enumerate({"model_best": best, "last": last}.items()):
        save_run(tmp_path / f"{name}.pth.tar", small(NAME), NAME, "data", metric=score, epoch=epoch, eval_metric=metric)
    assert checkpoint_to_export(tmp_path, lambda checkpoint: images).file.name == f"{kept}.pth.tar"
