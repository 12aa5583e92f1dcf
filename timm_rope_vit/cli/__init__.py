"""The `timm-rope-vit` command: one module per subcommand, which only parses and prints.

Each imports the package inside `run`, and by its absolute name, so that `--help` never loads torch.
"""

import argparse
import sys
from collections.abc import Sequence

from . import run

_COMMANDS = {"run": run}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="timm-rope-vit", description="Train, convert, share and inspect RoPE models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    if args.command == "run":  # a script's errors keep their tracebacks
        return run.run(args)
    try:
        return int(_COMMANDS[args.command].run(args))
    except (OSError, ValueError, RuntimeError) as error:
        print(f"timm-rope-vit {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
