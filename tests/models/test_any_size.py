from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torch.nn.functional as F
from support import TINY, gradients, small, small_args
from torch.testing import assert_close

SIZES = [(16, 16), (9, 31), (1, 1), (3, 40), (33, 17)]
pytestmark = pytest.mark.parametrize("name", TINY)


def test_one_instance_serves_any_size_like_a_fresh_one(name):
    model = small(name, abs_pos=True)
    for size in SIZES:
        x = torch.randn(2, 3, *size)
        fresh = timm.create_model(name, abs_pos=True, **small_args(name)).eval()
        fresh.load_state_dict(model.state_dict())
        assert torch.equal(model(x), fresh(x))
        assert_close(model(x[1:]), model(x)[1:])


def test_an_incomplete_patch_is_filled_with_zeros(name):
    model, x = small(name), torch.randn(1, 3, 15, 19)
    assert torch.equal(model(x), model(F.pad(x, (0, 1, 0, 1))))


def test_an_empty_batch_trains(name):
    model = small(name).train()
    for size in [*SIZES, (104, 104)]:
        logits = model(torch.zeros(0, 3, *size))
        assert logits.shape == (0, 5)
        assert not any(gradient.any() for gradient in gradients(logits, model.parameters()))


def test_two_sizes_before_one_checkpointed_backward(name):
    model, images = small(name).train(), [torch.randn(2, 3, 16, 24), torch.randn(1, 3, 27, 9)]
    expected = gradients(torch.cat([model(x) for x in images]), model.parameters())
    model.set_grad_checkpointing()
    assert_close(gradients(torch.cat([model(x) for x in images]), model.parameters()), expected)


def test_two_threads_at_different_sizes(name):
    model, images = small(name), [torch.randn(1, 3, *size) for size in SIZES * 4]
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(model, images)), [model(x) for x in images])


def test_training_after_inference_mode(name):
    model, x = small(name), torch.randn(2, 3, 20, 12)
    with torch.inference_mode():
        expected = model(x)
    logits = model.train()(x)
    assert_close(logits, expected.clone())
    assert all(gradient.any() for gradient in gradients(logits, model.parameters()))


def test_weights_changed_in_eval_mode_take_effect(name):
    model, other, x = small(name), small(name), torch.randn(1, 3, 20, 12)
    ema = timm.utils.ModelEmaV3(model, decay=0.0)
    with torch.no_grad():
        ema(x)
        ema.update(other)
        assert_close(ema(x), other(x))


def test_half_precision_stays_close(name):
    model, x = small(name, abs_pos=True), torch.randn(2, 3, 20, 36)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(x)
    assert all(gradient.isfinite().all() for gradient in gradients(mixed, model.parameters()))
    for logits in (mixed, model.bfloat16()(x.bfloat16())):
        assert logits.dtype == torch.bfloat16
        assert_close(logits.float(), expected, rtol=0, atol=0.15)


def test_bad_input_is_named(name):
    model = small(name)
    with pytest.raises(ValueError, match=r"takes 3 channels.*in_chans"):
        model(torch.zeros(1, 16, 16, 3))
    with pytest.raises(ValueError, match=r"\(batch, channels, height, width\)"):
        model(torch.zeros(3, 16, 16))
    with pytest.raises(TypeError, match="rope_thetta"):
        small(name, rope_thetta=10)
    with pytest.raises(ValueError, match="rope must be one of"):
        small(name, rope="axail")
    with pytest.raises(ValueError, match="multiple of 4"):
        small(name, rope="axial", embed_dim=12)
