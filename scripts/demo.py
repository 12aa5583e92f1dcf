"""A tour in four steps: our weights at any image shape, training, saving for the Hub, and loading at other sizes."""

import argparse
import subprocess
import sys
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image
from sklearn.model_selection import train_test_split
from timm.optim import create_optimizer_v2
from torch import Tensor
from tqdm import trange

import timm_rope_vit

PRETRAINED = "vit_rope_axial_small.anysize"
SIZES, STEPS, BATCH = (16, 20, 24), 1000, 48  # training at several sizes keeps accuracy at others
FOLDER = Path("output/digits")


def resize(images: Tensor, size: int | tuple[int, int]) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def digits() -> list[Tensor]:
    """Training images, held-out images, and their labels. The images are 8 x 8, in [-1, 1]."""
    data = load_digits()
    parts = train_test_split(data.images[:, None] / 8 - 1, data.target, random_state=0, stratify=data.target)
    return [torch.from_numpy(part) for part in (parts[0].astype("f"), parts[1].astype("f"), *parts[2:])]


@torch.no_grad()
def name_a_photo() -> None:
    print(f"1. {PRETRAINED}, our own weights, on one photo of a Chinese pavilion at three shapes", flush=True)
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:  # without a network this fails at once, where timm's download retries for most of a minute
        repository, revision = timm.get_pretrained_cfg(PRETRAINED).hf_hub_id.split("@")
        snapshot_download(repository, revision=revision, allow_patterns="model.safetensors")
    except OSError:
        print("   Skipped: the weights (88 MB) come from the Hugging Face Hub, which cannot be reached.")
        return
    model = timm.create_model(PRETRAINED, pretrained=True).eval()
    photo, classes = Image.fromarray(load_sample_image("china.jpg")), timm.data.ImageNetInfo()
    for height, width in ((224, 224), (160, 352), (427, 640)):
        config = timm.data.resolve_model_data_config(model, {"input_size": (3, height, width)})
        probability, index = model(timm.data.create_transform(**config)(photo)[None])[0].softmax(dim=0).max(dim=0)
        print(f"   {height} x {width} px: {classes.index_to_description(int(index))} ({probability:.0%})")


def train_and_save() -> None:
    print(f"2. Training a small ViT on scikit-learn's digits, at {SIZES[0]} to {SIZES[-1]} px")
    images, _, labels, _ = digits()
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 64, "depth": 3, "num_heads": 2, "init_values": 0}
    model = timm.create_model("vit_rope_axial_tiny", in_chans=1, num_classes=10, rope_coords="rescaled", **shape)
    optimizer = create_optimizer_v2(model, "adamw", weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=STEPS)
    for step in (progress := trange(STEPS, disable=None)):
        batch, size = torch.randint(len(images), (BATCH,)), SIZES[step % len(SIZES)]
        loss = F.cross_entropy(model(resize(images[batch], size)), labels[batch], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)

    print(f"3. Saving it as a Hub folder, {FOLDER}", flush=True)
    preprocessing = {"mean": [0.5], "std": [0.5], "crop_pct": 1.0, "interpolation": "bilinear"}
    timm_rope_vit.export(model, FOLDER, labels=list("0123456789"), data_config=preprocessing, overwrite=True)


@torch.no_grad()
def reload_and_evaluate() -> None:
    print(f'4. In a new process: timm.create_model("local-dir:{FOLDER}", pretrained=True)')
    model = timm.create_model(f"local-dir:{FOLDER}", pretrained=True).eval()
    _, images, _, labels = digits()
    for size in (16, 24, 32):
        accuracy = (model(resize(images, size)).argmax(dim=1) == labels).float().mean()
        print(f"   {size} px: {accuracy:.1%} of {len(labels)} held-out digits")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluate", action="store_true", help="run only the last step")
    if parser.parse_args().evaluate:
        reload_and_evaluate()
    else:
        torch.manual_seed(0)
        name_a_photo()
        train_and_save()
        subprocess.run([sys.executable, __file__, "--evaluate"], check=True)
