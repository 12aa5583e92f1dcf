"""The commands that `prepare` prints. tests/integration runs them."""

import shlex
from argparse import ArgumentParser
from pathlib import Path
from types import SimpleNamespace

import oslex
import pytest
import timm
import torch
import yaml
from support import photos, small
from timm.models._hub import save_for_hf
from transformers_models import build, save

from timm_rope_vit import export


@pytest.fixture
def printed(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos", "plain")

    def run(*flags):
        code, out, err = cli("prepare", "photos", "my data", *flags)
        return (
            err if code else [shlex.split(line)[1:] for line in out.splitlines() if line.startswith("  timm-rope-vit")]
        )

    return run


@pytest.mark.parametrize("source", [None, "swin_relbias_tiny.ms_hf_in1k", "ours", "timms", "transformers"])
def test_each_command_takes_what_the_one_before_wrote(printed, tmp_path, source):
    export(small("vit_relbias_tiny"), "ours")
    save_for_hf(timm.create_model("test_vit"), "timms", safe_serialization=True)
    save(build("swin"), tmp_path / "transformers")
    model = ["--model", source] if source else []
    fit, train, finish, evaluate = printed(*model)
    flags = dict(zip(train[2::2], train[3::2], strict=True))
    assert fit == ["fit", "my data", "my data-fit", *model]
    assert flags["--model"] == "local-dir:my data-fit"
    assert finish == ["export", f"output/train/{flags['--experiment']}", "my data-model"]
    assert evaluate == ["evaluate", "my data-model", "my data", "--html", "my data-report.html"]


def test_an_earlier_run_is_not_written_into(printed, tmp_path):
    (tmp_path / "output/train/my data").mkdir(parents=True)
    assert printed()[2] == ["export", "output/train/my data-2", "my data-2-model"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("vit_relbias_tiny", "no pretrained"), ("resnet18", "Cannot convert"), ("nope", "not a folder")],
)
def test_a_bad_model_is_refused_before_any_work(printed, tmp_path, source, message):
    assert message in printed("--model", source)
    assert not (tmp_path / "my data").exists()


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_relbias_tiny"])
@pytest.mark.parametrize(
    ("kind", "channels"), [("rotated", 1), ("16 bits", 1), ("plain", 3), ("transparent", 3), ("four bands", 4)]
)
def test_timms_training_loader_takes_the_printed_flags(tmp_path, monkeypatch, cli, few_patches, kind, channels, name):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos", kind)
    parser = ArgumentParser()  # those of train.py's arguments that decide the pixels
    for flag, options in {
        **{flag: {} for flag in ("-c", "--model", "--data-dir", "--class-map", "--aa", "--input-img-mode")},
        **{flag: {"type": float, "nargs": "+"} for flag in ("--mean", "--std")},
        **{flag: {"type": int} for flag in ("--in-chans", "--batch-size")},
        "--input-size": {"type": int, "nargs": 3},
        "--color-jitter": {"type": float, "default": 0.4},
    }.items():
        parser.add_argument(flag, **options)
    export(small(name), "base")
    lines = cli("prepare", "photos", "data", "--model", "base")[1].splitlines()
    fit, words, *_ = (shlex.split(line)[1:] for line in lines if line.startswith("  timm-rope-vit"))
    assert cli(*fit)[0] == 0
    parser.set_defaults(**yaml.safe_load(Path(parser.parse_known_args(words)[0].c).read_text()))
    args, _ = parser.parse_known_args(words)

    network = timm.create_model(args.model, in_chans=args.in_chans, device="meta")
    config = timm.data.resolve_data_config(vars(args), model=network)
    mode = args.input_img_mode or ("RGB" if config["input_size"][0] == 3 else "L")
    dataset = timm.data.create_dataset("", args.data_dir, "train", class_map=args.class_map, input_img_mode=mode)
    options = {
        "auto_augment": args.aa,
        "color_jitter": args.color_jitter,
        "num_workers": 0,
        "persistent_workers": False,
    }
    options |= {key: config[key] for key in ("input_size", "mean", "std", "interpolation")}
    loader = timm.data.create_loader(
        dataset, batch_size=args.batch_size, is_training=True, device=torch.device("cpu"), **options
    )
    shapes = {images.shape[1:] for _ in range(3) for images, _ in loader}
    assert (shapes, args.in_chans) == ({(channels, 16, 16)}, channels)


def test_the_commands_are_quoted_for_windows(printed, cli, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.system.shell.os", SimpleNamespace(name="nt"))
    monkeypatch.setattr("oslex.join", oslex.join_ms)
    _, train, finish, _ = (line for line in cli("prepare", "photos", "my data")[1].splitlines() if "  timm-" in line)
    assert train.startswith('  timm-rope-vit run "%TIMM%\\train.py" -c ') and '--data-dir "my data"' in train
    assert oslex.split_ms(finish)[2:] == ["output/train/my data", "my data-model"]
