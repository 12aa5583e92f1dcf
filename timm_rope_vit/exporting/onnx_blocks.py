"""Trace one block of a ViT, and repeat its nodes. Symbolic shapes make each block take seconds to trace."""

import copy

import torch
from onnxscript import ir
from torch import Tensor, nn

from ..models.backbone import Backbone, blocks_in
from ..models.vit import VisionTransformer

_FIRST = "model.blocks.0."


class FirstBlockOnly(nn.Module):
    """Gives the model's output, and then the block's input and output for each time that it ran."""

    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        del self.model.blocks[1:]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        ends: list[Tensor] = []
        with self.model.blocks[0].register_forward_hook(lambda _, inputs, output: ends.extend((inputs[0], output))):
            return self.model(images), *ends


def has_equal_blocks(model: Backbone) -> bool:
    """Whether they differ only in their weights."""
    designs = {(repr(info.block.attn), repr(info.block.mlp), info.window) for info in model.describe_blocks()}
    return isinstance(model, VisionTransformer) and len(designs) == 1


def free_weights(graph: ir.Graph) -> None:
    """Make the block's weights inputs, so that the optimiser folds none of them into its nodes."""
    for name in [name for name in graph.initializers if name.startswith(_FIRST)]:
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)


def repeat_block(graph: ir.Graph, model: Backbone) -> None:
    """Turn the graph of `FirstBlockOnly`, after `free_weights`, into that of the whole model."""
    weights, ends = list(graph.inputs[1:]), list(graph.outputs[1:])
    del graph.inputs[1:], graph.outputs[1:]
    runs = [
        (start, end, _nodes_between(graph, [start, *weights], end))
        for start, end in zip(ends[::2], ends[1::2], strict=True)
    ]
    for run, (start, end, nodes) in enumerate(runs):
        x, copies = start, []
        for number, block in enumerate(blocks_in(model)):
            tensors = dict(block.named_parameters()) | dict(block.named_buffers())
            constants = {weight: tensors[str(weight.name).removeprefix(_FIRST)].detach() for weight in weights}
            values = {start: x}
            copies += _copied(graph, nodes, values, constants, f"blocks.{number}", run)
            x = values[end]
        graph.insert_after(nodes[-1], copies)
        for user, place in [use for use in end.uses() if use.node not in nodes]:
            user.replace_input_with(place, x)
    graph.sort()
    ir.passes.common.RemoveUnusedNodesPass()(ir.Model(graph, ir_version=10))


def _nodes_between(graph: ir.Graph, starts: list[ir.Value], end: ir.Value) -> list[ir.Node]:
    """Those that lead to `end`, and depend on one of `starts`. The rest, such as the layout's, serve all blocks."""
    needed = {end}
    for node in reversed(graph):
        if needed.intersection(node.outputs) and starts[0] not in node.outputs:
            needed.update(filter(None, node.inputs))
    dependent, nodes = set(starts), []
    for node in graph:
        if needed.intersection(node.outputs) and dependent.intersection(node.inputs) and starts[0] not in node.outputs:
            dependent.update(node.outputs)
            nodes.append(node)
    return nodes


def _copied(
    graph: ir.Graph,
    nodes: list[ir.Node],
    values: dict[ir.Value, ir.Value],
    constants: dict[ir.Value, Tensor],
    block: str,
    run: int,
) -> list[ir.Node]:
    """`values` maps the originals to their copies. All runs of a block share its weights."""
    copies = []
    for node in nodes:
        if node.op_type == "Transpose" and node.inputs[0] in constants:
            constants[node.outputs[0]] = torch.permute(constants[node.inputs[0]], node.attributes["perm"].as_ints())
            continue
        for value in (value for value in node.inputs if value in constants):
            name = f"{block}.{str(value.name).removeprefix(_FIRST)}"
            if name not in graph.initializers:
                graph.register_initializer(ir.val(name, const_value=ir.tensor(constants[value].contiguous().numpy())))
            values[value] = graph.initializers[name]
        outputs = [ir.Value(name=f"{block}.{run}.{own.name}", shape=own.shape, type=own.type) for own in node.outputs]
        inputs = [value and values.get(value, value) for value in node.inputs]
        copies.append(
            ir.Node(node.domain, node.op_type, inputs, node.attributes, outputs=outputs, name=outputs[0].name)
        )
        values |= dict(zip(node.outputs, outputs, strict=True))
    return copies
