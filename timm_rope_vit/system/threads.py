"""Work on many images at once. The decoders run outside the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

_THREADS = min(os.cpu_count() or 1, 4)  # each holds one image

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], title: str, ahead: int = 8 * _THREADS
) -> Iterator[tuple[Item, Future[Result]]]:
    """Each item in order, with its job. Few jobs wait at a time, so memory is bounded and an interrupt is quick."""
    waiting: deque[tuple[Item, Future[Result]]] = deque()
    with ThreadPoolExecutor(_THREADS) as threads:
        for item in tqdm(items, title, unit="image", disable=None, leave=False):
            waiting.append((item, threads.submit(function, item)))
            if len(waiting) > ahead:
                yield waiting.popleft()
        yield from waiting
