import os
import re
import subprocess
import sys

import pytest
from support import ROOT, python


@pytest.mark.slow
def test_the_demo_names_the_photo_and_reads_held_out_digits(tmp_path):
    result = subprocess.run([sys.executable, ROOT / "scripts/demo.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"x \d+ px: (.*) \(", result.stdout) == ["palace"] * 3
    accuracy = {int(size): float(score) for size, score in re.findall(r"(\d+) px: ([\d.]+)%", result.stdout)}
    assert list(accuracy) == [16, 24, 32]
    assert accuracy[16] >= 93
    assert "%|" not in result.stderr  # no progress bar, since this is no terminal


@pytest.mark.ci
def test_without_a_network_the_first_step_says_so_in_a_line(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    _, line = python("import demo; demo.name_a_photo()", cwd=ROOT / "scripts", env=offline).splitlines()
    assert "Skipped" in line and "cannot be reached" in line
