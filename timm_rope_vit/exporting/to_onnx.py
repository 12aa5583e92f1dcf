"""Save a model as one ONNX file that holds its labels and preprocessing, and takes any batch and size."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_input_data_config
from torch import Tensor

from ..data.masks.paints import hex_colours
from ..hub.folder import ONNX_FILES, SIGNATURE, Saved, probe
from ..hub.naflex import max_seq_len_of
from ..hub.onnx_session import open_session
from ..hub.pixels import recorded_white_level
from ..hub.tasks import class_names, has_projection, is_segmenter, paints_of, task_of
from ..hub.usage import onnx_usage
from ..importing.verify import excess_error, other_size
from ..models.backbone import Backbone
from ..models.features import Features

_MAX_INLINE_BYTES = 2**31 - 2**25  # a protobuf holds 2 GiB, and the graph needs some of that


def save_for_onnx(model: Backbone, folder: Path, rates: dict[str, float]) -> Saved:
    if isinstance(model, Features) or model.patch_embed.num_axes == 3:
        raise ValueError(
            "The ONNX format takes images and gives one output, so it holds neither a third axis nor features_only. "
            "Use the default format, or torch.onnx.export."
        )
    config, file = _config(model), folder / ONNX_FILES[0]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_graph(model, file, config["input_size"], {"config": json.dumps(config)})
    session = open_session(file)

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])

    sizes = config["input_size"], other_size(model)
    for size in sizes:
        if error := excess_error(probe(model, size), probe(run, size)):
            raise RuntimeError(f"At {size}, onnxruntime differs from the model by {error:.2g}, so nothing was written.")
    checked = " and ".join(f"{height} x {width}" for _, height, width in sizes)
    return Saved(model, onnx_usage(config, f"It equals the source at any size, as checked at {checked} px."))


def write_graph(model: Backbone, file: Path, input_size: tuple[int, ...], metadata: dict[str, str]) -> None:
    from onnxscript import ir

    program = _exported(model, torch.zeros(2, *input_size))  # PyTorch would fix a batch of one
    _cast_like_the_weights(program.model.graph)
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    weights = sum(value.const_value.nbytes for value in program.model.graph.initializers.values())
    ir.save(program.model, file, external_data=ONNX_FILES[1] if weights > _MAX_INLINE_BYTES else None)


def _cast_like_the_weights(graph: Any) -> None:
    """Tools that halve a graph's precision change its tensors, but not the type that a `Cast` names."""
    from onnxscript import ir

    like = ir.val("float_type", const_value=ir.tensor(0.0, ir.DataType.FLOAT, "float_type"))
    for node in list(graph):
        if node.op_type == "Cast" and node.attributes["to"].value == ir.DataType.FLOAT:
            graph.register_initializer(like)
            cast = ir.node("CastLike", [node.inputs[0], like], name=node.name)
            ir.convenience.replace_nodes_and_values(graph, node, [node], [cast], node.outputs, cast.outputs)


def _exported(model: Backbone, example: Tensor) -> Any:
    from .onnx_attention import attention  # it imports an optional package

    output = "logits" if _has_labels(model) else "embeddings"
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)  # their notes are for their own developers, and the result is verified
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.onnx.export(
                model,
                (example,),
                input_names=["images"],
                output_names=[output],
                dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
                custom_translation_table={torch.ops.aten.scaled_dot_product_attention.default: attention},
                dynamo=True,
                verbose=False,
            )
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _has_labels(model: Backbone) -> bool:
    return model.num_classes > 0 and not has_projection(model)


def _config(model: Backbone) -> dict[str, Any]:
    config = SIGNATURE | {"format": "onnx"} | resolve_input_data_config(model)
    if max_seq_len := max_seq_len_of(model):
        config |= {"max_seq_len": max_seq_len, "patch_size": model.patch_embed.patch_size}
    if white_level := recorded_white_level(model.pretrained_cfg):
        config["white_level"] = white_level
    if _has_labels(model):
        names = class_names(model, descriptive=True) or [str(index) for index in range(model.num_classes)]
        config |= {"task": task_of(model), "label_names": names}
    if is_segmenter(model):
        paints = paints_of(model)
        config |= {"label_colours": hex_colours(paints), "label_values": [paint.value for paint in paints]}
    return config
