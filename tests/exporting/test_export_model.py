"""`timm_rope_vit.export`, for people with their own training loop."""

import copy
import json
import re
from pathlib import Path

import pytest
import timm
import torch
import transformers
from huggingface_hub import ModelCard
from support import MEAN, from_state, small
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from timm_rope_vit import convert, export
from timm_rope_vit.hub.outputs import task_of

NAME = "vit_rope_mixed_tiny"
CLIPS = {"img_size": (6, 16, 16), "patch_size": (2, 4, 4)}
WRAPPERS = {
    "plain": lambda model: model,
    "averaged": torch.optim.swa_utils.AveragedModel,
    "timm's EMA": timm.utils.ModelEmaV3,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "bfloat16": lambda model: model.bfloat16(),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_model_in_training_is_saved_and_left_as_it_was(tmp_path, wrapper):
    model = small(NAME, num_classes=2, drop_path_rate=0.5).train()
    wrapped = WRAPPERS[wrapper](model)
    before = copy.deepcopy((model.pretrained_cfg, model.state_dict()))
    data = {"input_size": (3, 24, 32), "mean": (0.5, 0.5, 0.5), "crop_mode": "squash"}
    export(wrapped, str(tmp_path / "out"), labels={"dog": 1, "cat": 0}, data_config=data, license="mit")
    assert (model.training, model.pretrained_cfg) == (True, before[0])
    assert_close(model.state_dict(), before[1], rtol=0, atol=0)

    saved = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    assert json.dumps([saved.pretrained_cfg[key] for key in data]) == json.dumps(list(data.values()))
    assert (saved.pretrained_cfg["label_names"], saved.pretrained_cfg["license"]) == (["cat", "dog"], "mit")
    x = torch.randn(2, 3, 24, 32)
    assert_close(saved(x), model.float().eval()(x))


@pytest.mark.parametrize(
    ("name", "args", "pipeline"),
    [
        (NAME, {"abs_pos": True, "rel_bias": "alibi"}, "video-classification"),
        ("swin_rope_axial_tiny", {"window_size": (2, 2, 2), "num_classes": 0}, "feature-extraction"),
    ],
)
def test_a_three_axis_model_has_a_card_for_clips_and_the_grid_of_its_training(
    tmp_path, monkeypatch, name, args, pipeline
):
    monkeypatch.chdir(tmp_path)
    model = small(name, **CLIPS, **args)
    export(model, "out", data_config={"input_size": (3, 24, 32)})
    card, names = ModelCard.load("out/README.md"), {}
    assert (card.data.pipeline_tag, "depth, height, width):** 3 x 6 x 24 x 32" in card.text) == (pipeline, True)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    assert names["x"].shape == (1, 3, 6, 24, 32)
    assert_close(names["outputs"], model(names["x"]))
    rescaled = timm.create_model("local-dir:out", pretrained=True, rope_coords="rescaled").eval()
    assert_close(rescaled(names["x"]), names["outputs"])  # the two rules agree at the training grid, and only there


def test_another_depth_is_recorded_as_the_message_says(tmp_path):
    model = small(NAME, **CLIPS)
    with pytest.raises(ValueError, match=r"leave out the depth.*set_input_size"):
        export(model, tmp_path / "out", data_config={"input_size": (3, 10, 16, 24)})
    model.set_input_size(img_size=(10, 16, 24))
    export(model, tmp_path / "out")
    assert "3 x 10 x 16 x 24" in (tmp_path / "out/README.md").read_text()


def test_labels_and_task_last_as_long_as_the_head(tmp_path):
    export(small(NAME), tmp_path / "base", labels=list("abcde"), task="multilabel")
    for outputs, expected in ((5, (list("abcde"), "multi_label_classification")), (3, (None, None))):
        model = timm.create_model(f"local-dir:{tmp_path / 'base'}", pretrained=True, num_classes=outputs)
        export(model, tmp_path / "out", overwrite=True)
        config = json.loads((tmp_path / "out/config.json").read_text())
        assert (config["pretrained_cfg"].get("label_names"), config.get("problem_type")) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": ["a", "b"]}, "2 labels for a model with 5"),
        ({"labels": "abcde"}, "list of names"),
        ({"labels": set("abcde")}, "list of names"),
        ({"labels": dict(enumerate("abcde"))}, "list of names"),
        ({"task": "multi-label"}, "task must be"),
        ({"data_config": {"size": 16}}, "not size"),
        ({"data_config": {"mean": (0.5, 0.5)}}, "mean must have"),
        ({"data_config": {"crop_mode": "stretch"}}, "crop_mode must be"),
        ({"model": torch.nn.Linear(1, 1)}, "convert this Linear"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        export(**{"model": small(NAME), "folder": tmp_path / "out"} | arguments)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("place", [".", ".."])
def test_the_working_directory_is_never_replaced(tmp_path, monkeypatch, place):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(FileExistsError, match="working directory"):
        export(small(NAME), place)
    assert Path.cwd() == tmp_path / "here"


@pytest.mark.parametrize("wrap", [lambda block: torch.compile(block, backend="eager"), checkpoint_wrapper])
def test_a_model_whose_blocks_are_wrapped(tmp_path, wrap):
    model, x = small(NAME), torch.randn(1, 3, 16, 16)
    expected = model(x)
    model.blocks[0] = wrapped = wrap(model.blocks[0])
    model.blocks[1].compile(backend="eager")
    export(model, tmp_path)
    assert model.blocks[0] is wrapped
    for loaded in (timm.create_model(f"local-dir:{tmp_path}", pretrained=True), from_state(NAME, model.state_dict())):
        assert_close(loaded.eval()(x), expected)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        (NAME, {"pyramid": True, "depth": 4}),
        (NAME, {"pyramid": True, "depth": 4, "out_indices": (0, 1)}),
        ("swin_relbias_tiny", {"feature_cls": "getter"}),
    ],
)
def test_a_feature_model_comes_back_with_its_own_layers(tmp_path, name, args):
    model, x = small(name, features_only=True, **args), torch.randn(1, 3, 32, 48)
    export(model, tmp_path)
    assert_close(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(x), model(x))
    with pytest.raises(ValueError, match="features_only model's"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True, features_only=False)


@pytest.mark.parametrize("route", ["wrapper", "convert"])
@pytest.mark.parametrize("labels", [None, ["x", "y"]])
def test_transformers_wrapper_loses_nothing(tmp_path, route, labels):
    export(small(NAME), tmp_path / "base", labels=list("abcde"), data_config={"mean": MEAN}, license="mit")
    head = {"id2label": dict(enumerate(labels)), "num_labels": 2, "ignore_mismatched_sizes": True} if labels else {}
    wrapper = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base", **head)
    export(convert(wrapper) if route == "convert" else wrapper, tmp_path / "out")
    saved, x = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval(), torch.randn(1, 3, 16, 16)
    cfg = saved.pretrained_cfg
    assert (cfg["label_names"], cfg["mean"], cfg["license"]) == (labels or list("abcde"), MEAN, "mit")
    assert_close(saved(x), wrapper(x).logits)


@pytest.mark.parametrize("names", ["xy", "vwxyz"])
def test_a_folder_that_transformers_saved_has_the_new_heads_labels_and_task(tmp_path, names):
    export(small(NAME), tmp_path / "base", labels=list("abcde"))
    head = {"id2label": dict(enumerate(names)), "num_labels": len(names), "problem_type": "multi_label_classification"}
    load = transformers.AutoModelForImageClassification.from_pretrained
    load(tmp_path / "base", ignore_mismatched_sizes=True, **head).save_pretrained(tmp_path)
    model = convert(tmp_path)
    assert (model.pretrained_cfg["label_names"], task_of(model)) == (list(names), "multilabel")
    assert list(load(tmp_path).config.id2label.values()) == list(names)


def test_at_imagenets_count_the_names_hold_and_are_never_those_of_an_old_head(tmp_path):
    names, load = [f"kind {n}" for n in range(1000)], transformers.AutoModelForImageClassification.from_pretrained
    export(small(NAME, num_classes=1000), tmp_path / "base", labels=names)
    assert list(load(tmp_path / "base").config.id2label.values()) == names
    load(tmp_path / "base", num_labels=2, ignore_mismatched_sizes=True).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="1000 label_names of its old head"):
        assert "label_names" not in convert(tmp_path).pretrained_cfg


def test_a_timm_model_without_the_wrapper_that_holds_its_config_is_refused(tmp_path):
    export(small(NAME), tmp_path / "base")
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base").timm_model
    with pytest.raises(ValueError, match="in place of its timm_model"):
        export(model, tmp_path / "out")


def test_a_transposed_weight_is_saved(tmp_path):
    model, x = small(NAME), torch.randn(1, 3, 16, 16)
    model.head.weight.data = torch.randn(32, 5).t()
    export(model, tmp_path)
    assert_close(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(x), model(x))
    assert not model.head.weight.is_contiguous()
