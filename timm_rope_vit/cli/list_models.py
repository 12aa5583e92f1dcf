"""Show the models, their sizes, and their published weights with licences."""

import argparse
import textwrap


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", default="", help="show only names that contain this")


def run(args: argparse.Namespace) -> int:
    import timm

    from timm_rope_vit.models.entrypoints import ENTRYPOINTS, default_cfgs
    from timm_rope_vit.models.own_weights import SOURCES, origin_of

    names = [name for name in ENTRYPOINTS if args.filter in name]
    if not names:
        raise ValueError(f"No model name contains {args.filter!r}. Leave the filter out to see them all.")
    print(f"{'model':28}{'parameters':>11}  {'weights (default first)':40}licence")
    for name in names:
        millions = sum(p.numel() for p in timm.create_model(name, device="meta").parameters()) / 1e6
        lead = f"{name:28}{millions:10.1f}M"
        for tag in default_cfgs[name].tags:
            print(f"{lead:39}  {tag or '-':40}{default_cfgs[name].cfgs[tag].license or '-'}")
            lead = ""
    for own in SOURCES:
        if own.partition(".")[0] in names:
            print("\n" + textwrap.fill(origin_of(own), width=100, break_on_hyphens=False))
    return 0
