"""The in-place rotation as one Triton launch, for q and k together, forward and backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_PAIRS = 1024  # pairs of q per program


@triton.jit
def turn_kernel(
    qkv: tl.tensor,
    angles: tl.tensor,
    rotated: tl.tensor,
    grad_angles: tl.tensor,
    rows: tl.tensor,
    patches: tl.tensor,
    num_prefix: tl.tensor,
    angle_batch_stride: tl.tensor,
    angle_token_stride: tl.tensor,
    angle_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    ANGLE_GRAD: tl.constexpr,
) -> None:
    # A row is one head of one patch. All rows share grid axis 0, the only one that may exceed 65,535.
    row = tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    head, patch, sample = row % HEADS, row // HEADS % patches, row // HEADS // patches
    pair, channel = tl.arange(0, PAIR_BLOCK)[None, :], tl.arange(0, 2 * PAIR_BLOCK)[None, :]
    has_pair, has_channel = (row < rows) & (pair < PAIRS), (row < rows) & (channel < 2 * PAIRS)

    angle_row = sample * angle_batch_stride + patch * angle_token_stride + head * angle_head_stride
    angle = tl.load(angles + angle_row + pair, mask=has_pair, other=0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    grad = tl.zeros_like(angle)
    token = sample * (num_prefix + patches) + num_prefix + patch
    for part in tl.static_range(2):  # q, then k
        # Whole rows are loaded and then split, which keeps the accesses coalesced.
        offsets = ((token * 3 + part) * HEADS + head) * 2 * PAIRS + channel
        x = tl.load(qkv + offsets, mask=has_channel, other=0.0).to(angle.dtype)
        a, b = tl.split(tl.reshape(x, (ROW_BLOCK, PAIR_BLOCK, 2)))
        if ANGLE_GRAD:
            y = tl.load(rotated + offsets, mask=has_channel, other=0.0).to(angle.dtype)
            y0, y1 = tl.split(tl.reshape(y, (ROW_BLOCK, PAIR_BLOCK, 2)))
            grad += y0 * b - y1 * a
        turned = tl.interleave(a * cos - b * sin, a * sin + b * cos)
        tl.store(qkv + offsets, turned.to(qkv.dtype.element_ty), mask=has_channel)
    if ANGLE_GRAD:
        tl.store(grad_angles + row * PAIRS + pair, grad, mask=has_pair)


def turn_(qkv: Tensor, angles: Tensor, num_prefix: int, rotated: Tensor | None = None) -> Tensor | None:
    """The counterpart of `rotation._turn_`, for a contiguous `qkv`."""
    if not qkv.is_cuda and not triton.knobs.runtime.interpret:
        raise RuntimeError(f'The Triton rotation needs CUDA, not {qkv.device}. Use rotation="torch" instead.')
    batch, tokens, _, heads, head_dim = qkv.shape
    patches, pairs = tokens - num_prefix, head_dim // 2
    wide = torch.promote_types(qkv.dtype, torch.float32)
    angles = angles.to(wide).contiguous().expand(batch, patches, heads, pairs)  # a shared axis gets stride 0
    grad_angles = None if rotated is None else angles.new_empty(angles.shape)
    rows, pair_block = batch * patches * heads, triton.next_power_of_2(pairs)
    row_block = max(1, _TILE_PAIRS // pair_block)
    with torch.cuda.device_of(qkv):
        turn_kernel[(triton.cdiv(rows, row_block),)](
            *(qkv, angles, rotated, grad_angles),
            *(rows, patches, num_prefix, *angles.stride()[:3]),
            HEADS=heads,
            PAIRS=pairs,
            ROW_BLOCK=row_block,
            PAIR_BLOCK=pair_block,
            ANGLE_GRAD=rotated is not None,
        )
    return grad_angles
