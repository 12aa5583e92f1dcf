"""Print the path of a training config that ships with the package, or list them."""

import argparse
from importlib.resources import files
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="such as finetune_vit")


def shipped_configs() -> dict[str, Any]:
    folder = files("timm_rope_vit.configs")
    return {file.name.removesuffix(".yaml"): file for file in folder.iterdir() if file.name.endswith(".yaml")}


def run(args: argparse.Namespace) -> int:
    configs = shipped_configs()
    if args.name is None:
        for name, file in sorted(configs.items()):
            print(f"{name:22}{file.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
    elif args.name in configs:
        print(configs[args.name])
    else:
        raise ValueError(f"There is no config {args.name!r}; choose from {', '.join(sorted(configs))}.")
    return 0
