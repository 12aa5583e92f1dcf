"""Arguments and argument types that several subcommands share."""

import argparse

MODEL_HELP = "a registered name, an exported folder or a Hub id"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def size(text: str) -> tuple[int, int]:
    """`224` or `HEIGHTxWIDTH`."""
    height, separator, width = text.lower().partition("x")
    return positive(height), positive(width if separator else height)
