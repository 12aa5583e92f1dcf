"""The one place that decides which kernels run. It is a pure function, so a CPU can ask what CUDA would do."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...layout.layout import Layout
from ...system.devices import cpu_has_bf16
from ...system.modes import current_mode, is_subclass
from ..backend import AttentionBackend, RotationBackend, selected
from ..bias import Position

CUDA_GRID_LIMIT = 65_535  # several kernels put the batch and the heads on grid axes of this length
BUDGET = 2**28  # the values of bias and gathered keys that one call on an accelerator may hold: 512 MiB in 16 bits
CPU_BUDGET = 2**21  # what stays in a CPU's cache
CPU_MAX_WHOLE_TOKENS = 600  # up to here one call is fastest on a CPU, whatever the batch
_GRADIENT_BUDGETS = 4  # below this many budgets, a bias's gradient is smaller than a chunk's own float32 logits
_MAX_WINDOW_TOKENS = 64


class Facts(NamedTuple):
    backend: AttentionBackend
    rotation: RotationBackend
    is_compiling: bool
    device: str  # its type
    is_16_bit: bool
    sequences: int
    tokens: int
    heads: int  # of the call, in which each tile has its own
    has_dropout: bool
    trains_qkv: bool
    trains_bias: bool
    has_bias: bool = False  # anything is added to the logits, if only a mask
    bias_size: int = 0  # the values of a bias that is made of factors, and so can be made in chunks
    bias_gradient_size: int = 0  # a fused kernel writes that gradient for every sequence, though they share the bias
    tile_keys: int = 0  # the keys that one tile sees
    gathered_size: int = 0  # the values of all tiles' keys and values
    is_subclass: bool = False  # of Tensor, whose own code sees every operation
    is_native_bf16: bool = False  # the inputs are bf16, and the CPU has instructions for their products


class KernelPlan(NamedTuple):
    rotation: str  # "formula", "complex", "real" or "triton"
    kernel: str  # one of `kernels.KERNELS`
    chunk_budget: int = 0  # if set, the call is split into chunks of this size, which the backward pass computes again
    splits_batch: bool = False
    adds_second_order: bool = False  # the kernel's backward pass cannot be differentiated, so the formula's is


def observe(qkv: Tensor, position: Position, layout: Layout, dropout: float) -> Facts:
    sequences, tokens, _, heads, head_dim = qkv.shape
    groups, queries, keys, mask = 1, tokens, tokens, position.pairs
    if (tiles := layout.tiles) is not None:
        _, keys, groups = tiles.key_of_slot.shape
        queries = tiles.query_coords.shape[2]
        mask = tiles.mask
    logits_per_sequence = groups * heads * queries * keys
    sequences_share_the_bias = position.row_column_terms is None and layout.is_dense()
    bias_size = logits_per_sequence if sequences_share_the_bias else sequences * logits_per_sequence
    has_factors = position.table is not None or position.row_column_terms is not None
    can_chunk_bias = has_factors and _hides_only_keys(position.pairs)
    trains_bias = _trains(position.table, position.row_column_terms, position.pairs)
    is_compiling = current_mode() == "compile"
    return Facts(
        backend=selected.attention,
        rotation=selected.rotation,
        is_compiling=is_compiling,
        device="cuda" if qkv.is_meta else qkv.device.type,  # so that counts on meta tensors are those of a GPU
        is_16_bit=qkv.dtype.itemsize < 4,
        sequences=sequences,
        tokens=tokens,
        heads=groups * heads,
        has_dropout=dropout > 0,
        trains_qkv=_trains(qkv, position.angles),
        trains_bias=trains_bias,
        has_bias=has_factors or mask is not None,
        bias_size=bias_size if can_chunk_bias else 0,
        bias_gradient_size=sequences * logits_per_sequence if can_chunk_bias and trains_bias else 0,
        tile_keys=0 if tiles is None else keys,
        gathered_size=0 if tiles is None else 2 * sequences * keys * groups * heads * head_dim,
        is_subclass=not is_compiling and is_subclass(qkv),
        is_native_bf16=qkv.is_cpu and qkv.dtype == torch.bfloat16 and cpu_has_bf16(),
    )


def _trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _hides_only_keys(mask: Tensor | None) -> bool:
    return mask is None or (mask.shape[2] == 1 and not mask.requires_grad)


def choose_plan(facts: Facts) -> KernelPlan:
    if facts.sequences == 0:
        return KernelPlan("formula", "math")
    rotation = _rotation(facts)
    fused = _fused_kernel(facts)
    second_order = not facts.is_compiling and (facts.trains_qkv or facts.trains_bias)
    splits_batch = facts.device == "cuda" and facts.sequences > CUDA_GRID_LIMIT
    if not splits_batch and (budget := _chunk_budget(facts)):
        return KernelPlan(rotation, fused, budget, adds_second_order=second_order)
    if facts.device == "cpu" and facts.backend == "auto" and _is_slow_when_fused_on_a_cpu(facts):
        return KernelPlan(rotation, "math" if facts.is_native_bf16 else "float32")
    if facts.device == "cuda" and _fails_when_fused_on_cuda(facts):
        return KernelPlan(rotation, "math")
    return KernelPlan(rotation, fused, splits_batch=splits_batch, adds_second_order=second_order)


def _rotation(facts: Facts) -> str:
    if facts.rotation == "triton":
        return "triton"
    # A compiler fuses the formula into one kernel, other devices lack complex arithmetic, and a subclass
    # may copy what the kernels write into.
    if facts.is_compiling or facts.is_subclass or facts.device not in ("cpu", "cuda"):
        return "formula"
    # The real products move the fewest bytes, but a CPU does not vectorise their strides.
    return "real" if facts.device == "cuda" and facts.is_16_bit else "complex"


def _fused_kernel(facts: Facts) -> str:
    if facts.backend == "xformers":
        return "xformers"
    # Under a mask, cuDNN gives q a gradient of NaN at these lengths if a query's logits all lie below -88
    # (https://github.com/pytorch/pytorch/issues/196678). A bias that trains never reaches cuDNN.
    may_run_on_cudnn = facts.device == "cuda" and facts.is_16_bit and not facts.trains_bias
    if may_run_on_cudnn and facts.trains_qkv and facts.has_bias:
        if facts.tokens % 128 == 64 or facts.tile_keys % 128 == 64:
            return "sdpa_without_cudnn"
    return "sdpa"


def _chunk_budget(facts: Facts) -> int:
    """The size of each chunk, or zero for a single call."""
    if facts.device == "cpu":
        is_large = (facts.bias_size > 0 or facts.gathered_size > 0) and facts.tokens > CPU_MAX_WHOLE_TOKENS
        return CPU_BUDGET if is_large else 0
    # In training the gathered keys are small beside the saved activations, and worth the fused backward pass.
    held = facts.bias_size + (0 if facts.trains_qkv else facts.gathered_size)
    exceeds_budget = held > BUDGET or facts.bias_gradient_size > _GRADIENT_BUDGETS * BUDGET
    has_too_many_tiles = facts.gathered_size > 0 and facts.heads > CUDA_GRID_LIMIT
    return BUDGET if exceeds_budget or has_too_many_tiles else 0


def _is_slow_when_fused_on_a_cpu(facts: Facts) -> bool:
    """That kernel has no bias gradient, no dropout, and a slow 16-bit backward pass on windows."""
    trains_16_bit_window = facts.trains_qkv and facts.is_16_bit and facts.tokens <= _MAX_WINDOW_TOKENS
    return facts.trains_bias or facts.has_dropout or trains_16_bit_window


def _fails_when_fused_on_cuda(facts: Facts) -> bool:
    """Those kernels keep no state for the backward pass if only the bias needs one."""
    trains_only_the_bias = facts.trains_bias and not facts.trains_qkv
    return trains_only_the_bias or facts.heads > CUDA_GRID_LIMIT
