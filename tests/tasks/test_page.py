"""The report's page, in Chromium."""

import re
import shutil
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from painted import scene
from PIL import Image
from playwright.sync_api import sync_playwright

from timm_rope_vit.data.masks.values import UNPAINTED
from timm_rope_vit.data.rows import Row
from timm_rope_vit.tasks.classification.scoring import ClassifierEvaluation, Scored
from timm_rope_vit.tasks.segmentation import scoring

MARKUP = '<img src=x onerror="alert(1)"> & co'
SHARED = {"remarks": [], "seen_images": 0, "levels": None, "split": "test"}
PROBLEMS = """() => {
  const problems = document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : [];
  for (const cell of document.querySelectorAll("td, th, figcaption")) {
    if (cell.scrollWidth > cell.clientWidth + 1) problems.push("cut off: " + cell.textContent);
    if (parseFloat(getComputedStyle(cell).fontSize) < 12) problems.push("too small: " + cell.textContent);
  }
  for (const link of document.links) if (!document.querySelector(link.hash)) problems.push("no target: " + link.hash);
  for (const image of document.images) if (!image.naturalWidth) problems.push("a picture is missing");
  return problems;
}"""


def classifier(classes, mistakes, photo=None):
    """Each class has five right answers, and is taken for its next two in turn."""
    names = [MARKUP, *(f"a class whose first letters are shared {number}" for number in range(1, classes))]
    (photo or scene(0)[0]).save("photo.jpg")
    answers = [Scored(Row(f"{output}-{copy}"), output, output, 0.9) for output in range(classes) for copy in range(5)]
    for number in range(mistakes):
        target, file = number % classes, shutil.copy("photo.jpg", f"{number}.jpg")
        row, guess = Row(file, original=f"photos/day{number}/0001.jpg"), (target + 1 + number // classes % 2) % classes
        answers.append(Scored(row, target, guess, 0.6, False, np.arange(12, dtype=np.float32).reshape(3, 4)))
    return ClassifierEvaluation(**SHARED, names=names, answers=[own._replace(is_unfamiliar=False) for own in answers])


def segmenter():
    photo, painted = scene(0)
    photo.save("photo.png")
    guessed, painted[:5] = np.roll(painted, 3, axis=1), UNPAINTED
    confusion = scoring.confusion_of(painted, guessed, 3)
    image = scoring.ScoredImage(Row("photo.png"), scoring.totals_of(confusion))
    shown = {"worst": [scoring.Shown(image, painted, guessed)], "colours": ["#000000", "#c81e28", "#145afa"]}
    return scoring.SegmenterEvaluation(
        **SHARED, **shown, names=["a", MARKUP, "c"], each_image=[image], confusion=confusion
    )


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser):
    def open_page(result, width=1200, **options):
        Path("page.html").write_text(result.as_html(), "utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        page.goto(Path("page.html").absolute().as_uri())
        return page

    return open_page


@pytest.mark.ci
@pytest.mark.parametrize("width", [375, 1200])
@pytest.mark.parametrize("task", ["classifier", "segmenter"])
def test_everything_can_be_read_and_names_stay_text(show, task, width):
    page = show(classifier(100, 40) if task == "classifier" else segmenter(), width)
    assert page.evaluate(PROBLEMS) == []
    assert MARKUP in page.inner_text("table")
    assert page.locator("script, link, img:not([src^='data:'])").count() == 0


@pytest.mark.ci
def test_a_pair_leads_to_its_photos_and_every_mistake_has_its_own_path(show):
    page = show(classifier(20, 40))
    captions = [text.split()[0] for text in page.locator("figcaption").all_inner_texts()]
    assert sorted(captions) == sorted(f"photos/day{number}/0001.jpg" for number in range(40))
    assert page.locator("figure img").count() == 40
    ties = page.locator("table").first.locator("tr").nth(4).locator("a")
    assert [text[-2:] for text in ties.all_inner_texts()] == [" 4", " 5"]
    ties.last.click()
    assert page.locator(":target + .pictures").inner_text().split()[0] == "photos/day23/0001.jpg"
    assert not re.search(r"\b1 (photos|images|classes)", page.inner_text("body"))


@pytest.mark.ci
@pytest.mark.parametrize(("media", "is_dark"), [("screen", True), ("print", False)])
def test_dark_mode_is_dark_and_print_is_light_and_whole(show, media, is_dark):
    page = show(classifier(100, 3), color_scheme="dark")
    page.emulate_media(media=media)
    ink, paper = (
        np.mean(list(map(int, re.findall(r"\d+", page.evaluate(f"getComputedStyle(document.body).{name}")))))
        for name in ("color", "backgroundColor")
    )
    assert (paper < 50, abs(ink - paper) > 180) == (is_dark, True)
    assert page.pdf().count(b"/Type /Page\n") >= 4  # a box that scrolls would print as one


def test_the_wrong_pixels_are_marked_and_the_unscored_ones_dimmed():
    result = segmenter()
    (shown,) = result.worst
    marked = np.asarray(Image.open(urlopen(result.views(shown)[-1])))
    is_wrong = (shown.painted != shown.guessed) & (shown.painted != UNPAINTED)
    assert np.array_equal(marked[..., 0] != marked[..., 1], is_wrong)
    assert marked[:5].mean() < marked[-5:].mean() / 3


@pytest.mark.ci
def test_a_thousand_classes_take_less_than_10_mb():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8))
    page = classifier(1000, 3000, noise).as_html()
    assert (len(page.encode()) < 10e6, page.count("/0001.jpg"), "and names the rest" in page) == (True, 3000, True)
