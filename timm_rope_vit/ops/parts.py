"""Split an attention call whose bias or gathered keys exceed a memory budget.

The backward pass computes each part's weights again. Both passes are custom operators, so a compiler calls them and
does not unroll their loops. Queries, outputs and their gradients are (sequences, groups, heads, slots, head_dim).
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import kernels
from .bias import Bias, factors
from .gather import gather_keys
from .layout import Layout, overlapping_keys
from .modes import without_autocast
from .offsets import pair_numbers
from .part_bias import Part, PartBias, RowBias
from .paths import CUDA_GRID_LIMIT, Path
from .position import Position

_MIN_QUERIES = 192  # enough for a kernel's larger tiles; before a part has fewer, it takes fewer heads
_MIN_ROWS = 8  # below this, `RowBias` would hold much of the whole bias


class _Call(NamedTuple):
    """The arguments of both operators, tensors first."""

    q: Tensor
    k: Tensor  # (sequences, tokens, heads, head_dim), as v is
    v: Tensor
    table: Tensor | None
    lines: Tensor | None
    key_lines: Tensor | None
    mask: Tensor | None
    query_numbers: Any
    key_numbers: Any
    token_of_slot: Tensor | None  # of the keys
    empty: Tensor | None  # (sequences or 1, slots, groups), of the queries
    seed: Tensor | None
    height: int  # of the grid, if `RowBias` serves it; else zero
    budget: int
    scale: float
    drop: float
    kernel: str


def attend_in_parts(
    q: Tensor, k: Tensor, v: Tensor, position: Position, layout: Layout, scale: float, drop: float, path: Path
) -> Tensor:
    (table, lines, key_lines, mask), keys = factors(position, layout), overlapping_keys(layout)
    table = None if table is None else table.expand(-1, -1, q.shape[2], -1, -1)
    queries, key_numbers = (None, None) if table is None else pair_numbers(layout)
    token_of_slot, empty, height = None, None, 0
    if keys is None:  # the prefix tokens take a call of their own
        lines, queries = (x if x is None else x[:, :, :, layout.num_prefix :] for x in (lines, queries))
        if q.is_cpu and layout.is_whole and len(layout.grid) == 2 and layout.grid[0] >= _MIN_ROWS:
            height, key_lines = layout.grid[0], None
    elif layout.windows is not None:
        token_of_slot, empty = keys.token_of_slot, layout.windows.empty
        empty = None if empty is None else empty.reshape(-1, q.shape[3], q.shape[1])
    seed = torch.randint(2**62, (), device="cpu") if drop else None  # both passes draw the same, on any device
    tensors = q, k, v, table, lines, key_lines, mask, queries, key_numbers, token_of_slot, empty, seed
    return torch.ops.timm_rope_vit.attend_in_parts(*tensors, height, path.budget, scale, drop, path.kernel)


def _parts(call: _Call, holds_logits: bool) -> Iterator[tuple[Part, list[Part]]]:
    """Each set of groups and heads, whose keys are gathered together, with the parts that its queries form."""
    sequences, groups, heads, queries, head_dim = call.q.shape
    keys = call.k.shape[1] if call.token_of_slot is None else call.token_of_slot.shape[1]
    per_query = sequences * keys if holds_logits else 0  # the values that a part holds, for one head
    per_head = per_query * queries + 2 * sequences * keys * head_dim
    row = queries // call.height if call.height else 1
    # To fit the budget, a part takes fewer groups, then fewer of a group's queries, and last fewer heads.
    query_step = queries
    if per_query * heads * queries > call.budget:
        query_step = min(queries, _round_up(max(call.budget // (per_query * heads), _MIN_QUERIES), row))
    head_step = max(1, call.budget // (per_query * query_step)) if per_query else heads
    group_step = max(1, min(call.budget // per_head, CUDA_GRID_LIMIT) // heads)
    of_heads = [slice(first, first + head_step) for first in range(0, heads, head_step)]
    for some in itertools.starmap(Part, itertools.product(_slices(groups, group_step), of_heads)):
        rows: Any = _slices(queries, query_step, row)
        if call.empty is not None and call.q.is_cpu:  # without waiting, a CPU can skip the slots beyond an edge
            used = (~call.empty[:, :, some.groups]).any(dim=(0, 2)).nonzero()[:, 0]
            if len(used) < queries:
                rows = [used[first : first + query_step] for first in range(0, len(used), query_step)]
        yield some, [some._replace(queries=own) for own in rows]


def _slices(length: int, most: int, multiple: int = 1) -> list[slice]:
    """Of equal sizes as far as possible, since cuDNN builds a plan for each shape."""
    count = _round_up(length, most) // most
    step = _round_up(length, count * multiple) // count
    return [slice(start, start + step) for start in range(0, length, step)]


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _bias(call: _Call, dtype: torch.dtype, trains: bool) -> PartBias:
    bias = Bias(call.table, call.lines, call.key_lines, call.mask)
    arguments = bias, (call.query_numbers, call.key_numbers), dtype, trains
    if not call.height:
        return PartBias(*arguments)
    patches = call.q.shape[3]
    return RowBias([call.height, patches // call.height], call.k.shape[1] - patches, *arguments)


def _keys_of(x: Tensor, call: _Call, part: Part) -> Tensor:
    if call.token_of_slot is None:
        return x[:, None, :, part.heads].transpose(2, 3)
    return gather_keys(x[:, :, part.heads], call.token_of_slot[:, :, part.groups])


def _add_to_keys(total: Tensor, grad: Tensor, call: _Call, part: Part) -> None:
    """The adjoint of `_keys_of`."""
    if call.token_of_slot is None:
        total[:, :, part.heads] = kernels.as_heads(grad)
    else:
        tokens = call.token_of_slot[:, :, part.groups].flatten()
        total.flatten(0, 1)[:, part.heads].index_add_(0, tokens, grad.permute(0, 3, 1, 2, 4).flatten(0, 2))


def _dropped(weights: Tensor, drop: float, generator: torch.Generator | None) -> Tensor:
    if generator is None:
        return weights
    kept = torch.rand(weights.shape, device=weights.device, generator=generator) >= drop
    return (weights * kept).mul_(1 / (1 - drop) if drop < 1 else 0)


def _generator(call: _Call) -> torch.Generator | None:
    return None if call.seed is None else torch.Generator(call.q.device).manual_seed(int(call.seed))


def _weights(scaled_q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    """In at least float32, as in a fused kernel: real logits reach hundreds, where 16 bits would spoil the softmax."""
    logits = scaled_q @ k.mT
    return (logits if bias is None else logits.add_(bias)).softmax(dim=-1)


def _product_dtype(q: Tensor) -> torch.dtype:
    """For the products that involve no logits. Many CPUs only emulate 16 bits."""
    return torch.promote_types(q.dtype, torch.float32) if q.is_cpu else q.dtype


def _new_output(*arguments: Any) -> Tensor:
    """Laid out so that the slots and then the groups come first, as the gather back wants them."""
    return arguments[0].new_zeros(arguments[0].permute(0, 3, 1, 2, 4).shape).permute(0, 2, 3, 1, 4)


def _output(*arguments: Any) -> Tensor:
    call = _Call(*arguments)
    wide = torch.promote_types(call.q.dtype, torch.float32)
    kernel: Any = kernels.KERNELS[call.kernel]
    y, bias, generator = _new_output(call.q), _bias(call, call.q.dtype, trains=False), _generator(call)
    for some, parts in _parts(call, holds_logits=call.drop > 0 or call.table is not None or call.lines is not None):
        k, v = _keys_of(call.k, call, some), _keys_of(call.v, call, some)
        for part in parts:
            q = call.q[part.place()]
            if generator is None:
                inputs = *map(kernels.as_heads, (q, k, v)), kernels.bias_of_heads(bias.read(part), q)
                y[part.place()] = kernels.as_groups(kernel(*inputs, call.scale, 0.0), q)
            else:
                weights = _weights(q.to(wide) * call.scale, k.to(wide), bias.read(part))
                y[part.place()] = _dropped(weights, call.drop, generator).to(v.dtype) @ v
    return y


def _gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """Those of q, k, v and the table or the lines."""
    call = _Call(*arguments)
    wide, narrow = torch.promote_types(call.q.dtype, torch.float32), _product_dtype(call.q)
    bias, generator = _bias(call, call.q.dtype, trains=True), _generator(call)
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape, dtype=wide) for x in call[:3])
    for some, parts in _parts(call, holds_logits=True):
        wide_k = _keys_of(call.k, call, some).to(wide).contiguous()
        k, v = wide_k.to(narrow), _keys_of(call.v, call, some).to(narrow).contiguous()
        own_grad_k, own_grad_v = torch.zeros_like(wide_k), torch.zeros_like(wide_k)
        for part in parts:
            q, grad_y = call.q[part.place()].to(wide) * call.scale, grad[part.place()].to(narrow)
            weights = _weights(q, wide_k, bias.read(part))
            dropped = _dropped(weights, call.drop, generator)
            grad_logits = (grad_y @ v.mT).to(wide).mul_(dropped)
            grad_logits.addcmul_(weights, grad_logits.sum(dim=-1, keepdim=True), value=-1)  # through the softmax
            bias.add(part, grad_logits)
            grad_logits = grad_logits.to(narrow)
            grad_q[part.place()] = (grad_logits @ k).to(wide) * call.scale
            own_grad_k += grad_logits.mT @ q.to(narrow)
            own_grad_v += dropped.to(narrow).mT @ grad_y
        _add_to_keys(grad_k, own_grad_k, call, some)
        _add_to_keys(grad_v, own_grad_v, call, some)
    totals = grad_q, grad_k, grad_v, bias.gradient()
    return [total.to(x.dtype) for total, x in zip(totals, _trained(arguments), strict=False)]


def _trained(arguments: tuple[Any, ...]) -> list[Tensor]:
    return [x for x in arguments[:5] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    arguments = *ctx.saved_tensors, *ctx.options
    with torch.no_grad(), without_autocast(grad):  # `SecondOrder` gives the derivatives of these
        grads = iter(_backward_operator(grad, *arguments))
    return tuple(None if x is None else next(grads, None) for x in arguments)


def _operator(name: str, function: Any, schema: str) -> Any:
    """Dropout reads its seed on the host, which a CUDA graph would replay unchanged."""
    tags = [torch.Tag.cudagraph_unsafe]
    return torch.library.custom_op(f"timm_rope_vit::{name}", function, mutates_args=(), schema=schema, tags=tags)


_TENSORS = _Call._fields.index("height")
_TYPES = ["Tensor"] * 3 + ["Tensor?"] * (_TENSORS - 3) + ["SymInt", "int", "float", "float", "str"]
_SCHEMA = ", ".join(f"{kind} {name}" for kind, name in zip(_TYPES, _Call._fields, strict=True))
_forward_operator = _operator("attend_in_parts", _output, f"({_SCHEMA}) -> Tensor")
_backward_operator = _operator("attend_in_parts_backward", _gradients, f"(Tensor grad, {_SCHEMA}) -> Tensor[]")
_forward_operator.register_fake(_new_output)
_backward_operator.register_fake(lambda grad, *arguments: [x.new_empty(x.shape) for x in _trained(arguments)])
_forward_operator.register_autograd(_backward, setup_context=_save)
