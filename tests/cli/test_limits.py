"""Requests that would exhaust the memory are refused before they try: one process makes them all, under a cap."""

import json
import sys

import pytest
from PIL import Image
from support import photos, python, small

import timm_rope_vit

CAPPED = """
import contextlib, io, json, resource, timm, timm_rope_vit, torch
from timm_rope_vit.cli import main

torch.set_num_threads(1)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, resource.getrlimit(resource.RLIMIT_AS)[1]))

def outcome(action, *arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        try:
            action(*arguments, **options)
        except (SystemExit, ValueError) as error:
            print(error)
    return text.getvalue()

sweep = ["sweep", "model", "--data", "photos", "--overwrite", "--sizes"]
print(json.dumps({
    "predict": outcome(main, ["predict", "model", "photos/red/0.png", "photos/red/thin.png", "photos/red/1.png"]),
    "attention": outcome(main, ["attention", "model", "photos/red/thin.png"]),
    "sweep": outcome(main, [*sweep, "16"]),
    "enlarged": outcome(main, ["sweep", "model", "--data", "strips", "--out", "strip sweep", "--sizes", "4096"]),
    "sizes": outcome(main, [*sweep, "16", "50000"]),
    "window": outcome(timm.create_model, "swin_relbias_tiny", window_size=10000),
}))
"""


@pytest.mark.ci
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is set from Linux's count of mapped memory")
def test_each_limit_is_a_refusal_that_keeps_the_work_done(tmp_path):
    model = small("vit_rope_axial_tiny", num_classes=3, img_size=224, patch_size=56)
    timm_rope_vit.export(model, tmp_path / "model", labels=["blue", "green", "red"])
    Image.new("L", (50_000, 1)).save(photos(tmp_path / "photos", "plain") / "red/thin.png")
    (tmp_path / "strips/red").mkdir(parents=True)
    Image.new("L", (900, 1)).save(tmp_path / "strips/red/0.png")

    said = json.loads(python(CAPPED, cwd=tmp_path))
    assert all("1,000 times the other" in said[command] for command in ("predict", "attention", "sweep")), said
    assert said["predict"].count("%") == 2 * 3
    assert "too long and thin" in said["enlarged"]
    assert "more pixels than 4096x4096" in said["sizes"]
    assert ",16,16,18," in (tmp_path / "sweep/sweep.csv").read_text()
    assert "window_size" in said["window"]
