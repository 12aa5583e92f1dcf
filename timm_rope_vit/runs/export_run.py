"""Turn a run of timm's train.py into a Hub folder whose claims have been checked."""

import dataclasses
from pathlib import Path

from ..data.labels import names_in_order, read_labels
from ..exporting.export import saver
from ..hub.card import Provenance
from ..hub.folder import check_destination, write_folder
from ..hub.seen_images import read_seen_images
from ..hub.usage import Usage
from ..models.timm_api import TimmModel
from ..system.devices import usable_device
from .checkpoints import Checkpoint, checkpoint_to_export
from .held_out import compare_with_start, with_test_score
from .recheck import rechecked, without_score
from .run_data import RunData
from .trained_model import trained_model


def export_run(
    run: Path,
    out: Path,
    *,
    data: Path | None = None,
    labels: Path | None = None,
    task: str | None = None,
    license: str | None = None,
    check: bool = True,
    device: str = "cpu",
    overwrite: bool = False,
    format: str = "timm-rope-vit",
) -> tuple[Path, Provenance, Usage]:
    """Write the run's weights to `out`. Returns the checkpoint's file, and what the card says of it."""
    save = saver(format)
    check_destination(out, overwrite)
    scoring_device = usable_device(device)
    checkpoint = checkpoint_to_export(run, lambda best: RunData(best, data).count_validation_images())
    base = checkpoint.base_folder
    if base and out.exists() and out.samefile(base):
        raise FileExistsError(f"The run began from {out}, and cannot be read without it. Choose a new folder.")
    run_data = RunData(checkpoint, data)

    def names(outputs: int) -> list[str]:
        return read_labels(labels, outputs) if labels else names_in_order(run_data.classes())

    model, provenance = trained_model(checkpoint, names, task, license, run_data.white_level)
    provenance = dataclasses.replace(provenance, seen_images=_trained_on(checkpoint, run_data))

    def review(saved: TimmModel) -> Provenance:
        nonlocal provenance
        if check:
            provenance = rechecked(saved.to(scoring_device), checkpoint, run_data, provenance)
            provenance = with_test_score(saved, run_data, provenance)
            compare_with_start(saved, checkpoint, run_data)
        else:
            provenance = without_score(provenance, "the run's was not re-checked")
        if checkpoint.was_chosen_by_score:
            seen_images = provenance.seen_images | run_data.image_ids("validation")
            provenance = dataclasses.replace(provenance, seen_images=seen_images)
        return provenance

    usage = write_folder(model, out, review, save, overwrite=overwrite)
    return checkpoint.file, provenance, usage


def _trained_on(checkpoint: Checkpoint, data: RunData) -> frozenset[str]:
    """The images of this run and of its start. Without the first, the second alone would mislead."""
    own, base = data.image_ids("train"), checkpoint.base_folder
    return own | read_seen_images(str(base)) if own and base else own
