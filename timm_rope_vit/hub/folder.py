"""Write a Hub folder, and check that it gives the model back."""

import inspect
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from timm.data import infer_imagenet_subset
from torch import Tensor

from ..models.backbone import Backbone
from ..models.entrypoints import ENTRYPOINTS
from ..models.features import Features
from ..models.text_values import read_text_values
from ..models.timm_api import TimmModel, create_model
from ..system.extras import explained_imports
from ..system.outputs import LEDGER, Outputs
from ..system.timm_private import get_model_args, save_for_hf
from .card import Provenance, model_card
from .outputs import PROBLEM_TYPES, class_names, task_of
from .usage import TaskCard, Usage, plugin_usage

ONNX_FILES = ("model.onnx", "model.onnx.data")
FILES = ("config.json", "README.md", "model.safetensors", *ONNX_FILES)  # of all formats; `push` uploads no others
SIGNATURE = {"written_by": "timm-rope-vit"}  # in a config whose architecture is not ours
# Short hashes of pixels. They show anyone who has a photo whether that was used, so they stay in the local folder.
SEEN_IMAGES = "seen_images.txt"
SEEN_OTHERS = "others"  # among those, if the list is known to be incomplete
CHOSE_EPOCH = "chose-"  # before the hash of an image that was not trained on, but chose among checkpoints
_SECONDS_TO_WRITE = 10

Save = Callable[[Backbone, TaskCard, Path, dict[str, float]], Usage]  # writes and verifies the weights and config


class ModelFolder:
    """A place for a model, which is checked now and written later. It never replaces one of `sources`."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool, sources: Iterable[object] = ()) -> None:
        inputs = [file for source in sources for file in files_of(source)]
        self.outputs = Outputs("a model", overwrite, inputs, _is_untouched_since_format_3)
        self.path = self.outputs.folder(path)

    def write(
        self, model: Backbone, task: TaskCard, provenance: Provenance, save: Save, rates: dict[str, float] | None = None
    ) -> Usage:
        """`rates` are dropout rates for whoever trains the model further; timm saves none unasked."""
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.contiguous()  # safetensors takes no other layout, such as channels last
        with self.outputs.writing(self.path) as draft:
            usage = save(model.cpu(), task, draft, rates or {})
            (draft / "README.md").write_text(model_card(model, task, provenance, usage, draft.name), encoding="utf-8")
            if provenance.seen_images:
                (draft / SEEN_IMAGES).write_text("".join(f"{image}\n" for image in sorted(provenance.seen_images)))
            for name, content in provenance.local_files.items():
                (draft / name).write_bytes(content)
        return usage


def local_folder(source: object) -> Path | None:
    folder = Path(str(source).removeprefix("local-dir:")) if isinstance(source, str | os.PathLike) else None
    return folder if folder and folder.is_dir() else None


def files_of(source: object) -> list[Path]:
    """The config and the weights, if the source is a folder."""
    folder = local_folder(source)
    return [file for suffix in ("json", "safetensors", "bin") for file in folder.glob(f"*.{suffix}")] if folder else []


def read_provenance(source: object) -> Provenance:
    """What a model's folder keeps for itself. Any other source has nothing."""
    if (folder := local_folder(source)) is None:
        return Provenance("")
    seen = (folder / SEEN_IMAGES).read_text(encoding="utf-8-sig").split() if (folder / SEEN_IMAGES).is_file() else ()
    return Provenance("", None, frozenset(seen), {file.name: file.read_bytes() for file in folder.glob("*.npz")})


def save_own(model: Backbone, task: TaskCard, folder: Path, rates: dict[str, float]) -> Usage:
    copy = save_with_timm(model, folder, model_arguments(model) | rates)
    size = copy.pretrained_cfg["input_size"]
    if not torch.allclose(probe(model, size), probe(copy, size), rtol=1e-5, atol=1e-5):
        raise RuntimeError("The saved copy computes other outputs than the model, so nothing was written.")
    return plugin_usage(model, task, folder.name)


def open_session(file: Path) -> Any:
    with explained_imports():
        import onnxruntime

    try:
        return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise ValueError(f"onnxruntime cannot load {file} ({error}). Export the model again.") from error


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


def _is_untouched_since_format_3(file: Path) -> bool:
    """Those releases kept no ledger, but they wrote a folder's files at once. An edit dates a file after the rest."""
    folder, names = file.parent, (*FILES, SEEN_IMAGES)
    if file.name not in names or (folder / LEDGER).exists() or not _names_one_of_ours(folder):
        return False
    others = [folder / name for name in names if name != file.name and (folder / name).is_file()]
    return any(file.stat().st_mtime <= other.stat().st_mtime + _SECONDS_TO_WRITE for other in others)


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
