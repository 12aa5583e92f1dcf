"""Interleaved timings, peak memory from a fresh process, and the machine's ceiling."""

import gc
import multiprocessing
import re
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from workloads import Step, Workload

MIN_ROUNDS = 3
MIN_SAMPLE_SECONDS = 0.02  # a shorter step is repeated, so that the clock and the launch do not count
WARM_UP_SECONDS = 10.0  # a longer step needs no warming up


def seconds(step: Step, device: str, repeats: int = 1) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def interleaved(workloads: Sequence[Workload], device: str, budget: float) -> list[list[float]]:
    """Seconds per step, one list per workload. Each round runs all of them, starting with the next in turn."""
    torch.compiler.reset()
    steps = [workload.build(device) for workload in workloads]
    times = [[seconds(step, device)] for step in steps]
    repeats = [1] * len(steps)
    if device == "cuda" or times[0][0] < WARM_UP_SECONDS:
        repeats = [1 + int(MIN_SAMPLE_SECONDS / seconds(step, device)) for step in steps]
        times = [[] for _ in steps]
    deadline = time.perf_counter() + budget
    while (done := len(times[0])) < MIN_ROUNDS or time.perf_counter() < deadline:
        for i in [(done + offset) % len(steps) for offset in range(len(steps))]:
            times[i].append(seconds(steps[i], device, repeats[i]))
    return times


def peak_memory(workload: Workload, device: str) -> tuple[float, float]:
    """Megabytes at the peak of building the model and running a step, and that step's seconds."""
    if device == "cuda":  # the allocator counts exactly, and a new process would cost more than the step
        return _peak_allocated(workload)
    if workload.onnx:
        workload.exported()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_resident, workload).result()


def _peak_allocated(workload: Workload) -> tuple[float, float]:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, step = torch.cuda.memory_allocated(), workload.build("cuda")
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e6, seconds(step, "cuda")


def _peak_resident(workload: Workload) -> tuple[float, float]:
    before = _resident("VmRSS")
    elapsed = seconds(workload.build("cpu"), "cpu")
    return (_resident("VmHWM") - before) / 1e6, elapsed


def _resident(field: str) -> int:
    """Bytes, from Linux. `ru_maxrss` would not do: a child inherits its parent's peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def matmul_gflops(device: str, dtype: torch.dtype) -> float:
    side = 8192 if device == "cuda" else 1024
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(seconds(lambda: a @ b.t(), device) for _ in range(10)) / 1e9
