"""The rotation as one Triton launch, for q and k together, forward and backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_PAIRS = 1024  # pairs of q per program


@triton.jit
def rotation_kernel(
    sources: tl.tuple,  # q and k, or their gradients; a third, for v, is only copied
    source_strides: tl.tuple,
    stacked: tl.tensor,
    angles: tl.tensor,
    angle_strides: tl.tuple,
    rotated: tl.tuple,  # the forward pass's q and k, if the angles need a gradient
    rotated_strides: tl.tuple,
    grad_angles: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    PARTS: tl.constexpr,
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

    angle_row = sample * angle_strides[0] + token * angle_strides[1] + head * angle_strides[2]
    angle = tl.load(angles + angle_row + pair, mask=has_pair, other=0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    grad = tl.zeros_like(angle)
    for part in tl.static_range(PARTS):
        # Whole rows are loaded and then split, which keeps the accesses coalesced.
        strides = source_strides[part]
        source_row = sample * strides[0] + token * strides[1] + head * strides[2]
        x = tl.load(sources[part] + source_row + channel, mask=has_channel, other=0.0).to(angle.dtype)
        if part < 2:
            a, b = tl.split(tl.reshape(x, (ROW_BLOCK, PAIR_BLOCK, 2)))
            x = tl.interleave(a * cos - b * sin, a * sin + b * cos)
            if grad_angles is not None:
                strides = rotated_strides[part]
                rotated_row = sample * strides[0] + token * strides[1] + head * strides[2]
                y = tl.load(rotated[part] + rotated_row + channel, mask=has_channel, other=0.0).to(angle.dtype)
                y0, y1 = tl.split(tl.reshape(y, (ROW_BLOCK, PAIR_BLOCK, 2)))
                grad += y0 * b - y1 * a
        stacked_row = ((row // HEADS * PARTS + part) * HEADS + head) * 2 * PAIRS
        tl.store(stacked + stacked_row + channel, x.to(stacked.dtype.element_ty), mask=has_channel)
    if grad_angles is not None:
        tl.store(grad_angles + row * PAIRS + pair, grad, mask=has_pair)


def launch(sources: list[Tensor], angles: Tensor, rotated: list[Tensor], stacked: Tensor, grad_angles: Tensor) -> None:
    """Fill `stacked`, and if `rotated` is given, `grad_angles`. Both are contiguous."""
    if not stacked.is_cuda and not triton.knobs.runtime.interpret:
        raise RuntimeError(f'The Triton rotation needs CUDA, not {stacked.device}. Use rotation="torch" instead.')
    sequences, tokens, parts, heads, head_dim = stacked.shape
    angles = angles.to(grad_angles.dtype).contiguous().expand(sequences, tokens, heads, -1)  # stride 0 where shared
    rows, pair_block = sequences * tokens * heads, triton.next_power_of_2(head_dim // 2)
    row_block = max(1, _TILE_PAIRS // pair_block)
    with torch.cuda.device_of(stacked):
        rotation_kernel[(triton.cdiv(rows, row_block),)](
            *(*_with_strides(sources), stacked, angles, angles.stride()[:3]),
            *((*_with_strides(rotated), grad_angles) if rotated else (None, None, None)),
            *(rows, tokens, parts, heads, head_dim // 2, row_block, pair_block),
        )


def _with_strides(tensors: list[Tensor]) -> tuple[tuple[Tensor, ...], tuple[tuple[int, ...], ...]]:
    with_dense_rows = tuple(x if x.stride(3) == 1 else x.contiguous() for x in tensors)
    return with_dense_rows, tuple(x.stride()[:3] for x in with_dense_rows)
