"""From a prepared folder to a segmenter: run a frozen backbone once, and train a pixel head on crops."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from tqdm import trange

from ..data.images import pixel_count
from ..data.labelled import NothingHeldOutError, Sample, held_out_split, image_id, prepared_split
from ..data.masks.legend import Legend
from ..data.masks.paints import UNPAINTED
from ..data.prepared import CLASS_MAP, read_classes, read_paints, read_record
from ..evaluation.evaluate import evaluate_segmenter
from ..hub.card import Provenance
from ..hub.seen_images import read_seen_images
from ..hub.tasks import record_paints
from ..hub.training import record_training
from ..models.vit import VisionTransformer
from .backbone import open_backbone, with_pixel_head
from .fitted import Fitted
from .painted_patches import Crops, PaintedPatches

MAX_TRAINING_PIXELS = 300_000_000  # each takes 11 bytes with a ViT-S, and twice that for a moment

_HEAD_CHANS = 24
_CROPS, _CROP_PATCHES = 12, 6
_STEPS_AT_A_MEGAPIXEL, _FEWEST_STEPS = 650, 200  # the steps grow with the fourth root of the pixels
_PEAK_RATE, _WEIGHT_DECAY, _WARM_UP_SHARE = 4e-3, 0.05, 0.1
_JITTER = 0.2  # of contrast and brightness, in the standard deviations of normalised pixels


def fit_segmenter(data: Path, source: str, device: torch.device) -> Fitted:
    names, paints, samples = read_classes(data), read_paints(data), prepared_split(data, "train")
    if len(names) != len(paints):
        raise ValueError(f"{data / CLASS_MAP} has {len(names)} names for {len(paints)} classes. Give each one line.")
    steps = _steps_for(samples, data)
    record = read_record(data)
    backbone = open_backbone(source, record["channels"])
    if not isinstance(backbone, VisionTransformer):
        raise ValueError(f"A segmenter needs a ViT, but {source} is a Swin. Leave out --model, or choose a ViT.")

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        model = with_pixel_head(backbone, _HEAD_CHANS, len(names)).to(device)
        assert isinstance(model, VisionTransformer)
        preprocessing = {"white_level": record["white_level"], "crop_pct": 1.0, "crop_mode": "squash"}
        record_training(model, "segmentation", preprocessing)
        _train_head(model, PaintedPatches(model, samples, paints), steps)
    model.pretrained_cfg.update(label_names=names, label_descriptions=None)
    record_paints(model.pretrained_cfg, paints)

    seen = read_seen_images(source) | {image_id(sample.file) for sample in samples}
    summary = f"A pixel head on a frozen backbone, fitted on {len(samples):,} painted images of {len(names):,} classes."
    stated = None
    with suppress(NothingHeldOutError):
        split, held_out = held_out_split(data)
        stated = evaluate_segmenter(model, held_out, seen, Legend(names, paints, [])).for_card(
            data.resolve().name, split
        )
    return Fitted(model, Provenance(summary, stated, seen))


def _steps_for(samples: Sequence[Sample], data: Path) -> int:
    pixels = sum(pixel_count(sample.file) for sample in samples)
    if not 0 < pixels <= MAX_TRAINING_PIXELS:
        raise ValueError(
            f"fit takes up to {MAX_TRAINING_PIXELS:,} pixels of training images, but {data} has {pixels:,}. "
            "Prepare some tens of varied images, or crop them to what is painted."
        )
    return max(round(_STEPS_AT_A_MEGAPIXEL * (pixels / 1e6) ** 0.25), _FEWEST_STEPS)


@torch.enable_grad()
def _train_head(model: VisionTransformer, table: PaintedPatches, steps: int) -> None:
    assert model.pixel_head is not None
    if not len(table.painted):
        raise ValueError("Nothing is painted in the training masks. Run `timm-rope-vit prepare` again.")
    head = torch.nn.ModuleList([model.pixel_head, model.head]).to(memory_format=torch.channels_last)
    is_fused = table.features.device.type in ("cpu", "cuda")
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=_WEIGHT_DECAY, fused=is_fused)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_RATE, steps, pct_start=_WARM_UP_SHARE)
    class_weights = table.pixel_counts.clamp(min=1).rsqrt()
    side = max(min(_CROP_PATCHES, table.longest_side), 2)
    head.train()
    for step in trange(steps, desc="Fitting", unit="step", disable=None):
        patches, pixels, classes = _varied(table.draw(_CROPS, side), is_mirrored=step % 2 == 1)
        F.cross_entropy(
            model.forward_pixels(patches, pixels), classes, class_weights, ignore_index=UNPAINTED
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    head.eval()


def _varied(crops: Crops, is_mirrored: bool) -> Crops:
    """The features stay those of the photo, so the head learns to trust them for what, and the pixels for where."""
    patches, pixels, classes = (part.flip(-1) for part in crops) if is_mirrored else crops
    contrast, brightness = _JITTER * torch.randn(2, len(pixels), 1, 1, 1, device=pixels.device)
    tint = _JITTER / 2 * torch.randn_like(pixels[:, :, :1, :1])
    pixels = pixels * contrast.exp() + (brightness + tint)
    return Crops(patches, pixels.contiguous(memory_format=torch.channels_last), classes)
