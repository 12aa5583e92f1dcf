"""Small models and files that many tests need."""

import math
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import timm.utils
import torch
from PIL import ExifTags, Image

from timm_rope_vit.inference.running import Hardware, Runner
from timm_rope_vit.system.outputs import LEDGER

ROOT = Path(__file__).parents[1]
COMMAND = Path(sys.executable).with_name("timm-rope-vit")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
VITS = ["vit_rope_axial_tiny", "vit_rope_mixed_tiny", "vit_relbias_tiny"]
SWINS = ["swin_rope_axial_tiny", "swin_rope_mixed_tiny", "swin_relbias_tiny"]
TINY = VITS + SWINS
MEAN, STD = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
SMALL_VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
SMALL_SWIN = {"img_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}


def among(names, quick=(), ci=()):
    """Cases of a costly test: some run in the quick suite, some in CI, and the rest with `-m slow`."""
    marks = dict.fromkeys(ci, pytest.mark.ci) | dict.fromkeys(quick, ())
    return [pytest.param(name, marks=marks.get(name, pytest.mark.slow)) for name in names]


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


def preprocess(model, file, transform):
    """As the commands do."""
    return transform(Runner(model, Hardware.of("cpu")).read(file))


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


def fit_run(file, data_dir, name="vit_rope_mixed_tiny", num_classes=None, **arguments):
    """A run in an instant: fit a head by least squares, reading and scoring the data with timm as train.py does."""
    arguments = {"dataset": "", "train_split": "train", "val_split": "validation", "crop_pct": 1.0} | arguments
    options = {key: arguments.get(key) for key in ("class_map", "input_key", "target_key")}
    transform = timm.data.create_transform(16, mean=MEAN, std=STD, crop_pct=1.0, interpolation="bicubic")

    def load(split):
        dataset = timm.data.create_dataset(arguments["dataset"], data_dir and str(data_dir), split, **options)
        images, targets = zip(*(dataset[index] for index in range(len(dataset))), strict=True)
        return torch.stack([transform(image) for image in images]), torch.tensor(targets)

    images, targets = load(arguments["train_split"])
    model = small(name, num_classes=num_classes or int(targets.max()) + 1)
    with torch.no_grad():
        features = model.forward_head(model.forward_features(images), pre_logits=True)
        wanted = 5.0 * torch.nn.functional.one_hot(targets, model.num_classes)
        ridge = features.T @ features + 0.1 * torch.eye(features.shape[1])
        model.get_classifier().weight.copy_(torch.linalg.solve(ridge, features.T @ wanted).T)
        model.get_classifier().bias.zero_()
        images, targets = load(arguments["val_split"])
        logits = model(images)
    scores = {"loss": torch.nn.functional.cross_entropy(logits, targets)}
    scores["top1"], scores["top5"] = timm.utils.accuracy(logits, targets, topk=(1, 5))
    score = scores[arguments.get("eval_metric") or "top1"].item()
    save_run(file, model, name, data_dir or "", **{"metric": score} | arguments)
    return score


def photos(root, kind, per_class=6):
    """root/CLASS/N, with two or three classes that a model tells apart at once, saved as `kind` of file."""
    noise = np.random.default_rng(list(root.name.encode()))
    colours = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
    stripes = np.tile(np.arange(1, 17) // 2 % 2 * 200, (16, 1))
    grain = lambda *shape: noise.integers(0, 20, (16, 16, *shape))  # noqa: E731
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for index in range(per_class):
        if kind == "plain":
            images = {name: (grain(3) + colour).astype(np.uint8) for name, colour in colours.items()}
        elif kind == "rotated":  # stored on their side, so that each class looks like the other
            images = {"bars": (stripes.T + grain()).astype(np.uint8), "rows": (stripes + grain()).astype(np.uint8)}
        elif kind == "transparent":  # black under its alpha, and shown white, which is nearer to cream
            images = {"clear": np.dstack([grain(3), grain() // 4]), "cream": grain(3) + (235, 235, 140)}
            images = {name: pixels.astype(np.uint8) for name, pixels in images.items()}
        elif kind == "four bands":  # only the fourth tells them apart
            bands = {"forest": (90, 120, 90, 220), "lake": (90, 120, 90, 60)}
            images = {name: (grain(4) + levels).astype(np.uint8) for name, levels in bands.items()}
        else:  # clipped to 8 bits, these look like mid-grey and white
            images = {"black": (120 + grain()).astype(np.uint16), "grey": (33000 + 99 * grain()).astype(np.uint16)}
        for name, pixels in images.items():
            (root / name).mkdir(parents=True, exist_ok=True)
            if kind == "rotated":
                Image.fromarray(pixels).save(root / name / f"{index}.jpg", exif=exif, quality=95)
            elif kind == "four bands":
                tifffile.imwrite(root / name / f"{index}.tif", pixels, photometric="rgb")
            else:
                Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def marked_strips(root, count, seed):
    """Wide noise, whose class is the colour of a spot at one end. Gives each file's end."""
    draw, ends = np.random.default_rng(seed), {}
    for index in range(count):
        pixels, name, end = draw.integers(90, 130, (16, 64, 3), np.uint8), "ab"[index % 2], index // 2 % 2
        pixels[:8, 56 * end :][:, :8] = (255, 0, 0) if name == "a" else (0, 0, 255)
        Path(root, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"{root}/{name}/{index}.png")
        ends[f"{root}/{name}/{index}.png"] = end
    return ends


def contents(folder):
    """Every file below a folder, by its relative path, but for the ledgers of what was written."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != LEDGER)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def save_run(file, model, name, data_dir, *, ema=None, metric=None, epoch=2, prefix="", **overrides):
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
        "mean": MEAN,
        "std": STD,
        "pretrained": False,
        "model_ema_force_cpu": False,
    }
    saved = {"args": Namespace(**args | overrides), "epoch": epoch, "metric": metric}
    for key, source in (("state_dict", model), ("state_dict_ema", ema)):
        if source is not None:
            saved[key] = {prefix + name: tensor for name, tensor in source.state_dict().items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved, file)
    return file
