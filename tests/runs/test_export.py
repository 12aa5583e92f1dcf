import json
import os
import shutil

import pytest
import timm
import torch
from huggingface_hub import ModelCard
from support import TINY, contents, from_state, image_folder, save_run, small, small_args

from timm_rope_vit.hub import folder

NAME = "vit_rope_axial_tiny"
PADDED_WINDOWS = {"window_size": 3, "window_mode": "padded", "global_attn_indexes": [1]}
PADDED_WINDOWS |= {"class_token": False, "global_pool": "avg"}
CLASSES = ["```", "*étoile*", "<b>a 'b' \"c\"", "class 2", "class 10"]  # in timm's order, which is natural


@pytest.fixture
def data(tmp_path):
    return image_folder(tmp_path / "data", CLASSES, per_class=1)


@pytest.fixture
def export(tmp_path, data, cli):
    """Save a run with these train.py arguments, and export it with these flags."""

    def run(model, *flags, name=NAME, **arguments):
        save_run(tmp_path / "run/model_best.pth.tar", model, name, data, **arguments)
        return cli("export", tmp_path / "run", tmp_path / "out", *flags)

    return run


def load(tmp_path):
    return timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()


def assert_exported(tmp_path, model):
    x = torch.randn(1, 3, 16, 24)
    assert torch.equal(load(tmp_path)(x), model(x))


@pytest.mark.parametrize("name", TINY)
def test_weights_preprocessing_and_labels_survive(export, tmp_path, data, name):
    model = small(name)
    assert export(model, name=name, crop_pct=0.8, interpolation="bilinear")[0] == 0
    assert_exported(tmp_path, model)
    assert contents(tmp_path / "out").keys() == {"README.md", "config.json", "model.safetensors"}
    reloaded = load(tmp_path)
    assert json.loads(json.dumps(timm.data.resolve_model_data_config(reloaded))) == {
        "input_size": [3, 16, 16],
        "interpolation": "bilinear",
        "mean": [0.1, 0.2, 0.3],
        "std": [0.4, 0.5, 0.6],
        "crop_pct": 0.8,
        "crop_mode": "center",
    }
    index_of = timm.data.ImageDataset(str(data / "train")).reader.class_to_idx
    assert reloaded.pretrained_cfg["label_names"] == sorted(CLASSES, key=index_of.get)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
def test_ddp_and_compile_prefixes(export, tmp_path, prefix):
    model = small(NAME)
    assert export(model, prefix=prefix)[0] == 0
    assert_exported(tmp_path, model)


@pytest.mark.parametrize("ema_was_scored", [True, False])
def test_the_weights_that_earned_the_score(export, tmp_path, ema_was_scored):
    model, ema = small(NAME), small(NAME)
    _, printed, _ = export(model, ema=ema, model_ema_force_cpu=not ema_was_scored)
    assert ("EMA" in printed) == ema_was_scored
    assert_exported(tmp_path, ema if ema_was_scored else model)


def test_the_best_epoch_before_a_resume_is_found(export, tmp_path, data):
    best = small(NAME)
    save_run(tmp_path / "run/checkpoint-1.pth.tar", best, NAME, data, metric=70.0)
    export(small(NAME), "--no-check", metric=60.0, resume="last.pth.tar")
    assert_exported(tmp_path, best)


def test_the_card_has_metadata_usage_and_class_names_as_text(export, tmp_path):
    export(small("swin_relbias_tiny"), name="swin_relbias_tiny", pretrained=True)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.license, card.data.base_model) == ("mit", "timm/swin_tiny_patch4_window7_224.ms_in1k")
    assert "pip install" in card.text
    assert "import timm_rope_vit" in card.text
    listing = card.text.split("````text\n")[1].removesuffix("\n````\n")
    assert sorted(line.split(": ", 1)[1] for line in listing.split("\n")) == sorted(CLASSES)


@pytest.mark.parametrize(
    ("flags", "arguments", "expected"),
    [
        ([], {}, (None, None)),
        ([], {"initial_checkpoint": "theirs.pth"}, ("unknown", None)),
        (["--license", "DINOv3 License"], {}, ("other", "dinov3-license")),
    ],
)
def test_no_licence_is_made_up(export, tmp_path, flags, arguments, expected):
    export(small(NAME), *flags, **arguments)
    metadata = ModelCard.load(tmp_path / "out/README.md").data
    assert (metadata.license, metadata.license_name) == expected


@pytest.mark.parametrize(
    ("start", "newline", "end"), [("", "\n", ""), ("\ufeff", "\r\n", "\r\n\r\n"), ("", "\r", "\r")]
)
def test_a_labels_file_as_editors_save_it(export, tmp_path, start, newline, end):
    (tmp_path / "labels.txt").write_bytes((start + newline.join(CLASSES) + end).encode())
    export(small(NAME), "--labels", tmp_path / "labels.txt")
    assert load(tmp_path).pretrained_cfg["label_names"] == CLASSES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n\nc\nd\ne\n", ["a", "unused 1", "c", "d", "e"]),
        ("a\n \nc\nd\n\n\n\n", ["a", "unused 1", "c", "d", "unused 4"]),
        ("a\n\nb\n\nc\n\nd\n\ne\n", list("abcde")),  # counted, these would not fit the head
    ],
)
def test_a_blank_label_takes_an_output_as_in_timm(export, tmp_path, text, expected):
    (tmp_path / "labels.txt").write_text(text)
    export(small(NAME), "--labels", tmp_path / "labels.txt")
    assert load(tmp_path).pretrained_cfg["label_names"] == expected


@pytest.mark.parametrize(
    ("name", "base", "trained"),
    [
        ("vit_rope_mixed_tiny", {"img_size": 148, "abs_pos": True}, {}),  # as DINOv2, on 37 x 37 patches
        ("swin_rope_axial_tiny", {}, {"window_size": 3}),
        ("vit_rope_mixed_tiny", PADDED_WINDOWS, {}),
        ("vit_relbias_tiny", PADDED_WINDOWS | {"rope": "axial"}, {}),
        ("vit_relbias_tiny", {"rel_bias": "alibi"}, {}),
        ("swin_relbias_tiny", {"rel_bias": "alibi"}, {"window_size": 3}),
    ],
)
def test_the_exported_grid_is_the_one_that_was_trained_at(export, tmp_path, name, base, trained):
    model = from_state(name, small(name, **base).state_dict(), **base | trained)
    assert export(model, name=name, model_kwargs=small_args(name) | base | trained, input_size=[3, 16, 24])[0] == 0
    assert_exported(tmp_path, model)
    rescaled = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True, rope_coords="rescaled").eval()
    x = torch.randn(1, 3, 16, 24)
    torch.testing.assert_close(rescaled(x), model(x))  # the two rules agree at the training grid, and only there


def test_rescaled_coordinates_keep_their_grid(export, tmp_path):
    model = small(NAME, rope_coords="rescaled")
    export(model, model_kwargs=small_args(NAME) | {"rope_coords": "rescaled"}, input_size=[3, 32, 32])
    assert_exported(tmp_path, model)


@pytest.mark.parametrize("was_on", [False, True], ids=["today", "when any string was true"])
def test_a_run_with_arguments_as_strings(export, tmp_path, was_on):
    model = small(NAME, abs_pos=was_on, norm_eps=1e-2)
    assert export(model, model_kwargs=small_args(NAME) | {"abs_pos": "false", "norm_eps": "1e-2"})[0] == 0
    assert_exported(tmp_path, model)
    saved = json.loads((tmp_path / "out/config.json").read_text())["model_args"]
    assert (saved["abs_pos"], saved["norm_eps"]) == (was_on, 1e-2)


def test_newer_runs_give_their_task_and_config_overlay(export, tmp_path):
    overlay = {"crop_pct": 0.5, "file": "theirs.pth"}
    export(small(NAME), task="multilabel", eval_metric=None, pretrained=True, pretrained_cfg_overlay=overlay)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["problem_type"] == "multi_label_classification"
    assert (config["pretrained_cfg"]["crop_pct"], config["pretrained_cfg"]["license"]) == (0.5, "unknown")


def test_a_class_map_sets_the_order(export, tmp_path):
    (tmp_path / "map.txt").write_text("\n".join(reversed(CLASSES)), encoding="utf-8")
    export(small(NAME), class_map=str(tmp_path / "map.txt"))
    assert load(tmp_path).pretrained_cfg["label_names"] == CLASSES[::-1]


def test_a_data_set_that_moved_or_changed_is_named(export, tmp_path, data):
    moved = data.rename(tmp_path / "moved")
    assert "Pass --data" in export(small(NAME))[2]
    shutil.rmtree(moved / "train" / CLASSES[0])
    assert "4 class names for a model with 5 outputs" in export(small(NAME), "--data", moved)[2]
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_unasked(export, tmp_path):
    first, second = small(NAME), small(NAME)
    export(first)
    assert "--overwrite" in export(second)[2]
    assert_exported(tmp_path, first)
    export(second, "--overwrite")
    assert_exported(tmp_path, second)
    (tmp_path / "out/notes.txt").write_text("mine")
    assert export(first, "--overwrite")[0] == 1
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "files",
    [{"README.md": "mine"}, {"config.json": '{"model_type": "vit"}', "model.safetensors": "x"}, {"config.json": "[]"}],
)
def test_overwrite_spares_a_folder_that_is_no_export(export, tmp_path, files):
    (tmp_path / "out").mkdir()
    for name, text in files.items():
        (tmp_path / "out" / name).write_text(text)
    assert "something other" in export(small(NAME), "--overwrite")[2]
    assert contents(tmp_path / "out") == {name: text.encode() for name, text in files.items()}


def test_an_interrupted_export_leaves_the_earlier_one(export, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = small(NAME)
    export(model)
    monkeypatch.setattr("timm_rope_vit.hub.folder.model_card", interrupt)
    assert export(small(NAME), "--overwrite")[0] == 130
    assert_exported(tmp_path, model)
    assert {file.name for file in tmp_path.iterdir()} == {"data", "out", "run"}


def test_a_copy_that_computes_something_else_is_not_kept(export, tmp_path, monkeypatch):
    arguments = folder.model_arguments
    monkeypatch.setattr(folder, "model_arguments", lambda model: arguments(model) | {"act_layer": "relu"})
    assert "other outputs" in export(small(NAME))[2]
    assert not (tmp_path / "out").exists()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_checkpoints_are_named_and_never_executed(tmp_path, data, cli):
    file = save_run(tmp_path / "whole.pth.tar", small(NAME), NAME, data)
    (tmp_path / "cut.pth.tar").write_bytes(file.read_bytes()[:4000])
    torch.save(Payload(tmp_path / "executed"), tmp_path / "unsafe.pth")
    torch.save(small(NAME).state_dict(), tmp_path / "bare.pth")
    faults = {"cut.pth.tar": "damaged", "unsafe.pth": "unsafe", "bare.pth": "lacks train.py's", "data": "no model_best"}
    for name, message in faults.items():
        code, _, error = cli("export", tmp_path / name, tmp_path / "out")
        assert (code, message in error) == (1, True), error
    assert not (tmp_path / "executed").exists()
