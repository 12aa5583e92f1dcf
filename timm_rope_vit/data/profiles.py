"""Bring an image with a colour profile into sRGB, in which models are trained."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_ROUNDING = 2  # the many profiles that describe sRGB differ by this many levels


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """The image itself where the profile changes nothing or, as a viewer would find, is damaged or does not fit."""
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    transform = _transform(profile, mode)
    if transform is None:
        return image
    converted = transform.apply(image.convert(mode))
    if mode == "L":
        converted = converted.convert("L")
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = Image.frombytes(mode, (64, 64), np.random.default_rng(0).bytes(64 * 64 * len(mode)))
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > _ROUNDING else None
