"""Print the path of a training config that ships with the package, or list them."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="such as finetune_vit")


def run(args: argparse.Namespace) -> int:
    from importlib.resources import files

    folder = files("timm_rope_vit.configs")
    configs = {file.name.removesuffix(".yaml"): file for file in folder.iterdir() if file.name.endswith(".yaml")}
    if args.name is None:
        for name, file in sorted(configs.items()):
            print(f"{name:22}{file.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
    elif args.name in configs:
        print(configs[args.name])
    else:
        raise ValueError(f"There is no config {args.name!r}; choose from {', '.join(sorted(configs))}.")
    return 0
