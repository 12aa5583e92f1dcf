"""Show that three-axis models learn time: they tell whether a digit moves left or right.

Played backwards, a clip is an equally likely clip of the other class, so only the order of its frames holds the label.
The control is the same model and training on clips whose frames are shuffled. The digits are scikit-learn's.
"""

import argparse

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from timm.optim import create_optimizer_v2
from torch import Tensor, nn

from timm_rope_vit import convert

FRAMES, SIDE, SPEED = 4, 12, 2  # the speed is in pixels per frame
STEPS, BATCH, HELD_OUT, TEST_CLIPS = 300, 32, 397, 2000
PATCH = (1, 4, 4)  # one frame deep, so the stem cannot see motion, and attention has to
SHARED = {"in_chans": 1, "num_classes": 2, "embed_dim": 64, "global_pool": "avg", "drop_path_rate": 0.0}
SHARED["qk_norm"] = True  # so narrow a model starts with logits near zero otherwise, and some seeds stall
VIT = SHARED | {"depth": 2, "num_heads": 2, "init_values": 0}
SWIN = SHARED | {"depths": [2], "num_heads": [2], "window_size": (FRAMES, 3, 3)}
FOR_CLIPS = {"patch_size": PATCH, "img_size": (FRAMES, SIDE, SIDE)}
MODELS = {
    "vit": lambda: timm.create_model("vit_rope_mixed_tiny", **VIT, **FOR_CLIPS),
    "swin": lambda: timm.create_model("swin_rope_mixed_tiny", **SWIN, **FOR_CLIPS),
    "inflated": lambda: convert(
        timm.create_model("vit_rope_mixed_tiny", **VIT, patch_size=PATCH[1:], img_size=SIDE), patch_size=PATCH
    ),
}


def clips(digits: Tensor, count: int, shuffle: bool) -> tuple[Tensor, Tensor]:
    """(count, 1, FRAMES, SIDE, SIDE) clips and their labels. A digit starts anywhere, and wraps around the edges."""
    labels = torch.randint(2, (count,))
    times = torch.rand(count, FRAMES).argsort() if shuffle else torch.arange(FRAMES)
    shifts = SPEED * (2 * labels[:, None] - 1) * times  # (count, FRAMES)
    rows, columns = torch.arange(SIDE) - torch.randint(SIDE, (2, count, 1))  # each (count, SIDE)
    rows, columns = rows[:, None, :, None] % SIDE, (columns[:, None] - shifts[..., None])[:, :, None] % SIDE
    canvases = F.pad(digits, (0, SIDE - 8, 0, SIDE - 8))
    return canvases[torch.randint(len(digits), (count, 1, 1, 1)), rows, columns][:, None], labels


def train_and_score(model: nn.Module, shuffle: bool = False, steps: int = STEPS) -> float:
    """Train the model, and give its accuracy in percent on clips of held-out digits."""
    digits = torch.from_numpy(load_digits().images).float() / 8
    optimizer = create_optimizer_v2(model.train(), "adamw", weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for _ in range(steps):
        x, labels = clips(digits[:-HELD_OUT], BATCH, shuffle)
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
        schedule.step()
    x, labels = clips(digits[-HELD_OUT:], TEST_CLIPS, shuffle)
    with torch.no_grad():
        return 100 * (model.eval()(x).argmax(dim=1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="vit")
    parser.add_argument("--shuffle", action="store_true", help="the control: make each clip a bag of frames")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    print(f"{train_and_score(MODELS[args.model](), args.shuffle):.1f}% of {TEST_CLIPS:,} clips (chance is 50%)")


if __name__ == "__main__":
    main()
