import csv
import shutil

import pytest
import timm
import torch
from PIL import Image
from support import contents, fit_run, photos, small
from timm.data import ImageNetInfo

import timm_rope_vit
from timm_rope_vit.data.labels import match_classes
from timm_rope_vit.tasks import sweep

SYNSETS = ImageNetInfo().label_names()
WORDS = ImageNetInfo().label_descriptions()
BIRD, MACHINE = "n02012849", "n03126707"  # both are "crane"


@pytest.fixture
def data(tmp_path, cli):
    """Photos that the folder `model` gets all right."""
    fit_run(tmp_path / "run.pth.tar", photos(tmp_path / "data", "plain"))
    assert cli("export", "run.pth.tar", "model")[0] == 0
    return tmp_path / "data"


def rows(file="sweep/sweep.csv"):
    with open(file, newline="", encoding="utf-8-sig") as stream:  # noqa: PTH123
        return list(csv.DictReader(stream))


@pytest.mark.parametrize(
    ("name", "args", "flag", "rules", "change"),
    [
        ("vit_rope_mixed_tiny", {}, "coords", ["index", "rescaled"], {"rope_coords": "rescaled"}),
        ("vit_relbias_tiny", {"rel_bias": "alibi"}, "coords", ["index", "rescaled"], {"rope_coords": "rescaled"}),
        ("swin_relbias_tiny", {}, "windows", ["fixed", "scaled"], {"window_size": (6, 10)}),
    ],
)
def test_each_rule_scores_as_a_model_built_with_it(tmp_path, cli, name, args, flag, rules, change):
    timm_rope_vit.export(small(name, **args), "=model", labels=list("abcde"), data_config={"crop_pct": 1.0})
    own, changed = (timm.create_model("local-dir:=model", pretrained=True, **args).eval() for args in ({}, change))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(own) | {"input_size": (3, 24, 40)})
    agreements = []
    for index in range(40):  # each image goes in the class that the changed model gives it
        coarse = Image.fromarray(torch.randint(256, (3, 5, 3), dtype=torch.uint8).numpy())
        image = coarse.resize((40, 24), Image.Resampling.NEAREST)
        first, second = (int(model(transform(image)[None]).argmax()) for model in (own, changed))
        agreements.append(first == second)
        (tmp_path / "data" / "abcde"[second]).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "data" / "abcde"[second] / f"{index}.png")
    assert not all(agreements)

    arguments = ("sweep", "=model", "--data", "data", "--sizes", 16, "24x40", f"--{flag}", *rules, "--batch-size", 16)
    code, _, err = cli(*arguments)
    assert (code, err) == (0, "")  # a log gets no progress bar
    found = [(row["model"], row[flag], float(row["top1"])) for row in rows()[1::2]]
    assert found == [("'=model", rules[0], 100 * sum(agreements) / 40), ("'=model", rules[1], 100)]
    assert "| 16 | 24x40 |" in (tmp_path / "sweep/sweep.md").read_text()
    assert Image.open("sweep/sweep.png").width > 500
    assert sorted(contents(tmp_path / "sweep")) == ["sweep.csv", "sweep.md", "sweep.png"]
    assert "--overwrite" in cli(*arguments)[2]


def test_folders_as_people_have_them(data, cli):
    shutil.rmtree(data / "blue")
    for index, name in enumerate(["0.webp", "1.tif", "2.bmp"]):
        Image.open(data / f"red/{index}.png").save(data / "red" / name)
    shutil.copytree(data / "red", data / "__MACOSX/green")
    for name in ("._0.png", "notes.txt", "broken.png"):
        (data / "green" / name).write_text("no picture")
    code, _, err = cli("sweep", "model", "--data", data, "--sizes", 16)
    assert (code, [(row["images"], row["top1"]) for row in rows()]) == (0, [("15", "100.0")])
    assert ("broken.png" in err, "._0" in err) == (True, False)
    (data / "red").rename(data / "pink")
    assert "lacks: pink" in cli("sweep", "model", "--data", data, "--sizes", 16, "--overwrite")[2]


def test_a_sweep_that_stops_keeps_its_rows_and_the_earlier_result(tmp_path, data, cli, monkeypatch):
    arguments = ("sweep", "model", "--data", data, "--overwrite", "--sizes")
    cli(*arguments, 12)
    before, transform = contents(tmp_path / "sweep"), sweep.eval_transform

    def run_out_of_memory(model, size):
        if size == (32, 32):
            raise MemoryError
        return transform(model, size)

    monkeypatch.setattr(sweep, "eval_transform", run_out_of_memory)
    code, out, err = cli(*arguments, 16, 32)
    assert (code, "| 100.0 |" in out, "Out of memory" in err) == (1, True, True)
    assert [row["height"] for row in rows("sweep/sweep.unfinished.csv")] == ["16"]
    assert before.items() < contents(tmp_path / "sweep").items()


@pytest.mark.parametrize("names", [SYNSETS, WORDS, [words.split(",")[0].upper() for words in WORDS]])
def test_wordnet_folders_match_imagenets_classes_in_order(names):
    assert match_classes(SYNSETS, names) == {synset: index for index, synset in enumerate(SYNSETS)}


def test_in_another_order_only_words_that_name_one_class_match():
    expected = {synset: 999 - index for index, synset in enumerate(SYNSETS) if synset not in (BIRD, MACHINE)}
    assert match_classes(SYNSETS, WORDS[::-1]) == expected
    assert match_classes([BIRD, SYNSETS[0]], ["crane", WORDS[0]]) == {SYNSETS[0]: 1}
    assert match_classes(SYNSETS, [f"LABEL_{index}" for index in range(1000)]) == {}


def test_a_folder_matches_a_whole_name_before_a_part_and_never_two():
    names = ["ç", "cat, kitten", "kitten", "crane", "crane", "a, b", "b, c"]
    folders = ["c\N{COMBINING CEDILLA}", "cat", "kitten", "crane", "b", "kit"]
    assert match_classes(folders, names) == {folders[0]: 0, "cat": 1, "kitten": 2}


def test_wrappers_spaces_and_results_among_the_data(tmp_path, cli):
    source = photos(tmp_path / "download/colours", "plain")
    (source / "red").rename(source / "dark  red")
    cli("prepare", "download", "data")
    fit_run(tmp_path / "run.pth.tar", "data")
    cli("export", "run.pth.tar", "model")
    for out in ("download/results", "download/results", "download/colours/more", "download"):
        code, printed, err = cli("sweep", "model", "--data", "download", "--sizes", 16, "--out", out, "--overwrite")
        assert (code, "| 100.0 |" in printed, "sweep." in err) == (0, True, False)
