"""Read any masks as a segmenter's outputs."""

from collections.abc import Sequence

import numpy as np

from ..data.masks.legend import Legend
from ..data.masks.paints import TRANSPARENT, UNPAINTED, Paint, classes_of

_MAX_STRANGE_SHARE, _NOTABLE_SHARE = 0.5, 0.001


class MaskClasses:
    """A paint is the class that has its name, or else the one that was painted alike. Any other is left out."""

    def __init__(self, legend: Legend, names: Sequence[str], paints: Sequence[Paint]) -> None:
        output_of_name = {name: output for output, name in enumerate(names)}
        output_of = {paint: output for output, paint in enumerate(paints)}
        for name, paint in zip(legend.names, legend.paints, strict=True):
            alike = next((output for output, own in enumerate(paints) if own.is_meant_by(paint)), UNPAINTED)
            output_of = {own: output for own, output in output_of.items() if own.key != paint.key}
            output_of[paint] = output_of_name.get(name, alike)
        output_of = {paint: output for paint, output in output_of.items() if not _is_ignored(paint, legend)}
        self.paints = [*output_of, *legend.ignored]
        self.outputs = np.full(UNPAINTED + 1, UNPAINTED, np.uint8)
        self.outputs[: len(output_of)] = list(output_of.values())
        self.ignored = range(len(output_of), len(self.paints))
        self.own_paints = ", ".join(map(str, paints))
        self.painted = self.strange = 0

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        """A map of keys -> one of outputs, with `UNPAINTED` where nothing is to be scored."""
        places = classes_of(keys, self.paints)
        is_painted = (keys != TRANSPARENT) & ~np.isin(places, self.ignored)
        outputs = self.outputs[places]
        self.painted += int(is_painted.sum())
        self.strange += int((is_painted & (outputs == UNPAINTED)).sum())
        return outputs

    def remarks(self) -> list[str]:
        """On the masks that have been read. It raises if they are not this model's."""
        share = self.strange / self.painted if self.painted else 1.0
        if share > _MAX_STRANGE_SHARE:
            raise ValueError(
                f"{share:.0%} of the masks' painted pixels have none of the model's paints ({self.own_paints}). "
                "Give --labels a table with the model's name for each of theirs, or --ignore those that mean nothing."
            )
        remark = f"The score leaves out {share:.1%} of the painted pixels, which have none of the model's paints."
        return [remark] if share >= _NOTABLE_SHARE else []


def _is_ignored(paint: Paint, legend: Legend) -> bool:
    return any(map(paint.is_meant_by, legend.ignored))
