"""Measure accuracy over image sizes and aspect ratios; write a table, a CSV file and a plot."""

import argparse
from pathlib import Path

from .arguments import MODEL_HELP, add_hardware, add_overwrite, positive, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="model", help=MODEL_HELP)
    parser.add_argument("--data", type=Path, required=True, help="labelled images, as for `evaluate`")
    parser.add_argument("--sizes", type=size, nargs="+", required=True, help="such as 224 448 224x448 (height x width)")
    parser.add_argument(
        "--coords", nargs="+", choices=("index", "rescaled"), default=[], help="rules at other sizes to compare"
    )
    parser.add_argument(
        "--windows",
        nargs="+",
        choices=("fixed", "scaled"),
        default=["fixed"],
        help="Swin rules to compare: keep the window, or scale it with the image",
    )
    parser.add_argument(
        "--crop-mode", choices=("center", "squash", "border"), help="default: each model's own crop, or none for NaFlex"
    )
    parser.add_argument("--limit", type=positive, help="use only this many images, evenly spread")
    add_hardware(parser)
    parser.add_argument("--out", type=Path, default=Path("sweep"), help="folder for the results (default: %(default)s)")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.dataset import open_to_score
    from timm_rope_vit.data.readers.options import Log, SourceOptions
    from timm_rope_vit.inference.overlay import new_figure
    from timm_rope_vit.inference.running import Hardware
    from timm_rope_vit.system.outputs import Outputs
    from timm_rope_vit.tasks.sweep import draw, markdown_table, sweep, write_sheet

    hardware, figure = Hardware.of(args.device, args.precision, args.batch_size), new_figure(9, 4.5)
    _, dataset = open_to_score(args.data, SourceOptions(), Log())
    outputs = Outputs("a sweep", args.overwrite, (row.file for row in dataset.rows))
    table, sheet, plot = (outputs.file(args.out / f"sweep.{suffix}") for suffix in ("md", "csv", "png"))
    unfinished = Outputs("a sweep", overwrite=True).file(args.out / "sweep.unfinished.csv")
    models, sizes, coords, windows = (
        list(dict.fromkeys(a)) for a in (args.models, args.sizes, args.coords, args.windows)
    )
    options = {"coords": coords, "windows": windows, "limit": args.limit, "crop_mode": args.crop_mode}

    results = []
    try:
        for result in sweep(models, dataset, sizes, hardware, **options):
            results.append(result)
            with outputs.writing(unfinished) as draft:  # whatever stops the sweep, even a kill, these rows are kept
                write_sheet(results, draft)
    except BaseException:
        if unfinished.exists() and results:
            print(f"The sweep stopped early; what it finished is in {unfinished}.")
        raise
    finally:
        if results:
            print(markdown_table(results))
    draw(results, figure)
    with outputs.writing(table, sheet, plot) as draft:
        draft.write_text(markdown_table(results), encoding="utf-8")
        write_sheet(results, draft.with_name(sheet.name))
        figure.savefig(draft.with_name(plot.name), dpi=120)
    unfinished.unlink()
    print(f"Wrote {table}, {sheet} and {plot}.")
    return 0
