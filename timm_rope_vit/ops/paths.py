"""The one place that decides how attention runs. It is a pure function, so a CPU can ask what CUDA would do."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .backend import AttentionBackend, RotationBackend, selected
from .modes import Mode, current_mode

CPU_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()  # every CPU with AMX has this too
CUDA_GRID_LIMIT = 65_535  # several kernels put the batch and the heads on grid axes of this length
MAX_DENSE_TOKENS = 600  # up to here the whole bias is small, and one attention call is fastest
_MAX_WINDOW_TOKENS = 64
_MIN_LOGITS_PER_CALL = 75_000  # from here a CPU call for each image beats repeating the bias

Rotation = Literal["reference", "complex", "real", "triton"]
Kernel = Literal["reference", "float32", "sdpa", "copied_sdpa", "xformers"]


class Facts(NamedTuple):
    backend: AttentionBackend
    rotation: RotationBackend
    mode: Mode
    device: str  # its type
    is_16_bit: bool
    sequences: int
    tokens: int
    heads: int
    has_dropout: bool
    is_grid_bias: bool  # something is added to the logits of a whole grid, and all of it can be made in blocks
    trains_qkv: bool
    trains_bias: bool
    masked_windows: int = 0  # per image
    is_native_bf16: bool = False  # the inputs are bf16, and the CPU has instructions for their products


class Path(NamedTuple):
    rotation: Rotation
    kernel: Kernel  # "float32" is the reference in at least that precision
    in_blocks: bool = False  # a few queries at a time, so that the bias is never whole
    splits_batch: bool = False
    per_image: bool = False  # one call for each image's windows, so that their bias is not repeated
    adds_second_order: bool = False  # the kernel's backward pass cannot be differentiated, so the reference's is


def observe(
    qkv: Tensor, angles: Tensor | None, bias: tuple[Tensor | None, ...], is_grid_bias: bool, windows: int, drop: float
) -> Facts:
    """The facts of a call. `bias` is the tensors behind it."""
    mode = current_mode(qkv, angles, *bias)
    device = "cuda" if qkv.is_meta else qkv.device.type  # so that counts on meta tensors are those of a GPU
    tensors = (device, qkv.dtype.itemsize < 4, qkv.shape[0], qkv.shape[1], qkv.shape[3])
    trains = _trains(qkv, angles), _trains(*bias)
    native = CPU_HAS_BF16 and qkv.dtype == torch.bfloat16
    return Facts(
        selected.attention, selected.rotation, mode, *tensors, drop > 0, is_grid_bias, *trains, windows, native
    )


def _trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def choose(facts: Facts) -> Path:
    # Custom operators and fused kernels have no rules for vmap or forward-mode derivatives.
    if facts.backend == "math" or facts.mode == "transform":
        return Path("reference", "reference")
    fused: Kernel = "xformers" if facts.backend == "xformers" else "sdpa"
    # An exported graph must run without this package, and at sizes other than its example's.
    if facts.mode == "export":
        # Whether the bias needs a gradient decides SDPA's kernel, and the ONNX exporter's passes disagree on that.
        return Path("reference", "copied_sdpa" if facts.trains_bias and fused == "sdpa" else fused)
    if facts.sequences == 0:
        return Path("reference", "reference")

    rotation = _rotation(facts)
    second_order = facts.mode == "eager" and (facts.trains_qkv or facts.trains_bias)
    splits_batch = facts.device == "cuda" and facts.sequences > CUDA_GRID_LIMIT
    if facts.is_grid_bias and not splits_batch and facts.tokens > MAX_DENSE_TOKENS:
        return Path(rotation, fused, in_blocks=True, adds_second_order=second_order)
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
    return Path(rotation, fused, splits_batch=splits_batch, per_image=per_image, adds_second_order=second_order)


def _rotation(facts: Facts) -> Rotation:
    if facts.rotation == "triton":
        return "triton"
    # A compiler fuses the reference into one kernel, and other devices lack complex arithmetic.
    if facts.mode != "eager" or facts.device not in ("cpu", "cuda"):
        return "reference"
    # The real products move the fewest bytes, but a CPU does not vectorise their strides.
    return "real" if facts.device == "cuda" and facts.is_16_bit else "complex"
