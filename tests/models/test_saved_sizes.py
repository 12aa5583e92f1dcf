"""The training grid, the window and the embedding's grid survive whatever is done to a model's tensors."""

import pytest
import torch
from support import small
from timm.utils import ModelEmaV2, ModelEmaV3
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

OPTIONS = {"rope_coords": "rescaled", "abs_pos": True}
CASES = {"vit_rope_axial_tiny": {"img_size": 96}, "swin_rope_axial_tiny": {"img_size": 48, "window_size": 24}}


def sizes(model):
    return {key: t.round().tolist() for key, t in model.state_dict().items() if key.endswith(("_grid", "window"))}


def torchs_average(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9995), use_buffers=True)
    for _ in range(20):
        average.update_parameters(model)
    return average.module.state_dict()


def timms_average(kind):
    def average(model):
        ema = kind(model, decay=0.9995)
        for _ in range(20):
            ema.update(model)
        return ema.module.state_dict()

    return average


def by_hand(model):
    return {key: (0.9995 * t + (1 - 0.9995) * t).to(t.dtype) for key, t in model.state_dict().items()}


def soup(model):
    return {key: sum(t / 7 for _ in range(7)) for key, t in model.state_dict().items()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "average", [torchs_average, timms_average(ModelEmaV2), timms_average(ModelEmaV3), by_hand, soup]
)
def test_averaging_keeps_every_size(name, average):
    model, loaded, x = (
        small(name, **OPTIONS, **CASES[name]),
        small(name, **OPTIONS, **CASES[name]),
        torch.randn(1, 3, 20, 28),
    )
    loaded.load_state_dict(average(model))
    assert list(sizes(loaded).values()) == [[24, 24]] * len(sizes(model))
    assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_cast_keeps_a_size_that_16_bits_cannot_hold(name):
    options = OPTIONS | {"patch_size": 1, "img_size": (1, 257)} | ({"window_size": (1, 257)} if "swin" in name else {})
    model, loaded = small(name, **options), small(name, **options)
    cast = {key: tensor.bfloat16() for key, tensor in model.state_dict().items()}
    loaded.load_state_dict(cast)
    assert (
        list(sizes(loaded).values()) == list(sizes(model.bfloat16().float()).values()) == [[1, 257]] * len(sizes(model))
    )
    with pytest.raises(ValueError, match="may have rounded"):
        small(name, **options | {"img_size": 4}).load_state_dict(cast)


def test_a_merge_of_two_training_grids_is_refused():
    one, other = (small("vit_rope_axial_tiny", img_size=size) for size in (16, 20))
    with pytest.raises(ValueError, match="mixes models of different sizes"):
        one.load_state_dict({key: (t + other.state_dict()[key]) / 2 for key, t in one.state_dict().items()})
