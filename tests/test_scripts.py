"""The benchmark, the studies and the scripts use private modules, which may move."""

import runpy

import pytest
from support import ROOT

SCRIPTS = [ROOT / "benchmark/__main__.py", *sorted(ROOT.glob("studies/*.py")), *sorted(ROOT.glob("scripts/*.py"))]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_imports_what_it_needs(script):
    assert runpy.run_path(str(script))["__doc__"]
