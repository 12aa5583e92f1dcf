"""Coordinates that vary in training, beside timm's."""

import pytest
import timm
import torch
from support import SMALL_VIT, among, gradients, sharpen, small
from torch.testing import assert_close
from transformers_models import build

from timm_rope_vit import convert, export
from timm_rope_vit.hub.folder import model_arguments
from timm_rope_vit.layers.augmentation import CoordAugmentation

RANGES = {"rope_shift_coords": 0.7, "rope_jitter_coords": 1.5, "rope_rescale_coords": 2.0}
SOURCES = {
    "axial": ("vit_small_patch16_rope_224", {}),
    "rescaled": ("vit_small_patch16_rope_224", {"ref_feat_shape": (3, 3)}),
    "mixed": ("vit_small_patch16_rope_mixed_224", {}),
    "centered": ("vit_small_patch16_dinov3", {}),
}
DESIGNS = {
    "vit": ("vit_rope_axial_tiny", {}),
    "windows": ("vit_rope_mixed_tiny", {"window_size": 2, "global_attn_indexes": [1]}),
    "swin": ("swin_rope_mixed_tiny", {}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_one_draw_gives_timms_outputs(kind, monkeypatch):
    name, options = SOURCES[kind]
    source = sharpen(timm.create_model(name, **SMALL_VIT | RANGES | options, num_classes=5, drop_path_rate=0.0))
    model, images = convert(source), torch.randn(2, 3, 16, 16)
    assert RANGES.items() <= model_arguments(model).items()
    at_rest = model(images)
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda noise, low, high: noise.fill_(low + 0.9 * (high - low)))
    monkeypatch.setattr(torch, "rand", lambda shape, **options: torch.full(shape, 0.9, **options))
    assert_close(model.train()(images), source.train()(images), rtol=0, atol=2e-4)
    assert not torch.allclose(model(images), at_rest, atol=0.01)


def test_the_axes_share_only_the_rescaling():
    def draws(*ranges):
        return torch.stack([CoordAugmentation(2, *ranges)(torch.zeros(1)) for _ in range(500)]).unbind(1)

    (shifts, jitters), (no_shifts, scales) = draws(3, 2, None), draws(None, None, 2)
    for values in (shifts / 3, jitters.log2(), scales.log2()):  # each is uniform between -1 and 1
        assert_close(values.quantile(torch.linspace(0, 1, 5)), torch.linspace(-1, 1, 5), rtol=0, atol=0.12)
    assert max(abs(torch.corrcoef(values.T)[0, 1]) for values in (shifts, jitters)) < 0.15
    assert torch.equal(*scales.T) and not no_shifts.any()


@pytest.mark.parametrize("design", DESIGNS)
def test_it_acts_only_in_training_and_checkpointing_repeats_no_draw(design, tmp_path):
    name, options = DESIGNS[design]
    model, plain, images = small(name, **options | RANGES), small(name, **options), torch.randn(2, 3, 16, 24)
    plain.load_state_dict(model.state_dict())
    assert torch.equal(model(images), plain(images))
    assert not torch.allclose(model.train()(images), model(images), atol=1e-3)

    def step():
        torch.manual_seed(1)
        return gradients(model(images), model.parameters())

    expected = step()
    model.set_grad_checkpointing()
    assert_close(step(), expected)
    export(model, tmp_path)
    assert RANGES.items() <= model_arguments(timm.create_model(f"local-dir:{tmp_path}")).items()


@pytest.mark.filterwarnings("ignore:.*jit.*deprecated")
@pytest.mark.parametrize("design", among(DESIGNS, quick=["vit"]))
@pytest.mark.parametrize("record", ["compile", "script", "fx"])
def test_a_recorded_model_draws_anew_on_each_pass(design, record):
    name, options = DESIGNS[design]
    model, images = small(name, **options | RANGES).train(), torch.randn(2, 3, 16, 24)
    model.set_grad_checkpointing(record == "compile")
    recorders = {"script": torch.jit.script, "fx": torch.fx.symbolic_trace}
    recorded = recorders.get(record, lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"))(model)
    torch.manual_seed(1)
    expected = model(images)
    torch.manual_seed(1)
    first = recorded(images)
    first.sum().backward()
    assert_close(first, expected, rtol=0, atol=1e-4)
    assert not torch.allclose(first, recorded(images), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*needs fine-tuning", "ignore:No preprocessor_config")
def test_transformers_dinov3_brings_its_rescaling_which_goes_with_its_rope():
    model = convert(build("dinov3"))
    assert model_arguments(model)["rope_rescale_coords"] == 2.0
    assert convert(model, rope="none", exact=False).coord_augmentation is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit_rope_axial_tiny", {"rope_jitter_coords": 0.5}, "must lie between 1"),
        ("vit_rope_axial_tiny", {"rope_shift_coords": -1}, "must lie between 0"),
        ("vit_relbias_tiny", {"rope_rescale_coords": 2}, "acts on axial and mixed RoPE"),
    ],
)
def test_a_range_that_cannot_act_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        small(name, **options)
