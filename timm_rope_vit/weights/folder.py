"""Write a Hub folder whole or not at all."""

import inspect
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch

from .._timm_private import get_model_args, save_for_hf
from ..models.backbone import Backbone
from ..models.entrypoints import ENTRYPOINTS
from .card import Provenance, model_card

FILES = ("config.json", "model.safetensors", "README.md")


def check_destination(out: Path, overwrite: bool) -> None:
    """Refuse a place where writing would destroy anything but, if asked, an earlier export."""
    if not out.exists():
        return
    if not out.is_dir() or any(file.name not in FILES for file in out.iterdir()):
        raise FileExistsError(f"{out} holds something other than an exported model. Choose a new folder.")
    if any(out.iterdir()) and not overwrite:
        raise FileExistsError(f"{out} already holds a model. Choose a new folder, or pass --overwrite.")


def write_folder(model: Backbone, out: Path, provenance: Provenance, *, overwrite: bool = False) -> None:
    """Save beside `out`, check that the copy computes the same, and only then move it into place."""
    check_destination(out, overwrite)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    cfg: Any = model.pretrained_cfg
    labels = {key: cfg[key] for key in ("label_names", "label_descriptions") if cfg.get(key)}
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        draft, previous = Path(scratch, "draft"), Path(scratch, "previous")
        save_for_hf(model, str(draft), labels, model_arguments(model), safe_serialization=True)
        config = json.loads((draft / "config.json").read_bytes())
        del config["model_args"]["num_classes"]  # it also stands at the top, and transformers fails on the second
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        (draft / "README.md").write_text(model_card(model, provenance, out.name), encoding="utf-8")
        shutil.copymode(draft / "config.json", draft / "model.safetensors")  # safetensors ignores the umask
        _verify(model, draft)
        try:
            if out.exists():
                out.rename(previous)
            draft.rename(out)
        finally:
            if previous.exists() and not out.exists():
                previous.rename(out)


def model_arguments(model: Backbone) -> dict[str, Any]:
    """Every argument that decides what the model computes, defaults included."""
    cfg: Any = model.pretrained_cfg
    backbone, preset = ENTRYPOINTS[cfg["architecture"]]
    defaults = {name: parameter.default for name, parameter in inspect.signature(backbone).parameters.items()}
    arguments = defaults | preset | get_model_args(model)
    return {k: v for k, v in arguments.items() if k in defaults and v is not None and not k.endswith("_rate")}


def _verify(model: Backbone, folder: Path) -> None:
    reloaded: Any = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    images = torch.randn(1, *reloaded.pretrained_cfg["input_size"], generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected, actual = model(images), reloaded(images)
    if not expected.isfinite().all():
        raise ValueError("The model's outputs are not finite, so nothing was written. Did training diverge?")
    if not torch.allclose(actual, expected, rtol=1e-5, atol=1e-5):
        raise RuntimeError("The saved copy computes other outputs than the model, so nothing was written.")
