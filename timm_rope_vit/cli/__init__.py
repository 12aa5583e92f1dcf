"""The `timm-rope-vit` command: one module per subcommand, which only parses and prints.

Each imports the package inside `run`, and by its absolute name, so that `--help` never loads torch.
"""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from . import (
    attention,
    config,
    convert,
    distil,
    embed,
    evaluate,
    export,
    fit,
    list_models,
    predict,
    prepare,
    push,
    run,
    sweep,
)
from .arguments import with_flags

_COMMANDS = {
    "list": list_models,
    "config": config,
    "prepare": prepare,
    "fit": fit,
    "run": run,
    "export": export,
    "evaluate": evaluate,
    "push": push,
    "convert": convert,
    "distil": distil,
    "predict": predict,
    "embed": embed,
    "sweep": sweep,
    "attention": attention,
}

_ROUTES = """\
Make, score and share image models that take any size. `timm-rope-vit COMMAND --help` explains each command.

From photos, in one folder per class, to a classifier:
  timm-rope-vit prepare photos data
  timm-rope-vit fit data data-fit
  timm-rope-vit evaluate data-fit data --html report.html
  timm-rope-vit predict data-fit photo.jpg

From a few images, and masks of the same names, to a segmenter:
  timm-rope-vit prepare images painted --masks masks
  timm-rope-vit fit painted segmenter
  timm-rope-vit evaluate segmenter painted
  timm-rope-vit predict segmenter new --out predicted

To share either, after `hf auth login`:
  timm-rope-vit push segmenter USER/REPO
"""


class _Version(argparse.Action):
    """argparse's own action would look the version up on every run, also in a checkout that is not installed."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(version("timm-rope-vit"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="timm-rope-vit", description=_ROUTES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the package's version")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=own.__doc__, description=own.__doc__) for name, own in _COMMANDS.items()
    }
    for name, module in _COMMANDS.items():
        module.add_arguments(parsers[name])
    args = parser.parse_args(argv)
    command = vars(args).pop("command")
    if command == "run":  # a script's errors keep their tracebacks
        return run.run(args)
    from timm_rope_vit.system.extras import explained_imports

    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may lie outside a pipe's encoding
        sys.stdout.reconfigure(errors="backslashreplace")

    def report(message: object, *_: object) -> None:
        text = with_flags(" ".join(str(message).split()), parsers[command].format_usage())
        print(f"timm-rope-vit {command}: {text}", file=sys.stderr)

    try:
        with warnings.catch_warnings(), explained_imports():
            warnings.showwarning = report  # type: ignore[assignment]
            return int(_COMMANDS[command].run(args))
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        report(error)
        return 1
    except MemoryError:
        report("Out of memory. Use smaller images, sizes or batches.")
        return 1
    except KeyboardInterrupt:
        return 130
