"""Split an attention call whose bias or gathered keys exceed a memory budget.

The backward pass computes each chunk's weights again. Both passes are custom operators, so a compiler calls them and
does not unroll their loops. Queries, outputs and their gradients are (sequences, groups, heads, slots, head_dim).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...layout.layout import Layout
from ...layout.offsets import pair_numbers
from ...system.modes import without_autocast
from ..bias import BiasFactors, Position, bias_factors
from ..gather import as_groups, as_heads, bias_of_heads, gather_keys, into_tiles, out_of_tiles
from .chunk_bias import Chunk, ChunkBias, RowBias
from .kernels import KERNELS
from .plan import CUDA_GRID_LIMIT, KernelPlan

_MIN_QUERIES = 192  # enough for a kernel's larger tiles; before a chunk has fewer, it takes fewer heads
_MIN_ROWS = 8  # below this, `RowBias` would hold much of the whole bias


class _Call(NamedTuple):
    """The arguments of both operators, tensors first."""

    q: Tensor
    k: Tensor  # (sequences, tokens, heads, head_dim), as v is
    v: Tensor
    table: Tensor | None
    row_column_terms: Tensor | None
    key_indicators: Tensor | None
    mask: Tensor | None
    query_numbers: Tensor | None
    key_numbers: Tensor | None
    key_of_slot: Tensor | None
    empty_slots: Tensor | None  # (sequences or 1, slots, groups), of the queries
    seed: Tensor | None
    height: int  # of the grid, if `RowBias` serves it; else zero
    budget: int
    scale: float
    dropout: float
    kernel: str


def attend_in_chunks(
    q: Tensor, k: Tensor, v: Tensor, position: Position, layout: Layout, scale: float, dropout: float, plan: KernelPlan
) -> Tensor:
    """The output of the patches, (sequences, patches, heads, head_dim). Prefix tokens take a call of their own."""
    tiles, num_prefix = layout.tiles, layout.num_prefix
    table, terms, key_indicators, mask = bias_factors(position, layout)
    query_numbers = key_numbers = key_of_slot = empty_slots = None
    if table is not None:
        table = table.expand(-1, -1, q.shape[2], -1, -1)
        query_numbers, key_numbers = pair_numbers(layout)

    height = 0
    if tiles is None:
        q = q[:, None, num_prefix:].transpose(2, 3)
        terms, query_numbers = (None if x is None else x[:, :, :, num_prefix:] for x in (terms, query_numbers))
        if q.is_cpu and layout.is_whole_grid and len(layout.grid) == 2 and layout.grid[0] >= _MIN_ROWS:
            height, key_indicators = layout.grid[0], None
    else:
        q = into_tiles(q, layout)
        key_of_slot = tiles.key_of_slot
        if tiles.queries.empty_slots is not None:
            empty_slots = tiles.queries.empty_slots.reshape(-1, q.shape[3], q.shape[1])

    seed = torch.randint(2**62, (), device="cpu") if dropout else None  # both passes draw the same, on any device
    tensors = q, k, v, table, terms, key_indicators, mask, query_numbers, key_numbers, key_of_slot, empty_slots, seed
    y = torch.ops.timm_rope_vit.attend_in_chunks(*tensors, height, plan.chunk_budget, scale, dropout, plan.kernel)
    return as_heads(y) if tiles is None else out_of_tiles(y, layout)


def _chunks(call: _Call, holds_logits: bool) -> Iterator[tuple[Chunk, list[Chunk]]]:
    """Each set of groups and heads, whose keys are gathered together, with the chunks that its queries form."""
    sequences, groups, heads, queries, head_dim = call.q.shape
    keys = call.k.shape[1] if call.key_of_slot is None else call.key_of_slot.shape[1]
    per_query = sequences * keys if holds_logits else 0  # the values that a chunk holds, for one head
    per_head = per_query * queries + 2 * sequences * keys * head_dim
    row = queries // call.height if call.height else 1
    # To fit the budget, a chunk takes fewer groups, then fewer of a group's queries, and last fewer heads.
    query_step = queries
    if per_query * heads * queries > call.budget:
        fitting = max(call.budget // (per_query * heads), _MIN_QUERIES)
        query_step = min(queries, _round_up(fitting, row))
    head_step = max(1, call.budget // (per_query * query_step)) if per_query else heads
    group_step = max(1, min(call.budget // per_head, CUDA_GRID_LIMIT) // heads)

    for some_groups in _slices(groups, group_step):
        runs: Sequence[slice | Tensor] = _slices(queries, query_step, row)
        if call.empty_slots is not None and call.q.is_cpu:  # without waiting, a CPU can skip the slots beyond an edge
            used = (~call.empty_slots[:, :, some_groups]).any(dim=(0, 2)).nonzero()[:, 0]
            if len(used) < queries:
                runs = [used[first : first + query_step] for first in range(0, len(used), query_step)]
        for first in range(0, heads, head_step):
            some_heads = slice(first, first + head_step)
            yield Chunk(some_groups, some_heads), [Chunk(some_groups, some_heads, run) for run in runs]


def _slices(length: int, most: int, multiple: int = 1) -> list[slice]:
    """Of equal sizes as far as possible, since cuDNN builds a plan for each shape."""
    count = _round_up(length, most) // most
    step = _round_up(length, count * multiple) // count
    return [slice(start, start + step) for start in range(0, length, step)]


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _bias(call: _Call, dtype: torch.dtype, trains: bool) -> ChunkBias:
    bias = BiasFactors(call.table, call.row_column_terms, call.key_indicators, call.mask)
    if not call.height:
        return ChunkBias(bias, dtype, trains, call.query_numbers, call.key_numbers)
    patches = call.q.shape[3]
    grid = [call.height, patches // call.height]
    return RowBias(bias, dtype, trains, grid, num_prefix=call.k.shape[1] - patches)


def _keys_of(x: Tensor, call: _Call, chunk: Chunk) -> Tensor:
    if call.key_of_slot is None:
        return x[:, None, :, chunk.heads].transpose(2, 3)
    return gather_keys(x[:, :, chunk.heads], call.key_of_slot[:, :, chunk.groups])


def _add_to_keys(total: Tensor, grad: Tensor, call: _Call, chunk: Chunk) -> None:
    """The adjoint of `_keys_of`."""
    if call.key_of_slot is None:
        total[:, :, chunk.heads] = as_heads(grad)
    else:
        tokens = call.key_of_slot[:, :, chunk.groups].flatten()
        total.flatten(0, 1)[:, chunk.heads].index_add_(0, tokens, grad.permute(0, 3, 1, 2, 4).flatten(0, 2))


def _dropped(weights: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor:
    if generator is None:
        return weights
    kept = torch.rand(weights.shape, device=weights.device, generator=generator) >= dropout
    return (weights * kept).mul_(1 / (1 - dropout) if dropout < 1 else 0)


def _generator(call: _Call) -> torch.Generator | None:
    return None if call.seed is None else torch.Generator(call.q.device).manual_seed(int(call.seed))


def _weights(scaled_q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    """In at least float32, as in a fused kernel: real logits reach hundreds, where 16 bits would spoil the softmax."""
    logits = scaled_q @ k.mT
    return (logits if bias is None else logits.add_(bias)).softmax(dim=-1)


def _product_dtype(q: Tensor) -> torch.dtype:
    """For the products that involve no logits. Many CPUs only emulate 16 bits."""
    return torch.promote_types(q.dtype, torch.float32) if q.is_cpu else q.dtype


def _new_output(q: Tensor, *_: object) -> Tensor:
    """Laid out so that the slots and then the groups come first, as the gather back wants them."""
    return q.new_zeros(q.permute(0, 3, 1, 2, 4).shape).permute(0, 2, 3, 1, 4)


def _output(*arguments: Any) -> Tensor:
    call = _Call(*arguments)
    wide = torch.promote_types(call.q.dtype, torch.float32)
    kernel = KERNELS[call.kernel]
    y = _new_output(call.q)
    bias = _bias(call, call.q.dtype, trains=False)
    generator = _generator(call)
    holds_logits = call.dropout > 0 or call.table is not None or call.row_column_terms is not None
    for with_same_keys, chunks in _chunks(call, holds_logits):
        k, v = _keys_of(call.k, call, with_same_keys), _keys_of(call.v, call, with_same_keys)
        if k.is_cpu and len(chunks) > 1:  # every chunk reads them, and a head's rows lie far apart in `qkv`
            k, v = k.contiguous(), v.contiguous()
        for chunk in chunks:
            q = call.q[chunk.place()]
            if generator is None:
                own_bias = bias_of_heads(bias.read(chunk), q)
                output = kernel(as_heads(q), as_heads(k), as_heads(v), own_bias, call.scale, 0.0)
                y[chunk.place()] = as_groups(output, q.shape[1], q.shape[2])
            else:
                weights = _weights(q.to(wide) * call.scale, k.to(wide), bias.read(chunk))
                y[chunk.place()] = _dropped(weights, call.dropout, generator).to(v.dtype) @ v
    return y


def _gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """Those of q, k, v and the table or the row and column terms."""
    call = _Call(*arguments)
    wide, narrow = torch.promote_types(call.q.dtype, torch.float32), _product_dtype(call.q)
    bias, generator = _bias(call, call.q.dtype, trains=True), _generator(call)
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape, dtype=wide) for x in call[:3])
    for with_same_keys, chunks in _chunks(call, holds_logits=True):
        wide_k = _keys_of(call.k, call, with_same_keys).to(wide).contiguous()
        k, v = wide_k.to(narrow), _keys_of(call.v, call, with_same_keys).to(narrow).contiguous()
        own_grad_k, own_grad_v = torch.zeros_like(wide_k), torch.zeros_like(wide_k)
        for chunk in chunks:
            q = call.q[chunk.place()].to(wide) * call.scale
            grad_y = grad[chunk.place()].to(narrow)
            weights = _weights(q, wide_k, bias.read(chunk))
            dropped = _dropped(weights, call.dropout, generator)
            grad_logits = (grad_y @ v.mT).to(wide).mul_(dropped)
            grad_logits.addcmul_(weights, grad_logits.sum(dim=-1, keepdim=True), value=-1)  # through the softmax
            bias.add(chunk, grad_logits)
            grad_logits = grad_logits.to(narrow)
            grad_q[chunk.place()] = (grad_logits @ k).to(wide) * call.scale
            own_grad_k += grad_logits.mT @ q.to(narrow)
            own_grad_v += dropped.to(narrow).mT @ grad_y
        _add_to_keys(grad_k, own_grad_k, call, with_same_keys)
        _add_to_keys(grad_v, own_grad_v, call, with_same_keys)
    totals = [grad_q, grad_k, grad_v]
    if call.table is not None or call.row_column_terms is not None:
        totals.append(bias.gradient())
    return [total.to(x.dtype) for total, x in zip(totals, _trained(arguments), strict=True)]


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


def _operator(name: str, function: Callable[..., object], schema: str) -> torch.library.CustomOpDef:
    """Dropout reads its seed on the host, which a CUDA graph would replay unchanged."""
    tags = [torch.Tag.cudagraph_unsafe]
    return torch.library.custom_op(f"timm_rope_vit::{name}", function, mutates_args=(), schema=schema, tags=tags)


_TENSORS = _Call._fields.index("height")
_TYPES = ["Tensor"] * 3 + ["Tensor?"] * (_TENSORS - 3) + ["SymInt", "int", "float", "float", "str"]
_SCHEMA = ", ".join(f"{kind} {name}" for kind, name in zip(_TYPES, _Call._fields, strict=True))
_forward_operator = _operator("attend_in_chunks", _output, f"({_SCHEMA}) -> Tensor")
_backward_operator = _operator("attend_in_parts_backward", _gradients, f"(Tensor grad, {_SCHEMA}) -> Tensor[]")
_forward_operator.register_fake(_new_output)
_backward_operator.register_fake(lambda grad, *arguments: [x.new_empty(x.shape) for x in _trained(arguments)])
_forward_operator.register_autograd(_backward, setup_context=_save)
