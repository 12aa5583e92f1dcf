"""From a prepared folder to a model folder."""

from pathlib import Path

from ..data.prepared import read_paints, read_record
from ..hub.folder import check_destination, save_own, write_folder
from ..system.devices import usable_device
from .classifier import fit_classifier
from .fitted import Fitted
from .segmenter import fit_segmenter


def fit(
    data: Path, out: Path, source: str, *, device: str | None = None, batch_size: int = 32, overwrite: bool = False
) -> Fitted:
    """Only the training split decides the head, so the held-out score is true."""
    check_destination(out, overwrite)
    on_device = usable_device(device)
    if "related" not in read_record(data):
        raise ValueError(
            f"{data} is not a folder that this version's `timm-rope-vit prepare` wrote. Run that on your photos "
            "first; with --overwrite, the images of an earlier result keep their splits."
        )
    if read_paints(data):
        fitted = fit_segmenter(data, source, on_device)
    else:
        fitted = fit_classifier(data, source, on_device, batch_size)
    write_folder(fitted.model.cpu(), out, fitted.provenance, save_own, overwrite=overwrite)
    return fitted
