"""The benchmark's counts, which need no clock and no GPU, stay within the bounds that the manual states."""

from dataclasses import replace

import pytest
from cases import LARGE
from counts import count
from support import ROOT
from workloads import Workload


def ratios(*workloads, train):
    workloads = (Workload(workload, batch=128) if isinstance(workload, str) else workload for workload in workloads)
    ours, theirs = (count(replace(workload, train=train)) for workload in workloads)
    return ours.operations.total() / theirs.operations.total(), ours.bytes.total() / theirs.bytes.total()


@pytest.mark.ci
@pytest.mark.parametrize("train", [False, True])
def test_what_a_gpu_would_launch_and_move(train):
    operations, moved = ratios("vit_rope_mixed_small", "deit3_small_patch16_224", train=train)
    assert 1 < operations <= 1.5
    assert 1 < moved <= 1.25
    assert max(ratios("swin_rope_mixed_tiny", "swin_tiny_patch4_window7_224", train=train)) < 1


def manuals_counts_on_large_images():
    """Our rows of that table, each as the operations and GB of inference, and then of training."""
    table = (ROOT / "docs/performance.md").read_text().partition("GB moved on large images")[2].partition("\n\n")[0]
    rows = [line.strip("|").split("|") for line in table.splitlines() if line.startswith(("| ours", "| the same"))]
    return [[tuple(float(n.replace(",", "")) for n in cell.split(", ")) for cell in row[1:]] for row in rows]


@pytest.mark.ci
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("row", range(len(LARGE)))
def test_large_images_launch_and_move_what_the_manual_says(row, train):
    counted = count(replace(LARGE[row][1], train=train))
    stated = manuals_counts_on_large_images()[row][train]
    assert (counted.operations.total(), counted.bytes.total() / 1e9) == pytest.approx(stated, rel=0.03)


def test_no_gather_into_windows_is_undone_by_atomic_adds():
    operations = count(Workload("swin_rope_mixed_tiny", train=True)).operations
    assert operations["index_select"] > 0
    assert not [name for name in operations if name.startswith(("index_add", "index_put", "scatter_add"))]
