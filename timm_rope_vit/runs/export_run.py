"""Turn a run of timm's train.py into a Hub folder whose claims have been checked."""

from dataclasses import replace
from pathlib import Path

from ..data.labels import names_in_order, read_labels
from ..exporting.export import saver
from ..hub.card import Provenance
from ..hub.folder import CHOSE_EPOCH, SEEN_OTHERS, ModelFolder, read_provenance
from ..hub.usage import Usage
from ..inference.running import Hardware, Runner
from ..tasks import card_of
from ..tasks.evaluation import NoScoreError
from .checkpoints import Checkpoint, checkpoint_to_export
from .run_data import RunData
from .scoring import review
from .trained_model import trained_model


def export_run(
    run: Path,
    out: Path,
    hardware: Hardware,
    *,
    data: Path | None = None,
    labels: Path | None = None,
    task: str | None = None,
    license: str | None = None,
    no_check: bool = False,
    overwrite: bool = False,
    format: str = "timm-rope-vit",
    images: list[str] | None = None,
) -> tuple[Path, Provenance, Usage]:
    """Write the run's weights to `out`. Returns the checkpoint's file, and what the card says of it."""
    checkpoint = checkpoint_to_export(run, lambda best: RunData(best, data).count_validation_images())
    folder, run_data = ModelFolder(out, overwrite, [checkpoint.base_folder]), RunData(checkpoint, data)
    prepared = run_data.prepared
    if format == "onnx-int8" and prepared and not images:
        images = [row.file for row in prepared.only("validation").rows]
    save = saver(format, images)

    def names(outputs: int) -> list[str]:
        return read_labels(labels, outputs) if labels else names_in_order(run_data.classes())

    model, summary = trained_model(checkpoint, names, task, license, prepared.levels if prepared else None)
    provenance = Provenance(summary, None, _trained_on(checkpoint, run_data))
    try:
        if no_check:
            raise NoScoreError("The run's was not checked.")
        provenance = replace(provenance, score=review(Runner(model, hardware), checkpoint, run_data, provenance))
    except NoScoreError as error:
        provenance = replace(provenance, summary=f"{summary} No score is stated. {error}")
    if checkpoint.was_chosen_by_score:
        tuned = {CHOSE_EPOCH + own for own in run_data.ids_ever_in("validation")}
        provenance = replace(provenance, seen_images=provenance.seen_images | tuned)
    return checkpoint.file, provenance, folder.write(model, card_of(model), provenance, save)


def _trained_on(checkpoint: Checkpoint, data: RunData) -> frozenset[str]:
    """The images of this run and of its start. Only a prepared folder's files have their ids in their names."""
    of_start = read_provenance(checkpoint.base_folder).seen_images
    return of_start | (data.ids_ever_in("train") or ({SEEN_OTHERS} if of_start else set()))
