"""`timm_rope_vit.export`, for people with their own training loop."""

import copy
import json

import pytest
import timm
import torch
from support import small
from torch.testing import assert_close

from timm_rope_vit import export

NAME = "vit_rope_mixed_tiny"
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
