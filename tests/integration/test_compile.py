import pytest
import torch
from support import TINY, among, gradients, small
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

SIZES = [(32, 32), (48, 48), (40, 56), (37, 61), (64, 24), (16, 16), (19, 70), (104, 104), (12, 14), (33, 33)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_matches_eager(compiled, model, x):
    actual, expected = compiled(x), model(x)
    assert_close(
        (actual, *gradients(actual, model.parameters())),
        (expected, *gradients(expected, model.parameters())),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("name", among(TINY, quick=["vit_relbias_tiny"]))
def test_one_graph_forward_and_backward(name):
    model = small(name).train()
    assert_matches_eager(torch.compile(model, backend="aot_eager", fullgraph=True), model, torch.randn(2, 3, 19, 26))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param("vit_rope_mixed_tiny", {"depth": 1}, marks=pytest.mark.ci),
        pytest.param("swin_rope_mixed_tiny", {"depths": [2], "num_heads": [2]}, marks=pytest.mark.slow),
    ],
)
def test_inductor_trains_each_backbone(name, shape):
    model = small(name, rel_bias="table", **shape).train()
    assert_matches_eager(torch.compile(model, fullgraph=True), model, torch.randn(2, 3, 19, 26))


@pytest.mark.parametrize("name", among(TINY))
def test_ten_image_sizes_compile_to_at_most_four_graphs(name):
    model, counter = small(name, abs_pos=True).train(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for size in SIZES:
        assert_matches_eager(compiled, model, torch.randn(2, 3, *size))
    assert counter.frame_count <= 4


@pytest.mark.slow
def test_windows_compile_once_for_all_sizes_on_each_side_of_the_split():
    model, counter = small(TINY[2], depth=1, window_size=3).train(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for size in [*SIZES, (120, 108)]:
        assert_matches_eager(compiled, model, torch.randn(2, 3, *size))
    assert counter.frame_count <= 4


@pytest.mark.parametrize("zeroed", [None, torch.tensor([[False], [True], [False], [False]])])
def test_the_gather_of_dynamic_graphs_passes_opcheck(zeroed):
    arguments = (torch.randn(2, 3, 5), torch.tensor([2, 0, 1, 0]), zeroed)
    torch.library.opcheck(torch.ops.timm_rope_vit.gather_rows, arguments)


@pytest.mark.ci
@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_rope_mixed_tiny"])
def test_a_layout_passes_into_checkpointed_and_separately_compiled_blocks(name):
    shape = {"depths": [4], "num_heads": [2]} if name.startswith("swin") else {"window_size": 3}
    model, x = small(name, **shape).train(), torch.randn(2, 3, 19, 26)
    model.set_grad_checkpointing()
    assert_matches_eager(torch.compile(model, backend="aot_eager", fullgraph=True), model, x)

    model.set_grad_checkpointing(False)
    expected, counter = model(x), CompileCounterWithBackend("eager")
    for info in model.describe_blocks():
        info.block.compile(backend=counter, fullgraph=True)
    for _ in range(2):
        assert_close(model(x), expected, rtol=1e-3, atol=1e-4)
    assert counter.frame_count <= 2  # equal blocks share a graph, and a Swin's are plain or shifted
