"""An image that the user marked as test is never trained or validated on, and related images share a split."""

import json
import random
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from openpyxl import Workbook
from sources import placed, save, suggested, write_table

CLASS_OF = {number: ("cat", "dog")[number % 2] for number in range(24)}
TESTED = set(range(16, 24))


def store(path):
    """Save every picture where `path(number, class, is for testing)` says."""
    for number, name in CLASS_OF.items():
        save(f"photos/{path(number, name, number in TESTED)}", number)


def rows(*columns, numbers=CLASS_OF):
    """The file, the class, and one cell from each pair of values for (training, testing)."""
    return [(f"{n}.png", CLASS_OF[n], *(values[n in TESTED] for values in columns)) for n in numbers]


def assert_right():
    found = placed()
    assert {number: name for number, (_, name) in found.items()} == CLASS_OF
    assert {number for number, (split, _) in found.items() if split == "test"} == TESTED
    assert {split for split, _ in found.values()} == {"train", "validation", "test"}


@pytest.mark.parametrize(
    ("train", "test", "flags"),
    [
        ("{c}/train/{n}", "{c}/test/{n}", ""),
        ("{c}/{n}", "{c}/Testing/{n}", ""),
        ("{c}/{n}", "test/{c}/{n}", ""),
        ("images/{c}/{n}", "test/{c}/{n}", ""),
        ("unsorted/{c}/{n}", "holdout/{c}/{n}", ""),
        ("train/{c}/{n}", "evaluation/{c}/{n}", ""),
        ("train/{c}/{n}", "external/{c}/{n}", "--test external"),
        ("val/{c}/{n}", "test/{c}/{n}", ""),
        ("train/{c}/{n}", "train/{c}/test/{n}", ""),
        ("blood test/train/{c}/{n}", "blood test/test/{c}/{n}", ""),
        ("{c}/train_{n}", "{c}/test_{n}", ""),
        ("north/train/{c}/{n}", "south/test/{c}/{n}", "--class-level 3"),
        ("entrenamiento/{c}/{n}", "prueba/{c}/{n}", "--train entrenamiento"),
        ("{c}/a/{n}", "{c}/b/{n}", "--test b"),
    ],
)
def test_a_folder_or_a_name_marks_test_images(prepared, train, test, flags):
    store(lambda n, c, tested: (test if tested else train).format(n=n, c=c) + ".png")
    assert "are for testing" in prepared(*flags.split())
    assert_right()


@pytest.mark.parametrize(
    ("heading", "values", "flags"),
    [
        ("split", ("train", "test"), ""),
        ("Menge", ("Training", "TEST"), ""),
        ("set", ("", "test"), ""),
        ("set", ("train", ""), ""),
        ("subset", ("train", "private"), "--test private"),
        ("is_test", (False, True), ""),
        ("is_training_image", (1, 0), ""),
        ("fold", (1, 0), "--split-column fold --test 0"),
        ("Teil", ("A", "B"), "--split-column 3 --train A"),
    ],
)
@pytest.mark.parametrize("has_class_folders", [False, True])
def test_a_column_marks_test_images(prepared, heading, values, flags, has_class_folders):
    store(lambda n, c, _: f"{c if has_class_folders else 'images'}/{n}.png")
    write_table("photos/table.csv", [("image", "label", heading), *rows(values)])
    labels = [] if has_class_folders else ["--labels", "photos/table.csv"]
    assert f"Split: the column {heading!r}" in prepared(*labels, *flags.split())
    assert_right()


def test_a_column_that_may_be_splits_is_asked_about(prepared, refused):
    store(lambda n, *_: f"{n}.png")
    write_table("t.csv", [("image", "label", "fold"), *rows((1, 0))])
    message = refused("--labels", "t.csv")
    assert "--split-column fold --test VALUE" in message
    write_table("u.csv", [("image", "label", "used_for_testing"), *rows((0, 1))])
    assert "--split-column used_for_testing" in refused("--labels", "u.csv")
    assert "which split is which" in refused("--labels", "t.csv", "--split-column", "fold")
    assert "none is called 7" in refused("--labels", "t.csv", "--split-column", "fold", "--test=0", "--test=7")
    assert "Split:" not in prepared("--labels", "t.csv", *suggested(message, "--ignore-column"))


def test_a_table_beside_images_and_test(prepared, refused):
    store(lambda n, _, tested: f"{'test' if tested else 'images'}/{n}.png")
    write_table("photos/labels.csv", [("image", "label"), *rows()])
    prepared(*suggested(refused(), "--labels"))
    assert_right()


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "_classes.csv", "mine.csv"])
def test_a_table_in_each_split_labels_only_its_own_images(prepared, refused, name):
    """The names repeat with other classes, and train's table has a row whose image only test has."""
    for split, numbers in (("train", range(16)), ("test", range(23, 15, -1))):
        files = {f"{index + (split == 'train')}.png": number for index, number in enumerate(numbers)}
        table = [(file, CLASS_OF[number]) for file, number in files.items()] + [("0.png", "cat")] * (split == "train")
        for file, number in files.items():
            save(f"photos/{split}/{file}", number)
        if name.endswith("jsonl"):
            lines = [json.dumps({"file_name": file, "label": label}) for file, label in table]
            Path(f"photos/{split}/{name}").write_text("\n".join(lines))
        elif name == "_classes.csv":
            ticks = [(file, int(label == "cat"), int(label == "dog")) for file, label in table]
            write_table(f"photos/{split}/{name}", [("filename", " cat", " dog"), *ticks])
        else:
            write_table(f"photos/{split}/{name}", [("file_name", "label"), *table])
    prepared(*(suggested(refused(), "--labels") if name == "mine.csv" else []))
    assert_right()
    prepared("--labels", f"photos/test/{name}", "--labels", f"photos/train/{name}")
    assert_right()


def test_the_name_of_a_table_or_a_list_marks_its_images(prepared, refused):
    store(lambda n, c, _: f"images/{c}/{n}.png")
    write_table("photos/meta/test.txt", [[f"{CLASS_OF[number]}/{number}"] for number in TESTED])
    prepared()
    assert_right()
    write_table("photos/meta/test.txt", [[f"elsewhere/{number}.png"] for number in TESTED])
    assert "No column of photos/meta/test.txt" in refused()
    Path("photos/meta/test.txt").unlink()
    write_table("train.csv", rows(numbers=range(16)))
    write_table("test_labels.csv", rows(numbers=TESTED))
    prepared("--labels", "train.csv", "--labels", "test_labels.csv")
    assert_right()
    assert "Every labelled image is a test image" in refused("--labels", "test_labels.csv")


@pytest.mark.parametrize("name", ["test.json", "splits.json", "split.txt", "test.lst"])
def test_a_list_in_another_form_marks_its_images(prepared, name):
    store(lambda n, c, _: f"{c}/{n}.png")
    split_of = {f"{c}/{n}.png": "test" if n in TESTED else "train" for n, c in CLASS_OF.items()}
    lists = {split: [file for file in split_of if split_of[file] == split] for split in ("train", "test")}
    forms = {
        "test.json": json.dumps({"images": [{"file_name": file, "width": 4} for file in lists["test"]]}),
        "splits.json": json.dumps(lists),
        "split.txt": "\n".join(map(" ".join, split_of.items())),
        "test.lst": "\n".join(lists["test"]),
    }
    Path("photos", name).write_text(forms[name])
    prepared()
    assert_right()


@pytest.mark.parametrize("path", ["{c}/{split}/{n}.png", "{split}/{n}.png"])
def test_an_unknown_folder_beside_train_is_asked_about(prepared, refused, path):
    store(lambda n, c, tested: path.format(n=n, c=c, split="unseen" if tested else "train"))
    write_table("t.csv", rows())
    labels = [] if "{c}" in path else ["--labels", "t.csv"]
    message = refused(*labels)
    prepared(*labels, *suggested(message, "--test"))
    assert_right()
    prepared(*labels, *suggested(message, "--train"))
    assert {split for split, _ in placed().values()} == {"train", "validation"}


def test_sheets_and_merged_cells_mark_splits(prepared):
    store(lambda n, *_: f"{n}.png")
    book = Workbook()
    for sheet, numbers in ((book.active, range(16)), (book.create_sheet("Test"), TESTED)):
        for row in [("file", "label"), *rows(numbers=numbers)]:
            sheet.append(row)
    book.save("sheets.xlsx")
    prepared("--labels", "sheets.xlsx")
    assert_right()
    book = Workbook()
    for row in [("file", "label", "split"), *rows(("train", "test"))]:
        book.active.append(row)
    book.active.merge_cells("C18:C25")
    book.save("merged.xlsx")
    prepared("--labels", "merged.xlsx")
    assert_right()


def test_several_divisions_are_not_merged(prepared, refused):
    store(lambda n, *_: f"{n}.png")
    write_table("t.csv", [("image", "label", "split1", "split2"), *rows(("train", "test"), ("test", "train"))])
    assert "--split-column" in refused("--labels", "t.csv")
    prepared("--labels", "t.csv", "--split-column", "split1")
    assert_right()


def test_a_folder_of_only_test_images_is_refused(prepared, refused):
    store(lambda n, c, _: f"test/{c}/{n}.png")
    assert "--train NAME" in refused()
    prepared("--train", "test")
    assert len(placed()) == 24


def splits_of_groups(group_of):
    splits = defaultdict(set)
    for number, (split, _) in placed().items():
        splits[group_of[number]].add(split)
    return splits


@pytest.mark.parametrize("seed", range(6))
def test_a_group_stays_in_one_split(prepared, seed):
    draw = random.Random(seed)
    lesion_of = {number: draw.randrange(40) for number in range(120)}
    class_of = {number: "abc"[(lesion + (draw.random() < 0.1)) % 3] for number, lesion in lesion_of.items()}
    table = [(f"L{lesion_of[n]}", f"I{n}", class_of[n], draw.randrange(5, 90), draw.choice("mf")) for n in lesion_of]
    write_table("t.csv", [("lesion_id", "image_id", "dx", "age", "sex"), *table])
    for number in lesion_of:
        save(f"photos/part_{number % 2}/I{number}.png", number)
    assert "Groups: the column 'lesion_id'" in prepared("--labels", "t.csv", "--label-column", "dx", "--seed", seed)
    assert all(len(splits) == 1 for splits in splits_of_groups(lesion_of).values())
    held_out = Counter(name for split, name in placed().values() if split == "validation")
    assert (len(placed()), set(held_out)) == (120, set("abc"))
    assert 18 <= held_out.total() <= 30


@pytest.mark.parametrize(
    ("heading", "value"), [("Akte", "A-{}"), ("donor_id", "{}"), ("who", "{0:c}{0:c}"), ("herd", "{}")]
)
def test_a_column_that_may_be_groups_is_asked_about(prepared, refused, heading, value):
    store(lambda n, *_: f"{n}.png")
    group_of = {number: 97 + number % 8 for number in CLASS_OF}
    write_table(
        "t.csv",
        [("file", "label", heading), *((f"{n}.png", c, value.format(group_of[n])) for n, c in CLASS_OF.items())],
    )
    prepared("--labels", "t.csv", *suggested(refused("--labels", "t.csv"), "--group-column"))
    assert all(len(splits) == 1 for splits in splits_of_groups(group_of).values())
    assert "Groups" not in prepared("--labels", "t.csv", "--no-groups")


@pytest.mark.parametrize("folder", ["{c}/patient_{g}", "{c}/{g}", "{g}/{c}"])
def test_a_folder_level_of_patients_is_groups(prepared, refused, folder):
    store(lambda n, c, _: f"{folder.format(c=c, g=n % 8)}/{n}.png")
    flags = [] if "patient" in folder else suggested(refused(), "(--class-level 2 )?--group-level")
    assert "Groups: the folders at level" in prepared(*flags)
    assert all(len(splits) == 1 for splits in splits_of_groups({n: n % 8 for n in CLASS_OF}).values())


def test_a_black_frame_in_every_video_does_not_join_them(prepared):
    store(lambda n, c, _: f"{c}/video_{n % 8}/{n}.png")
    for video in range(8):
        save(f"photos/{CLASS_OF[video]}/video_{video}/blank.png", 99)
    prepared()
    assert Counter(split for split, _ in placed().values()) == {"train": 18, "validation": 6}


def test_a_test_images_patient_is_not_trained_on(prepared):
    store(lambda n, *_: f"{n}.png")
    table = [(*row, 0 if row[0] in ("0.png", "16.png") else row[0]) for row in rows(("train", "test"))]
    write_table("t.csv", [("file", "label", "split", "patient_id"), *table])
    prepared("--labels", "t.csv")
    assert set(placed()) == set(CLASS_OF) - {0}
    assert "photos/0.png: in the group of a test image (photos/16.png)" in Path("data/skipped.txt").read_text()


@pytest.mark.parametrize("seed", range(4))
def test_adding_photos_moves_no_old_one(prepared, seed):
    numbers, before = random.Random(seed).sample(range(200), 90), {}
    for count in (8, 9, 30, 90):
        for index, number in enumerate(numbers[:count]):
            save(f"photos/{'ab'[index % 2]}/{number + count}-{count}.png", number)  # the old ones get a new name too
        prepared("--seed", seed)
        assert before.items() <= placed().items()
        before = placed()
    assert Counter(split for split, _ in before.values()) == {"train": 72, "validation": 18}
    assert "drawn anew" in prepared("--seed", seed + 1)
    assert placed() != before
