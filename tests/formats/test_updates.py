"""An update, from the training that makes it to the model that merges it."""

import pytest
import torch
from designs import plain_vit
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from torch.testing import assert_close

from timm_rope_vit import convert, distil
from timm_rope_vit.distillation.batches import Canvas
from timm_rope_vit.distillation.low_rank import update_of
from timm_rope_vit.distillation.training import Recipe
from timm_rope_vit.formats.updates import needs_update, save_update, with_update

pytestmark = pytest.mark.filterwarnings("ignore:On held-out crops")
SCAN = Image.fromarray(load_sample_image("china.jpg")).reduce(4)
RECIPE = Recipe((Canvas(), Canvas(2, 3, side_by_side=2)), rank=2, rates={"": 1e-2})


@pytest.fixture(params=[{}, {"rope": "axial"}], ids=["table", "axial"])
def made(request, tmp_path):
    source, file = convert(plain_vit()), tmp_path / "update.safetensors"
    student = distil(source, SCAN, steps=6, recipe=RECIPE, **request.param)
    save_update(update_of(student, source.state_dict()), source.state_dict(), "me/source", file)
    return source.state_dict(), student, file


def test_the_merged_weights_are_the_trained_ones(made):
    source, student, file = made
    untouched = {key: tensor.clone() for key, tensor in source.items()}
    merged = with_update(source, file)
    assert_close(source, untouched, rtol=0, atol=0)
    assert needs_update(source) and not needs_update(merged) and not needs_update(source | merged)

    keys = {key.replace(".parametrizations.weight.original", ".weight") for key in student.state_dict()}
    assert merged.keys() == {key for key in keys if "parametrizations" not in key}
    for key, tensor in merged.items():
        layer, _, name = key.rpartition(".")
        trained = getattr(student.get_submodule(layer), name)
        assert (tensor - trained).norm() <= 0.02 * (trained - source.get(key, 0)).norm(), key


def test_a_matrix_follows_the_formats_formula(made):
    source, _, file = made
    key = "blocks.1.attn.qkv.weight"
    stored = {name.removeprefix(key): tensor.double() for name, tensor in load_file(file).items()}
    expected = source[key].double()
    for head, basis in enumerate(stored.get(":basis", [])):
        expected[16 * head : 16 * head + 16] = basis @ expected[16 * head : 16 * head + 16]
    for up, scale, down in zip(stored[":up"].T, stored[":scale"], stored[":down"], strict=True):
        expected += scale * torch.outer(up, down)
    with torch.autocast("cpu"):
        assert_close(with_update(source, file)[key], expected.float())


def test_only_the_source_or_its_copy_in_float16_fits(made):
    source, _, file = made
    rounded = {key: tensor.half().float() for key, tensor in source.items()}
    assert_close(with_update(rounded, file), with_update(source, file), rtol=0.01, atol=0.01)
    for key in ("blocks.1.mlp.fc2.weight", "norm.bias", "patch_embed.proj.weight"):
        changed = source[key].clone()
        changed.view(-1)[-1] += 0.01
        with pytest.raises(ValueError, match=r"update to the weights of me/source, but these .* different.*distil"):
            with_update(source | {key: changed}, file)
