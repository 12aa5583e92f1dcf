"""What a card tells the reader of each format to install and to run."""

from dataclasses import dataclass
from typing import Any

from ..models.features import backbone_of
from .naflex import max_seq_len_of

_OPEN_ONNX = """\
import json

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession("model.onnx")
config = json.loads(session.get_modelmeta().custom_metadata_map["config"])
"""
_READ_PHOTO = """\
image = ImageOps.exif_transpose(Image.open("photo.jpg"))
if image.mode.startswith("I;16"):
    image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))"""
_ON_WHITE = 'image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))'
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_RUN_ONNX = """\
pixels = (np.atleast_3d(image) / 255 - config["mean"]) / config["std"]
(outputs,) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})"""
_PRINTS = {
    "classification": 'print(config["label_names"][outputs[0].argmax()])',
    "multilabel": 'print([name for name, logit in zip(config["label_names"], outputs[0]) if logit > 0])',
}


@dataclass(frozen=True)
class Usage:
    library: str  # the Hub's name for it
    needs: str  # Markdown, for the top of the card
    code: str
    sizes: str | None = None  # at which the files compute what the exported model does; None for our own format


def plugin_usage(model: Any, folder: str) -> Usage:
    needs = (
        "This model needs the timm-rope-vit plugin: run `pip install ./timm-rope-vit` on a clone of its repository. "
        'If timm reports "Unknown model", the line `import timm_rope_vit` is missing.'
    )
    return Usage("timm", needs, _timm_code(model, folder, "import timm_rope_vit  # registers the architecture\n"))


def timm_usage(model: Any, folder: str, sizes: str) -> Usage:
    needs = "This model needs only timm 1.0.32 or later. transformers' `pipeline` loads it too."
    return Usage("timm", needs, _timm_code(model, folder, ""), sizes)


def onnx_usage(config: dict[str, Any], sizes: str) -> Usage:
    """`config` is the one in the model's metadata."""
    channels, height, width = config["input_size"]
    if channels in _MODES:
        lines = [
            _OPEN_ONNX,
            _READ_PHOTO,
            *[_ON_WHITE] * (channels != 4),
            f'image = image.convert("{_MODES[channels]}")',
        ]
        lines += [*_resizing(config), _RUN_ONNX]
    else:
        lines = [_OPEN_ONNX, f"image = np.zeros({(height, width, channels)})  # your bands, from 0 to 255", _RUN_ONNX]
    lines.append(_PRINTS.get(config.get("task", ""), "print(outputs[0])"))
    return Usage("onnx", "This model needs only `pip install onnxruntime numpy pillow`.", "\n".join(lines), sizes)


def input_shape(model: Any) -> tuple[int, ...]:
    """One input at the trained size. timm's config has no room for a third axis, so that comes from the model."""
    channels, height, width = model.pretrained_cfg["input_size"]
    return channels, *backbone_of(model).patch_embed.img_size[:-2], height, width


def _timm_code(model: Any, folder: str, imports: str) -> str:
    shape, config = input_shape(model), "**timm.data.resolve_model_data_config(model)"
    if len(shape) == 4:
        imports += "import torch\n"
        code = f"x = torch.randn{(1, *shape)}  # a clip or volume, normalised as above\noutputs = model(x)"
    elif max_seq_len := max_seq_len_of(model):
        options = f"naflex=True, patch_size={tuple(model.patch_embed.patch_size)}, max_seq_len={max_seq_len}"
        code = f"transform = timm.data.create_transform(\n    {config}, {options}\n)"
    else:
        code = f"transform = timm.data.create_transform({config})"
    source = f"local-dir:{folder}"
    return f"import timm\n{imports}\nmodel = timm.create_model({source!r}, pretrained=True).eval()\n{code}"


def _resizing(config: dict[str, Any]) -> list[str]:
    """timm's validation transform, in Pillow alone."""
    resize = f"image = image.resize(size, Image.Resampling.{config['interpolation'].upper()})"
    if limit := config.get("max_seq_len"):
        return [
            f"patch, sides = np.array({config['patch_size'][::-1]}), np.array(image.size)",
            f"zooms = np.outer(np.arange(1, {limit + 1}), patch / sides).ravel()  # each fills a side with patches",
            "grids = np.ceil(np.outer(zooms, sides / patch) - 1e-6).astype(int)",
            f"size = tuple(patch * max(grids[grids.prod(axis=1) <= {limit}], key=np.prod))",
            resize,
        ]
    _, height, width = config["input_size"]
    tall, wide = int(height / config["crop_pct"]), int(width / config["crop_pct"])
    if config["crop_mode"] == "squash":
        size = [f"size = {wide}, {tall}"]
    elif config["crop_mode"] == "center" and tall == wide:
        size = [f"size = [{tall} * side // min(image.size) for side in image.size]"]
    else:
        fit = "max" if config["crop_mode"] == "border" else "min"
        size = [f"step = {fit}(image.width / {wide}, image.height / {tall})"]
        size += ["size = [round(side / step) for side in image.size]"]
    fill = tuple(round(255 * mean) for mean in config["mean"])
    return [
        *size,
        resize,
        f"spare = {width} - image.width, {height} - image.height",
        f"crop = Image.new(image.mode, {(width, height)}, {fill})",
        "crop.paste(image, [side // 2 if side > 0 else round(side / 2) for side in spare])",
        "image = crop",
    ]
