"""The two models of a distillation: the source at the size of the crops, and its changed copy."""

import copy
import os
import warnings

import torch
from torch import nn

from ..formats.format import Args
from ..hub.folder import model_arguments
from ..hub.outputs import has_projection
from ..importing.convert import convert
from ..layers.checks import Size
from ..layers.rope import Rope
from ..models.backbone import Backbone
from ..system.timm_private import update_model_args

_MAX_DEFAULT_GRID = 16  # a step's time grows with the patches, and features need no more


def open_teacher(source: nn.Module | str | os.PathLike[str], img_size: Size | None) -> Backbone:
    """A copy of the source in float32, stored at the size that the student will learn."""
    teacher = convert(source, exact=False).float().eval().requires_grad_(False)
    stem, size = teacher.patch_embed, teacher.pretrained_cfg["input_size"][1:]
    if stem.num_axes != 2:
        raise ValueError("distil learns from photos. Give it the image model, and patch_size to inflate that.")
    if teacher.num_classes == 0 and _is_tied_to_a_canvas(model_arguments(teacher)):
        size = [min(side, _MAX_DEFAULT_GRID * patch) for side, patch in zip(size, stem.patch_size, strict=True)]
    teacher.set_input_size(size if img_size is None else img_size)
    return teacher


def take_later_options(teacher: Backbone, options: Args) -> Args:
    """Remove the options that make a model take other inputs than photos. They are exact, so they can wait."""
    channels = options.get("in_chans") or 0
    keeps_every_channel = channels == 1 or channels > teacher.in_chans
    names = ["patch_size", "in_chans"] if keeps_every_channel else ["patch_size"]
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


def new_student(teacher: Backbone, options: Args, any_size: bool = False) -> Backbone:
    """The teacher with these of `convert`'s options, and with those that free a ViT from its canvas."""
    own = model_arguments(teacher)
    options = {name: value for name, value in options.items() if value is not None and name != "exact"}
    options = _defaults(teacher, own, options, any_size) | options
    if not any_size and all(own.get(name) == value for name, value in options.items()):
        raise ValueError("This model needs no relative position added. Ask for a change, such as another window_size.")

    source = copy.copy(teacher)
    adds_rope = own["rope"] == "none" and options.get("rope") in ("axial", "mixed")
    if adds_rope:  # as in the registered models of these names
        update_model_args(source, rope_theta=100.0 if options["rope"] == "axial" else 10.0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*needs fine-tuning")
        student = convert(source, exact=False, **options)
    if has_projection(teacher):  # a projection has no bias, and its zeros are what tells it from a classifier
        student.get_classifier().bias.requires_grad_(False)
    if teacher.pos_embed is not None and student.pos_embed is None:
        with torch.no_grad():
            if student.patch_embed.proj.bias is not None:  # the part of the embedding that says nothing of position
                student.patch_embed.proj.bias += teacher.pos_embed.mean(dim=(0, 1))
        for module in student.modules():
            if adds_rope and isinstance(module, Rope):  # mixed frequencies would hardly leave zero
                module.reset_parameters()
    return student


def _defaults(teacher: Backbone, own: Args, options: Args, any_size: bool) -> Args:
    """A larger image is more scene, seen in windows. With `any_size` it is the same scene in more detail."""
    defaults: Args = {"coords": "rescaled"} if any_size else {}
    if not _is_tied_to_a_canvas(own) or options.get("abs_pos"):
        return defaults
    defaults["abs_pos"] = False
    encodings = own | options
    if any_size:
        needs_rope = encodings["rope"] == encodings["rel_bias"] == "none"
        return defaults | ({"rope": "axial"} if needs_rope else {})
    defaults["window_size"] = teacher.patch_embed.grid_size
    if own["rope_coords"] != "centered":
        defaults["coords"] = "index"
    if own["rel_bias"] == "none" and options.get("rope", "none") == "none":
        defaults["rel_bias"] = "table"
    return defaults


def _is_tied_to_a_canvas(args: Args) -> bool:
    """Whether this is a ViT with an absolute embedding, other than SAM, which has windows and offsets already."""
    return bool(args["abs_pos"]) and args.get("window_mode") == "overlapping"
