"""timm's scripts, unmodified, through the launcher. These need TIMM_CHECKOUT."""

import csv
import json
import runpy
import shlex
import shutil
import sys

import onnxruntime
import pytest
import timm
import torch
import yaml
from PIL import Image
from support import COMMAND, ROOT, TINY, TORCHRUN, image_folder, marked_strips, photos, run, small, small_args
from timm.models._hub import save_for_hf
from torch.testing import assert_close

from timm_rope_vit import convert, export
from timm_rope_vit.runs.checkpoints import best_checkpoint

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
CLASSES = ["a", "b", "c"]
slow = pytest.mark.slow


@pytest.fixture
def script(timm_checkout, tmp_path):
    return lambda name, *arguments: run(COMMAND, "run", timm_checkout / name, *arguments, cwd=tmp_path)


@pytest.fixture
def data(tmp_path):
    return image_folder(tmp_path / "data", CLASSES, per_class=8, size=20)


def write_config(file, name, **settings):
    shape = {key: value for key, value in small_args(name).items() if key not in ("num_classes", "drop_path_rate")}
    config = {"model": name, "model_kwargs": shape, "data_dir": "data", "num_classes": 3, "input_size": [3, 16, 16]}
    config |= {"device": "cpu", "workers": 1, "batch_size": 4, "opt": "adamw", "lr": 3e-3, "warmup_epochs": 0}
    config |= {"mean": [0.3] * 3, "std": [0.1] * 3, "no_aug": True, "output": ".", "experiment": "run", "epochs": 1}
    file.write_text(yaml.safe_dump(config | settings))
    return file


def summary(tmp_path):
    return [row for row in csv.DictReader((tmp_path / "run/summary.csv").open()) if row["epoch"] != "epoch"]


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_train_py_reads_every_key_of_a_config(timm_checkout, file):
    actions = {action.dest: action for action in runpy.run_path(str(timm_checkout / "train.py"))["parser"]._actions}
    for key, value in yaml.safe_load(file.read_text()).items():
        kind = actions[key].type
        for item in value if isinstance(value, list) else [value]:
            assert kind is None or kind(str(item)) == item, key  # newer versions check YAML as they do a flag


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_a_config_builds_its_model(file):
    config = yaml.safe_load(file.read_text())
    assert config["device_modules"] == ["timm_rope_vit"]
    model = timm.create_model(config["model"], device="meta", **config.get("model_kwargs", {}))
    assert model.patch_embed.img_size == tuple(config.get("input_size", (3, 224, 224))[1:])
    assert config["model"] in timm.list_pretrained() or not config.get("pretrained")


@slow
@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_a_config_trains_under_plain_python(timm_checkout, data, tmp_path, file):
    shutil.copy(timm_checkout / "train.py", tmp_path)  # in place, it would import the checkout's timm
    config, extra = yaml.safe_load(file.read_text()), []
    if config.get("pretrained"):  # stands in for the download
        torch.save(timm.create_model(config["model"]).state_dict(), tmp_path / "weights.pth")
        extra = ["--pretrained-path", "weights.pth"]
    if "train_img_sizes" in config:
        extra = ["--train-batch-sizes", *[4] * len(config["train_img_sizes"])]
    if "input_size" not in config:
        extra += ["--img-size", 64, "--aug-repeats", 0]  # repeats need torchrun
    where = ["--data-dir", data, "--num-classes", 3, "--output", ".", "--experiment", "run", "--device", "cpu"]
    run(sys.executable, "train.py", "-c", file, *where, "--epochs", 1, "-b", 4, "-j", 1, *extra, cwd=tmp_path)
    assert 0 < float(summary(tmp_path)[-1]["eval_loss"]) < 10


@slow
@pytest.mark.parametrize("name", ["vit_rope_mixed_tiny", "swin_relbias_tiny"])
def test_train_resume_export_validate_and_infer(script, cli, data, tmp_path, name):
    extras = {"model_ema": True, "model_ema_decay": 0.5, "layer_decay": 0.9, "amp": True, "amp_dtype": "bfloat16"}
    config = write_config(tmp_path / "config.yaml", name, **extras)
    script("train.py", "-c", config, "--epochs", 2)
    script("train.py", "-c", config, "--epochs", 5, "--resume", "run/last.pth.tar")
    assert [row["epoch"] for row in summary(tmp_path)] == list("01234")
    best = max(float(row["eval_top1"]) for row in summary(tmp_path))
    assert best > 60

    assert "EMA" in cli("export", tmp_path / "run", tmp_path / "out")[1]
    model = ["--model", "local-dir:out", "--pretrained", "--device", "cpu", "-j", 1, "--amp", "--amp-dtype", "bfloat16"]
    printed = script("validate.py", "--data-dir", data, *model)
    assert json.loads(printed.split("--result")[1])["top1"] == pytest.approx(best, abs=0.01)
    script("inference.py", "--data-dir", data, *model, "--results-file", "found.csv", "--fullname", "--topk", 1)
    found = list(csv.DictReader((tmp_path / "found.csv").open()))
    assert 100 * sum(row["filename"].split("/")[-2] == row["label"] for row in found) / 24 == pytest.approx(best)


@slow
def test_export_does_not_repeat_a_score_on_training_images(script, cli, tmp_path):
    photos(tmp_path / "data", "plain", per_class=12)
    script("train.py", "-c", write_config(tmp_path / "config.yaml", "vit_rope_mixed_tiny"), "--crop-pct", 1)
    assert best_checkpoint(tmp_path / "run").score is not None
    assert "No score is stated" in cli("export", tmp_path / "run", tmp_path / "out")[1]


@pytest.mark.ci
def test_the_printed_commands_fine_tune_a_model_that_keeps_the_edges(
    timm_checkout, cli, tmp_path, monkeypatch, few_patches
):
    monkeypatch.chdir(tmp_path)
    marked_strips("photos", 40, seed=0)
    export(timm.create_model("vit_rope_axial_tiny", **small_args("vit") | {"depth": 1, "init_values": 0}), "base")
    lines = cli("prepare", "photos", "data", "--model", "base")[1].replace("$TIMM", str(timm_checkout)).splitlines()
    fit, train, finish, evaluate = (shlex.split(line)[1:] for line in lines if line.startswith("  timm-rope-vit"))
    assert cli(*fit)[0] == 0
    run(COMMAND, *train)
    assert "top1 of 100.00 on 8 validation images" in cli(*finish)[1]
    assert "Top-1 is 100.0" in cli(*evaluate)[1]
    fitted, tuned = (timm.create_model(f"local-dir:data-{name}", pretrained=True) for name in ("fit", "model"))
    assert 0 < (tuned.head.weight - fitted.head.weight).abs().max() < 0.01
    assert (tuned.global_pool, tuned.lse_scale) == (fitted.global_pool, fitted.lse_scale)


@slow
def test_naflex_learns_what_a_centre_crop_would_miss(script, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, colour in (("cat", "black"), ("dog", "white")):  # the class shows only outside the central square
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(20):
            photo = Image.new("RGB", (100 + 2 * index, 32), colour)
            photo.paste(Image.effect_noise((40, 32), 30), (30 + index, 0))
            photo.rotate(90 * (index % 2), expand=True).save(f"photos/{name}/{index}.png")
    assert cli("prepare", "photos", "data")[0] == 0
    export(timm.create_model("vit_rope_mixed_tiny", **small_args("vit") | {"init_values": 0}), "base")

    # A small base stands in for the download, and needs a rate at which it learns.
    where = ["--data-dir", "data", "--num-classes", 2, "--experiment", "naflex"]
    script("train.py", "-c", ROOT / "configs/finetune_naflex.yaml", *where, "--model", "local-dir:base", "--lr", 1e-2)
    exported = cli("export", "output/train/naflex", "naflex-model")[1]
    resized, native = (cli("predict", "naflex-model", "photos/cat", *flags)[1] for flags in ([], ["--native"]))
    assert "top1 of 100.00 on 8 validation images" in exported
    for predicted in (resized, native):
        assert [line.split()[-1] for line in predicted.splitlines()[1::3]] == ["cat"] * 20
    cropped = cli("sweep", "naflex-model", "--data", "photos", "--sizes", 64, "--crop-mode", "center")[1]
    assert float(cropped.splitlines()[2].split("|")[2]) < 80


@slow
@pytest.mark.parametrize("name", ["vit_rope_axial_tiny", "swin_rope_mixed_tiny"])
def test_benchmark_py(script, name):
    steps = ["--num-warm-iter", 1, "--num-bench-iter", 5, "-b", 1, "--img-size", 64, "--device", "cpu"]
    result = json.loads(script("benchmark.py", "--model", name, "--bench", "both", *steps).split("--result")[1])
    assert min(result["infer_samples_per_sec"], result["train_samples_per_sec"]) > 0


@slow
def test_a_converted_model_fine_tunes_and_keeps_its_licence(script, cli, data, tmp_path):
    source = timm.create_model("test_vit", img_size=32, pretrained_cfg_overlay={"license": "cc-by-nc-4.0"})
    save_for_hf(convert(source, rope="mixed"), tmp_path / "base", safe_serialization=True)
    where = ["--data-dir", data, "--num-classes", 3, "--output", ".", "--experiment", "run", "--device", "cpu"]
    options = ["--model", "local-dir:base", "--epochs", 1, "-b", 4, "-j", 1]
    script("train.py", "-c", ROOT / "configs/finetune_vit.yaml", *where, *options)
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    tuned = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert (tuned.pretrained_cfg["license"], tuned.pretrained_cfg["label_names"]) == ("cc-by-nc-4.0", CLASSES)
    assert all(block.attn.rope.freqs.any() for block in tuned.blocks)


@slow
def test_train_py_under_torchrun(timm_checkout, cli, data, tmp_path):
    # On a CPU train.py gives DDP device_ids=[cpu], which DDP refuses; a GPU run needs no such module.
    (tmp_path / "cpu_ddp.py").write_text(
        "import runpy, sys, torch\n"
        "DDP = torch.nn.parallel.DistributedDataParallel\n"
        "init = DDP.__init__\n"
        "DDP.__init__ = lambda self, module, device_ids, **options: init(self, module, **options)\n"
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')\n"
    )
    config = write_config(tmp_path / "config.yaml", "vit_rope_mixed_tiny")
    run(*TORCHRUN, "--no-python", COMMAND, "run", "cpu_ddp.py", timm_checkout / "train.py", "-c", config, cwd=tmp_path)
    assert best_checkpoint(tmp_path / "run").args.world_size == 2
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0


@slow
@pytest.mark.parametrize("name", TINY)
def test_onnx_export_py_writes_a_file_that_runs_at_other_sizes(script, tmp_path, name):
    model = small(name)
    save_for_hf(model, tmp_path / "model", safe_serialization=True)
    script("onnx_export.py", "model.onnx", "--model", "local-dir:model", "--dynamic-size")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for shape in ((1, 3, 16, 16), (3, 3, 21, 50)):
        x = torch.randn(shape)
        (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        assert_close(torch.from_numpy(logits), model(x), rtol=0, atol=1e-3)
