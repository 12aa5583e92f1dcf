"""The benchmark's counts, which need no clock and no GPU, stay within the bounds that the manual states."""

import pytest
from benchmark.counts import count


def ratios(name, baseline, train):
    ours, theirs = count(name, train), count(baseline, train)
    return ours.operations.total() / theirs.operations.total(), ours.bytes.total() / theirs.bytes.total()


@pytest.mark.ci
@pytest.mark.parametrize("train", [False, True])
def test_what_a_gpu_would_launch_and_move(train):
    operations, moved = ratios("vit_rope_mixed_small", "deit3_small_patch16_224", train)
    assert 1 < operations <= 1.5
    assert 1 < moved <= 1.25
    assert max(ratios("swin_rope_mixed_tiny", "swin_tiny_patch4_window7_224", train)) < 1


def test_no_gather_into_windows_is_undone_by_atomic_adds():
    operations = count("swin_rope_mixed_tiny", train=True).operations
    assert operations["index_select"] > 0
    assert not [name for name in operations if name.startswith(("index_add", "index_put", "scatter_add"))]
