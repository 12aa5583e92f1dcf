"""Give a pretrained model relative position, or any other change that is not exact, from unlabelled photos."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.crops import Crops, hold_out, photo_files
from ..data.finding import Images
from ..formats.notes import write_note
from ..hub.folder import model_arguments
from ..importing.convert import convert
from ..layers.checks import Size
from ..models.backbone import Backbone
from ..system.devices import Device, usable_device, uses_bf16
from ..system.wording import announce
from .agreement import agreement, lowest_cosine
from .batches import Shape, cut_batches, own_shape, plain_batches, scaled_shape
from .resuming import SavedRun
from .student import new_student, open_teacher, take_later_options
from .targets import Targets, position_map
from .training import Recipe, Schedule, train

_STEPS, _STEPS_FOR_ROPE, _STEPS_AT_MANY_SIZES = 500, 1000, 1500
_MAX_SIDE = 2048  # of a crop, whose attention is global
_HELD_OUT_CROPS = 32
_MAP_SHARE = 0.25  # of the training crops, which the map of position averages
_MIN_MAP_CROPS, _MAX_MAP_CROPS = 128, 4096
_SMALL_BATCH = 4
_CLOSE_COSINE, _POOR_COSINE = 0.9, 0.8


def distil(
    source: nn.Module | str | os.PathLike[str],
    images: Images,
    *,
    img_size: Size | None = None,
    size_range: Sequence[int] | None = None,
    steps: int | None = None,
    batch_size: int = 4,
    device: Device = None,
    precision: str = "auto",
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    recipe: Recipe | None = None,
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
        size_range: The smallest and the largest side in pixels, such as (96, 512), at which the copy is to be right.
            It then trains on crops of many sizes and shapes, while the source sees each at its own size. A ViT gets
            axial RoPE, `coords="rescaled"` and no windows.
        steps: Training steps: by default 500, or 1,000 with `rope`, or 1,500 with `size_range`.
        batch_size: Crops in each step.
        device: Where to train: by default a GPU, if there is one. The result is on the CPU, in eval mode.
        precision: "bf16" or "float32". The default is bf16 where the device has instructions for it.
        seed: Decides the held-out photos, the crops and any new weights.
        checkpoint: A file in which to save the run every minute. If it exists, the run goes on from there.
        recipe: For the script that makes our own weights.
        **options: Those of `convert`. `rope="axial"` or `"mixed"` takes the place of the table.
    """
    if steps is None:
        steps = _STEPS_AT_MANY_SIZES if size_range else _STEPS_FOR_ROPE if options.get("rope") else _STEPS
    schedule = _checked_schedule(steps, batch_size, size_range)
    training_crops = schedule.steps * batch_size
    device, recipe = usable_device(device), recipe or Recipe()
    is_bf16 = uses_bf16(device, precision)
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        files = photo_files(images, Path(scratch))
        torch.default_generator.manual_seed(seed)
        teacher = open_teacher(source, img_size).cpu()
        later = take_later_options(teacher, options)
        student = new_student(teacher, options, any_size=size_range is not None)
        if later:
            convert(student, **later)  # so that a refusal comes before the training
        announce("Reading the photos, and comparing the untrained copy with the source.")
        regions = hold_out(files, training_crops, teacher.patch_embed.img_size, seed)
        crops, held_out = (Crops(own, teacher.in_chans, seed, recipe.least_crop) for own in regions)
        photos = [(Path(region.file).name, Path(region.file).stat().st_size) for region in crops.regions]
        weights = f"{sum(parameter.double().sum() for parameter in teacher.parameters()):.6g}"
        settings = model_arguments(student), weights, photos, schedule, seed, recipe._replace(start=None, penalty=None)
        saved = SavedRun(None if checkpoint is None else Path(checkpoint), settings)

        student, teacher = student.to(device), teacher.to(device)
        targets = recipe.targets(teacher, _map_to_lose(student, teacher, crops, training_crops))

        def agreement_at(shape: Shape) -> dict[str, float]:
            batches = plain_batches(_HELD_OUT_CROPS, _SMALL_BATCH, shape)
            return agreement(student, targets, cut_batches(held_out, batches, teacher))

        before = agreement_at(own_shape(teacher))
        train(student, targets, crops, schedule._replace(is_bf16=is_bf16), recipe, saved)
        at_the_ends = {side: agreement_at(scaled_shape(side, teacher)) for side in size_range or ()}
        _report(student, targets, before, agreement_at(own_shape(teacher)), at_the_ends)
        return convert(student.cpu(), **later) if later else student.cpu()


def _checked_schedule(steps: int, batch_size: int, size_range: Sequence[int] | None) -> Schedule:
    if steps < 1 or batch_size < 1:
        raise ValueError(f"steps and batch_size must be positive, not {steps} and {batch_size}.")
    if size_range is None:
        return Schedule(steps, batch_size, None)
    if (
        not isinstance(size_range, Sequence)
        or len(size_range) != 2
        or not 0 < size_range[0] <= size_range[1] <= _MAX_SIDE
    ):
        raise ValueError(
            f"size_range must be the smallest side and then the largest, up to {_MAX_SIDE:,} px, such as (96, 512). "
            f"It is {size_range}."
        )
    return Schedule(steps, batch_size, tuple(size_range))


def _map_to_lose(student: Backbone, teacher: Backbone, crops: Crops, training_crops: int) -> Tensor | None:
    """Features are to lose their map of position with the embedding. A head may have learned to expect it."""
    loses_embedding = teacher.pos_embed is not None and student.pos_embed is None
    if teacher.num_classes > 0 or not loses_embedding:
        return None
    count = min(max(round(_MAP_SHARE * training_crops), _MIN_MAP_CROPS), _MAX_MAP_CROPS)
    batches = cut_batches(crops, plain_batches(count, _SMALL_BATCH, own_shape(teacher)), teacher)
    return position_map(teacher, (views.teacher for views in batches))


def _report(
    student: Backbone,
    targets: Targets,
    before: dict[str, float],
    after: dict[str, float],
    at_sides: dict[int, dict[str, float]],
) -> None:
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
    if targets.position_map is not None:
        changes += ". The source's map of position was taken from its patches first"
    for side, scores in at_sides.items():
        changes += f". At {side} px, " + ", ".join(f"the {name} is {score:.3f}" for name, score in scores.items())
    write_note(student.pretrained_cfg, "novelty", None)
    write_note(student.pretrained_cfg, "distilled", f"On {_HELD_OUT_CROPS} held-out crops, {changes}. {verdict}")
