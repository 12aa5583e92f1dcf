"""What a card tells the reader of each format to install and to run."""

from dataclasses import dataclass, field
from typing import Any

from ..data.images import MODES
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from .inputs import input_shape, levels_of, max_seq_len_of

_IMPORTS = "import numpy as np\nfrom PIL import Image, ImageOps\n"
_READ_IMAGE = '''\
def read_image(file):
    """Upright and in 8 bits. For colour profiles, deep colour and HEIC, use timm_rope_vit.read_image."""
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode[0] in "IF":
        black, white = {levels}
        values = (np.asarray(image, float) - black) * (255 / (white - black))
        image = Image.fromarray(np.rint(values).clip(0, 255).astype(np.uint8))
{on_white}\
    return image.convert("{mode}")'''
_ON_WHITE = '    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))\n'
_OPEN_ONNX = """\
session = onnxruntime.InferenceSession("model.onnx")
config = json.loads(session.get_modelmeta().custom_metadata_map["config"])"""
_PREDICT = """\
def predict(file):
    return model(transform({image})[None])"""
_RUN_ONNX = """\
pixels = (np.atleast_3d(image) / 255 - config["mean"]) / config["std"]
(outputs,) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})"""


@dataclass(frozen=True)
class TaskCard:
    """What a model's task adds to its card. The defaults are those of a model without a head."""

    pipeline_tag: str = "image-feature-extraction"
    outputs: str = "features"
    classes: list[str] = field(default_factory=list)  # a line for each
    resizes: bool = True  # false if the model takes each image as it is
    example: str = 'print(predict("photo.jpg"))'
    onnx_example: str = "print(outputs[0])"
    onnx_config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    library: str  # the Hub's name for it
    needs: str  # Markdown, for the top of the card
    install: str  # a shell command
    code: str
    sizes: str | None = None  # where the files compute what the exported model does; None for our own format
    example: str | None = None  # goes on from `code`, and uses the model on a photo


def plugin_usage(model: TimmModel, task: TaskCard, folder: str) -> Usage:
    needs = (
        "This model needs the timm-rope-vit plugin, which installs from a clone of its repository. "
        'If timm reports "Unknown model", the line `import timm_rope_vit` is missing.'
    )
    install = "pip install ./timm-rope-vit"
    code = _timm_code(model, task, folder, "import timm_rope_vit  # registers the architecture\n")
    if not _takes_image_files(model):
        return Usage("timm", needs, install, code)
    levels = levels_of(model)
    options = {"channels": input_shape(model)[0]} | (levels.as_options() if levels else {})
    arguments = ", ".join(f"{name}={value}" for name, value in options.items() if value)
    predict = _PREDICT.format(image=f"timm_rope_vit.read_image(file, {arguments})")
    return Usage("timm", needs, install, f"{code}\n\n\n{predict}", example=task.example)


def timm_usage(model: TimmModel, task: TaskCard, folder: str, sizes: str) -> Usage:
    needs, install = "This model needs only timm 1.0.32 or later.", 'pip install "timm>=1.0.32"'
    if input_shape(model)[0] == 3:  # the pipeline opens every image as RGB
        needs += " transformers' `pipeline` loads it too."
    if not _takes_image_files(model):
        return Usage("timm", needs, install, _timm_code(model, task, folder, ""), sizes)
    parts = [_timm_code(model, task, folder, _IMPORTS), _reading_code(model), _PREDICT.format(image="read_image(file)")]
    return Usage("timm", needs, install, "\n\n\n".join(parts), sizes, task.example)


def onnx_usage(model: TimmModel, task: TaskCard, config: dict[str, Any], sizes: str) -> Usage:
    """`config` is the one in the model's metadata."""
    channels, height, width = config["input_size"]
    lines = [f"import json\n\nimport onnxruntime\n{_IMPORTS}\n{_OPEN_ONNX}"]
    if channels in MODES:
        lines += ["\n", _reading_code(model), '\n\nimage = read_image("photo.jpg")']
        lines += _resizing(config) if task.resizes else []
    else:
        lines.append(f"image = np.zeros({(height, width, channels)})  # your bands, from 0 to 255")
    code = "\n".join([*lines, _RUN_ONNX, task.onnx_example])
    return Usage("onnx", "This model needs only onnxruntime.", "pip install onnxruntime numpy pillow", code, sizes)


def _takes_image_files(model: TimmModel) -> bool:
    channels, *sides = input_shape(model)
    return channels in MODES and len(sides) == 2


def _reading_code(model: TimmModel) -> str:
    channels, levels = input_shape(model)[0], levels_of(model)
    scale = f"{levels.black}, {levels.white}" if levels else "image.getextrema()  # better, those of all your images"
    return _READ_IMAGE.format(levels=scale, on_white="" if channels == 4 else _ON_WHITE, mode=MODES[channels])


def _timm_code(model: TimmModel, task: TaskCard, folder: str, imports: str) -> str:
    shape, config = input_shape(model), "**timm.data.resolve_model_data_config(model)"
    if len(shape) == 4:
        imports += "import torch\n"
        code = f"x = torch.randn{(1, *shape)}  # a clip or volume, normalised as above\noutputs = model(x)"
    elif not task.resizes:
        imports += "from torchvision.transforms import Compose, Normalize, ToTensor\n"
        statistics = 'model.pretrained_cfg["mean"], model.pretrained_cfg["std"]'
        code = f"model.requires_grad_(False)\ntransform = Compose([ToTensor(), Normalize({statistics})])"
    elif max_seq_len := max_seq_len_of(model):
        patch = tuple(backbone_of(model).patch_embed.patch_size)
        options = f"naflex=True, patch_size={patch}, max_seq_len={max_seq_len}"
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
