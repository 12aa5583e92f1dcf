"""Whole models and commands on a GPU. The oracle is the same model on a CPU, in float64 and plain math."""

import copy
import itertools

import numpy as np
import pytest
import timm
import torch
from designs import DESIGNS, SIZES, VITS, WHOLE_PATCHES, images_of, model_of, naflex, padded, plain_vit, volume_model
from PIL import Image
from sklearn.datasets import load_sample_image
from support import TINY, fit_run, gradients, photos, sharpen
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from timm_rope_vit import distil, set_attention_backend

pytestmark = pytest.mark.cuda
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


@pytest.fixture(autouse=True)
def _exact_convolutions_and_a_fresh_compiler(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()


def moved(inputs, device, dtype=torch.float32):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype), inputs)


def step(model, inputs, dtype=torch.float32):
    """The features, and their gradients for the weights of attention and of the embeddings."""
    with torch.autocast(GPU, dtype, enabled=dtype != torch.float32):
        features = model.forward_features(**inputs)
    trained = {name: parameter for name, parameter in model.named_parameters() if "attn." in name or "embed" in name}
    return {"features": features} | dict(zip(trained, gradients(features, trained.values()), strict=True))


def formula(model, inputs, device="cpu"):
    set_attention_backend("math")
    results = step(copy.deepcopy(model).to(device, torch.float64), moved(inputs, device, torch.float64))
    set_attention_backend("auto")
    return results


def assert_near(actual, expected, dtype):
    """A gradient that is zero in theory, as that of k's bias may be, is judged against the others."""
    floor = 0.05 * torch.stack([value.norm() for value in expected.values()]).median()
    for name, got in actual.items():
        want = expected[name]
        assert (got.to(want) - want).norm() / (want.norm() + floor) < TOLERANCES[dtype], (name, dtype)


def batches(design):
    x, sizes = padded(images_of(SIZES), 0.0)
    yield {"x": x.detach()}
    yield {"x": x.detach(), "image_sizes": sizes}
    if design in VITS and design not in ("sam", "registered"):
        yield {"x": naflex([image.detach() for image in images_of(WHOLE_PATCHES)])}
        yield {"x": x.detach(), "keep_indices": torch.rand(len(x), 49).argsort()[:, :20]}


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("design", DESIGNS)
def test_every_design_batch_and_precision(design, in_parts, monkeypatch):
    if in_parts:
        monkeypatch.setattr("timm_rope_vit.ops.paths.BUDGET", 2**12)
    model = model_of(design).to(GPU)
    for inputs in batches(design):
        expected, inputs = formula(model, inputs), moved(inputs, GPU)
        for dtype in TOLERANCES:
            assert_near(step(model, inputs, dtype), expected, dtype)
            with torch.inference_mode(), torch.autocast(GPU, dtype, enabled=dtype != torch.float32):
                assert_near({"features": model.forward_features(**inputs)}, expected, dtype)


@pytest.mark.parametrize("design", FULL_SIZE)
def test_real_widths_and_lengths(design):
    name, arguments, shape = FULL_SIZE[design]
    model, inputs = sharpen(timm.create_model(name, **arguments)).to(GPU), {"x": torch.randn(shape, device=GPU)}
    expected = formula(model, inputs, GPU)
    for dtype, rotation in itertools.product(TOLERANCES, ("torch", "triton")):
        set_attention_backend(rotation=rotation)
        assert_near(step(model, inputs, dtype), expected, dtype)


@pytest.mark.parametrize("name", TINY)
def test_volumes(name):
    model = volume_model(name).to(GPU)
    inputs = {"x": torch.randn(2, 3, 5, 18, 27, device=GPU)}
    for dtype in TOLERANCES:
        assert_near(step(model, inputs, dtype), formula(model, inputs), dtype)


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


@pytest.mark.parametrize("design", ["rescaled", "table", "windows", "sam", "swin mixed", "swinv2"])
def test_inductor(design):
    model, inputs = model_of(design).to(GPU), {"x": torch.randn(2, 3, 27, 33, device=GPU)}
    expected = formula(model, inputs)
    model.forward_features = torch.compile(model.forward_features, fullgraph=True)
    assert_near(step(model, inputs, torch.float16), expected, torch.float16)


@pytest.mark.parametrize("name", ["vit_rope_mixed_tiny", "swin_relbias_tiny"])
def test_commands_give_what_they_give_on_a_cpu(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "validation"):
        photos(tmp_path / "data" / split, "plain")
    fit_run(tmp_path / "run.pth.tar", tmp_path / "data", name)

    def results(device, out):
        def printed(*arguments):
            code, text, errors = cli(*arguments, "--device", device)
            assert code == 0, errors
            return text

        printed("export", "run.pth.tar", out)
        printed("embed", out, "data/train", "--out", f"{out}.npz")
        printed("embed", out, "data/train", "--dense", "--picture", "--out", f"{out}-dense.npz")
        printed("sweep", out, "--data", "data/validation", "--sizes", 16, 24, "--out", f"{out}-sweep")
        scores = (tmp_path / f"{out}-sweep/sweep.csv").read_text().replace(out, "")
        arrays = np.load(f"{out}.npz")["embeddings"], np.load(f"{out}-dense.npz")["features_0"]
        return (scores, printed("predict", out, "data/validation/red/0.png")), arrays

    (texts, arrays), (expected_texts, expected_arrays) = results(GPU, "first"), results("cpu", "second")
    assert texts == expected_texts
    assert_close(arrays, expected_arrays, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:On held-out crops", "ignore:.*one pixel apart")
@pytest.mark.parametrize("options", [{}, {"rope": "axial"}, {"rope": "mixed"}])
def test_distilling_learns_as_on_a_cpu(options):
    teacher = plain_vit()
    photo, x = Image.fromarray(load_sample_image("china.jpg")), torch.randn(16, 3, 16, 16)

    def error(device):
        student = distil(teacher, photo, steps=40, device=device, **options)
        return (student.forward_features(x) - teacher.forward_features(x)).norm()

    assert error(GPU) < 1.1 * error("cpu")
