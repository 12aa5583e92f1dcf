"""The package as a user gets it: in a clean environment, outside the checkout."""

import json
import sys

import pytest
from support import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_clean_install_works(kind, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/timm-rope-vit"
    requirement = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run("git", "clone", ROOT, tmp_path / "clone")  # building writes into the source tree
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
        (requirement,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-compile", requirement)

    code = "import timm, timm_rope_vit, torch; model = timm.create_model('vit_rope_axial_tiny')\n"
    code += "print(list(model(torch.ones(1, 3, 40, 70)).shape))"
    assert json.loads(run(python, "-c", code, cwd=tmp_path)) == [1, 1000]
    assert "swin_relbias_large" in run(command, "list", cwd=tmp_path)
    config = run(command, "config", "finetune_vit", cwd=tmp_path).strip()
    assert config.startswith(str(tmp_path / "env"))
    assert (tmp_path / config).read_text() == (ROOT / "configs/finetune_vit.yaml").read_text()
    assert list((tmp_path / "env").glob("lib/*/site-packages/timm_rope_vit/py.typed"))
