"""Small models and files that many tests need."""

import math
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import timm_rope_vit  # noqa: F401

ROOT = Path(__file__).parents[1]
COMMAND = Path(sys.executable).with_name("timm-rope-vit")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
VITS = ["vit_rope_axial_tiny", "vit_rope_mixed_tiny", "vit_relbias_tiny"]
SWINS = ["swin_rope_axial_tiny", "swin_rope_mixed_tiny", "swin_relbias_tiny"]
TINY = VITS + SWINS
SMALL_VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
SMALL_SWIN = {"img_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}


def small_args(name):
    return (SMALL_SWIN if name.startswith("swin") else SMALL_VIT) | {"num_classes": 5, "drop_path_rate": 0.0}


def small(name, **kwargs):
    """A shrunken entrypoint in eval mode, with weights under which a wrong position shows."""
    return sharpen(timm.create_model(name, **small_args(name) | kwargs))


@torch.no_grad()
def sharpen(model):
    for name, parameter in model.named_parameters():
        parameter.normal_()
        if name.endswith("weight") and parameter.ndim > 1:
            parameter /= math.sqrt(parameter[0].numel())
        elif name.endswith("weight") or "gamma" in name:
            parameter.mul_(0.1).add_(1)
        elif "table" not in name:
            parameter *= 0.3
    return model.eval()


def from_state(name, state, **kwargs):
    """Load a state dict the way `pretrained=True` loads a published file."""
    overlay = {"state_dict": dict(state), "num_classes": 5, "input_size": (3, 16, 16)}
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **small_args(name) | kwargs).eval()


def gradients(output, tensors):
    """Gradients of a fixed, uneven weighting of the output."""
    weights = torch.arange(output.numel(), device=output.device).double().sin().view(output.shape)
    return torch.autograd.grad((output * weights).sum(), list(tensors))


def python(code, *arguments, **kwargs):
    """Run code in a new process, and return what it printed."""
    return run(sys.executable, "-c", code, *arguments, **kwargs)


def run(*command, **kwargs):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def image_folder(root, classes, per_class=4, size=16):
    """root/{train,validation}/CLASS/N.png, where a class is a noisy level of grey."""
    noise = np.random.default_rng(0)
    for split in ("train", "validation"):
        for level, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for index in range(per_class):
                pixels = noise.integers(0, 40, (size, size, 3)) + 200 * level // len(classes)
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.png")
    return root


def save_run(file, model, name, data_dir, *, ema=None, metric=50.0, prefix="", **overrides):
    """A checkpoint as train.py writes it; the tests of timm's scripts export real ones."""
    args = {
        **dict.fromkeys(("gp", "in_chans", "img_size", "crop_pct", "input_img_mode", "pretrained_path")),
        **dict.fromkeys(("dataset", "class_map", "initial_checkpoint", "resume", "interpolation"), ""),
        "model": name,
        "model_kwargs": {key: value for key, value in small_args(name).items() if key != "num_classes"},
        "num_classes": model.num_classes,
        "data_dir": str(data_dir),
        "train_split": "train",
        "val_split": "validation",
        "eval_metric": "top1",
        "input_size": [3, 16, 16],
        "mean": [0.1, 0.2, 0.3],
        "std": [0.4, 0.5, 0.6],
        "pretrained": False,
        "model_ema_force_cpu": False,
    }
    saved = {"args": Namespace(**args | overrides), "epoch": 2, "metric": metric}
    for key, source in (("state_dict", model), ("state_dict_ema", ema)):
        if source is not None:
            saved[key] = {prefix + name: tensor for name, tensor in source.state_dict().items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved, file)
    return file
