"""What a card tells the reader of each format to install and to run."""

from dataclasses import dataclass
from typing import Any

from ..data.images import MODES
from ..data.masks.paints import hex_colours
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from .naflex import max_seq_len_of
from .pixels import recorded_white_level
from .reading_code import IMPORTS, reading_code
from .tasks import is_segmenter, paints_of, task_of

_OPEN_ONNX = """\
session = onnxruntime.InferenceSession("model.onnx")
config = json.loads(session.get_modelmeta().custom_metadata_map["config"])"""
_PREDICT = """\
def predict(file):
    return model(transform({image})[None])"""
_RUN_ONNX = """\
pixels = (np.atleast_3d(image) / 255 - config["mean"]) / config["std"]
(outputs,) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})"""
_PAINT = """\
mask = Image.fromarray({classes}.astype("uint8"))
mask.putpalette(bytes.fromhex("".join(colours).replace("#", "")))
mask.save("photo_mask.png")"""
_PRINTS = {
    "classification": 'print(config["label_names"][outputs[0].argmax()])',
    "multilabel": 'print([name for name, logit in zip(config["label_names"], outputs[0]) if logit > 0])',
    "segmentation": 'colours = config["label_colours"]\n' + _PAINT.format(classes="outputs[0].argmax(axis=0)"),
}
_NAMES = 'names = model.pretrained_cfg["label_names"]\n'
_EXAMPLES = {
    "classification": _NAMES + 'print(names[predict("photo.jpg").argmax()])',
    "multilabel": _NAMES + 'print([name for name, logit in zip(names, predict("photo.jpg")[0]) if logit > 0])',
}


@dataclass(frozen=True)
class Usage:
    library: str  # the Hub's name for it
    needs: str  # Markdown, for the top of the card
    install: str  # a shell command
    code: str
    sizes: str | None = None  # at which the files compute what the exported model does; None for our own format
    example: str | None = None  # goes on from `code`, and prints a photo's labels


def plugin_usage(model: TimmModel, folder: str) -> Usage:
    needs = (
        "This model needs the timm-rope-vit plugin, which installs from a clone of its repository. "
        'If timm reports "Unknown model", the line `import timm_rope_vit` is missing.'
    )
    code = _timm_code(model, folder, "import timm_rope_vit  # registers the architecture\n")
    if _takes_image_files(model):
        channels, white_level = input_shape(model)[0], recorded_white_level(model.pretrained_cfg)
        scale = f", white_level={white_level}" if white_level else ""
        code += "\n\n\n" + _PREDICT.format(image=f"timm_rope_vit.read_image(file, channels={channels}{scale})")
    return Usage("timm", needs, "pip install ./timm-rope-vit", code, example=_example(model))


def timm_usage(model: TimmModel, folder: str, sizes: str) -> Usage:
    needs, install = "This model needs only timm 1.0.32 or later.", 'pip install "timm>=1.0.32"'
    if input_shape(model)[0] == 3:  # the pipeline opens every image as RGB
        needs += " transformers' `pipeline` loads it too."
    if not _takes_image_files(model):
        return Usage("timm", needs, install, _timm_code(model, folder, ""), sizes)
    reading = reading_code(input_shape(model)[0], recorded_white_level(model.pretrained_cfg))
    parts = [IMPORTS + _timm_code(model, folder, ""), reading.rstrip(), _PREDICT.format(image="read_image(file)")]
    return Usage("timm", needs, install, "\n\n\n".join(parts), sizes, _example(model))


def onnx_usage(config: dict[str, Any], sizes: str) -> Usage:
    """`config` is the one in the model's metadata."""
    channels, height, width = config["input_size"]
    lines = [f"import json\n{IMPORTS}import onnxruntime\n\n{_OPEN_ONNX}"]
    if channels in MODES:
        lines += ["\n", reading_code(channels, config.get("white_level")), '\nimage = read_image("photo.jpg")']
        lines += [] if config.get("task") == "segmentation" else _resizing(config)
    else:
        lines.append(f"image = np.zeros({(height, width, channels)})  # your bands, from 0 to 255")
    lines.append(_RUN_ONNX)
    lines.append(_PRINTS.get(config.get("task", ""), "print(outputs[0])"))
    install = "pip install onnxruntime numpy pillow"
    return Usage("onnx", "This model needs only onnxruntime.", install, "\n".join(lines), sizes)


def input_shape(model: TimmModel) -> tuple[int, ...]:
    """One input at the trained size. timm's config has no room for a third axis, so that comes from the model."""
    channels, height, width = model.pretrained_cfg["input_size"]
    return channels, *backbone_of(model).patch_embed.img_size[:-2], height, width


def _takes_image_files(model: TimmModel) -> bool:
    channels, *sides = input_shape(model)
    return channels in MODES and len(sides) == 2


def _example(model: TimmModel) -> str | None:
    if not _takes_image_files(model):
        return None
    if is_segmenter(model):
        painting = _PAINT.format(classes='predict("photo.jpg")[0].argmax(dim=0).numpy()')
        return f"from PIL import Image\n\ncolours = {hex_colours(paints_of(model))}\n{painting}"
    has_names = isinstance(model.pretrained_cfg.get("label_names"), list | tuple)
    return _EXAMPLES.get(task_of(model) if has_names else "", 'print(predict("photo.jpg"))')


def _timm_code(model: TimmModel, folder: str, imports: str) -> str:
    shape, config = input_shape(model), "**timm.data.resolve_model_data_config(model)"
    if len(shape) == 4:
        imports += "import torch\n"
        code = f"x = torch.randn{(1, *shape)}  # a clip or volume, normalised as above\noutputs = model(x)"
    elif is_segmenter(model):  # it takes an image whole, where timm's transform would resize it
        imports += "from torchvision.transforms import Compose, Normalize, ToTensor\n"
        statistics = 'model.pretrained_cfg["mean"], model.pretrained_cfg["std"]'
        code = f"model.requires_grad_(False)\ntransform = Compose([ToTensor(), Normalize({statistics})])"
    elif max_seq_len := max_seq_len_of(model):
        options = (
            f"naflex=True, patch_size={tuple(backbone_of(model).patch_embed.patch_size)}, max_seq_len={max_seq_len}"
        )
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
    has_border = config["crop_mode"] == "border"  # torchvision's crop pads the others, and with black
    fill = tuple(round(255 * mean) if has_border else 0 for mean in config["mean"])
    return [
        *size,
        resize,
        f"spare = {width} - image.width, {height} - image.height",
        f"crop = Image.new(image.mode, {(width, height)}, {fill})",
        "crop.paste(image, [side // 2 if side > 0 else round(side / 2) for side in spare])",
        "image = crop",
    ]
