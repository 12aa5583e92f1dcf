"""An update, from the training that makes it to the model that merges it."""

from functools import partial

import pytest
import torch
from designs import plain_vit
from forgetting import PositionPenalty
from packing import continue_from, save_update, update_of
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from tiling import TiledTargets
from torch.testing import assert_close

from timm_rope_vit import convert, distil
from timm_rope_vit.distillation.batches import Shape
from timm_rope_vit.distillation.low_rank import merge_updates
from timm_rope_vit.distillation.training import Recipe
from timm_rope_vit.formats.updates import needs_update, with_update

pytestmark = pytest.mark.filterwarnings("ignore:On held-out crops")
SCAN = Image.fromarray(load_sample_image("china.jpg")).reduce(4)
RECIPE = Recipe(
    rank=2,
    rates={"": 1e-2},
    shapes=(Shape((16, 16), (16, 16)), Shape((24, 32), (24, 32), side_by_side=2)),
    targets=TiledTargets,
    penalty=PositionPenalty().of_step,
)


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

    images = torch.randn(2, 3, 16, 24)
    expected = student(images)
    merge_updates(student)
    assert_close(student(images), expected, rtol=0, atol=1e-4)
    assert merged.keys() == student.state_dict().keys()
    for key, trained in student.state_dict().items():
        assert (merged[key] - trained).norm() <= 0.02 * (trained - source.get(key, 0)).norm(), key


def test_a_run_goes_on_from_a_saved_update(tmp_path):
    source, file, images = convert(plain_vit()), tmp_path / "update.safetensors", torch.randn(2, 3, 16, 16)
    first = distil(source, SCAN, steps=6, recipe=RECIPE, rope="axial")
    save_update(update_of(first, source.state_dict()), source.state_dict(), "me/source", file)
    still = Recipe(rank=2, rates={"": 0.0}, start=partial(continue_from, file))
    second = distil(source, SCAN, steps=1, recipe=still, rope="axial")
    assert_close(second(images), first(images), rtol=0, atol=0.02)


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
