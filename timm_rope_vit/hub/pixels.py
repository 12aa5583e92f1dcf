"""The scale on which a model's images of more than 8 bits are read."""

from collections.abc import Iterable

from ..data.images import ImageFile, white_level_of
from ..formats.notes import Cfg, read_note, write_note
from ..models.timm_api import TimmModel


def recorded_white_level(cfg: Cfg) -> int | None:
    note = read_note(cfg, "white_level")
    return None if note is None else int(note)


def adopt_white_level(model: TimmModel, files: Iterable[ImageFile]) -> None:
    """Give a model that records no scale the one of these files, so that they keep their contrast and their order."""
    cfg = model.pretrained_cfg
    if recorded_white_level(cfg) is None:
        write_note(cfg, "white_level", white_level_of(files))
