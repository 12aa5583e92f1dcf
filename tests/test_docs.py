"""The Python in the README and the manual runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import torch
from PIL import Image
from support import ROOT, among, image_folder, save_run, small
from torch.testing import assert_close

README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = {page.name: page for page in (README, *MANUAL)}
CHECKED_FURTHER = {"README.md", "large-images.md", "sam.md"}  # below, and in test_sam_recipe.py
RUNNABLE = [name for name, page in PAGES.items() if "```python" in page.read_text() and name not in CHECKED_FURTHER]
COSTLY = {"convert.md", "deploy.md", "integrations.md", "sizes.md"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_snippets(page):
    """Run a page's Python from top to bottom, and return the names that it defines."""
    snippets = re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)
    exec("\n".join(snippets), names := {"__name__": "snippets"})
    return names


@pytest.mark.parametrize("page", among(RUNNABLE, quick=set(RUNNABLE) - COSTLY, ci=COSTLY))
def test_snippets_run(page, tmp_path, cli):
    name, data = "vit_rope_mixed_tiny", image_folder(tmp_path / "data", "abcde")
    assert cli("export", save_run(tmp_path / "run.pth.tar", small(name), name, data), "my-model")[0] == 0
    Image.new("RGB", (40, 30)).save("photo.jpg")
    run_snippets(page)


@pytest.mark.ci
def test_the_readmes_model_takes_any_size():
    assert run_snippets("README.md")["logits"].shape == (2, 10)


@pytest.mark.ci
def test_the_segmenters_reload_and_the_detectors_vit_ignores_the_padding(monkeypatch):
    from_pretrained = smp.from_pretrained

    def without_the_folder(*args, **kwargs):
        Path("swin").rename("gone")
        return from_pretrained(*args, **kwargs)

    monkeypatch.setattr(smp, "from_pretrained", without_the_folder)
    page, x = run_snippets("large-images.md"), torch.randn(1, 3, 64, 96)
    assert_close(page["loaded_unet"](x), page["swin_unet"].eval()(x), rtol=0, atol=1e-4)
    assert_close(page["loaded_upernet"](x).logits, page["upernet"].eval()(x).logits, rtol=0, atol=1e-4)
    weights = (
        encoder.model.blocks[0].mlp.fc1.weight for encoder in (page["unet"].encoder.model, page["backbone"]._backbone)
    )
    assert 0 < torch.dist(*weights, p=float("inf")) < 1e-4  # pretrained, and one step on
    detector, images, seen = page["detector"], page["images"], []
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters())

    body = detector.eval().backbone.body
    with torch.no_grad():
        with body.register_forward_hook(lambda module, args, maps: seen.extend(maps)):
            detector.backbone(detector.transform(images)[0].tensors)
        for index, image in enumerate(images):
            for batched, (alone,) in zip(seen, body(detector.transform.normalize(image)[None]), strict=True):
                assert_close(batched[index, :, : alone.shape[1], : alone.shape[2]], alone, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor


def test_the_changelog_begins_with_this_version():
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/(.*?)\)", README.read_text().partition("## Manual")[2])
    assert sorted(listed) == [page.name for page in MANUAL]
