"""Rebuild the model that a run of timm's train.py trained, and say where its weights began."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from einops import rearrange
from torch import Tensor

from ..data.labels import fit_labels
from ..data.levels import Levels
from ..formats.loading import check_keys
from ..formats.notes import record_base_model, write_note
from ..formats.older_files import misread_flags
from ..hub.card import as_text
from ..hub.inputs import record_training
from ..layers.saved_sizes import saved_size
from ..models.backbone import Backbone
from ..models.features import backbone_of
from ..models.timm_api import create_model
from .checkpoints import Checkpoint

_WEIGHT_SOURCES = ("file", "url", "hf_hub_id", "state_dict")


def trained_model(
    checkpoint: Checkpoint,
    names: Callable[[int], list[str]],
    task: str | None,
    license: str | None,
    levels: Levels | None,
) -> tuple[Backbone, str]:
    """The model, with the run's preprocessing and the names that `names` gives for its outputs, and a summary."""
    args = checkpoint.args
    model = _rebuild(checkpoint)
    cfg = model.pretrained_cfg
    head_was_inherited = model.num_classes == cfg["num_classes"]  # train.py keeps it without --num-classes
    labels = fit_labels(names(model.num_classes), model.num_classes, head_was_inherited)

    has_own_start = args.initial_checkpoint or args.pretrained_path or any(map(_overlay(args).get, _WEIGHT_SOURCES))
    from_published = args.pretrained and not has_own_start
    from_scratch = not args.pretrained and not args.initial_checkpoint
    inherited = cfg.get("license") if from_published else None if from_scratch else "unknown"
    weights = "EMA weights" if checkpoint.is_ema else "weights"
    summary = f"Trained with timm's train.py; these are the {weights} of its epoch {checkpoint.epoch}, counting from 0."
    if from_published:
        record_base_model(cfg)
    else:
        write_note(cfg, "base_model", None)

    cfg.update(label_names=labels, label_descriptions=None, license=license or inherited)
    is_naflex = getattr(args, "naflex_loader", False)
    validated_with = {
        "in_chans": model.in_chans,
        "crop_mode": getattr(args, "crop_mode", None) or "center",
        **(levels.as_options() if levels else {"white_level": None}),
        "max_seq_len": args.naflex_max_seq_len if is_naflex else None,
    }
    if checkpoint.saw_whole_images and not is_naflex:
        validated_with |= {"crop_mode": "squash", "crop_pct": 1.0}
    record_training(model, task or checkpoint.task, vars(args) | validated_with)
    if is_naflex and getattr(args, "naflex_patchify_channels_first", False):
        # The model read each flat patch as (row, column, channel), and learned to fit that.
        weight = model.patch_embed.proj.weight.detach()
        weight.copy_(rearrange(weight, "dim channel row column -> dim (row column channel)").clone().view_as(weight))
        if not from_scratch and model.in_chans > 1:
            warnings.warn(
                "Under --naflex-patchify-channels-first the base weights met each patch in the wrong order. The export "
                "computes what the run learned, but a run without that flag should score better.",
                stacklevel=2,
            )
    if args.input_img_mode not in (None, "L", "RGB", "RGBA"):  # the modes that a number of channels implies
        step = f"Convert each image to Pillow's mode {as_text(args.input_img_mode)} before the transform."
        summary += f" {step}"
        warnings.warn(
            f"timm's config cannot record a colour space, so `predict` does not follow it. {step}", stacklevel=2
        )
    return model, summary


def _rebuild(checkpoint: Checkpoint) -> Backbone:
    written = checkpoint.args.model_kwargs or {}
    try:
        return _load(checkpoint, written)
    except ValueError:
        if not (misread := misread_flags(written)):
            raise
        return _load(checkpoint, written | misread)


def _load(checkpoint: Checkpoint, model_kwargs: dict[str, Any]) -> Backbone:
    args, weights = checkpoint.args, checkpoint.weights
    name = args.model
    if name.startswith("local-dir:"):
        base = checkpoint.base_folder
        if base is None:
            raise FileNotFoundError(f"The run began from {name}, whose config.json is needed. Put the folder back.")
        name = f"local-dir:{base}"
    if "patch_embed.proj.weight" not in weights:
        raise ValueError(f"{args.model} is not one of this package's models; export it with timm's save_for_hf.")
    if weights["patch_embed.proj.weight"].ndim == 5:
        raise ValueError(
            "This run's model takes clips or volumes, but this command describes and checks a model on images. "
            "Load the weights in Python, and call timm_rope_vit.export(model, folder)."
        )
    model_args: dict[str, Any] = {
        "num_classes": args.num_classes,
        "global_pool": args.gp,
        "in_chans": weights["patch_embed.proj.weight"].shape[1],
        "pretrained_cfg_overlay": {key: value for key, value in _overlay(args).items() if key not in _WEIGHT_SOURCES},
        **model_kwargs,
    }
    model = create_model(name, **model_args)
    if not isinstance(model, Backbone):
        raise ValueError(f"{args.model} is not one of this package's models; export it with timm's save_for_hf.")

    # Some versions of train.py size the model by --img-size. Loading at another size would resample.
    grid = _stored_grid(weights)
    if grid is not None and grid != _stored_grid(model.state_dict()):
        model_args["img_size"] = [side * patch for side, patch in zip(grid, model.patch_embed.patch_size, strict=True)]
        model = backbone_of(create_model(name, **model_args))
    check_keys(weights, model.state_dict())
    model.load_state_dict(weights)
    return model.eval()


def _overlay(args: Namespace) -> dict[str, Any]:
    return getattr(args, "pretrained_cfg_overlay", None) or {}  # only newer versions of train.py have it


def _stored_grid(weights: dict[str, Tensor]) -> tuple[int, ...] | None:
    if "pos_embed_grid" in weights:
        return saved_size(weights["pos_embed_grid"])
    table = weights.get("blocks.0.attn.rel_bias.table")
    return None if table is None else ((table.shape[1] + 1) // 2, (table.shape[2] + 1) // 2)
