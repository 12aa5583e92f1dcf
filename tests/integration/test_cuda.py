"""Whole models and commands on a GPU. The oracle is the same model on a CPU, in float64 and plain math.

The `device` fixture also runs a test on meta tensors. They take the CUDA path, and show a tensor that stayed on the CPU
or a value that the host reads, but hold no values to compare.
"""

import contextlib
import copy

import numpy as np
import pytest
import timm
import torch
from designs import DESIGNS, SIZES, VITS, WHOLE_PATCHES, images_of, model_of, naflex, padded, plain_vit, volume_model
from PIL import Image
from support import TINY, fit_run, gradients, photos, sharpen
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from timm_rope_vit import Attention, distil, set_attention_backend

GPU = "cuda"
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
# Real widths and lengths reach other kernels than small ones do. The last two exceed the budget of one call.
FULL_SIZE = {
    "axial": ("vit_rope_axial_small", {"depth": 1}, (4, 3, 224, 320)),
    "mixed": ("vit_rope_mixed_small", {"depth": 1}, (4, 3, 224, 320)),
    "table": ("vit_relbias_small", {"depth": 1}, (4, 3, 224, 320)),
    "windows": ("vit_relbias_small", {"depth": 1, "window_size": 16}, (2, 3, 640, 720)),
    "swin": ("swin_rope_mixed_tiny", {"depths": [2], "num_heads": [3], "rel_bias": "table"}, (2, 3, 224, 250)),
    "large table": ("vit_relbias_small", {"depth": 1}, (1, 3, 1344, 1344)),
    "sam": ("vit_relbias_sam_base", {"depth": 2, "global_attn_indexes": [1], "num_classes": 5}, (2, 3, 1024, 1024)),
}
# cuDNN's backward pass has given NaN under a mask where the keys number 64 modulo 128 (pytorch issue 196678).
ONE_STAGE, ONE_BLOCK = {"depths": [2], "num_heads": [3]}, {"depth": 1, "global_pool": "avg"}
SAM_WINDOWS = {"class_token": False, "window_size": 14, "window_mode": "padded", "rel_bias": "decomposed"}
MASKED_LENGTHS = {
    **{f"swin {side}": ("swin_rope_axial_tiny", ONE_STAGE | {"window_size": side}, 200) for side in (7, 8, 12, 16, 24)},
    **{
        f"tiles {side}, {prefix} prefix": (
            "vit_rope_axial_small",
            ONE_BLOCK | {"window_size": side, "class_token": prefix > 0},
            16 * (side + 3),
        )
        for side, prefix in ((8, 0), (8, 1), (16, 1), (24, 0), (37, 1))
    },
    "padded global": ("vit_rope_axial_small", ONE_BLOCK | {"class_token": False}, 384),
    "padded windows": ("vit_rope_axial_small", ONE_BLOCK | SAM_WINDOWS, 384),
}


class OnOneDevice(TorchDispatchMode):
    """Meta kernels often accept a CPU tensor beside their own, which CUDA's would refuse."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim > 0]
        devices = {x.device.type for x in tensors}
        assert len(devices) <= 1 or func is torch.ops.aten.copy_.default, f"{func} mixes {devices}"
        if func.namespace == "timm_rope_vit" and "triton" not in args:  # made of PyTorch's operations: look inside
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args)
        return func(*args, **kwargs or {})


@pytest.fixture(params=[pytest.param("meta", marks=pytest.mark.ci), pytest.param(GPU, marks=pytest.mark.cuda)])
def device(request):
    with OnOneDevice() if request.param == "meta" else contextlib.nullcontext():
        yield request.param


def dtypes_on(device):
    return [torch.float32] if device == "meta" else list(TOLERANCES)  # meta tensors have no autocast


@pytest.fixture(autouse=True)
def _exact_convolutions_and_a_fresh_compiler(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()


def moved(inputs, device, dtype=torch.float32):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype), inputs)


def autocast(dtype):
    return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(GPU, dtype)


def step(model, inputs, dtype=torch.float32):
    """The features, and their gradients for the weights of attention and of the embeddings."""
    with autocast(dtype):
        features = model.forward_features(**inputs)
    trained = {name: parameter for name, parameter in model.named_parameters() if "attn." in name or "embed" in name}
    return {"features": features} | dict(zip(trained, gradients(features, trained.values()), strict=True))


def formula(model, inputs, device="cpu"):
    """The results of `step` in float64, or None for a model that has no values."""
    if next(model.parameters()).is_meta:
        return None
    set_attention_backend("math")
    results = step(copy.deepcopy(model).to(device, torch.float64), moved(inputs, device, torch.float64))
    set_attention_backend("auto")
    return results


def assert_near(actual, expected, dtype):
    """A gradient that is zero in theory, as that of k's bias may be, is judged against the others."""
    if expected is None:
        assert all(value.is_meta for value in actual.values())
        return
    floor = 0.05 * torch.stack([value.norm() for value in expected.values()]).median()
    for name, got in actual.items():
        want = expected[name]
        assert (got.to(want) - want).norm() / (want.norm() + floor) < TOLERANCES[dtype], (name, dtype)


def batches(design, has_values):
    """The host reads the sizes of a NaFlex batch, and those that it hands to a registered encoding."""
    x, sizes = padded(images_of(SIZES), 0.0)
    yield {"x": x.detach()}
    if has_values or "registered" not in design:
        yield {"x": x.detach(), "image_sizes": sizes}
    if design in VITS and design not in ("sam", "registered"):
        if has_values:
            yield {"x": naflex([image.detach() for image in images_of(WHOLE_PATCHES)])}
        yield {"x": x.detach(), "keep_indices": torch.rand(len(x), 49).argsort()[:, :20]}


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("design", DESIGNS)
def test_every_design_batch_and_precision(device, design, in_chunks, monkeypatch):
    if in_chunks and device == "meta" and design not in ("table", "windows", "sam"):
        pytest.skip("meta kernels are slow, and these three make every kind of chunk")
    if in_chunks:
        monkeypatch.setattr("timm_rope_vit.ops.fast.plan.BUDGET", 2**12 if device == GPU else 2**15)
    model = model_of(design).to(device)
    for inputs in batches(design, has_values=device == GPU):
        expected, inputs = formula(model, inputs), moved(inputs, device)
        for dtype in dtypes_on(device):
            assert_near(step(model, inputs, dtype), expected, dtype)
            with torch.no_grad() if device == "meta" else torch.inference_mode(), autocast(dtype):
                assert_near({"features": model.forward_features(**inputs)}, expected, dtype)


@pytest.mark.parametrize(
    ("design", "rotation"),
    [*((design, "torch") for design in FULL_SIZE), ("mixed", "triton"), ("axial", "triton"), ("swin", "triton")],
)
def test_real_widths_and_lengths(device, design, rotation):
    name, arguments, shape = FULL_SIZE[design]
    model = sharpen(timm.create_model(name, device=device, **arguments))
    inputs = {"x": torch.randn(shape, device=device)}
    expected = formula(model, inputs, device)
    set_attention_backend(rotation=rotation)
    for dtype in dtypes_on(device):
        assert_near(step(model, inputs, dtype), expected, dtype)


@pytest.mark.parametrize("design", MASKED_LENGTHS)
def test_masked_windows_and_tiles_with_very_low_logits_have_finite_gradients(device, design):
    name, arguments, side = MASKED_LENGTHS[design]
    model = timm.create_model(name, device=device, drop_path_rate=0.0, init_values=0, **arguments)
    for attn in [module for module in model.modules() if isinstance(module, Attention)]:
        q, k, _ = attn.qkv.bias.detach().view(3, attn.num_heads, attn.head_dim)
        q[:, -1], k[:, -1] = 30.0, -4.0 / attn.scale  # RoPE hardly turns the last channel, so logits are near -120
    sizes = torch.tensor([[side, side], [side - 20, side - 40]], device=device)
    x = torch.randn(2, 3, side, side, device=device, requires_grad=True)
    for dtype in dtypes_on(device)[-2:]:
        with autocast(dtype):
            features = model.forward_features(x, image_sizes=sizes)
        (gradient,) = gradients(features, [x])
        assert gradient.is_meta or gradient.isfinite().all(), dtype


@pytest.mark.parametrize("name", TINY)
def test_volumes(device, name):
    model = volume_model(name).to(device)
    inputs = {"x": torch.randn(2, 3, 5, 18, 27, device=device)}
    for dtype in dtypes_on(device):
        assert_near(step(model, inputs, dtype), formula(model, inputs), dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("design", ["rescaled", "table", "windows", "sam", "swinv2"])
def test_second_derivatives(design):
    def penalty_gradients(model, x):
        (slope,) = torch.autograd.grad(model.forward_features(x.requires_grad_()).sin().sum(), x, create_graph=True)
        qkvs = {name: parameter for name, parameter in model.named_parameters() if "qkv.weight" in name}
        return dict(zip(qkvs, gradients(slope.square(), qkvs.values()), strict=True))

    model, x = model_of(design), torch.randn(2, 3, 19, 26)
    actual = penalty_gradients(copy.deepcopy(model).to(GPU), x.to(GPU))
    set_attention_backend("math")
    assert_near(actual, penalty_gradients(model.double(), x.detach().double()), torch.float32)


@pytest.mark.cuda
@pytest.mark.parametrize("design", DESIGNS)
def test_a_training_step_is_one_cuda_graph(design):
    """Capture fails if the host waits for the GPU, or copies anything to it."""
    model, inputs = model_of(design).to(GPU), {"x": torch.randn(2, 3, 27, 33, device=GPU)}
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, inputs, torch.float16)
    with torch.cuda.graph(graph, stream=stream):
        results = step(model, inputs, torch.float16)
    inputs["x"].normal_()
    graph.replay()
    assert_near(results, formula(model, inputs), torch.float16)


@pytest.mark.cuda
@pytest.mark.parametrize("design", ["rescaled", "table", "windows", "sam", "swin mixed", "swinv2"])
def test_inductor(design):
    model, inputs = model_of(design).to(GPU), {"x": torch.randn(2, 3, 27, 33, device=GPU)}
    expected = formula(model, inputs)
    model.forward_features = torch.compile(model.forward_features, fullgraph=True)
    assert_near(step(model, inputs, torch.float16), expected, torch.float16)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["vit_rope_mixed_tiny", "swin_relbias_tiny"])
def test_commands_give_what_they_give_on_a_cpu(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "validation"):
        photos(tmp_path / "data" / split, "plain")
    fit_run(tmp_path / "run.pth.tar", tmp_path / "data", name)
    cli("prepare", "data", "prepared")

    def results(device, out):
        def printed(*arguments):
            code, text, errors = cli(*arguments, "--device", device, "--precision", "float32")
            assert code == 0, errors
            return text

        printed("export", "run.pth.tar", out)
        printed("embed", out, "data/train", "--out", f"{out}.npz")
        printed("embed", out, "data/train", "--dense", "--picture", "--out", f"{out}-dense.npz")
        printed("sweep", out, "--data", "data/validation", "--sizes", 16, 24, "--out", f"{out}-sweep")
        printed("fit", "prepared", f"{out}-fit", "--model", out)
        scores = (tmp_path / f"{out}-sweep/sweep.csv").read_text().replace(out, "")
        scores += printed("evaluate", f"{out}-fit", "prepared")
        arrays = np.load(f"{out}.npz")["embeddings"], np.load(f"{out}-dense.npz")["features_0"]
        return (scores, printed("predict", out, "data/validation/red/0.png")), arrays

    (texts, arrays), (expected_texts, expected_arrays) = results(GPU, "first"), results("cpu", "second")
    assert texts == expected_texts
    assert_close(arrays, expected_arrays, rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:On held-out crops", "ignore:.*one pixel apart")
@pytest.mark.parametrize("options", [{}, {"rope": "axial"}, {"rope": "mixed"}])
def test_distilling_learns_as_on_a_cpu(options):
    teacher, datasets = plain_vit(), pytest.importorskip("sklearn.datasets")
    photo, x = Image.fromarray(datasets.load_sample_image("china.jpg")), torch.randn(16, 3, 16, 16)

    def error(device):
        student = distil(teacher, photo, steps=40, device=device, **options)
        return (student.forward_features(x) - teacher.forward_features(x)).norm()

    assert error(GPU) < 1.1 * error("cpu")
