"""A run that timm's NaFlex loader scored gives the same outputs after `export`, in every way that it is used."""

import csv
import json
import re
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from support import MEAN, STD, preprocess, save_run, small, small_args
from timm.data import create_dataset, create_naflex_loader
from torch.testing import assert_close

from timm_rope_vit import export
from timm_rope_vit.inference.transforms import eval_transform

NAME, CLASSES = "vit_rope_mixed_tiny", list("abcde")
SIZES = [(50, 11), (13, 40), (20, 20), (50, 11), (9, 7)]  # the fourth shares a batch with the first


@pytest.fixture(autouse=True)
def _photos_of_many_shapes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "validation"):
        for name, size in zip(CLASSES, SIZES, strict=True):
            Path("data", split, name).mkdir(parents=True)
            coarse = Image.fromarray(torch.randint(256, (6, 6, 3), dtype=torch.uint8).numpy())
            coarse.resize(size).save(f"data/{split}/{name}/0.png")


@torch.no_grad()
def validated(model, max_seq_len, **options):
    """The logits that train.py's validation gets."""
    options |= {"mean": MEAN, "std": STD, "interpolation": "bicubic", "num_workers": 0, "pin_memory": False}
    options |= {"patch_size": model.get_patch_size(), "max_seq_len": max_seq_len, "device": torch.device("cpu")}
    ((batch, _),) = create_naflex_loader(create_dataset("", "data", "validation"), **options)
    return model(batch)


@pytest.fixture
def train(cli):
    """Score a model as train.py does, and export the run to `out`. Gives its logits and the export's output."""

    def run(name=NAME, max_seq_len=30, channels_first=False, pretrained=False, **model_args):
        model = small(name, **model_args)
        logits = validated(model, max_seq_len, patchify_channels_last=not channels_first)
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(5)).item()
        args = {"naflex_loader": True, "naflex_max_seq_len": max_seq_len, "pretrained": pretrained, "crop_pct": 0.5}
        args |= {"naflex_patchify_channels_first": channels_first, "model_kwargs": small_args(name) | model_args}
        code, out, err = cli(
            "export", save_run(Path("run"), model, name, "data", metric=loss, eval_metric="loss", **args), "out"
        )
        assert (code, f"loss of {loss:.2f}" in out) == (0, True), out + err
        return logits, err

    return run


@pytest.fixture
def predict(cli):
    def run(folder, *flags):
        entries = json.loads(cli("predict", folder, "data/validation", "--json", *flags)[1])
        ranked = (sorted(entry["classes"], key=lambda output: output["index"]) for entry in entries)
        return torch.tensor([[output["probability"] for output in outputs] for outputs in ranked])

    return run


def load(folder="out", **model_args):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **model_args).eval()


def images():
    return [Image.open(f"data/validation/{name}/0.png") for name in CLASSES]


@pytest.mark.parametrize(
    "run",
    [
        {},
        {"name": "vit_relbias_tiny", "abs_pos": True, "patch_size": (2, 4)},
        {"rope_coords": "rescaled", "channels_first": True},
    ],
    ids=["rope", "tables and oblong patches", "channels first"],
)
def test_predict_and_the_cards_code_give_the_outputs_that_train_py_scored(train, predict, run):
    logits, warnings = train(**run)
    assert not warnings
    assert_close(predict("out"), logits.softmax(dim=1), rtol=0, atol=1e-4)
    card, names = Path("out/README.md").read_text(), {}
    assert "at most 30 patches" in card
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    outputs = torch.cat([names["model"](names["transform"](image)[None]) for image in images()])
    assert_close(outputs, logits, rtol=0, atol=1e-4)


def test_channels_first_patches_get_a_warning_before_training_and_at_export(train, cli, monkeypatch):
    monkeypatch.setattr("sys.argv", ["timm-rope-vit"])  # the launcher replaces it
    Path("train.py").write_text("print('trained')")
    assert cli("run", "train.py", "--naflex-loader") == (0, "trained\n", "")
    code, out, err = cli("run", "train.py", "--naflex-loader", "--naflex-patchify-channels-first")
    assert (code, out, "leave out --naflex-patchify-channels-first" in err) == (0, "trained\n", True)
    assert "without that flag" in train(channels_first=True, pretrained=True)[1]


def test_a_batch_of_another_patch_size_names_the_flag_to_leave_out():
    options = {"patch_size_choices": [2, 8], "train_seq_lens": [16], "is_training": True, "num_workers": 0}
    loader = create_naflex_loader(
        create_dataset("", "data", "train"), use_prefetcher=False, pin_memory=False, **options
    )
    with pytest.raises(ValueError, match="leave out --naflex-patch-sizes"):
        small(NAME)(next(iter(loader))[0])


@pytest.mark.parametrize("channels", [1, 3])
def test_the_thinnest_image_that_can_be_read_stays_within_the_length(cli, channels):
    data_config = {"max_seq_len": 30, "mean": MEAN[:channels], "std": STD[:channels]}
    export(small(NAME, in_chans=channels), "out", data_config=data_config)
    Image.new("RGB", (3000, 3)).save("thin.png")
    model = load()
    assert preprocess(model, "thin.png", eval_transform(model)).shape == (channels, 4, 30 * 4)
    assert [cli(command, "out", "thin.png")[0] for command in ("predict", "attention")] == [0, 0]


def test_native_keeps_every_pixel(train, predict):
    train()
    pixels = [timm.data.ToTensor()(image).float() / 255 for image in images()]
    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))
    model = load()
    expected = torch.cat([model(((x - mean) / std)[None]) for x in pixels]).softmax(dim=1)
    assert_close(predict("out", "--native"), expected, rtol=0, atol=1e-5)


def test_a_square_image_gets_the_same_from_timms_plain_transform_and_from_rescaled_coordinates(train):
    logits, _ = train()
    model = load(rope_coords="rescaled")
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(images()[2])
    assert_close(model(x[None])[0], logits[2], rtol=0, atol=1e-4)


def test_a_size_in_a_sweep_is_a_number_of_patches_unless_a_crop_is_asked_for(train, cli):
    train()
    for name in CLASSES:
        for index, size in enumerate([(60, 9), (8, 50), (30, 14)] * 2, start=1):
            coarse = Image.fromarray(torch.randint(256, (4, 4, 3), dtype=torch.uint8).numpy())
            coarse.resize(size).save(f"data/validation/{name}/{index}.png")
    files = create_dataset("", "data", "validation").filenames(absolute=True)
    for file, output in zip(files, validated(load(), 48, batch_size=64).argmax(dim=1), strict=True):
        Path("sorted", CLASSES[output]).mkdir(parents=True, exist_ok=True)  # each goes in the class that it gets
        Path(file).rename(Path("sorted", CLASSES[output], "-".join(Path(file).parts[-2:])))

    def top1(*flags):
        assert cli("sweep", "out", "--data", "sorted", "--sizes", "24x32", "--overwrite", *flags)[0] == 0
        return float(next(csv.DictReader(Path("sweep/sweep.csv").read_text().splitlines()))["top1"])

    assert top1() == 100 > top1("--crop-mode", "center")


def test_an_own_loop_records_the_length_which_lasts_until_a_size_replaces_it(predict):
    model = small(NAME)
    export(model, "first", data_config={"max_seq_len": 12, "mean": MEAN, "std": STD})
    tuned = load("first")
    tuned.pretrained_cfg["num_classes"] = 7  # as after a change of head
    export(tuned, "kept")
    assert_close(predict("kept"), validated(model, 12).softmax(dim=1), rtol=0, atol=1e-4)

    export(tuned, "cropped", data_config={"crop_pct": 0.9})
    export(load("first", img_size=24), "resized")
    for folder, side in (("cropped", 12), ("resized", 24)):
        assert f"width):** 3 x {side} x {side}" in Path(folder, "README.md").read_text()


def test_a_cropped_run_from_a_naflex_base_is_exported_as_cropped(cli):
    export(small(NAME), "base", data_config={"max_seq_len": 16})
    args = {"model_kwargs": {}, "naflex_loader": False, "naflex_max_seq_len": 576}
    assert cli("export", save_run(Path("run"), load("base"), "local-dir:base", "data", **args), "out")[0] == 0
    assert "NaFlex" not in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("name", "data_config", "message"),
    [
        (NAME, {"max_seq_len": 0}, "positive whole number"),
        (NAME, {"max_seq_len": "256"}, "positive whole number"),
        (NAME, {"max_seq_len": 16, "crop_pct": 0.9}, "Leave out crop_pct"),
        ("swin_rope_mixed_tiny", {"max_seq_len": 16}, "for a ViT"),
    ],
)
def test_a_length_that_cannot_hold_is_refused(name, data_config, message):
    with pytest.raises(ValueError, match=message):
        export(small(name), "out", data_config=data_config)
    assert not Path("out").exists()
