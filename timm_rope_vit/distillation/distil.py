"""Give a pretrained model relative position, or any other change that is not exact, from unlabelled photos."""

import os
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torchvision.transforms import Compose, Normalize, ToTensor

from ..data.crops import Crops, Photos, hold_out, photo_files
from ..formats.notes import write_note
from ..hub.folder import model_arguments
from ..importing.convert import convert
from ..layers.checks import Size
from ..models.backbone import Backbone
from ..ops.backend import cpu_has_bf16
from ..system.devices import usable_device
from .agreement import agreement, loss_of, lowest_cosine, outputs_of
from .progress import announce, with_progress
from .resuming import SavedRun
from .rope_fit import fit_rope
from .student import new_student, open_teacher, take_later_options
from .table_fit import fit_tables

Fit = Callable[[Backbone, Backbone, Tensor], None]  # starts a student's new encoding from its teacher, on some images

_HELD_OUT_CROPS = 32
_FIT_PAIRS = 32 * 257**2  # of tokens, in the crops that the tables are fitted on
_WARM_UP_SHARE = 0.05
_CLOSE_COSINE, _POOR_COSINE = 0.9, 0.8
# Learning rates after each kind of fit, by the first of these parts that a parameter's name has.
_RATES: dict[Fit | None, dict[str, float]] = {
    fit_tables: {".rel_bias.": 3e-2, "": 3e-5},
    fit_rope: {".rope.": 3e-3, ".qkv.bias": 1e-2, "norm": 1.5e-3, ".bias": 1.5e-3, ".qkv.": 2e-4, "": 4e-5},
    None: {".rel_bias.table": 3e-2, ".rope.": 3e-3, ".qkv.": 3e-4, "": 7e-5},
}
_RATES_OF_TABLES_WITH_A_HEAD = {".rel_bias.": 6e-2, "norm": 1.5e-3, ".bias": 1.5e-3, "": 3e-5}


def distil(
    source: nn.Module | str | os.PathLike[str],
    images: Photos,
    *,
    img_size: Size | None = None,
    steps: int = 500,
    batch_size: int = 4,
    device: str | torch.device = "cpu",
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Backbone:
    """Convert a model, and train the copy to give the source's outputs again. No labels are needed.

    With no options, a ViT loses its absolute embedding, and gets a bias table, `coords="index"` and windows of its
    training grid. Its time and memory are then linear in the pixels. The agreement with the source on held-out
    crops, and a verdict, go into the `notes` of the result's config, and so into its card. Progress goes to stderr.

    Args:
        source: Whatever `convert` takes. It is left untouched.
        images: A folder or a file, or an iterable of those or of Pillow images. One large image is enough.
        img_size: The size of the crops, and so of the training grid. The default is the source's preprocessing,
            but at most 16 x 16 patches for a ViT with no head.
        steps: Training steps.
        batch_size: Crops in each step.
        device: Where to train, in bf16 if it has instructions for that. The result is on the CPU, in eval mode.
        seed: Decides the held-out photos, the crops and any new weights.
        checkpoint: A file in which to save the run every minute. If it exists, the run goes on from there.
        **options: Those of `convert`. `rope="axial"` or `"mixed"` takes the place of the table.
    """
    if steps < 1 or batch_size < 1:
        raise ValueError(f"steps and batch_size must be positive, not {steps} and {batch_size}.")
    device = usable_device(device)
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        files = photo_files(images, Path(scratch))
        torch.default_generator.manual_seed(seed)
        teacher = open_teacher(source, img_size).cpu()
        later = take_later_options(teacher, options)
        student = new_student(teacher, options)
        if later:
            convert(student, **later)  # so that a refusal comes before the training
        config = resolve_model_data_config(teacher)
        shape, transform = config["input_size"], Compose([ToTensor(), Normalize(config["mean"], config["std"])])
        announce("Reading the photos, and comparing the untrained copy with the source.")
        regions = hold_out(files, steps * batch_size, shape[1:], seed)
        train, held_out = (Crops(own, shape, transform, seed) for own in regions)
        teacher.to(device)
        student.to(device)

        before = agreement(student, teacher, _batches(held_out, range(_HELD_OUT_CROPS), 4, device))
        photos = [(Path(region.file).name, Path(region.file).stat().st_size) for region in train.regions]
        weights = f"{sum(parameter.cpu().double().sum() for parameter in teacher.parameters()):.6g}"
        settings = model_arguments(student), weights, photos, steps, batch_size, seed
        _train(student, teacher, train, steps, batch_size, None if checkpoint is None else Path(checkpoint), settings)
        after = agreement(student, teacher, _batches(held_out, range(_HELD_OUT_CROPS), 4, device))
        _report(student, before, after)
        return convert(student.cpu(), **later) if later else student.cpu()


@torch.enable_grad()
def _train(
    student: Backbone, teacher: Backbone, crops: Crops, steps: int, batch_size: int, file: Path | None, settings: object
) -> None:
    """The student stays in eval mode: dropout would only move it away from the teacher."""
    device, is_vit = next(student.parameters()).device, student.family == "vit"
    fit = _fit_for(student, teacher) if is_vit else None
    rates = _RATES_OF_TABLES_WITH_A_HEAD if fit is fit_tables and student.num_classes else _RATES[fit]
    optimizer = torch.optim.AdamW(
        _parameter_groups(student, rates), weight_decay=0.0, fused=device.type in ("cpu", "cuda")
    )
    saved_run = SavedRun(file, student, optimizer, settings)
    done = saved_run.load()
    scheduler = LambdaLR(optimizer, lambda step: _share_of_peak_rate(done + step, steps))
    if done:
        announce(f"Resuming after step {done}.")
    elif fit:
        announce("Fitting the new encoding to the source's attention.")
        count = max(1, min(32, _FIT_PAIRS // student.patch_embed.num_patches**2))
        fit(student, teacher, next(_batches(crops, range(count), count, device)))
    # The inner blocks show the way to a student that starts far off, or whose head reads few of the last tokens.
    is_guided = is_vit and (fit is not fit_tables or student.num_classes > 0)
    blocks = list(range(2, len(student.describe_blocks()) - 1, 3)) if is_guided else []

    batches = _batches(crops, range(done * batch_size, steps * batch_size), batch_size, device)
    for step, images in enumerate(with_progress(batches, done, steps), done):
        with torch.autocast(device.type, torch.bfloat16, enabled=_has_bf16(device)):
            with torch.no_grad():
                theirs = outputs_of(teacher, images, blocks)
            ours = outputs_of(student, images, blocks)
        loss_of(student, ours, theirs).backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        saved_run.save_if_due(step + 1)


def _share_of_peak_rate(step: int, steps: int) -> float:
    """A linear warm-up, until it meets a linear decay to zero."""
    return min((step + 1) / (_WARM_UP_SHARE * steps), 1 - step / steps)


def _fit_for(student: Backbone, teacher: Backbone) -> Fit | None:
    """How a ViT's new encoding can start near the teacher, without gradients."""
    ours, theirs = model_arguments(student), model_arguments(teacher)
    if any(info.window_mode == "padded" for info in student.describe_blocks()):
        return None
    if ours["rel_bias"] == "table":
        return fit_tables
    is_plain = theirs["rope"] == theirs["rel_bias"] == "none" and theirs["abs_pos"] and not ours["abs_pos"]
    has_linear_heads = ours["qkv_bias"] and not (ours["qk_norm"] or ours["cosine_attn"])
    return fit_rope if is_plain and has_linear_heads and ours["rope"] in ("axial", "mixed") else None


def _parameter_groups(student: Backbone, rates: dict[str, float]) -> list[dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {part: {"params": [], "lr": rate} for part, rate in rates.items()}
    for name, parameter in student.named_parameters():
        groups[next(part for part in rates if part in name)]["params"].append(parameter)
    return list(groups.values())


def _batches(crops: Crops, numbers: range, size: int, device: torch.device) -> Iterator[Tensor]:
    """Threads cut the crops ahead, to keep an accelerator fed. On a CPU, more would only take its cores.

    Pillow lets threads run at once, and they share a decoded scan. Where worker processes are spawned, as on Windows
    and macOS, each would run the caller's script again.
    """

    def cut(start: int) -> Tensor:
        return torch.stack([crops[number] for number in numbers[start : start + size]])

    workers = 1 if device.type == "cpu" else min(os.cpu_count() or 1, 8)
    pending: deque[Future[Tensor]] = deque()
    with ThreadPoolExecutor(workers) as threads:
        for start in range(0, len(numbers), size):
            pending.append(threads.submit(cut, start))
            if len(pending) > workers:
                yield pending.popleft().result().to(device)
        for batch in pending:
            yield batch.result().to(device)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bf16()


def _report(student: Backbone, before: dict[str, float], after: dict[str, float]) -> None:
    changes = ", ".join(f"the {name} went from {before[name]:.3f} to {after[name]:.3f}" for name in after)
    cosine = lowest_cosine(after)
    if cosine >= _CLOSE_COSINE:
        verdict = "The copy follows the source closely."
    elif cosine >= _POOR_COSINE:
        verdict = "The copy follows the source only roughly, so check it on your task, or distil with more steps."
    else:
        verdict = "The copy does not follow the source, and cannot take its place."
        warnings.warn(
            f"On held-out crops the copy has a cosine of only {cosine:.2f} with the source. Use more steps, "
            "more photos or more varied ones, or a table in place of RoPE.",
            stacklevel=3,
        )
    write_note(student.pretrained_cfg, "distilled", f"On {_HELD_OUT_CROPS} held-out crops, {changes}. {verdict}")
