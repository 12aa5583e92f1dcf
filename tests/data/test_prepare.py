import random
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from sources import as_train_py_reads, save
from support import contents, fit_run, photos

from timm_rope_vit.data.images import read_image


@pytest.mark.parametrize("kind", ["plain", "rotated", "transparent", "16 bits"])
def test_train_py_sees_what_predict_sees(tmp_path, cli, kind):
    source = photos(tmp_path / "photos", kind)
    before = contents(source)
    code, out, err = cli("prepare", "photos", "data")
    assert (code, err, contents(source)) == (0, "", before)
    for file in source.glob("*/*"):
        (copy,) = (tmp_path / "data").glob(f"*/{file.parent.name}/{file.stem}-*")
        assert np.array_equal(Image.open(copy).convert("RGB"), read_image(file, 3, white_level=65535))
        assert copy.samefile(file) == (kind == "plain" or file.parent.name == "cream")  # which is opaque
    channels = 1 if kind in ("rotated", "16 bits") else 3
    assert f"--num-classes {len(list(source.iterdir()))} --in-chans {channels}" in out

    assert fit_run(tmp_path / "run.pth.tar", "data", class_map="data/classes.txt") == 100
    assert "top1 of 100.00" in cli("export", "run.pth.tar", "model")[1]
    assert "| 100.0 |" in cli("sweep", "model", "--data", "data", "--sizes", 16)[1]


def test_the_split_is_stratified_and_follows_the_seed(tmp_path, cli):
    for name, numbers in {"few": range(2), "many": range(10, 50), "train": range(50, 60)}.items():
        for number in numbers:
            save(tmp_path / f"photos/{name}/{number}.png", number)
    for out, seed in (("a", 0), ("b", 0), ("c", 1)):
        cli("prepare", "photos", out, "--seed", seed, "--validation", 0.3)
    held_out = Counter(name for name, _ in as_train_py_reads(tmp_path / "a", "validation"))
    assert held_out == {"few": 1, "many": 12, "train": 3}
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")


@pytest.mark.parametrize("seed", range(12))
def test_any_source_gives_the_same_classes_and_no_shared_picture(tmp_path, cli, seed):
    draw = random.Random(seed)
    splits = draw.choice([[""], ["train", "val"], ["Training", "test"], ["train", "valid", "test"]])
    truth = {}
    for count in range(60):
        name = draw.choices("abcde", [8, 8, 4, 1, 1])[0]
        number = 20 * "abcde".index(name) + draw.randrange(23)  # a few fall in the next class's range
        file = f"{draw.choice(['', 'old/'])}{count % 7}.{draw.choice(['png', 'bmp', 'webp', 'tif'])}"
        truth[draw.choice(splits), name, file] = number
    for (split, name, file), number in truth.items():
        save(tmp_path / "photos" / split / name / file, number)
    assert cli("prepare", "photos", "data")[0] == 0

    sides = {path.name: as_train_py_reads(path.parent, path.name) for path in tmp_path.glob("data/*") if path.is_dir()}
    assert {name for name, _ in sides["train"]} == {name for name, _ in sides["validation"]}
    kept = [image for side in sides.values() for image in side]
    assert len({number for _, number in kept}) == len(kept)
    assert set(kept) <= {(name, number) for (_, name, _), number in truth.items()}
    assert set(sides["train"]) <= {(n, k) for (split, n, _), k in truth.items() if split == splits[0]}
    assert len(kept) + len((tmp_path / "data/skipped.txt").read_text().splitlines()) == len(truth)


def test_what_is_skipped_is_reported_with_its_reason(tmp_path, cli):
    source = tmp_path / "photos"
    pictures = {"a/0.png": 0, "a/1.png": 1, "b/2.png": 2, "b/3.png": 3, "b/3.tif": 3, "a/4.png": 4, "b/4.png": 4}
    for name, number in (pictures | {"loose.png": 5, "lone/6.png": 6, "__MACOSX/a/7.png": 7}).items():
        save(source / name, number)
    (source / "a/cut.png").write_bytes((source / "a/0.png").read_bytes()[:45])
    (source / "a/phone.heic").write_text("no codec")
    Image.new("L", (50_000, 1)).save(source / "b/thin.png")
    code, out, _ = cli("prepare", "photos", "data")
    skipped = dict(line.split(": ", 1) for line in (tmp_path / "data/skipped.txt").read_text().splitlines())
    reasons = {"__MACOSX": "hidden", "a/cut.png": "truncated", "a/phone.heic": "format", "b/thin.png": "1,000 times"}
    reasons |= {"b/3.tif": "a copy", "a/4.png": "another class", "b/4.png": "another class"}
    reasons |= {"loose.png": "not in the folder of a class", "lone/6.png": "too few"}
    assert (code, len(skipped)) == (0, len(reasons))
    assert all(reason in skipped[f"photos/{name}"] for name, reason in reasons.items()), skipped
    assert "2  the same picture is in another class" in out


def test_it_refuses_to_touch_the_source_or_other_peoples_files(tmp_path, cli):
    photos(tmp_path / "photos", "plain")
    photos(tmp_path / "theirs/train", "plain")
    assert cli("prepare", "photos", "data")[0] == 0
    before = contents(tmp_path)
    refusals = {
        ("photos", "data"): "--overwrite",
        ("photos", "theirs", "--overwrite"): "something other",
        ("photos", "photos/data"): "within",
        ("data", "data", "--overwrite"): "within",
        ("photos/red", "data", "--overwrite"): "one subfolder per class",
        ("nowhere", "new"): "no folder",
    }
    for arguments, message in refusals.items():
        code, _, err = cli("prepare", *arguments)
        assert (code, message in err, contents(tmp_path)) == (1, True, before), err
    shutil.rmtree(tmp_path / "photos/red")
    assert cli("prepare", "photos", "data", "--overwrite")[0] == 0
    assert (tmp_path / "data/classes.txt").read_text() == "blue\ngreen\n"


@pytest.mark.parametrize("added", ["train/red/mine.jpg", "train/notes.txt", "validation/new/a.png", ".git/HEAD"])
def test_overwrite_spares_what_the_user_added(tmp_path, cli, added):
    photos(tmp_path / "photos", "plain")
    cli("prepare", "photos", "data")
    (tmp_path / "data" / added).parent.mkdir(exist_ok=True)
    (tmp_path / "data" / added).write_text("mine")
    before = contents(tmp_path)
    code, _, err = cli("prepare", "photos", "data", "--overwrite")
    assert (code, f"data/{added}" in err, contents(tmp_path)) == (1, True, before)


def test_overwrite_spares_images_that_the_source_links_to(tmp_path, prepared, cli):
    photos(tmp_path / "photos", "plain")
    prepared()
    (tmp_path / "links").mkdir()
    (tmp_path / "links/train").symlink_to(tmp_path / "data/train")
    before = contents(tmp_path / "data")
    assert "is an input of this command" in cli("prepare", "links", "data", "--overwrite")[2]
    assert contents(tmp_path / "data") == before


def fill(tmp_path, folders):
    """Three pictures in each of these folders. Gives each picture's folder."""
    origins = {number: folders.split()[number // 3] for number in range(3 * len(folders.split()))}
    for number, folder in origins.items():
        save(tmp_path / "photos" / folder / f"{number % 3}.png", number)
    return origins


@pytest.mark.parametrize(
    ("folders", "flags", "classes", "held_out"),
    [
        ("training_set/cat training_set/dog test_set/cat test_set/dog", "", "cat dog", {"test": "test_set"}),
        ("train/cat train/dog dev/cat dev/dog", "", "cat dog", {"validation": "dev"}),
        ("train/cat train/dog holdout/cat holdout/dog", "", "cat dog", {"test": "holdout"}),
        (
            "x/seg_train/a/cat x/seg_train/a/dog x/seg_test/b/cat x/pred/pred",
            "--train seg_train",
            "cat dog",
            {"test": "x/seg_test"},
        ),
        ("TrainSet/cat TrainSet/dog test", "", "cat dog", {}),
        ("archive/pets/cat archive/pets/dog archive", "", "cat dog", {}),
        ("val/cat val/dog test/cat test/dog", "", "cat dog", {"test": "test"}),
        ("car train", "", "car train", {}),
        ("car train/steam", "", "car train", {}),
        ("cat dog test", "--test test", "cat dog", {}),
        ("cat/train cat/test dog/train dog/test", "", "cat dog", {}),
        ("cat/tabby cat/manx dog/pug dog/husky", "--class-level 1", "cat dog", {}),
        ("cat/tabby cat/manx dog/pug dog/husky", "--class-level 2", "husky manx pug tabby", {}),
        ("a/cat a/dog b/cat b/dog", "--class-level 1", "a b", {}),
        ("a/cat a/dog b/cat b/dog", "--class-level 2", "cat dog", {}),
        ("a/cat a/dog b/cat b/dog", "--train b", "cat dog", {"test": "a"}),
        ("train/pet/cat train/farm/cow val/pet/cat val/farm/cow", "--class-level 3", "cat cow", {"validation": "val"}),
        ("test train", "--class-level 1", "test train", {}),
    ],
)
def test_the_structure_decides_the_classes_and_splits(tmp_path, cli, folders, flags, classes, held_out):
    origins = fill(tmp_path, folders)
    code, out, err = cli("prepare", "photos", "data", *flags.split())
    assert (code, (tmp_path / "data/classes.txt").read_text().split()) == (0, classes.split()), err
    sides = {path.name: as_train_py_reads(path.parent, path.name) for path in tmp_path.glob("data/*") if path.is_dir()}
    assert all(name in origins[number].split("/") for side in sides.values() for name, number in side)
    for split, folder in held_out.items():
        assert {number for _, number in sides[split]} == {n for n, at in origins.items() if at.startswith(folder + "/")}
    for name in classes.split():
        counts = [sum(label == name for label, _ in sides[s]) for s in ("train", "validation", "test") if s in sides]
        assert [*map(str, counts), name] in [line.split() for line in out.splitlines()]


@pytest.mark.parametrize(
    ("folders", "table", "flags"),
    [
        ("a/cat a/dog b/cat b/dog", None, ["--class-level 1", "--class-level 2 if they are cat, dog", "--train a"]),
        ("w/train/a/cat w/train/a/dog w/train/b/cat w/train/b/dog", None, ["--class-level 3", "--class-level 4"]),
        ("train/cat train/dog unlabelled", None, ["--test unlabelled", "--train train --train unlabelled"]),
        ("train test", "train.csv", ["--class-level 1", "--labels photos/train.csv"]),
        ("train public", "train_labels.csv", ["--labels photos/train_labels.csv"]),
        ("cat/tabby cat/manx dog/pug", None, ["--class-level 1", "--class-level 2", "--group-level 2"]),
        ("cat dog test", None, ["--class-level 1", "--test test"]),
        ("train test", None, ["--class-level 1", "--labels FILE"]),
        ("images", "labels.csv", ["--labels photos/labels.csv"]),
    ],
)
def test_a_layout_with_two_readings_names_the_flag_for_each(tmp_path, cli, folders, table, flags):
    fill(tmp_path, folders)
    if table:
        (tmp_path / "photos" / table).write_text(
            "".join(f"{folders.split()[0]}/{n}.png,{'ab'[n % 2]}\n" for n in range(3))
        )
    code, _, err = cli("prepare", "photos", "data")
    assert (code, [flag for flag in flags if flag not in err], (tmp_path / "data").exists()) == (1, [], False), err
