import onnx
import onnxruntime
import pytest
import torch
from support import TINY, VITS, among, small
from torch.export import Dim
from torch.testing import assert_close

# Padding to a patch, to a window and to an even side; maps below a window; one patch; another batch.
SHAPES = [(2, 3, 36, 44), (1, 3, 16, 16), (3, 3, 21, 50), (1, 3, 7, 33), (2, 3, 5, 6), (1, 3, 1, 1), (1, 3, 104, 101)]
DYNAMIC = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
ONE_PER_BACKBONE = ["vit_relbias_tiny", "swin_rope_mixed_tiny"]


def model_and_example(name):
    return small(name, abs_pos=True, rope_coords="rescaled"), (torch.randn(2, 3, 16, 16),)


@pytest.mark.parametrize("name", among(TINY, quick=VITS, ci=["swin_relbias_tiny"]))
def test_one_script_serves_any_size(name):
    model = small(name, abs_pos=True)
    scripted = torch.jit.script(model)
    for size in [(16, 16), (9, 31), (1, 1), (3, 40), (33, 17)]:
        x = torch.randn(2, 3, *size)
        assert_close(scripted(x), model(x))


@pytest.mark.parametrize("name", among(TINY, ci=ONE_PER_BACKBONE))
def test_one_exported_program_serves_other_sizes_and_refuses_the_rest(name):
    model, example = model_and_example(name)
    program = torch.export.export(model, example, dynamic_shapes=DYNAMIC).module()
    for shape in SHAPES:
        x = torch.randn(shape)
        if shape[2:] == (1, 1):  # PyTorch does not export a map that is one token wide
            with pytest.raises((AssertionError, RuntimeError), match=r"size\(\)"):
                program(x)
        else:
            assert_close(program(x), model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", among(TINY, quick=ONE_PER_BACKBONE))
def test_a_program_of_one_size_serves_any_batch(name):
    model, x = model_and_example(name)[0], torch.randn(3, 3, 11, 16)
    program = torch.export.export(model, (x[:2].clone(),), dynamic_shapes=({0: Dim.DYNAMIC},)).module()
    for batch in (x[:1], x):
        assert_close(program(batch), model(batch), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", among(TINY, ci=ONE_PER_BACKBONE[1:]))
def test_one_onnx_file_serves_other_sizes(name, dynamo, tmp_path):
    model, example = model_and_example(name)
    axes = {"dynamic_shapes": DYNAMIC} if dynamo else {"dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}}
    torch.onnx.export(model, example, file := tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo, **axes)
    graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
    assert not {node.op_type for node in graph.node} & {"If", "Loop"}
    types = {value.type.tensor_type.elem_type for value in graph.value_info}
    assert not types & {onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128}
    session = onnxruntime.InferenceSession(file)
    for shape in SHAPES:
        x = torch.randn(shape)
        assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x), rtol=0, atol=1e-3)
