"""Show how far a distillation is, on a terminal and in a log alike."""

import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from .batches import Views

_SECONDS_BETWEEN_LINES = 30


def announce(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def with_progress(batches: Iterable[Views], done: int, steps: int) -> Iterator[Views]:
    """A terminal gets a bar. A pipe, which cannot redraw one, gets a line now and then, and for the first and last."""
    if sys.stderr.isatty():
        yield from tqdm(batches, "Distilling", steps, initial=done)
        return
    started = shown = time.monotonic()
    for step, batch in enumerate(batches, done + 1):
        yield batch
        now = time.monotonic()
        if step in (done + 1, steps) or now >= shown + _SECONDS_BETWEEN_LINES:
            seconds_left = (now - started) / (step - done) * (steps - step)
            announce(f"Step {step} of {steps}, {tqdm.format_interval(seconds_left)} left.")
            shown = now
