"""The one place that decides how attention runs. It is a pure function, so a CPU can ask what CUDA would do."""

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import AttentionBackend, RotationBackend, selected
from .layout import Layout, overlapping_keys
from .modes import Mode, current_mode
from .position import Position

CPU_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()  # every CPU with AMX has this too
CUDA_GRID_LIMIT = 65_535  # several kernels put the batch and the heads on grid axes of this length
BUDGET = 2**28  # the values of bias and gathered keys that one call on an accelerator may hold: 512 MiB in 16 bits
CPU_BUDGET = 2**21  # what stays in a CPU's cache
CPU_MAX_WHOLE_TOKENS = 600  # up to here one call is fastest on a CPU, whatever the batch
_GRADIENT_BUDGETS = 4  # below this many budgets, a bias's gradient is smaller than a part's own float32 logits
_MAX_WINDOW_TOKENS = 64
_MIN_LOGITS_PER_CALL = 75_000  # from here a CPU call for each image beats repeating the bias


class Facts(NamedTuple):
    backend: AttentionBackend
    rotation: RotationBackend
    mode: Mode
    device: str  # its type
    is_16_bit: bool
    sequences: int
    tokens: int
    heads: int  # of the call, in which each tile has its own
    has_dropout: bool
    trains_qkv: bool
    trains_bias: bool
    bias_size: int = 0  # the values of a bias that is made of factors, and so can be made in parts
    bias_gradient_size: int = 0  # a fused kernel writes that gradient for every sequence, though they share the bias
    gathered_size: int = 0  # those of the keys and values of overlapping windows
    biased_keys: int = 0  # the keys of each query, if anything is added to their logits
    masked_windows: int = 0  # per image
    is_subclass: bool = False  # of Tensor, whose own code sees every operation
    is_native_bf16: bool = False  # the inputs are bf16, and the CPU has instructions for their products


class Path(NamedTuple):
    rotation: str  # "reference", "complex", "real" or "triton"
    kernel: str  # one of `kernels.KERNELS`
    budget: int = 0  # if set, the call is split into parts of this size, which the backward pass computes again
    splits_batch: bool = False
    per_image: bool = False  # one call for each image's windows, so that their bias is not repeated
    adds_second_order: bool = False  # the kernel's backward pass cannot be differentiated, so the reference's is


def observe(qkv: Tensor, position: Position, layout: Layout, drop: float) -> Facts:
    sequences, tokens, _, heads, head_dim = qkv.shape
    mode, keys = current_mode(qkv, *position), overlapping_keys(layout)
    key_slots, tiles = (tokens, 1) if keys is None else keys.token_of_slot.shape[1:]
    query_slots = tokens if keys is None else keys.query_coords.shape[2]
    is_shared = position.lines is None and layout.is_whole and layout.real is None
    logits_per_sequence = tiles * heads * query_slots * key_slots
    bias_size = (1 if is_shared else sequences) * logits_per_sequence
    has_factors = position.table is not None or position.lines is not None
    can_split = mode != "export" and has_factors and _hides_only_keys(position.pairs)
    trains_bias = _trains(position.table, position.lines, position.pairs)
    mask = position.pairs if keys is None else keys.mask
    images_share_the_bias = layout.windows is not None and keys is None and position.lines is None
    return Facts(
        backend=selected.attention,
        rotation=selected.rotation,
        mode=mode,
        device="cuda" if qkv.is_meta else qkv.device.type,  # so that counts on meta tensors are those of a GPU
        is_16_bit=qkv.dtype.itemsize < 4,
        sequences=sequences,
        tokens=tokens,
        heads=tiles * heads,
        has_dropout=drop > 0,
        trains_qkv=_trains(qkv, position.angles),
        trains_bias=trains_bias,
        bias_size=bias_size if can_split else 0,
        bias_gradient_size=sequences * logits_per_sequence if can_split and trains_bias else 0,
        biased_keys=key_slots if has_factors or mask is not None else 0,
        gathered_size=0 if keys is None else 2 * sequences * key_slots * tiles * heads * head_dim,
        masked_windows=layout.mask.shape[0] if layout.mask is not None and images_share_the_bias else 0,
        is_subclass=mode == "eager" and type(qkv) is not Tensor,
        is_native_bf16=CPU_HAS_BF16 and qkv.dtype == torch.bfloat16,
    )


def _trains(*tensors: Tensor | None) -> bool:
    """A trace is checked against one made without gradients, so it must not depend on them."""
    return (
        torch.is_grad_enabled()
        and not torch.jit.is_tracing()
        and any(t is not None and t.requires_grad for t in tensors)
    )


def _hides_only_keys(mask: Tensor | None) -> bool:
    return mask is None or (mask.shape[2] == 1 and not mask.requires_grad)


def max_kept_pairs(like: Tensor) -> int:
    """Up to this many pairs, the index into a table is small beside the bias. TorchScript keeps none."""
    if torch.jit.is_scripting():
        return 0
    return CPU_MAX_WHOLE_TOKENS**2 if like.is_cpu else BUDGET // 8


def choose(facts: Facts) -> Path:
    # Custom operators and fused kernels have no rules for vmap or forward-mode derivatives.
    if facts.backend == "math" or facts.mode == "transform":
        return Path("reference", "reference")
    fused = "xformers" if facts.backend == "xformers" else "sdpa"
    # An exported graph must run without this package, and at sizes other than its example's.
    if facts.mode == "export":
        # Whether the bias needs a gradient decides SDPA's kernel, and the ONNX exporter's passes disagree on that.
        return Path("reference", "copied_sdpa" if facts.trains_bias and fused == "sdpa" else fused)
    if facts.sequences == 0:
        return Path("reference", "reference")

    rotation = _rotation(facts)
    second_order = facts.mode == "eager" and (facts.trains_qkv or facts.trains_bias)
    splits_batch = facts.device == "cuda" and facts.sequences > CUDA_GRID_LIMIT
    if not splits_batch and (budget := _budget(facts)):
        return Path(rotation, fused, budget, adds_second_order=second_order)
    is_eager_cpu = facts.device == "cpu" and facts.mode == "eager"
    per_image = is_eager_cpu and facts.masked_windows * facts.heads * facts.tokens**2 >= _MIN_LOGITS_PER_CALL
    if facts.device == "cpu" and facts.backend == "auto":
        # The fused CPU kernel has no bias gradient, no dropout, and a slow 16-bit backward pass on windows.
        trains_16_bit_window = facts.trains_qkv and facts.is_16_bit and facts.tokens <= _MAX_WINDOW_TOKENS
        if facts.trains_bias or facts.has_dropout or trains_16_bit_window:
            return Path(rotation, "reference" if facts.is_native_bf16 else "float32", per_image=per_image)
    # CUDA's kernels keep no state for the backward pass if only the bias needs one.
    if facts.device == "cuda" and ((facts.trains_bias and not facts.trains_qkv) or facts.heads > CUDA_GRID_LIMIT):
        return Path(rotation, "reference")
    if fused == "sdpa" and _meets_cudnn_bug(facts):
        fused = "sdpa_without_cudnn"
    return Path(rotation, fused, splits_batch=splits_batch, per_image=per_image, adds_second_order=second_order)


def _budget(facts: Facts) -> int:
    """The size of each part, or zero for a single call."""
    if facts.device == "cpu":
        is_large = (facts.bias_size > 0 or facts.gathered_size > 0) and facts.tokens > CPU_MAX_WHOLE_TOKENS
        return CPU_BUDGET if is_large else 0
    # In training the gathered keys are small beside the saved activations, and worth the fused backward pass.
    held = facts.bias_size + (0 if facts.trains_qkv else facts.gathered_size)
    exceeds_budget = held > BUDGET or facts.bias_gradient_size > _GRADIENT_BUDGETS * BUDGET
    has_too_many_tiles = facts.gathered_size > 0 and facts.heads > CUDA_GRID_LIMIT
    return BUDGET if exceeds_budget or has_too_many_tiles else 0


def _meets_cudnn_bug(facts: Facts) -> bool:
    """Under a mask, cuDNN gives q a gradient of NaN at these lengths if a query's logits all lie below -88.

    See https://github.com/pytorch/pytorch/issues/196678. A bias that trains never reaches cuDNN.
    """
    may_run_on_cudnn = facts.device == "cuda" and facts.is_16_bit and not facts.trains_bias
    return may_run_on_cudnn and facts.trains_qkv and facts.biased_keys % 128 == 64


def _rotation(facts: Facts) -> str:
    if facts.rotation == "triton":
        return "triton"
    # A compiler fuses the reference into one kernel, other devices lack complex arithmetic, and a subclass
    # may copy what the kernels write into.
    if facts.mode != "eager" or facts.is_subclass or facts.device not in ("cpu", "cuda"):
        return "reference"
    # The real products move the fewest bytes, but a CPU does not vectorise their strides.
    return "real" if facts.device == "cuda" and facts.is_16_bit else "complex"
