"""The arguments of the backbones. All are JSON values, and those that timm also has mean the same here.

A saved `config.json` holds only the arguments that its author passed, so a default must never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..layers.checks import FactoryKwargs, Size, axes_of, check_choice
from .limits import check_ranges

WindowSize = Size | Sequence[Size]
COORD_AUGMENTATIONS = ("rope_shift_coords", "rope_jitter_coords", "rope_rescale_coords")
PIXEL_HEAD_SCALES = (0.03125, 0.0625, 0.125, 0.25, 0.5, 1, 2, 4)


@dataclass(kw_only=True)
class Arguments:
    """What both backbones take."""

    img_size: Size = 224  # sizes the learned tables and sets the training grid; it constrains no input
    patch_size: Size = 16  # three numbers make a model for (batch, channels, depth, height, width)
    in_chans: int = 3
    num_classes: int = 1000
    global_pool: str = "token"
    embed_dim: int = 768
    final_norm: bool = True
    pyramid: bool = False  # `features_only` gives channels-first maps at strides 4, 8, 16 and 32

    coords: str | None = None  # "index" or "rescaled": the rule of all encodings at other sizes; None is each one's own
    rope: str = "none"  # "axial", "mixed" or a registered name
    rope_theta: float = 100.0
    rope_axes: str = "xy"  # the first axis takes the first half of the channel pairs
    rope_coords: str = "index"  # or "rescaled" or "centered"; see `AxialRope`
    rope_shift_coords: float | None = None  # these three vary the coordinates in training; see `CoordAugmentation`
    rope_jitter_coords: float | None = None
    rope_rescale_coords: float | None = None
    rel_bias: str = "none"  # "table", "mlp", "decomposed", "alibi" or a registered name
    rel_bias_dim: int = 128  # the width of "mlp"
    rel_bias_mode: str = "cr"  # or "swin"; see `MlpBias`
    abs_pos: bool = False  # add a learned absolute embedding to the patches
    pos_embed_antialias: bool = True  # when it is resampled; timm does, and transformers does not

    mlp_ratio: float = 4.0
    qkv_bias: bool = True
    qk_norm: bool = False
    cosine_attn: bool = False
    post_norm: bool = False  # the norms follow attention, the MLP and Swin's merging
    proj_bias: bool = True
    scale_attn_norm: bool = False
    scale_mlp_norm: bool = False
    swiglu_mlp: bool = False  # gate the MLP with SiLU; `mlp_ratio` is its width after the gate
    init_values: float | None = 1e-5  # starting layer scale; 0 or None builds none
    norm_layer: str = "layernorm"  # or "rmsnorm"
    norm_eps: float = 1e-6
    act_layer: str = "gelu"

    drop_rate: float = 0.0
    proj_drop_rate: float = 0.0
    attn_drop_rate: float = 0.0
    drop_path_rate: float = 0.0
    device: torch.device | str | None = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        check_ranges(vars(self))
        for name in COORD_AUGMENTATIONS if self.rope not in ("axial", "mixed") else ():
            if getattr(self, name) is not None:
                raise ValueError(f"{name} acts on axial and mixed RoPE, not on rope={self.rope!r}. Leave it out.")
        if self.coords is not None:
            check_choice("coords", self.coords, ("index", "rescaled"))
            if self.rope_coords != "centered":  # which is a way of rescaling
                self.rope_coords = self.coords
            elif self.coords == "index":
                raise ValueError('rope_coords="centered" spreads over any image, so it cannot follow coords="index".')

    @property
    def dd(self) -> FactoryKwargs:
        return {"device": self.device, "dtype": self.dtype}


@dataclass(kw_only=True)
class VitArguments(Arguments):
    depth: int = 12
    num_heads: int = 12
    class_token: bool = True
    reg_tokens: int = 0
    pre_norm: bool = False
    fc_norm: bool | None = None
    pool_include_prefix: bool = False
    lse_scale: float = 1.0  # multiplies the logits of global_pool="lse", which calibrates them
    dynamic_img_pad: bool = True  # complete the last patches with zeros; false drops them
    window_size: Size | None = None  # in patches; None or 0 is global attention
    window_mode: str = "overlapping"  # or "padded", which is SAM's
    global_attn_indexes: Sequence[int] = ()  # the blocks that have no windows
    neck_chans: int = 0  # end with SAM's two convolutions, and a map of this many channels
    pixel_head_chans: int = 0  # make a segmenter, whose classifier reads this many channels at each pixel
    pixel_head_scales: Sequence[float] = ()  # its backbone sees the image at these scales, and its head is a U-Net
    pos_drop_rate: float = 0.0
    patch_drop_rate: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pixel_head_chans:  # it labels every pixel; `global_pool` waits until the head is taken off
            self.fc_norm, self.dynamic_img_pad = False, True
        if not all(scale in PIXEL_HEAD_SCALES for scale in self.pixel_head_scales):
            raise ValueError(f"pixel_head_scales must be among {PIXEL_HEAD_SCALES}, not {self.pixel_head_scales}.")

    @property
    def norms_after_pool(self) -> bool:
        return self.global_pool in ("avg", "avgmax", "max") if self.fc_norm is None else self.fc_norm

    def windowed_blocks(self) -> list[bool]:
        """For each block, whether it attends in windows."""
        check_choice("window_mode", self.window_mode, ("overlapping", "padded"))
        pads_windows = self.window_size and self.window_mode == "padded"
        has_prefix_tokens = self.class_token or self.reg_tokens
        if has_prefix_tokens and (self.neck_chans or pads_windows):
            raise ValueError(
                'A neck and window_mode="padded" take no prefix tokens. Pass class_token=False, reg_tokens=0.'
            )
        for name in ("neck_chans", "pyramid", "pixel_head_chans"):
            if getattr(self, name) and axes_of(self.patch_size) == 3:
                raise ValueError(f"A neck, a pyramid and a pixel head serve two axes. Leave out {name}.")
        if not all(-self.depth <= index < self.depth for index in self.global_attn_indexes):
            raise ValueError(
                f"global_attn_indexes={self.global_attn_indexes} must name blocks below depth={self.depth}."
            )
        is_global = {index % self.depth for index in self.global_attn_indexes}
        return [bool(self.window_size) and i not in is_global for i in range(self.depth)]


@dataclass(kw_only=True)
class SwinArguments(Arguments):
    depths: Sequence[int] = (2, 2, 6, 2)
    num_heads: Sequence[int] = (3, 6, 12, 24)
    window_size: WindowSize = 7  # one number or a side per axis for all stages, or a list with one for each
    pretrained_window_sizes: Sequence[Size] | None = None  # per stage, the window that "mlp" counts in; 0 is its own
    always_partition: bool = False  # also shift the windows along a side that is exactly one window long
    stage_norms: Sequence[int] = ()  # the stages whose maps `features_only` normalises
    rel_bias_dim: int = 512
    rel_bias_mode: str = "swin"
    patch_size: Size = 4
    global_pool: str = "avg"
    embed_dim: int = 96
    rope_theta: float = 50.0
    init_values: float | None = None
    norm_eps: float = 1e-5
    drop_path_rate: float = 0.1
