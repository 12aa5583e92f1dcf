"""Turn a run of timm's train.py into a Hub folder."""

import warnings
from pathlib import Path
from typing import Any

import timm
from timm.data import resolve_input_data_config
from torch import Tensor

from ..layers.checks import saved_size
from ..models.backbone import Backbone
from ..models.loading import check_keys
from .card import Provenance, Score
from .checkpoints import Checkpoint, best_checkpoint
from .folder import check_destination, write_folder
from .labels import read_labels, run_labels, unused_label

# What a model inherits from its entrypoint's or its base's config, but is untrue of the fine-tuned weights.
_STALE = ("tag", "label_names", "label_descriptions", "test_input_size", "test_crop_pct", "description", "notes")


def export_run(
    run: Path,
    out: Path,
    *,
    data: Path | None = None,
    labels: Path | None = None,
    license: str | None = None,
    overwrite: bool = False,
) -> Checkpoint:
    """Write the run's best weights to `out`, and return the checkpoint that they came from."""
    check_destination(out, overwrite)
    checkpoint = best_checkpoint(run)
    args = checkpoint.args
    model = _rebuild(checkpoint)
    cfg: Any = model.pretrained_cfg
    names = read_labels(labels) if labels else run_labels(checkpoint, data)
    names = _fit_labels(names, model.num_classes, head_was_inherited=model.num_classes == cfg["num_classes"])

    from_published = args.pretrained and not args.pretrained_path and not args.initial_checkpoint
    from_scratch = not args.pretrained and not args.initial_checkpoint
    inherited = cfg.get("license") if from_published else None if from_scratch else "unknown"
    provenance = Provenance(
        summary=f"Trained with timm's train.py; these are the {'EMA ' * checkpoint.is_ema}weights "
        f"after epoch {checkpoint.epochs}.",
        base_model=cfg.get("hf_hub_id") if from_published else None,
        score=None
        if checkpoint.score is None
        else Score(checkpoint.metric, checkpoint.score, args.dataset or Path(args.data_dir or "data").name),
    )

    for key in _STALE:
        cfg.pop(key, None)
    cfg.update(resolve_input_data_config(model, vars(args) | {"in_chans": model.in_chans}))
    cfg["crop_mode"] = getattr(args, "crop_mode", None) or "center"  # what train.py validated with
    cfg.update(label_names=names, num_classes=model.num_classes, license=license or inherited)
    if args.input_img_mode not in (None, "RGB", "L"):
        warnings.warn(
            f"timm's config cannot record images in mode {args.input_img_mode}; tell its users.", stacklevel=2
        )
    write_folder(model, out, provenance, overwrite=overwrite)
    return checkpoint


def _rebuild(checkpoint: Checkpoint) -> Backbone:
    args, weights = checkpoint.args, checkpoint.weights
    name = args.model
    if name.startswith("local-dir:"):
        base = checkpoint.locate(name.removeprefix("local-dir:"))
        if base is None:
            raise FileNotFoundError(f"The run began from {name}, whose config.json is needed. Put the folder back.")
        name = f"local-dir:{base}"
    if "patch_embed.proj.weight" not in weights:
        raise ValueError(f"{args.model} is not one of this package's models; export it with timm's save_for_hf.")
    model_args: dict[str, Any] = {
        "num_classes": args.num_classes,
        "global_pool": args.gp,
        "in_chans": weights["patch_embed.proj.weight"].shape[1],
        **args.model_kwargs,
    }
    model: Any = timm.create_model(name, **model_args)
    if not isinstance(model, Backbone):
        raise ValueError(f"{args.model} is not one of this package's models; export it with timm's save_for_hf.")

    # Some versions of train.py size the model by --img-size. Loading at another size would resample.
    grid = _stored_grid(weights)
    if grid not in (None, model.patch_embed.grid_size):
        model_args["img_size"] = [side * patch for side, patch in zip(grid, model.patch_embed.patch_size, strict=True)]
        model = timm.create_model(name, **model_args)
    check_keys(weights, model.state_dict())
    model.load_state_dict(weights)
    return model.eval()


def _stored_grid(weights: dict[str, Tensor]) -> Any:
    if "pos_embed_grid" in weights:
        return saved_size(weights["pos_embed_grid"])
    table = weights.get("blocks.0.attn.rel_bias.table")
    return None if table is None else ((table.shape[1] + 1) // 2, (table.shape[2] + 1) // 2)


def _fit_labels(names: list[str], outputs: int, head_was_inherited: bool) -> list[str]:
    if len(names) < outputs and head_was_inherited:  # train.py keeps a 1000-way head without --num-classes
        warnings.warn(f"The model has {outputs} outputs for {len(names)} classes; the rest are unused.", stacklevel=3)
        return names + [unused_label(index) for index in range(len(names), outputs)]
    if len(names) != outputs:
        raise ValueError(
            f"Found {len(names)} class names for a model with {outputs} outputs; has the data set changed? "
            "Pass --labels with a text file of one name per output."
        )
    return names
