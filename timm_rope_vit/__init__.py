"""ViT and Swin with 2D RoPE or a relative position bias. Importing this package registers them with timm."""

from .data.images import read_image
from .data.padding import pad_batch
from .distillation.distil import distil
from .exporting.export import export
from .importing.convert import convert
from .inference.attention_maps import attention_maps
from .layers.attention import Attention
from .layers.bias import RelativeBias
from .layers.distance import DistanceBias
from .layers.registry import EncodingSpec, register_encoding
from .layers.rope import AxialRope, MixedRope
from .models import entrypoints as _entrypoints  # noqa: F401
from .ops.backend import set_attention_backend
from .sam.speed_up import sam_processor, speed_up_sam

__all__ = [
    "Attention",
    "AxialRope",
    "DistanceBias",
    "EncodingSpec",
    "MixedRope",
    "RelativeBias",
    "attention_maps",
    "convert",
    "distil",
    "export",
    "pad_batch",
    "read_image",
    "register_encoding",
    "sam_processor",
    "set_attention_backend",
    "speed_up_sam",
]
