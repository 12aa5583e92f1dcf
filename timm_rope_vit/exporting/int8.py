"""Quantise an ONNX file's linear layers to int8, as far as its answers on the user's images allow."""

import copy
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic
from scipy.special import softmax

from ..data.images import ImageSource
from ..hub.folder import open_session
from ..hub.usage import TaskCard
from ..inference.running import Hardware, Runner
from ..inference.transforms import eval_transform, normalising
from ..models.backbone import Backbone
from ..system.wording import counted

_FEWEST_IMAGES, _MOST_PIXELS = 4, 5_000_000
_CROP_SIDE = 700  # of an image that is not resized
_MAX_SHIFT, _MIN_COSINE = 0.04, 0.985  # the mean probability that moves between classes, and for other outputs


def sample_inputs(model: Backbone, task: TaskCard, images: Sequence[ImageSource]) -> list[np.ndarray]:
    if len(images) < _FEWEST_IMAGES:
        raise ValueError(f"An int8 copy is checked on at least {_FEWEST_IMAGES} `images`, but there are {len(images)}.")
    runner, inputs = Runner(model, Hardware.of("cpu"), images), list[np.ndarray]()
    for source in random.Random(0).sample(images, len(images)):
        image = runner.read(source)
        corner = image.crop((0, 0, min(image.width, _CROP_SIDE), min(image.height, _CROP_SIDE)))
        inputs.append((eval_transform(model)(image) if task.resizes else normalising(model, corner))[None].numpy())
        if sum(own[0, 0].size for own in inputs) > _MOST_PIXELS:
            break
    return inputs


def quantise(file: Path, inputs: list[np.ndarray], task: TaskCard) -> str:
    """Replace the file by its int8 copy, and say how well they agree.

    If too little, the layers that narrow an MLP stay in float. A few of their inputs are huge, and crush the rest.
    """
    expected, float_graph = _outputs(file, inputs), onnx.load(file)
    shapes = {tensor.name: tensor.dims for tensor in float_graph.graph.initializer}
    linears = [node for node in float_graph.graph.node if node.op_type == "MatMul" and node.input[1] in shapes]
    widening = [node for node in linears if shapes[node.input[1]][0] <= shapes[node.input[1]][-1]]
    for layers, nodes in (("its linear layers", linears), ("most of its linear layers", widening)):
        graph, names = copy.deepcopy(float_graph), [node.name for node in nodes]
        # Without VNNI, an x86 CPU overflows on weights of the full range.
        quantize_dynamic(graph, file, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_quantize=names)
        is_close, agreement = _agreement(expected, _outputs(file, inputs), task)
        agreement = f"On {counted(len(inputs), 'image')}, {agreement}."
        if is_close:
            return f"It takes any size, and {layers} are in int8. {agreement}"
    raise ValueError(f"The int8 copy differs too much, so nothing was written. {agreement} Use format='onnx'.")


def _outputs(file: Path, inputs: list[np.ndarray]) -> list[np.ndarray]:
    session = open_session(file)
    return [session.run(None, {"images": images})[0][0] for images in inputs]


def _agreement(expected: list[np.ndarray], actual: list[np.ndarray], task: TaskCard) -> tuple[bool, str]:
    pairs = list(zip(expected, actual, strict=True))
    if "softmax" not in task.outputs:
        cosine = np.mean([np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs])
        return bool(cosine >= _MIN_COSINE), f"its outputs have a mean cosine of {cosine:.3f} with the float model's"
    same = np.mean([np.mean(a.argmax(axis=0) == b.argmax(axis=0)) for a, b in pairs])
    shift = np.mean([np.abs(softmax(a, axis=0) - softmax(b, axis=0)).sum(axis=0).mean() / 2 for a, b in pairs])
    agreement = f"{same:.1%} of its answers are the float model's, and {shift:.1%} of the probability moves"
    return bool(shift <= _MAX_SHIFT), agreement
