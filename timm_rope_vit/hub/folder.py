"""Write a Hub folder, and check that it gives the model back."""

import inspect
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from timm.data import infer_imagenet_subset
from torch import Tensor

from ..models.backbone import Backbone
from ..models.entrypoints import ENTRYPOINTS
from ..models.features import Features
from ..models.text_values import read_text_values
from ..models.timm_api import TimmModel, create_model
from ..system.staging import check_replaceable, staged
from ..system.timm_private import get_model_args, save_for_hf
from .card import Provenance, model_card
from .seen_images import SEEN_IMAGES, write_seen_images
from .tasks import PROBLEM_TYPES, class_names, task_of
from .usage import Usage, plugin_usage

ONNX_FILES = ("model.onnx", "model.onnx.data")
FILES = ("config.json", "README.md", "model.safetensors", *ONNX_FILES)  # of all formats
SIGNATURE = {"written_by": "timm-rope-vit"}  # in a config whose architecture is not ours


class Saved(NamedTuple):
    model: TimmModel  # computes what the files do
    usage: Usage


Save = Callable[[Backbone, Path, dict[str, float]], Saved]  # writes and verifies a model's weights and config


def check_destination(out: Path, overwrite: bool) -> None:
    """Refuse a place where writing would destroy anything but, if asked, an earlier export."""
    check_replaceable(out, "a model", lambda name: name in (*FILES, SEEN_IMAGES) and _names_one_of_ours(out), overwrite)


def write_folder(
    model: Backbone,
    out: Path,
    provenance: Provenance | Callable[[TimmModel], Provenance],
    save: Save,
    *,
    rates: dict[str, float] | None = None,
    overwrite: bool = False,
) -> Usage:
    """Save beside `out`, add the card, and only then move the folder into place.

    A callable `provenance` is given the saved model, and may raise to reject it. `rates` are dropout rates for
    whoever trains the model further; timm saves none unasked.
    """
    check_destination(out, overwrite)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.contiguous()  # safetensors takes no other layout, such as channels last
    with staged(out) as draft:
        saved, usage = save(model, draft, rates or {})
        provenance = provenance(saved) if callable(provenance) else provenance
        (draft / "README.md").write_text(model_card(model, provenance, usage, draft.name), encoding="utf-8")
        write_seen_images(draft, provenance.seen_images)
        check_destination(out, overwrite)  # a long check leaves time for files to arrive
    return usage


def save_own(model: Backbone, folder: Path, rates: dict[str, float]) -> Saved:
    copy = save_with_timm(model, folder, model_arguments(model) | rates)
    size = copy.pretrained_cfg["input_size"]
    if not torch.allclose(probe(model, size), probe(copy, size), rtol=1e-5, atol=1e-5):
        raise RuntimeError("The saved copy computes other outputs than the model, so nothing was written.")
    return Saved(copy, plugin_usage(model, folder.name))


def model_arguments(model: Backbone) -> dict[str, Any]:
    """Every argument that decides what the model computes, defaults included."""
    cfg = model.pretrained_cfg
    backbone, preset = ENTRYPOINTS[cfg["architecture"]]
    saved = getattr(model, "pretrained_model_args", {})
    defaults = {name: parameter.default for name, parameter in inspect.signature(backbone).parameters.items()}
    arguments = defaults | preset | read_text_values(backbone, get_model_args(model), saved)
    names = [name for name in defaults if not name.endswith("_rate")]
    if isinstance(model, Features):
        names += ["features_only", "feature_cls", "out_indices", "output_stride"]
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


@torch.no_grad()
def probe(model: Callable[[Tensor], Tensor | list[Tensor]], input_size: tuple[int, int, int]) -> Tensor:
    """The outputs for a fixed random image, or a clip of such frames that is two patches deep. They must be finite."""
    channels, *sides = input_size
    backbone = model.model if isinstance(model, Features) else model
    patch = backbone.patch_embed.patch_size if isinstance(backbone, Backbone) else ()
    depth = [2 * side for side in patch[:-2]]
    outputs = model(torch.randn(1, channels, *depth, *sides, generator=torch.Generator().manual_seed(0)))
    if isinstance(outputs, list):
        outputs = torch.cat([features.flatten() for features in outputs])
    if not outputs.isfinite().all():
        raise ValueError("The model's outputs are not finite, so nothing was written. Did training diverge?")
    return outputs


def _names_one_of_ours(folder: Path) -> bool:
    """Other people's folders use the same file names, so the config must name one of our models, or us."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config.get("architecture") in ENTRYPOINTS or SIGNATURE.items() <= config.items()
    except (OSError, ValueError, AttributeError, TypeError):
        return False


def save_with_timm(model: TimmModel, folder: Path, arguments: dict[str, Any], **extras: Any) -> TimmModel:
    """Write the weights and the config, with `extras`, and return the model as timm loads it from them."""
    cfg = model.pretrained_cfg
    extras |= {key: cfg[key] for key in ("label_names", "label_descriptions") if cfg.get(key)}
    if model.num_classes and (task := task_of(model)) in ("multilabel", "regression"):
        extras["problem_type"] = PROBLEM_TYPES[task]  # for transformers' pipeline
    try:
        save_for_hf(model, str(folder), extras, arguments, safe_serialization=True)
    except SafetensorError as error:  # how safetensors reports a full disk
        raise OSError(f"The weights could not be saved, so nothing was written ({error}).") from error
    config = json.loads((folder / "config.json").read_bytes())
    config["model_args"].pop("num_classes", None)  # it also stands at the top, and transformers fails on the second
    _name_classes_for_transformers(config, model)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors ignores the umask
    return create_model(f"local-dir:{folder}", pretrained=True).eval()


def _name_classes_for_transformers(config: dict[str, Any], model: TimmModel) -> None:
    """transformers would save `label_names` again over the names of a new head, but it replaces `id2label`.

    timm also finds the names in `pretrained_cfg`. At ImageNet's counts, transformers heeds only `label_names`.
    """
    if "label_names" in config and not infer_imagenet_subset(model):
        config["pretrained_cfg"]["label_names"] = config.pop("label_names")
        config["id2label"] = dict(enumerate(class_names(model) or ()))
