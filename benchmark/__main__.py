"""Our models beside timm's: time as medians of paired ratios, and peak memory. Prints Markdown."""

import argparse
import os
import re
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import timm
import torch
from cases import COUNTED, Case, cpu_cases, cuda_cases, describe_size
from counts import counts_table
from growth import growth_table, measure_growth, plot_growth
from measure import interleaved, matmul_gflops, peak_memory
from workloads import ONNX_FOLDER, Workload

from timm_rope_vit import set_attention_backend
from timm_rope_vit.system.devices import cpu_has_bf16

CUDA_START_LIMIT = 360  # seconds after which no case starts, so that each piece of gpu.sh ends in time


def label(workload: Workload) -> str:
    kernels = [name for name in (workload.backend, workload.rotation) if name not in ("auto", "torch")]
    kernels += ["onnxruntime"] * workload.onnx
    arguments = [f"{name}={value}" for name, value in workload.arguments.items()]
    return ", ".join([" + ".join([workload.model, *kernels]), describe_size(workload), *arguments])


def report(case: Case, device: str, budget: float) -> str:
    if case.quantity == "memory":
        baseline, *others = (peak_memory(workload, device)[0] for workload in (case.baseline, *case.others))
        summary, cells = f"{baseline:,.0f} MB", [f"{other / baseline:.2f}" for other in others]
    else:
        baseline, *others = interleaved((case.baseline, *case.others), device, budget)
        summary, cells = f"{1000 * statistics.median(baseline):,.1f} ms, {len(baseline)} rounds", []
        for times in others:
            ratios = [own / theirs for own, theirs in zip(times, baseline, strict=True)]
            low, median, high = statistics.quantiles(ratios, method="inclusive")
            cells.append(f"{median:.3f} ({low:.3f} to {high:.3f})")
    lines = [f"  - {label(workload)}: {cell}" for workload, cell in zip(case.others, cells, strict=True)]
    return "\n".join([f"- {case.title} ({summary})", *lines])


def usable_backends() -> list[str]:
    with suppress(RuntimeError):
        set_attention_backend("xformers")
        return ["math", "xformers"]
    return ["math"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", help='a regular expression on the titles, "growth" and "counts"')
    parser.add_argument("--seconds", type=float, help="time to spend on each case (default: 20 on CPU, 4 on CUDA)")
    parser.add_argument("--plot", type=Path, help="draw the size sweep here")
    args = parser.parse_args()
    on_gpu, start = args.device == "cuda", time.perf_counter()
    torch._dynamo.config.recompile_limit = 64

    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    ceilings = [f"{matmul_gflops(args.device, dtype):,.0f}" for dtype in (torch.float32, torch.bfloat16)]
    print(f"{hardware}, torch {torch.__version__}, timm {timm.__version__}.")
    print("Matrix multiply: {} GFLOP/s in float32, {} in bf16. Ratios show their quartiles.\n".format(*ceilings))
    has_bf16 = on_gpu or cpu_has_bf16()
    if not has_bf16:
        print("This CPU has no native bf16, so those cases are left out.\n")
    if re.search(args.only, "counts") and not on_gpu:
        print(counts_table(COUNTED), end="\n\n", flush=True)
    if re.search(args.only, "growth"):
        curves = measure_growth(args.device)
        print(growth_table(curves), end="\n\n", flush=True)
        if args.plot:
            plot_growth(curves, args.plot)
    for case in cuda_cases(usable_backends()) if on_gpu else cpu_cases(has_bf16):
        if not re.search(args.only, case.title):
            continue
        if on_gpu and time.perf_counter() - start > CUDA_START_LIMIT:
            print(f"- {case.title}: not measured, for lack of time. Select it with --only.", flush=True)
            continue
        try:
            print(report(case, args.device, args.seconds or (4 if on_gpu else 20)), flush=True)
        except RuntimeError as error:  # out of memory, or no kernel for this GPU: the other cases still count
            print(f"- {case.title}: not measured. {error}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault(ONNX_FOLDER, scratch)
        main()
