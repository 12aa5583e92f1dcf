"""The package as a user gets it: in a clean environment, outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import PathDistribution
from zipfile import Path as ZipPath

import pytest
from environments import link, new_environment, required_by
from support import ROOT, photos, run, small

from timm_rope_vit import export


def assert_works(env):
    code = "import timm, timm_rope_vit, torch; model = timm.create_model('vit_rope_axial_tiny')\n"
    code += "print(list(model(torch.ones(1, 3, 40, 70)).shape))"
    assert json.loads(run(env / "bin/python", "-c", code, cwd=env)) == [1, 1000]
    assert "ms_hf_in1k" in run(env / "bin/timm-rope-vit", "list", "swin_relbias_tiny", cwd=env)
    config = run(env / "bin/timm-rope-vit", "config", "finetune_vit", cwd=env).strip()
    assert config.startswith(str(env))
    assert (env / config).read_text() == (ROOT / "configs/finetune_vit.yaml").read_text()
    (installed,) = env.glob("lib/*/site-packages/timm_rope_vit")
    sources = [
        file
        for file in (ROOT / "timm_rope_vit").rglob("*")
        if file.suffix in (".py", ".typed", ".html", ".safetensors")
    ]
    assert all((installed / file.relative_to(ROOT / "timm_rope_vit")).is_file() for file in sources)


@pytest.mark.ci
def test_a_card_leads_from_the_sdist_to_a_label_with_only_what_is_declared(tmp_path, cli, monkeypatch, few_patches):
    source = tmp_path / "source"  # building writes into the source tree
    for folder in ("timm_rope_vit", "configs"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # an sdist, and the wheel from that
    (wheel,) = tmp_path.glob("*.whl")

    install = new_environment(env := tmp_path / "env")
    (metadata,) = (entry for entry in ZipPath(wheel).iterdir() if entry.name.endswith(".dist-info"))
    site_packages = link(env, required_by(PathDistribution(metadata)))
    assert not (site_packages / "transformers").exists()

    monkeypatch.chdir(tmp_path)
    export(small("vit_relbias_tiny"), "base")
    cli("prepare", photos(tmp_path / "photos", "plain"), "data")
    cli("fit", "data", "model", "--model", "base")
    command, *code = re.findall(r"```(?:sh|python)\n(.*?)```", (tmp_path / "model/README.md").read_text(), re.DOTALL)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), "unpacked")
    next(tmp_path.glob("unpacked/*")).rename("timm-rope-vit")
    run(*install, *command.removeprefix("pip install ").split())
    assert_works(env)
    shutil.copy("photos/red/0.png", "photo.jpg")
    assert run(env / "bin/python", "-c", "\n".join(code)) == "red\n"
    refusal = subprocess.run([env / "bin/timm-rope-vit", "prepare", "photos", "more"], capture_output=True, text=True)
    assert (refusal.returncode, 'Run `pip install ".[tools]"`' in refusal.stderr) == (1, True), refusal.stderr
    run(env / "bin/timm-rope-vit", "convert", "model", "copy")


@pytest.mark.slow
def test_an_install_from_git_works(tmp_path):
    run(*new_environment(tmp_path / "env"), f"git+{ROOT.as_uri()}")
    assert_works(tmp_path / "env")
