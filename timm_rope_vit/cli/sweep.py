"""Measure accuracy over image sizes and aspect ratios; write a table, a CSV file and a plot."""

import argparse
from pathlib import Path

from .arguments import MODEL_HELP, add_device, positive, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="model", help=MODEL_HELP)
    parser.add_argument("--data", type=Path, required=True, help="a folder with one subfolder of images per class")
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
    parser.add_argument("--batch-size", type=positive, default=32)
    add_device(parser)
    parser.add_argument("--out", type=Path, default=Path("sweep"), help="folder for the results (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.evaluation import report
    from timm_rope_vit.evaluation.sweep import sweep
    from timm_rope_vit.inference.figures import new_figure
    from timm_rope_vit.system.staging import recover, staged

    files = [args.out / f"sweep.{suffix}" for suffix in ("md", "csv", "png")]
    unfinished = args.out / "sweep.unfinished.csv"
    recover(files[0])
    recover(unfinished)
    if not args.overwrite and any(file.exists() for file in files):
        raise FileExistsError(f"{args.out} already holds a sweep. Pass another --out, or --overwrite.")
    if files[2].is_file() and not files[1].exists() and files[2].resolve().is_relative_to(args.data.resolve()):
        raise FileExistsError(f"{files[2]} is an input of this command, and would be replaced. Choose another --out.")
    figure = new_figure(9, 4.5)
    args.out.mkdir(parents=True, exist_ok=True)
    models, sizes, coords, windows = (
        list(dict.fromkeys(a)) for a in (args.models, args.sizes, args.coords, args.windows)
    )
    options = {name: getattr(args, name) for name in ("limit", "crop_mode", "batch_size", "device")}

    results = []
    try:
        for result in sweep(models, args.data, sizes, coords=coords, windows=windows, **options):
            results.append(result)
            with staged(unfinished) as draft:  # whatever stops the sweep, even a kill, these rows are kept
                report.write_csv(results, draft)
    except BaseException:
        if unfinished.exists() and results:
            print(f"The sweep stopped early; what it finished is in {unfinished}.")
        raise
    finally:
        if results:
            print(report.markdown_table(results))
    report.write_report(results, figure, *files)
    unfinished.unlink()
    print(f"Wrote {files[0]}, {files[1]} and {files[2]}.")
    return 0
