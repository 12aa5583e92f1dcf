"""An image processor's settings as timm's, with a warning for whatever timm's cannot say."""

import math
import re
import warnings
from typing import Any

from timm.data import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    IMAGENET_INCEPTION_MEAN,
    IMAGENET_INCEPTION_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)

from ...layers.checks import as_size
from ..format import Config, Size

_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_VIT: Config = {"size": 224, "crop_size": 224, "resample": 2, "do_center_crop": False, "default_to_square": True}
_VIT |= {"image_mean": IMAGENET_INCEPTION_MEAN, "image_std": IMAGENET_INCEPTION_STD}
_CLIP = _VIT | {"resample": 3, "do_center_crop": True, "default_to_square": False}
_CLIP |= {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
_IMAGENET = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
# What each processor class assumes for a value that its file leaves out.
_PROCESSORS: dict[str, Config] = {
    "ViT": _VIT,
    "DeiT": _VIT | {"size": 256, "resample": 3, "do_center_crop": True},
    "Beit": _VIT | {"resample": 3},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Siglip": _VIT | {"size": {"height": 224, "width": 224}, "resample": 3, "default_to_square": False},
    "DINOv3ViT": _VIT | _IMAGENET,
    "Sam": _VIT | _IMAGENET | {"size": {"longest_edge": 1024}, "do_pad": True},
}
_USUAL = {"deit": "DeiT", "beit": "Beit", "dinov2": "Bit", "dinov3": "DINOv3ViT", "clip": "CLIP", "siglip": "Siglip"}
_USUAL |= {"sam": "Sam"}


def read_preprocessing(saved: Config | None, model_type: str, input_size: tuple[int, int, int]) -> dict[str, Any]:
    """The entries of a `pretrained_cfg` for a `preprocessor_config.json`, or for the lack of one."""
    family = model_type.split("_")[0]
    usual = _USUAL.get(family, "ViT")
    if saved is None:
        # The published DINOv2 and Swin override the statistics of the processors that they borrow.
        published = _IMAGENET if family in ("dinov2", "swin", "swinv2") else _PROCESSORS[usual]
        mean, std = published["image_mean"], published["image_std"]
        _warn(
            "No preprocessor_config.json came with this model, so images are assumed to be resized to "
            f"{input_size[1:]} and normalised with mean {mean} and std {std}. "
            "Save the processor beside the model to keep its own."
        )
        saved = {"size": _sides(input_size[1:]), "do_center_crop": False, "image_mean": mean, "image_std": std}
        saved["do_pad"] = False
    declared = saved.get("image_processor_type") or saved.get("feature_extractor_type") or usual
    name = re.sub("(ImageProcessor|FeatureExtractor).*", "", declared)
    config = _PROCESSORS.get(name, _PROCESSORS[usual]) | {k: v for k, v in saved.items() if v is not None}

    cfg, lacking = _geometry(config, input_size[1:])
    lacking += [f"{flag}=true" for flag in ("do_pad", "use_square_size") if config.get(flag)]
    if name not in _PROCESSORS:
        lacking.append(f"the processor {declared}")
    cfg |= {"input_size": (input_size[0], *cfg["input_size"]), "interpolation": _INTERPOLATIONS[config["resample"]]}
    if lacking:
        _warn(
            f"timm's preprocessing has no equal of {' or '.join(lacking)}, so it differs from transformers': {cfg}. "
            "For the source's own outputs, prepare the images with its processor."
        )
    return cfg | _normalisation(config, input_size[0])


def _geometry(config: Config, img_size: Size) -> tuple[dict[str, Any], list[str]]:
    """The size, crop_pct and crop_mode that come closest, and the settings that they miss."""
    size, crop = _sides(config["size"]), _sides(config["crop_size"])
    lacking: list[str] = []
    if isinstance(config["size"], int) and not config["default_to_square"]:
        size = {"shortest_edge": config["size"]}
    if set(size) == {"longest_edge"} and config.get("do_pad"):  # timm pads both ends, and SAM the far one
        return {"input_size": as_size("size", size["longest_edge"]), "crop_pct": 1.0, "crop_mode": "border"}, []
    keeps_shape = set(size) == {"shortest_edge"}
    resized: Any = (size["shortest_edge"],) * 2 if keeps_shape else (size.get("height"), size.get("width"))
    final = (crop["height"], crop["width"]) if config["do_center_crop"] else resized
    if not config.get("do_resize", True) or None in resized:
        lacking.append(f"size={config['size']}" if None in resized else "do_resize=false")
        resized = final = final if config["do_center_crop"] else img_size
    elif keeps_shape and not config["do_center_crop"]:
        lacking.append("a shortest_edge without do_center_crop")
    resized, final = as_size("size", resized), as_size("crop_size", final)

    crop_pct = final[0] / resized[0]
    if math.floor(final[0] / crop_pct) < resized[0]:  # timm rounds the resized side down
        crop_pct = math.nextafter(crop_pct, 0)
    if math.floor(final[1] / crop_pct) != resized[1]:
        lacking.append(f"a crop_size of {final} from a size of {resized}")
    return {"input_size": final, "crop_pct": crop_pct, "crop_mode": "center" if keeps_shape else "squash"}, lacking


def _sides(size: Any) -> dict[str, int]:
    if isinstance(size, dict):
        return {name: side for name, side in size.items() if side is not None}
    return dict(zip(("height", "width"), as_size("size", size), strict=True))


def _normalisation(config: Config, channels: int) -> dict[str, tuple[float, ...]]:
    """timm always divides pixels by 255, so any other factor moves into the mean and the deviation."""
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    values = (config["image_mean"], config["image_std"]) if config.get("do_normalize", True) else (0, 1)

    def per_channel(value: Any) -> tuple[float, ...]:
        numbers = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
            raise ValueError(f"The processor's image_mean and image_std must be numbers, not {value}. Correct them.")
        return tuple(number / scale for number in (numbers[:1] * channels if len(set(numbers)) == 1 else numbers))

    return {"mean": per_channel(values[0]), "std": per_channel(values[1])}


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
