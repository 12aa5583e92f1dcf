"""One mechanism serves classes and masks: whatever marks a split or a group does so for both."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sources import placed, save, suggested, write_table

from timm_rope_vit import prepare
from timm_rope_vit.data.dataset import open_prepared

TESTED = {7, 8, 9}


def save_mask(file, number):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((np.arange(16).reshape(4, 4) > number % 10).astype(np.uint8)).save(file)


def store(photo, mask, count=10):
    """Each path has a place for the picture's number, and for its split as one of two words."""
    for number in range(count):
        for write, path in ((save, photo), (save_mask, mask)):
            write(path(number, number in TESTED), number)


def manifest(folder="data"):
    return list(csv.DictReader(Path(folder, "manifest.csv").read_text(encoding="utf-8-sig").splitlines()))


def splits():
    return {Image.open(row.file).getpixel((0, 0))[0]: row.split for row in open_prepared(Path("data")).rows}


PLAIN = lambda n, _: f"photos/{n}.png", lambda n, _: f"masks/{n}.png"
MARKS = {
    "a column": (*PLAIN, "split.csv", [("image", "split"), *((n, ["train", "test"][n in TESTED]) for n in range(10))]),
    "VOC's list": (*PLAIN, "ImageSets/Segmentation/test.txt", [[n] for n in TESTED]),
    "names": (lambda n, t: f"photos/{'test_' * t}{n}.png", lambda n, t: f"masks/{'test_' * t}{n}.png", None, None),
    "masks/test": (PLAIN[0], lambda n, t: f"masks/{'test/' * t}{n}.png", None, None),
    "nnU-Net": (
        lambda n, t: f"photos/images{['Tr', 'Ts'][t]}/cell_{n}_0000.png",
        lambda n, t: f"masks/labels{['Tr', 'Ts'][t]}/cell_{n}.png",
        None,
        None,
    ),
}


@pytest.mark.parametrize("form", MARKS)
def test_a_marked_test_image_with_a_mask_is_never_trained_on(prepared, form):
    photo, mask, table, rows = MARKS[form]
    store(photo, mask)
    if table:
        write_table(table, rows)
    prepared("--masks", "masks")
    assert splits() == {number: "test" if number in TESTED else "train" for number in range(10)}


@pytest.mark.parametrize(("heading", "flags"), [("patient_id", []), ("who", ["--group-column", "who"])])
def test_a_patients_masks_stay_in_one_split(prepared, heading, flags):
    store(*PLAIN, count=30)
    write_table("photos/info.csv", [("image", heading), *((f"{n}.png", n % 5) for n in range(30))])
    prepared("--masks", "masks", *flags)
    assert len({(number % 5, split) for number, split in splits().items()}) == 5
    assert set(splits().values()) == {"train", "validation"}


def test_masks_with_nothing_to_train_on_or_a_flag_that_matches_nothing_are_refused(refused):
    store(lambda n, _: f"photos/test/{n}.png", PLAIN[1])
    assert "Every labelled image is a test image" in refused("--masks", "masks")
    assert "none is called nonsense" in refused("--masks", "masks", "--test", "nonsense")


def test_each_class_of_the_masks_lies_on_both_sides_where_it_can(prepared):
    store(*PLAIN, count=30)
    for number in range(2, 30):
        Image.new("L", (4, 4)).save(f"masks/{number}.png")
    prepared("--masks", "masks")
    assert {splits()[0], splits()[1]} == {"train", "validation"}


@pytest.mark.parametrize("has_masks", [False, True])
def test_roboflows_copies_of_one_photo_share_a_split(prepared, has_masks):
    for number in range(30):
        name = f"img{number // 3}_jpg.rf.{number:032x}"
        save(f"photos/train/{'' if has_masks else 'ab'[number // 3 % 2]}/{name}.png", number)
        if has_masks:
            save_mask(f"photos/train/{name}_mask.png", number)
    prepared(*["--masks", "photos"] * has_masks)
    assert len({(number // 3, split) for number, split in splits().items()}) == 10
    assert "validation" in splits().values()


def test_a_class_of_tests_is_asked_about(prepared, refused):
    for number in range(16):
        name = ("covid", "flu", "cold", "none")[number % 4]
        save(f"photos/{name}/{name}{'_test' * (number % 4 < 2)}_{number}.png", number)
    prepared(*suggested(refused(), "--ignore-names"))
    assert Path("data/classes.txt").read_text().split() == ["cold", "covid", "flu", "none"]


def test_rotten_apples_are_one_class(prepared):
    names = ["apple", "rotten apple", "banana", "rotten banana"]
    for number in range(12):
        save(f"photos/{number}.png", number)
    write_table("t.csv", [("file", "label"), *((f"{n}.png", names[n % 4]) for n in range(12))])
    prepared("--labels", "t.csv")
    assert {number: name for number, (_, name) in placed().items()} == {n: names[n % 4] for n in range(12)}


def test_a_new_column_of_patients_draws_the_splits_anew(prepared):
    for number in range(40):
        save(f"photos/{number}.png", number)
    table = [("file", "label", "patient_id"), *((f"{n}.png", "ab"[n % 2], n % 10) for n in range(40))]
    write_table("t.csv", [row[:2] for row in table])
    prepared("--labels", "t.csv")
    write_table("t.csv", table)
    assert "drawn anew" in prepared("--labels", "t.csv")
    assert len({(number % 10, split) for number, split in splits().items()}) == 10


def test_one_pattern_settles_labels_splits_and_groups(prepared, refused):
    for number in range(48):
        save(
            f"photos/{'cat dog'.split()[number % 2]}.P{number // 4}.{'holdout' if number > 39 else 'x'}{number}.png",
            number,
        )
    pattern = r"(?P<label>\w+)\.(?P<group>P\d+)\.(?P<split>holdout)?"
    prepared("--pattern", pattern)
    assert all(name == ["cat", "dog"][n % 2] and (split == "test") == (n > 39) for n, (split, name) in placed().items())
    assert len({(number // 4, split) for number, split in splits().items()}) == 12
    assert "matches none" in refused("--pattern", "(?P<label>bird)")
    assert "not kind" in refused("--pattern", "(?P<kind>cat)")


@pytest.mark.parametrize("has_masks", [False, True])
def test_an_edited_manifest_is_a_source(cli, has_masks):
    store(lambda n, _: f"photos/{'=+'[n % 2]}/{n}.png", PLAIN[1])
    prepare("photos", "data", masks="masks" if has_masks else None)
    rows, before = manifest(), splits()
    assert [Path(row["file"]).name for row in rows if "/=/" in row["file"]] == [f"{n}.png" for n in range(0, 10, 2)]
    assert has_masks or {row["label"] for row in rows} == {"'=", "'+"}
    (moved := next(row for row in rows if row["split"] == "train"))["split"] = "test"
    with Path("data/manifest.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    assert "has changed since it was written" in cli("fit", "data", "model")[2]
    assert cli("prepare", "data/manifest.csv", "data", "--overwrite")[0] == 0
    assert splits() == before | {int(Path(moved["file"]).stem): "test"}
    shutil.rmtree("data")
    assert len(list(Path("photos").rglob("*.png"))) == 10
