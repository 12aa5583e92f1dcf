"""ViT and Swin with 2D RoPE or a relative position bias. Importing this package registers them with timm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .layers.attention import Attention
from .layers.bias import RelativeBias
from .layers.distance import DistanceBias
from .layers.registry import EncodingSpec, register_encoding
from .layers.rope import AxialRope, MixedRope
from .models import entrypoints as _entrypoints  # noqa: F401
from .models.padding import pad_batch
from .ops.backend import set_attention_backend
from .system.extras import explained_imports

if TYPE_CHECKING:
    from .api.evaluate import evaluate as evaluate
    from .api.fit import fit as fit
    from .api.predict import embed as embed
    from .api.predict import predict as predict
    from .api.prepare import prepare as prepare
    from .data.images import read_image as read_image
    from .distillation.distil import distil as distil
    from .exporting.export import export as export
    from .hub.push import push as push
    from .importing.convert import convert as convert
    from .inference.attention_maps import attention_maps as attention_maps
    from .sam.speed_up import sam_processor as sam_processor
    from .sam.speed_up import speed_up_sam as speed_up_sam

_ON_FIRST_USE = {  # so that someone who only loads a model neither installs the tools nor waits for them
    "attention_maps": "inference.attention_maps",
    "convert": "importing.convert",
    "distil": "distillation.distil",
    "embed": "api.predict",
    "evaluate": "api.evaluate",
    "export": "exporting.export",
    "fit": "api.fit",
    "predict": "api.predict",
    "prepare": "api.prepare",
    "push": "hub.push",
    "read_image": "data.images",
    "sam_processor": "sam.speed_up",
    "speed_up_sam": "sam.speed_up",
}
__all__ = ["Attention", "AxialRope", "DistanceBias", "EncodingSpec", "MixedRope", "RelativeBias"]
__all__ += ["pad_batch", "register_encoding", "set_attention_backend"]
__all__.extend(_ON_FIRST_USE)


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explained_imports():
        return getattr(import_module(f".{_ON_FIRST_USE[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
