"""The benchmark, the studies and the scripts use private modules, which may move."""

import runpy

import pytest
from support import ROOT, python

SCRIPTS = [ROOT / "benchmark/__main__.py", *sorted(ROOT.glob("studies/*.py")), *sorted(ROOT.glob("scripts/*.py"))]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_imports_what_it_needs(script):
    assert runpy.run_path(str(script))["__doc__"]


@pytest.mark.ci
def test_a_gpus_first_piece_needs_none_of_the_tools():
    tools = "chardet imagecodecs imagehash matplotlib onnx onnxscript oslex pytest scipy sklearn tifffile".split()
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({tools})); runpy.run_path('__main__.py')\n"
    code += "runpy.run_path('headline.py', run_name='__main__')"
    assert (
        python(code, "--device", "cpu", "--parity-only", cwd=ROOT / "benchmark").count("differs from the formula") == 3
    )
