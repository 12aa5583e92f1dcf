"""Arguments and argument types that several subcommands share."""

import argparse
import ast
import re
import shlex
from typing import Any

MODEL_HELP = "a registered name, or a timm or transformers folder or Hub id"
MAX_SIZE_PIXELS = 4096 * 4096
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARGUMENT = re.compile(rf"`([a-z_]+)`|(?<![^ (])([a-z_]+)=(\[(?:(?:{_TEXT})(?:, )?)+\]|{_TEXT}|\w+)(,(?= [a-z_]+=))?")
_SEVERAL: dict[str, Any] = {"action": "append", "default": []}


def options_of(args: argparse.Namespace, *without: str) -> dict[str, Any]:
    """The arguments that are set, under the names that the function of the same name takes."""
    return {name: value for name, value in vars(args).items() if value is not None and name not in without}


def with_flags(message: str, usage: str) -> str:
    """The library names an argument as `name` or as name=value. Spell those that the command has as its flags."""
    flags = set(re.findall(r"--[a-z-]+", usage))

    def as_flag(match: re.Match[str]) -> str:
        flag, text = "--" + (match[1] or match[2]).replace("_", "-"), match[3]
        if flag not in flags or text in (None, "True"):
            return flag if flag in flags else match[0]
        value = ast.literal_eval(text) if text[0] in "['\"" else text
        return " ".join(f"{flag} {shlex.quote(own)}" for own in (value if isinstance(value, list) else [value]))

    return _ARGUMENT.sub(as_flag, message)


def add_hardware(parser: argparse.ArgumentParser, batch_size: int | None = 32) -> None:
    parser.add_argument("--device", help="where the model runs, such as cuda or cpu (default: a GPU if there is one)")
    parser.add_argument(
        "--precision", choices=("auto", "bf16", "float32"), default="auto", help="auto is bf16 where that is native"
    )
    parser.add_argument("--batch-size", type=positive, default=batch_size, help="default: %(default)s")


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result that nobody has changed")


def add_format(parser: argparse.ArgumentParser) -> None:
    formats = ("timm-rope-vit", "timm", "onnx", "onnx-int8")
    parser.add_argument("--format", choices=formats, default=formats[0], help="all but the first need no plugin")
    parser.add_argument("--images", nargs="+", metavar="IMAGE", help="files or folders on which onnx-int8 is checked")


def add_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("images", nargs="+", metavar="image", help="a file or a folder")
    parser.add_argument("--native", action="store_true", help="do not resize; up to 4.2 megapixels")
    add_overwrite(parser)
    add_hardware(parser)


def add_source_options(parser: argparse.ArgumentParser) -> None:
    masks = parser.add_argument_group("for a segmenter", "Transparent pixels are unpainted, so scribbles are enough.")
    masks.add_argument(
        "--masks", nargs="+", action="extend", metavar="PATH", help="masks or polygons, named like the photos"
    )
    masks.add_argument("--ignore", metavar="VALUE", **_SEVERAL, help="is unpainted, as 255 or 0,0,0; repeatable")
    masks.add_argument("--background", metavar="VALUE", help="is the background, and so a class")
    masks.add_argument("--binary", action="store_true", help="all other values or files are one foreground class")
    flags = parser.add_argument_group(
        "where the source does not speak for itself", "A COLUMN is a heading or a number. Level 1 lies in the source."
    )
    flags.add_argument("--pattern", metavar="REGEX", help="its groups label, split and group are read from each path")
    flags.add_argument("--class-level", type=positive, metavar="N", help="the folders at this level are the classes")
    flags.add_argument("--labels", metavar="FILE", **_SEVERAL, help="a table of images or of masks' values; repeatable")
    flags.add_argument("--encoding", help="that of the tables, such as cp1251")
    flags.add_argument("--file-column", metavar="COLUMN", help="names the images")
    flags.add_argument("--label-column", metavar="COLUMN", help="holds the classes")
    flags.add_argument("--split-column", metavar="COLUMN", help="marks the splits")
    flags.add_argument("--ignore-column", metavar="COLUMN", **_SEVERAL, help="means nothing; repeatable")
    flags.add_argument("--train", metavar="NAME", **_SEVERAL, help="a folder, table or value for training; repeatable")
    flags.add_argument("--test", metavar="NAME", **_SEVERAL, help="one for testing; repeatable")
    flags.add_argument("--ignore-names", action="store_true", help="a word such as test in a name marks no split")
    flags.add_argument("--group-column", metavar="COLUMN", **_SEVERAL, help="names a patient or scene; repeatable")
    flags.add_argument("--group-level", type=positive, metavar="N", help="the folders at this level do")
    flags.add_argument("--no-groups", action="store_true", help="no other column or level does")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, such as 0.2, not {text!r}")
    return float(text)


def size(text: str) -> tuple[int, int]:
    """`224` or `HEIGHTxWIDTH`."""
    height, separator, width = text.lower().partition("x")
    sides = positive(height), positive(width if separator else height)
    if sides[0] * sides[1] > MAX_SIZE_PIXELS:
        raise argparse.ArgumentTypeError(f"{text} has more pixels than 4096x4096; choose a smaller size")
    return sides
