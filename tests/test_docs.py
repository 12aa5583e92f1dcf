"""Every block of the README and the manual runs as it is written, and their links lead somewhere."""

import argparse
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import transformers
from painted import paint
from PIL import Image
from sklearn.datasets import load_sample_image
from support import COMMAND, ROOT, run, small
from torch.testing import assert_close

from timm_rope_vit import export
from timm_rope_vit.cli import main

README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = {page.name: page for page in (README, *MANUAL)}
ci, slow = pytest.mark.ci, pytest.mark.slow
PLAIN_PAGES = {"api.md": (), "architecture.md": (), "convert.md": ci, "integrations.md": ci, "deploy.md": slow}


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands_of(block):
    return block.replace("\\\n", "").splitlines()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _with_a_readers_files():
    for name, file in (("cat", "china.jpg"), ("dog", "flower.jpg")):
        photo = Image.fromarray(load_sample_image(file))
        Path("photos", name).mkdir(parents=True)
        for index in range(10):
            left, top = 100 + 70 * (index % 5), 100 + 110 * (index // 5)
            photo.crop((left, top, left + 120, top + 120)).save(f"photos/{name}/{index}.jpg")
    photo.save("photo.jpg")
    photo.resize((560, 112)).save("panorama.jpg")
    paint(Path(), range(6))
    paint(Path("later"), [7])
    Path("later/images").rename("new")
    export(small("vit_rope_mixed_tiny", num_classes=2, patch_size=16, img_size=64), "my-model", labels=["cat", "dog"])


@pytest.fixture
def follow(_with_a_readers_files, cli, env, monkeypatch):
    """Run a page's blocks from top to bottom. It gives the names that they define, and what the commands `printed`."""
    monkeypatch.setenv("PATH", str(COMMAND.parent), prepend=os.pathsep)

    def run_command(line):
        program, *words = run("bash", "-c", f"printf '%s\\0' {line}").split("\0")[:-1]  # as a shell expands them
        if program == "export":
            monkeypatch.setenv(*words[0].split("=", 1))
            return ""
        if program.startswith("scripts/"):  # one is running these tests, and test_demo.py has the other
            assert os.access(ROOT / program, os.X_OK)
            return ""
        if program == "git" or words[0] in ("run", "push"):
            return run(program, *words, env=env if words[0] == "push" else None)
        code, out, err = cli(*words)
        assert (program, code) == (COMMAND.name, 0), err
        return out

    def follow_page(page):
        names = {"__name__": "snippets", "printed": ""}
        for language, block in blocks_of(page):
            if language == "python":
                exec(block, names)
            elif language == "sh":
                names["printed"] += "".join(map(run_command, commands_of(block)))
            elif language == "csv":
                Path("names.csv").write_text(block)
        return names

    return follow_page


def test_every_page_with_code_is_followed():
    """test_sam_recipe.py runs sam.md, and distributed_worker.py the block that is marked `py`."""
    followed = {*re.findall(r'follow\("(.*?)"\)', Path(__file__).read_text()), *PLAIN_PAGES, "sam.md"}
    assert {page for page in PAGES if blocks_of(page)} == followed


@pytest.mark.parametrize("page", [pytest.param(page, marks=marks) for page, marks in PLAIN_PAGES.items()])
def test_a_page_runs(follow, page):
    follow(page)


def is_painted_as_by_hand(file):
    return np.equal(Image.open(file), Image.open("later/masks/7.png")).all(axis=2).mean() > 0.95


@pytest.fixture
def _with_timm_to_clone(timm_checkout, tmp_path, monkeypatch):
    shutil.copytree(timm_checkout, source := tmp_path / "upstream", ignore=shutil.ignore_patterns(".git"))
    identity = "-c user.name=test -c user.email=test@example.org"
    run("bash", "-ec", f"git init -q; git add train.py; git {identity} commit -qm scripts", cwd=source)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{source}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/huggingface/pytorch-image-models")


@ci
def test_the_readme_gives_a_fine_tune_features_a_classifier_and_a_segmenter(_with_timm_to_clone, follow):
    page = follow("README.md")
    tuned = timm.create_model("local-dir:pets-model", pretrained=True)
    assert (tuned.pretrained_cfg["label_names"], tuned.blocks[0].attn.rope.coords) == (["cat", "dog"], "rescaled")
    assert page["tokens"].shape == (1, 1 + 20 * 80, 384)
    assert re.search(r"photo.jpg\n.* dog", page["printed"])
    assert is_painted_as_by_hand("predicted/7.png")


def test_help_shows_the_readmes_routes(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    shown = re.findall(r"^  (timm-rope-vit .*)", capsys.readouterr().out, re.MULTILINE)
    assert shown == re.findall(r"^timm-rope-vit .*", README.read_text().partition("## From photos")[2], re.MULTILINE)


@slow
def test_the_guide_to_classes_ends_with_a_fine_tuned_model(_with_timm_to_clone, follow):
    assert follow("training.md")["printed"].count("Top-1 is 100.0") == 2


@slow
def test_the_guide_to_masks_ends_with_new_ones(follow):
    assert follow("segmenting.md")["logits"].shape == (1, 3, 100, 150)
    assert is_painted_as_by_hand("predicted/7.png")
    assert "fibre" in Path("predicted/areas.csv").read_text()


@ci
def test_the_guide_to_distilling_ends_with_features(follow):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14, "image_size": 56}
    source = "facebook/dinov2-with-registers-small"  # a small folder of this name takes seconds, not an hour
    transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**shape)).save_pretrained(source)
    transformers.BitImageProcessor(size={"shortest_edge": 56}, crop_size=56).save_pretrained(source)
    follow("distil.md")
    assert np.load("features.npz")["features_0"].shape == (8, 40, 16)


@ci
def test_the_page_of_sizes_measures_each(follow, cli):
    cli("prepare", "photos", "data")
    assert "| 160 | 224 | 448 | 224x448 |" in follow("sizes.md")["printed"]


@slow
def test_timms_scripts_run_as_their_page_says(follow, cli, timm_checkout, monkeypatch):
    monkeypatch.setenv("TIMM", str(timm_checkout))
    cli("prepare", "photos", "data")
    validated = json.loads(follow("scripts.md")["printed"].split("--result")[-1])
    assert f"{validated['top1']:.2f}" in Path("naflex-model/README.md").read_text()
    assert json.loads(Path("scratch-model/config.json").read_text())["architecture"] == "vit_rope_axial_small"


@pytest.mark.parametrize("command", re.findall(r"`python ([^`]+)`", "".join(map(Path.read_text, MANUAL))))
def test_a_studys_command_is_understood(command, monkeypatch):
    """The studies need data sets and hours, so each stops once it has read its arguments."""
    script, *arguments = shlex.split(command)
    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda parser: sys.exit(parse(parser, arguments) and 0))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / script), run_name="__main__")


@ci
def test_the_decoders_reload_and_the_detectors_vit_ignores_the_padding(follow, monkeypatch):
    from_pretrained = smp.from_pretrained

    def without_the_folder(*args, **kwargs):
        Path("swin").rename("gone")
        return from_pretrained(*args, **kwargs)

    monkeypatch.setattr(smp, "from_pretrained", without_the_folder)
    page, x = follow("large-images.md"), torch.randn(1, 3, 64, 96)
    assert np.load("features.npz")["features_0"].shape == (8, 40, 384)
    assert page["unet"].eval()(x).shape == (1, 11, 64, 96)
    assert_close(page["loaded_unet"](x), page["swin_unet"].eval()(x), rtol=0, atol=1e-4)
    assert_close(page["loaded_upernet"](x).logits, page["upernet"].eval()(x).logits, rtol=0, atol=1e-4)
    encoders = page["unet"].encoder.model, page["loaded_upernet"].backbone._backbone
    assert_close(*(encoder.model.blocks.state_dict() for encoder in encoders))  # both are pretrained

    detector, images, targets, seen = page["detector"], [torch.rand(3, 96, 150), torch.rand(3, 120, 96)], [], []
    for image in images:
        mask = torch.zeros_like(image[:1], dtype=torch.uint8)
        mask[:, 20:70, 30:90] = 1
        targets.append({"boxes": torch.tensor([[30.0, 20, 90, 70]]), "labels": torch.tensor([1]), "masks": mask})
    sum(detector(images, targets).values()).backward()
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


@pytest.mark.parametrize("name", PAGES)
def test_a_link_to_a_whole_page_gives_its_title(name):
    for text, target in re.findall(r"\[([^]]*)\]\((?:docs/)?([\w-]+\.md)\)", PAGES[name].read_text()):
        assert target not in PAGES or PAGES[target].read_text().startswith(f"# {text}\n"), text


def test_the_changelog_begins_with_this_version():
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/(.*?)\)", README.read_text().partition("## Manual")[2])
    assert sorted(listed) == [page.name for page in MANUAL]
