"""The training loop of a distillation, its learning rates and its progress."""

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

from ..data.crops import Crops
from ..hub.folder import model_arguments
from ..models.backbone import Backbone
from ..system.wording import announce
from .agreement import loss_of
from .batches import Shape, Views, cut_batches, own_shape, plain_batches, training_batches, varied_shapes
from .low_rank import limit_rank, merge_updates
from .outputs import outputs_of
from .resuming import SavedRun
from .rope_fit import fit_rope
from .table_fit import fit_tables
from .targets import Targets

Fit = Callable[[Backbone, Backbone, Tensor], None]  # starts a student's new encoding from its teacher, on some images
Rates = dict[str, float]  # a parameter has the rate of the first of these parts that its name has

_FIT_PAIRS = 32 * 257**2  # of tokens, in the crops that the tables are fitted on
_WARM_UP_SHARE = 0.05
_RATES_OF_TABLES = {".rel_bias.": 3e-2, "": 3e-5}
_RATES_OF_TABLES_WITH_A_HEAD = {".rel_bias.": 6e-2, "norm": 1.5e-3, ".bias": 1.5e-3, "": 3e-5}
_RATES_OF_OTHERS = {".rel_bias.table": 3e-2, ".rope.": 3e-3, ".qkv.": 3e-4, "": 7e-5}
RATES_AT_LOW_RANK = {".rel_bias.table": 3e-2, ".rope.": 3e-3, ".basis": 1e-3, ".qkv.bias": 2e-2, "": 6e-4}
_DEFAULT_RANK = 32
_SECONDS_BETWEEN_LINES = 30


class Schedule(NamedTuple):
    steps: int
    batch_size: int
    size_range: Sequence[int] | None
    is_bf16: bool = False


class Recipe(NamedTuple):
    """What the making of our own weights changes in a distillation."""

    rank: int | None = None  # the matrices train through updates of this rank, which stay on the result
    rates: Rates | None = None
    least_crop: float = 0.0  # a share of the largest that a photo allows
    shapes: Sequence[Shape] = ()  # the steps take them in turn
    targets: type[Targets] = Targets
    start: Callable[[Backbone, Backbone], None] | None = None  # sets the student's weights, given the teacher
    penalty: Callable[[Backbone, Tensor, int], Tensor] | None = None  # from the student, a crop and the step


@torch.enable_grad()
def train(
    student: Backbone, targets: Targets, crops: Crops, schedule: Schedule, recipe: Recipe, saved: SavedRun
) -> None:
    """The student stays in eval mode: dropout would only move it away from the teacher."""
    (steps, batch_size, size_range, _), teacher, done = schedule, targets.teacher, saved.steps_done
    device, is_vit = next(student.parameters()).device, student.family == "vit"
    fit = _fit_for(student, teacher) if is_vit else None
    has_far_to_go = fit is fit_rope or (is_vit and size_range is not None)
    rank = recipe.rank or (_DEFAULT_RANK if has_far_to_go else None)
    if done:
        announce(f"Resuming after step {done}.")
    if fit and (rank or not done):  # the fit decides which tensors an update has
        announce("Fitting the new encoding to the source's attention.")
        count = max(1, min(32, _FIT_PAIRS // student.patch_embed.num_patches**2))
        (views,) = cut_batches(crops, plain_batches(count, count, own_shape(teacher)), teacher)
        fit(student, teacher, views.teacher)
    if rank:
        limit_rank(student, teacher, rank)
    if recipe.start:
        recipe.start(student, teacher)

    groups = _parameter_groups(student, recipe.rates or _rates_for(student, fit, rank))
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=device.type in ("cpu", "cuda"))
    saved.restore(student, optimizer)
    scheduler = LambdaLR(optimizer, lambda step: _share_of_peak_rate(done + step, steps))
    # The branches show the way to a student that starts far off, or whose head reads few of the last tokens.
    is_guided = has_far_to_go or (is_vit and (fit is not fit_tables or student.num_classes > 0))

    in_turn = itertools.cycle(recipe.shapes or [own_shape(teacher)])
    shapes = varied_shapes(size_range, teacher) if size_range else in_turn
    batches = itertools.islice(training_batches(shapes, batch_size, teacher), done, steps)
    for step, views in enumerate(with_progress(cut_batches(crops, batches, teacher), done, steps), done):
        with torch.autocast(device.type, torch.bfloat16, enabled=schedule.is_bf16):
            theirs = targets(views.teacher, is_guided)
            ours = outputs_of(student, views.student, is_guided)
        loss_of(student, ours, theirs).backward()
        if recipe.penalty and views.student.shape[2:] == teacher.patch_embed.img_size:
            recipe.penalty(student, views.student[0], step).backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        saved.save_if_due(student, optimizer, step + 1)
    if rank and not recipe.rank:
        merge_updates(student)


def _rates_for(student: Backbone, fit: Fit | None, rank: int | None) -> Rates:
    if rank:
        return RATES_AT_LOW_RANK
    if fit is fit_tables:
        return _RATES_OF_TABLES_WITH_A_HEAD if student.num_classes else _RATES_OF_TABLES
    return _RATES_OF_OTHERS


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


def _parameter_groups(student: Backbone, rates: Rates) -> list[dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {part: {"params": [], "lr": rate} for part, rate in rates.items()}
    for name, parameter in student.named_parameters():
        groups[next(part for part in rates if part in name)]["params"].append(parameter)
    return list(groups.values())


def with_progress(batches: Iterable[Views], done: int, steps: int) -> Iterator[Views]:
    """A terminal gets a bar. A pipe, which cannot redraw one, gets a line now and then, and for the first and last."""
    if sys.stderr.isatty():
        yield from tqdm(batches, "Distilling", steps, initial=done)
        return
    started = shown = time.monotonic()
    for step, batch in enumerate(batches, done + 1):
        yield batch
        now = time.monotonic()
        if step in (done + 1, steps) or now >= shown + _SECONDS_BETWEEN_LINES:
            seconds_left = (now - started) / (step - done) * (steps - step)
            announce(f"Step {step} of {steps}, {tqdm.format_interval(seconds_left)} left.")
            shown = now
