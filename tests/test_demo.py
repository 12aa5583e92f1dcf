import os
import re
import sys

from support import ROOT, run


def test_the_reloaded_model_reads_held_out_digits(tmp_path):
    printed = run(sys.executable, ROOT / "scripts/demo.py", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    accuracy = {int(size): float(score) for size, score in re.findall(r"(\d+) px: ([\d.]+)%", printed)}
    assert list(accuracy) == [16, 24, 32]
    assert accuracy[16] >= 93
