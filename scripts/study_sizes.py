"""Train variants of configs/fashion_any_size.yaml with timm's train.py, and tabulate accuracy by image size.

Every variant has the same backbone, augmentation and number of steps. Finished runs are reused,
and the table covers every run in the output folder.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import yaml
from tqdm import tqdm

from timm_rope_vit.conversion.sources import load_model
from timm_rope_vit.inference.report import new_figure
from timm_rope_vit.inference.sweep import hits, labelled_files
from timm_rope_vit.runs.export_run import export_run

HERE = Path(__file__).parent
SIZES = (20, 28, 40, 56, 112)
ABSOLUTE, ALIBI = {"rope": "none", "abs_pos": True}, {"rel_bias": "alibi"}
ONE_SIZE, THREE_SIZES = [28], [20, 28, 40]
VARIANTS = {  # name: (encoding, model arguments, training sizes)
    "absolute": ("absolute embedding", ABSOLUTE, ONE_SIZE),
    "table": ("bias table", {"rope": "none", "rel_bias": "table"}, ONE_SIZE),
    "alibi": ("distance bias", ALIBI | {"rope": "none"}, ONE_SIZE),
    "axial": ("axial RoPE", {}, ONE_SIZE),
    "axial+alibi": ("axial RoPE + distance bias", ALIBI, ONE_SIZE),
    "absolute-20-40": ("absolute embedding", ABSOLUTE, THREE_SIZES),
    "axial-20-40": ("axial RoPE", {}, THREE_SIZES),
    "axial+alibi-20-40": ("axial RoPE + distance bias", ALIBI, THREE_SIZES),
}


def train(variant: str, seed: int, timm_checkout: Path, data: Path, out: Path) -> Path:
    _, model_args, sizes = VARIANTS[variant]
    name = f"{variant}.{seed}"
    config = yaml.safe_load((HERE.parent / "configs/fashion_any_size.yaml").read_text())
    config["model_kwargs"] |= model_args
    config |= {"train_img_sizes": sizes, "train_batch_sizes": [config["batch_size"]] * len(sizes), "seed": seed}
    config |= {"data_dir": str(data), "val_split": "", "output": str(out / "runs"), "experiment": name}
    (out / f"{name}.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("timm-rope-vit"), "run", timm_checkout / "train.py"]
    subprocess.run([*command, "-c", out / f"{name}.yaml"], check=True)
    export_run(out / "runs" / name, out / name, overwrite=True)
    return out / name


def evaluate(variant: str, folder: Path, data: Path, limit: int) -> dict[str, list[float]]:
    encoding, _, sizes = VARIANTS[variant]
    row = f"{encoding}, trained at {'/'.join(map(str, sizes))} px"
    models = {row: load_model(str(folder))}
    if variant == "axial":  # at one training size the two rules train alike
        models[f"{row}, index coordinates"] = load_model(str(folder), rope_coords="index")
    samples = labelled_files(data / "validation", models[row], limit)
    with tqdm(total=len(models) * len(SIZES) * len(samples), disable=None) as progress:
        return {
            label: [100 * statistics.fmean(hits(model, samples, (size, size), 16, None, progress)) for size in SIZES]
            for label, model in models.items()
        }


def collect(out: Path) -> dict[str, list[list[float]]]:
    """Label -> seed -> accuracy at each size."""
    seeds: dict[str, list[list[float]]] = {}
    for variant in VARIANTS:
        for file in sorted(out.glob(f"{variant}.*.json")):
            for label, scores in json.loads(file.read_text()).items():
                seeds.setdefault(label, []).append(scores)
    return seeds


def plot(seeds: dict[str, list[list[float]]], file: Path) -> None:
    figure = new_figure(9, 4)
    axes = figure.subplots()
    for label, runs in seeds.items():
        means = [statistics.mean(scores) for scores in zip(*runs, strict=True)]
        axes.plot(SIZES, means, "o-" if "/" in label else "o--", label=label)  # dashed if trained at one size
    axes.set(xlabel="Image size (px)", ylabel="Top-1 accuracy (%)", xscale="log")
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(file, dpi=100)


def table(seeds: dict[str, list[list[float]]]) -> str:
    def cell(scores: tuple[float, ...]) -> str:
        return f"{statistics.mean(scores):.1f}" + (f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else "")

    rows = [["Variant", "Seeds", *map(str, SIZES)], ["---"] * (2 + len(SIZES))]
    rows += [[label, str(len(runs)), *map(cell, zip(*runs, strict=True))] for label, runs in seeds.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timm_checkout", type=Path)
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--data", type=Path, default=Path("data/fashion"))
    parser.add_argument("--limit", type=int, default=1000, help="test images")
    parser.add_argument("--out", type=Path, default=Path("output/study"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for seed in args.seeds:
        for variant in args.variants:
            result = args.out / f"{variant}.{seed}.json"
            if not result.exists():
                folder = train(variant, seed, args.timm_checkout, args.data, args.out)
                result.write_text(json.dumps(evaluate(variant, folder, args.data, args.limit)))
    seeds = collect(args.out)
    print(table(seeds))
    plot(seeds, args.out / "sizes.png")


if __name__ == "__main__":
    main()
