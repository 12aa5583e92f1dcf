"""Show the models, their sizes, and their published weights with licences."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", default="", help="show only names that contain this")


def run(args: argparse.Namespace) -> int:
    import timm

    from timm_rope_vit.models.entrypoints import ENTRYPOINTS, default_cfgs

    names = [name for name in ENTRYPOINTS if args.filter in name]
    if not names:
        raise ValueError(f"No model name contains {args.filter!r}. Leave the filter out to see them all.")
    print(f"{'model':26}{'parameters':>11}  {'weights (default first)':29}licence")
    for name in names:
        millions = sum(p.numel() for p in timm.create_model(name, device="meta").parameters()) / 1e6
        lead = f"{name:26}{millions:10.1f}M"
        for tag in default_cfgs[name].tags:
            print(f"{lead:37}  {tag or '-':29}{default_cfgs[name].cfgs[tag].license or '-'}")
            lead = ""
    return 0
