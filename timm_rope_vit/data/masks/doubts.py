"""The conventions and the doubts in a set of masks' values."""

from collections.abc import Sequence

from .census import Census
from .values import UNPAINTED, MaskValue

_VOC_BORDERS = (MaskValue(255), MaskValue(None, "#e0e0c0"))
_SMALL_ID = 40
_TWINS = ((1, 255), (127, 128))  # what programs write for "true", and for a middle grey
_MANY_OBJECTS, _SOME_OBJECTS = 13, 5
_MOSTLY = 0.75
_SPECK_PIXELS, _SPECK_SHARE = 16, 1e-4  # in all masks together


def void_values(values: Sequence[MaskValue], censuses: Sequence[Census]) -> list[MaskValue]:
    """VOC's 255, which borders objects with small ids. It must share a mask with one, or it may be the foreground."""
    borders = [value for value in values if any(map(value.is_meant_by, _VOC_BORDERS))]
    objects = [value for value in values if value not in borders and value.key]
    ids = [value.value for value in objects]
    are_small = all(own is not None and own < max(_SMALL_ID, 2 * len(ids)) for own in ids)
    return [
        border
        for border in borders
        if (are_small or border.colour) and any(_share_a_mask(border, value, censuses) for value in objects)
    ]


def check_one_reading(
    values: Sequence[MaskValue], stated: Sequence[MaskValue], censuses: Sequence[Census], is_settled: bool
) -> None:
    """Stop where the values may be something else than one class each. The user has spoken of the `stated` ones."""
    as_one = "Pass binary=True to make all but 0 one foreground class"
    if len(values) > UNPAINTED:
        raise ValueError(
            f"The masks have more than {UNPAINTED} values, which is the most classes that there may be. {as_one}, "
            "if each object has its own number."
        )
    most = min(_SPECK_PIXELS, _SPECK_SHARE * sum(census.pixels.total() for census in censuses))
    is_lossy = any(census.is_lossy for census in censuses)  # then a class's pixels have many values
    unstated = [] if is_lossy else [value for value in values if value not in stated]
    if specks := [str(own) for own in unstated if sum(census.pixels[own.key] for census in censuses) < most]:
        raise ValueError(
            f"Some values have only a few pixels in all masks. Pass ignore={specks!r} if they are slips; or name them "
            "in a table of `labels` if they are classes."
        )
    if is_settled or all(value in stated for value in values):
        return
    as_classes = "or background=0 if each value is a class of its own."
    counts = [len(census.pixels) for census in censuses if census.blobs >= _MOSTLY * len(census.pixels)]
    most = min(max(counts, default=0), len(values))  # a blurred mask has more colours than values
    is_counting = most >= _SOME_OBJECTS and len(set(counts)) > 1 and all(map(_counts_up, censuses))
    if 2 * len(counts) > len(censuses) and (most >= _MANY_OBJECTS or is_counting):
        raise ValueError(f"Each object in the masks seems to have its own number. {as_one}; {as_classes}")
    for first, second in ([MaskValue(own) for own in pair] for pair in _TWINS) if len(values) <= 4 else ():
        if first in values and second in values and not _share_a_mask(first, second, censuses):
            raise ValueError(
                f"Some masks have {first} and others {second}, which may be one class. {as_one}, or give both one "
                f"name in a table of `labels`; {as_classes}"
            )
    zeros = sum(census.pixels[0] for census in censuses)
    painted = sum(census.pixels.total() for census in censuses) - zeros
    # On a transparent layer, 0 is as thin as the other strokes, and so was painted.
    are_thin = all((_inner_share(value, censuses) < _MOSTLY) == bool(value.key) for value in values)
    has_free_zero = any(value.key == 0 and value not in stated for value in values)
    if has_free_zero and len(values) > 2 and zeros > _MOSTLY * (zeros + painted) and are_thin:
        raise ValueError(
            "The masks hold thin strokes on 0. Pass ignore=0 if they are scribbles, and 0 is unpainted; or "
            "background=0 if 0 is the background."
        )


def _inner_share(value: MaskValue, censuses: Sequence[Census]) -> float:
    return sum(own.inner_pixels[value.key] for own in censuses) / sum(own.pixels[value.key] for own in censuses)


def _share_a_mask(first: MaskValue, second: MaskValue, censuses: Sequence[Census]) -> bool:
    return any(first.key in census.pixels and second.key in census.pixels for census in censuses)


def _counts_up(census: Census) -> bool:
    values = {MaskValue.of_key(key, census.indices.get(key)).value for key in census.pixels}
    return values == set(range(len(census.pixels)))
