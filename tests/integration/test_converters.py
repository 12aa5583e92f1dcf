"""Converters that know only ordinary operators. These need `pip install openvino coremltools`."""

import pytest
import torch
from support import small
from torch.testing import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
DESIGNS = [
    ("vit_rope_axial_tiny", {}),
    ("vit_rope_mixed_tiny", {"window_size": 3, "abs_pos": True}),
    ("vit_relbias_tiny", {}),
    ("vit_relbias_tiny", {"window_size": 3, "coords": "index"}),
    ("swin_rope_mixed_tiny", {}),
    ("swin_relbias_tiny", {}),
]


@pytest.mark.parametrize(("name", "options"), DESIGNS)
def test_openvino_gives_the_same_logits(name, options, monkeypatch):
    monkeypatch.setenv("CI", "true")  # which switches off its telemetry
    openvino = pytest.importorskip("openvino")
    model, x = small(name, **options), torch.randn(2, 3, 20, 28)
    converted = openvino.convert_model(model, example_input=x)
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_close(torch.from_numpy(compiled(x.numpy())[0]), model(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize("capture", ["trace", "export"])
@pytest.mark.parametrize(("name", "options"), DESIGNS)
def test_coremltools_converts(name, options, capture):
    """Only macOS can run the result."""
    coremltools = pytest.importorskip("coremltools")
    model, x = small(name, **options), torch.randn(2, 3, 20, 28)
    graph = torch.jit.trace(model, x) if capture == "trace" else torch.export.export(model, (x,)).run_decompositions({})
    program = coremltools.convert(graph, inputs=[coremltools.TensorType(shape=x.shape)], convert_to="milinternal")
    assert program.functions["main"].outputs[0].shape == (2, 5)
