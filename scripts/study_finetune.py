"""Fine-tune DINOv2-small on Fashion-MNIST as it is and with mixed RoPE added: same head, batches and steps."""

import argparse
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, Subset
from tqdm import tqdm

from timm_rope_vit import convert
from timm_rope_vit.formats.tensors import pack_projections
from timm_rope_vit.formats.transformers.dinov2 import DINOV2
from timm_rope_vit.weights.repository import Repository

SIZE, STEPS, BATCH, TEST_IMAGES = 56, 100, 32, 2000
RATE, FAST_RATE = 3e-5, 3e-3  # the second is for what starts from nothing: the head and the frequencies


def timms_dinov2_small() -> nn.Module:
    """facebook/dinov2-small in timm's own model, so that the baseline owes nothing to ours."""
    state = DINOV2.rename(Repository("facebook/dinov2-small", is_local=False).weights())
    pack_projections(state)
    return timm.create_model(
        "vit_small_patch14_dinov2.lvd142m", True, None, {"state_dict": state}, img_size=SIZE
    ).eval()


def fine_tune(model: nn.Module, train: Dataset, seed: int) -> None:
    fast = [parameter for name, parameter in model.named_parameters() if "head" in name or "freqs" in name]
    slow = [parameter for parameter in model.parameters() if not any(parameter is other for other in fast)]
    optimizer = torch.optim.AdamW([{"params": slow}, {"params": fast}], weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [RATE, FAST_RATE], STEPS, pct_start=0.1)
    sampler = RandomSampler(train, num_samples=STEPS * BATCH, generator=torch.Generator().manual_seed(seed))
    for images, labels in tqdm(DataLoader(train, BATCH, sampler=sampler), leave=False, disable=None):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, test: Dataset) -> float:
    hits = [model(images).argmax(dim=1) == labels for images, labels in DataLoader(test, BATCH)]
    return 100 * torch.cat(hits).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/fashion"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    transform = timm.data.create_transform(SIZE, crop_pct=1.0, interpolation="bicubic")
    train, test = (timm.data.ImageDataset(str(args.data / s), transform=transform) for s in ("train", "validation"))
    test = Subset(test, range(0, len(test), len(test) // TEST_IMAGES))
    for seed in args.seeds:
        torch.manual_seed(seed)
        source = timms_dinov2_small()
        source.reset_classifier(10)
        for name, model in {"unconverted": source, "mixed RoPE": convert(source, rope="mixed")}.items():
            fine_tune(model, train, seed)
            print(f"seed {seed}, {name}: {accuracy(model, test):.2f}%", flush=True)


if __name__ == "__main__":
    main()
