"""The Python in the README and the manual runs, and their links lead somewhere."""

import re
from contextlib import nullcontext

import pytest
from PIL import Image
from support import ROOT, image_folder, save_run, small

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page,
            id=page.name,
            marks=[pytest.mark.ci] * (page.stem in ("README", "convert", "integrations", "large-images")),
        )
        for page in PAGES
        if "```python" in page.read_text() and page.stem != "sam"  # which test_sam_recipe.py runs
    ],
)
def test_snippets_run(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    name, data = "vit_rope_mixed_tiny", image_folder(tmp_path / "data", "abcde")
    assert cli("export", save_run(tmp_path / "run.pth.tar", small(name), name, data), "my-model")[0] == 0
    Image.new("RGB", (40, 30)).save("photo.jpg")
    with pytest.warns(UserWarning, match="one pixel apart") if page.stem == "large-images" else nullcontext():
        exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {"__name__": "snippets"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor
