"""Work on many images at once. The decoders run outside the GIL."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

_THREADS = min(os.cpu_count() or 1, 4)  # each holds one image

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[tuple[Item, Future[Result]]]:
    """Each item in order, with its job. Few jobs wait at a time, so memory is bounded and an interrupt is quick."""
    waiting = iter(tqdm(items, title, unit="image", disable=None))
    # Opening an image sets a warning filter for a moment, which threads could leave set.
    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as threads:
        while chunk := list(itertools.islice(waiting, 16 * _THREADS)):
            yield from [(item, threads.submit(function, item)) for item in chunk]
