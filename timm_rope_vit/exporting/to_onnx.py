"""Save a model as one ONNX file that holds its labels and preprocessing, and takes any batch and size."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime  # noqa: F401 (a missing package is to show before the work)
import torch
from onnxscript import ir
from timm.data import resolve_input_data_config
from torch import Tensor, nn

from ..data.finding import Images, expand_folders
from ..data.images import ImageSource
from ..hub.folder import ONNX_FILES, SIGNATURE, Save, open_session, probe
from ..hub.inputs import levels_of, max_seq_len_of
from ..hub.usage import TaskCard, Usage, onnx_usage
from ..importing.verify import excess_error, other_size
from ..models.backbone import Backbone, blocks_in
from ..models.features import Features
from ..models.vit import VisionTransformer
from ..system.wording import announce
from .int8 import quantise, sample_inputs
from .onnx_blocks import FirstBlockOnly, free_weights, has_equal_blocks, repeat_block
from .onnx_operators import translations

_MAX_INLINE_BYTES = 2**31 - 2**25  # a protobuf holds 2 GiB, and the graph needs some of that


def onnx_saver(images: Images | None) -> Save:
    """With `images`, the weights are quantised to int8."""
    return partial(_save, None if images is None else list(expand_folders(images)))


def _save(images: list[ImageSource] | None, model: Backbone, task: TaskCard, folder: Path, rates: object) -> Usage:
    if isinstance(model, Features) or model.patch_embed.num_axes == 3:
        raise ValueError(
            "The ONNX format takes images and gives one output, so it holds neither a third axis nor features_only. "
            "Use the default format, or torch.onnx.export."
        )
    inputs = None if images is None else sample_inputs(model, task, images)
    config, file = _config(model, task), folder / ONNX_FILES[0]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    announce("Tracing the model, which may take a minute.")
    write_graph(model, file, config)
    announce("Comparing the graph with the model.")
    sizes = _checked_sizes(model, file)
    if inputs is not None:
        announce("Quantising the graph, and comparing that on the images.")
        with _quietly():
            sizes = quantise(file, inputs, task)
    return onnx_usage(model, task, config, sizes)


def _checked_sizes(model: Backbone, file: Path) -> str:
    session = open_session(file)

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])

    sizes = model.pretrained_cfg["input_size"], other_size(model)
    for size in sizes:
        if error := excess_error(probe(model, size), probe(run, size)):
            raise RuntimeError(f"At {size}, onnxruntime differs from the model by {error:.2g}, so nothing was written.")
    checked = " and ".join(f"{height} x {width}" for _, height, width in sizes)
    return f"It equals the source at any size, as checked at {checked} px."


def write_graph(model: Backbone, file: Path, config: dict[str, Any]) -> None:
    example = torch.zeros(2, *config["input_size"])  # PyTorch would fix a batch of one
    output = "logits" if "task" in config else "embeddings"
    with _quietly():
        if isinstance(model, VisionTransformer) and has_equal_blocks(model):
            program = _traced(FirstBlockOnly(model), example, output)
            free_weights(program.model.graph)
            program.optimize()
            repeat_block(program.model.graph, model)
        else:
            program = _traced(model, example, output)
            program.optimize()
    _cast_like_the_weights(program.model.graph)
    program.model.metadata_props["config"] = json.dumps(config)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    weights = sum(value.const_value.nbytes for value in program.model.graph.initializers.values())
    ir.save(program.model, file, external_data=ONNX_FILES[1] if weights > _MAX_INLINE_BYTES else None)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's and the quantiser's notes are for their own developers, and the result is verified."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _cast_like_the_weights(graph: Any) -> None:
    """Tools that halve a graph's precision change its tensors, but not the type that a `Cast` names."""
    like = ir.val("float_type", const_value=ir.tensor(0.0, ir.DataType.FLOAT, "float_type"))
    for node in list(graph):
        if node.op_type == "Cast" and node.attributes["to"].value == ir.DataType.FLOAT:
            graph.register_initializer(like)
            cast = ir.node("CastLike", [node.inputs[0], like], name=node.name)
            ir.convenience.replace_nodes_and_values(graph, node, [node], [cast], node.outputs, cast.outputs)


@torch.no_grad()
def _traced(model: nn.Module, example: Tensor, output: str) -> Any:
    return torch.onnx.export(
        model,
        (example,),
        input_names=["images"],
        output_names=[output],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        custom_translation_table=translations(blocks_in(model)[0].attn.num_heads),
        dynamo=True,
        optimize=False,
        verbose=False,
    )


def _config(model: Backbone, task: TaskCard) -> dict[str, Any]:
    config = SIGNATURE | {"format": "onnx"} | resolve_input_data_config(model) | task.onnx_config
    if max_seq_len := max_seq_len_of(model):
        config |= {"max_seq_len": max_seq_len, "patch_size": model.patch_embed.patch_size}
    levels = levels_of(model)
    return config | (levels.as_options() if levels else {})
