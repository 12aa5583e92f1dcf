"""`timm_rope_vit.export`, for people with their own training loop."""

import copy
import json
import re

import pytest
import timm
import torch
from huggingface_hub import ModelCard
from support import small
from torch.testing import assert_close

from timm_rope_vit import export

NAME = "vit_rope_mixed_tiny"
CLIPS = {"img_size": (6, 16, 16), "patch_size": (2, 4, 4)}
WRAPPERS = {
    "plain": lambda model: model,
    "averaged": torch.optim.swa_utils.AveragedModel,
    "timm's EMA": timm.utils.ModelEmaV3,
    "compiled": lambda model: torch.compile(model, backend="eager"),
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
        assert (config.get("label_names"), config.get("problem_type")) == expected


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
