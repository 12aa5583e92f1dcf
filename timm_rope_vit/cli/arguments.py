"""Arguments and argument types that several subcommands share."""

import argparse
from pathlib import Path

MODEL_HELP = "a registered name, or a timm or transformers folder or Hub id"
DEFAULT_MODEL = "vit_relbias_dinov2_small"  # the backbone of `fit`
MAX_SIZE_PIXELS = 4096 * 4096


def add_device(parser: argparse.ArgumentParser, prefers_gpu: bool = False) -> None:
    default, in_words = (None, "a GPU if there is one") if prefers_gpu else ("cpu", "cpu")
    parser.add_argument("--device", default=default, help=f"where the model runs, such as cuda (default: {in_words})")


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("timm-rope-vit", "timm", "onnx"),
        default="timm-rope-vit",
        help="timm and onnx run without this package (default: %(default)s)",
    )


def add_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("images", nargs="+", metavar="image", help="a file of at most 120 megapixels, or a folder")
    parser.add_argument("--native", action="store_true", help="do not resize or crop; up to 4.2 megapixels")
    parser.add_argument("--batch-size", type=positive, default=32, help="default: %(default)s")
    add_device(parser)


def model_files(model: str) -> list[Path]:
    """The config and the weights, if the model is a folder."""
    folder = Path(model.removeprefix("local-dir:"))
    return [file for suffix in ("json", "safetensors", "bin") for file in folder.glob(f"*.{suffix}")]


def check_is_not_the_source(out: Path, source: str) -> None:
    folder = Path(source.removeprefix("local-dir:"))
    if out.exists() and folder.exists() and out.samefile(folder):
        raise FileExistsError(f"{out} is an input of this command, and would be replaced. Choose a new folder.")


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
