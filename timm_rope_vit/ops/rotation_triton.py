"""The rotation as one Triton launch, for q and k together, forward and backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_PAIRS = 1024  # pairs of q per program


@triton.jit
def turn_kernel(
    sources: tl.tuple,  # q and k, or their gradients
    source_strides: tl.tuple,
    targets: tl.tuple,
    angles: tl.tensor,
    angle_strides: tl.tuple,
    rotated: tl.tuple,  # the forward pass's outputs, if the angles need a gradient
    grad_angles: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
) -> None:
    # A row is one head of one token. All rows share grid axis 0, the only one that may exceed 65,535.
    row = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    sample, token, head = row // HEADS // tokens, row // HEADS % tokens, row % HEADS
    pair, channel = tl.arange(0, PAIR_BLOCK)[None, :], tl.arange(0, 2 * PAIR_BLOCK)[None, :]
    has_pair, has_channel = (row < rows) & (pair < PAIRS), (row < rows) & (channel < 2 * PAIRS)
    packed = row * 2 * PAIRS + channel

    angle_row = sample * angle_strides[0] + token * angle_strides[1] + head * angle_strides[2]
    angle = tl.load(angles + angle_row + pair, mask=has_pair, other=0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    grad = tl.zeros_like(angle)
    for part in tl.static_range(2):
        # Whole rows are loaded and then split, which keeps the accesses coalesced.
        strides = source_strides[part]
        source_row = sample * strides[0] + token * strides[1] + head * strides[2]
        x = tl.load(sources[part] + source_row + channel, mask=has_channel, other=0.0).to(angle.dtype)
        a, b = tl.split(tl.reshape(x, (ROW_BLOCK, PAIR_BLOCK, 2)))
        if grad_angles is not None:
            y = tl.load(rotated[part] + packed, mask=has_channel, other=0.0).to(angle.dtype)
            y0, y1 = tl.split(tl.reshape(y, (ROW_BLOCK, PAIR_BLOCK, 2)))
            grad += y0 * b - y1 * a
        turned = tl.interleave(a * cos - b * sin, a * sin + b * cos)
        tl.store(targets[part] + packed, turned.to(targets[part].dtype.element_ty), mask=has_channel)
    if grad_angles is not None:
        tl.store(grad_angles + row * PAIRS + pair, grad, mask=has_pair)


def launch(q: Tensor, k: Tensor, angles: Tensor, *rotated: Tensor) -> tuple[Tensor, ...]:
    """The turned q and k, and then the angles' gradient if `rotated` is given."""
    if not q.is_cuda and not triton.knobs.runtime.interpret:
        raise RuntimeError(f'The Triton rotation needs CUDA, not {q.device}. Use rotation="torch" instead.')
    sequences, tokens, heads, head_dim = q.shape
    sources = tuple(x if x.stride(3) == 1 else x.contiguous() for x in (q, k))
    outputs = _empty_outputs(q, k, angles, *rotated)
    # A shared axis gets stride 0.
    angles = angles.to(torch.promote_types(q.dtype, torch.float32)).contiguous().expand(sequences, tokens, heads, -1)
    rows, pair_block = sequences * tokens * heads, triton.next_power_of_2(head_dim // 2)
    row_block = max(1, _TILE_PAIRS // pair_block)
    with torch.cuda.device_of(q):
        turn_kernel[(triton.cdiv(rows, row_block),)](
            *(sources, tuple(x.stride()[:3] for x in sources), outputs[:2], angles, angles.stride()[:3]),
            *((tuple(y.contiguous() for y in rotated), outputs[2]) if rotated else (None, None)),
            *(rows, tokens, heads, head_dim // 2, row_block, pair_block),
        )
    return outputs


def _empty_outputs(q: Tensor, k: Tensor, angles: Tensor, *rotated: Tensor) -> tuple[Tensor, ...]:
    turned, wide = (q.new_empty(q.shape), k.new_empty(k.shape)), torch.promote_types(q.dtype, torch.float32)
    return (*turned, q.new_empty((*q.shape[:3], angles.shape[3]), dtype=wide)) if rotated else turned


_SCHEMA = "(Tensor grad_q, Tensor grad_k, Tensor angles, Tensor q, Tensor k) -> (Tensor, Tensor, Tensor)"
rotate_back = torch.library.custom_op("timm_rope_vit::rotate_back", launch, mutates_args=(), schema=_SCHEMA)
rotate_back.register_fake(_empty_outputs)
