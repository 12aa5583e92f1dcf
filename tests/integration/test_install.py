"""The package as a user gets it: in a clean environment, outside the checkout."""

import json
import shutil
import sys
from importlib.metadata import PathDistribution, distribution
from zipfile import Path as ZipPath

import pytest
from packaging.requirements import Requirement
from support import ROOT, run


def required_by(package, extras=(), seen=None):
    """The installed distributions that `package` needs, directly or not."""
    seen = set() if seen is None else seen
    for needed in map(Requirement, package.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (key := (needed.name, frozenset(needed.extras))) not in seen:
            seen.add(key)
            yield (found := distribution(needed.name))
            yield from required_by(found, needed.extras, seen)


def new_environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile"]


def assert_works(env):
    code = "import timm, timm_rope_vit, torch; model = timm.create_model('vit_rope_axial_tiny')\n"
    code += "print(list(model(torch.ones(1, 3, 40, 70)).shape))"
    assert json.loads(run(env / "bin/python", "-c", code, cwd=env)) == [1, 1000]
    assert "ms_hf_in1k" in run(env / "bin/timm-rope-vit", "list", "swin_relbias_tiny", cwd=env)
    config = run(env / "bin/timm-rope-vit", "config", "finetune_vit", cwd=env).strip()
    assert config.startswith(str(env))
    assert (env / config).read_text() == (ROOT / "configs/finetune_vit.yaml").read_text()
    (installed,) = env.glob("lib/*/site-packages/timm_rope_vit")
    sources = [file for file in (ROOT / "timm_rope_vit").rglob("*") if file.suffix in (".py", ".typed")]
    assert all((installed / file.relative_to(ROOT / "timm_rope_vit")).is_file() for file in sources)


@pytest.mark.ci
def test_the_wheel_works_with_only_what_it_declares(tmp_path):
    """Its dependencies are linked in from this environment, so PyTorch is neither downloaded nor copied."""
    source = tmp_path / "source"  # building writes into the source tree
    for folder in ("timm_rope_vit", "configs"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")

    install = new_environment(env := tmp_path / "env")
    (site_packages,) = env.glob("lib/*/site-packages")
    (metadata,) = (entry for entry in ZipPath(wheel).iterdir() if entry.name.endswith(".dist-info"))
    for package in required_by(PathDistribution(metadata)):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / name).is_symlink():
                (site_packages / name).symlink_to(package.locate_file(name))
    assert not (site_packages / "transformers").exists()
    run(*install, "--no-index", wheel)
    assert_works(env)


@pytest.mark.slow
def test_an_install_from_git_works(tmp_path):
    run(*new_environment(tmp_path / "env"), f"git+{ROOT.as_uri()}")
    assert_works(tmp_path / "env")
