"""Time and memory against image size, as a table and a plot."""

from pathlib import Path

from cases import GROWTH_MODELS, GROWTH_SIZES, TIMM_BIAS, TIMM_BIAS_MAX_SIZE
from measure import peak_memory
from workloads import Workload

from timm_rope_vit.inference.overlay import new_figure

Curves = dict[str, dict[int, tuple[float, float]]]  # model -> size -> (megabytes, seconds)


def measure_growth(device: str) -> Curves:
    """Inference at batch 1 for each model, then a training step of our bias at both ends of the range."""
    curves: Curves = {}
    for model in GROWTH_MODELS:
        sizes = [size for size in GROWTH_SIZES if model != TIMM_BIAS or size <= TIMM_BIAS_MAX_SIZE]
        curves[model] = {size: peak_memory(Workload(model, size, 1), device) for size in sizes}
    curves["vit_relbias_small, training"] = {
        size: peak_memory(Workload("vit_relbias_small", size, 1, train=True), device)
        for size in (GROWTH_SIZES[0], GROWTH_SIZES[-1])
    }
    return curves


def growth_table(curves: Curves) -> str:
    rows = [["Batch 1", *(f"{size} px" for size in GROWTH_SIZES)], ["---"] * (1 + len(GROWTH_SIZES))]
    for model, points in curves.items():
        cells = ("{:,.0f} MB, {:.3g} s".format(*points[size]) if size in points else "" for size in GROWTH_SIZES)
        rows.append([model, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot_growth(curves: Curves, file: Path) -> None:
    figure = new_figure(10, 3.8)
    panels = figure.subplots(1, 2)
    for index, (panel, label) in enumerate(zip(panels, ("Peak memory (MB)", "Inference time (s)"), strict=True)):
        for model in GROWTH_MODELS:
            points, is_timms = curves[model], "patch16" in model
            values = [point[index] for point in points.values()]
            panel.plot(list(points), values, "o--" if is_timms else "o-", label="timm's " * is_timms + model)
        panel.set(xlabel="Image size (px)", ylabel=label, xticks=GROWTH_SIZES, ylim=(0, None))
        panel.grid(alpha=0.3)
    panels[1].legend(fontsize="small")
    figure.savefig(file, dpi=100)
