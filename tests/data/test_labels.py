"""Each image gets its own label, or `prepare` stops."""

from pathlib import Path

import numpy as np
import pytest
from openpyxl import Workbook
from PIL import Image
from sources import placed, save, suggested, write_table

from timm_rope_vit.data.readers.image_index import ImageIndex

CLASS_OF = {number: ("cracked", "dirty", "good")[number % 3] for number in range(1, 13)}


def classes():
    return {number: name for number, (_, name) in placed().items()}


@pytest.fixture
def numbered():
    for number in CLASS_OF:
        save(f"photos/{number}.png", number)


def one_hot(names, marks=(0, 1)):
    return [("filename", *names), *((f"{n}.png", *(marks[c == name] for name in names)) for n, c in CLASS_OF.items())]


@pytest.mark.parametrize("marks", [(" 0", " 1"), (0.0, 1.0), (False, True), ("", "x")], ids=str)
def test_a_one_hot_table_has_a_class_for_each_column(numbered, prepared, marks):
    write_table("t.csv", one_hot(["cracked", "dirty", "good", "absent"], marks))
    assert "one-hot columns" in prepared("--labels", "t.csv")
    assert classes() == CLASS_OF


def test_a_one_hot_table_may_have_a_row_of_units_but_no_stray_cell(numbered, prepared, refused):
    header, *rows = one_hot(["cracked", "dirty", "good"])
    write_table("t.csv", [header, ("", "[-]", "[-]", "[-]"), *rows])
    prepared("--labels", "t.csv")
    assert classes() == CLASS_OF
    write_table("t.csv", [header, *rows[:-1], ("12.png", "?", 0, 0)])
    assert "column 'cracked' holds '?'" in refused("--labels", "t.csv")


def test_one_column_of_a_one_hot_table_is_that_class_against_the_rest(numbered, prepared):
    write_table("t.csv", one_hot(["cracked", "dirty", "good"]))
    prepared("--labels", "t.csv", "--label-column", "good")
    assert classes() == {number: "good" if name == "good" else "not good" for number, name in CLASS_OF.items()}


PLAIN = [("file", "label"), *((f"{number}.png", name) for number, name in CLASS_OF.items())]
SEVERAL = {
    "two ticks": [*one_hot(["cracked", "dirty", "good"])[:-1], ("12.png", 1, 1, 0)],
    "two rows": [*PLAIN, ("12.png", "good")],
    **{
        cell: [*PLAIN[:-1], ("12.png", f'"{cell}"')]
        for cell in ("cracked dirty", "cracked;bent", "bent|torn", "cracked, bent", "['bent', 'torn']", "good+dirty")
    },
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_labels_are_refused_by_that_name(numbered, refused, form):
    write_table("t.csv", SEVERAL[form])
    message = refused("--labels", "t.csv")
    assert "12.png several labels" in message and "multi-label" in message


@pytest.mark.parametrize("names", [("dog", "hot dog", "sea dog"), ("tench, Tinca", "red apple", "red pear")])
def test_a_name_of_several_words_is_one_class(numbered, prepared, names):
    write_table("t.csv", [(f"{number}.png", f'"{names[number % 3]}"') for number in CLASS_OF])
    prepared("--labels", "t.csv")
    assert classes() == {number: names[number % 3] for number in CLASS_OF}


@pytest.mark.parametrize("prefix", ["", "./", "C:\\me\\", "/home/me/", "old/"])
@pytest.mark.parametrize("folder", ["b", "c"])
def test_a_row_does_not_label_a_namesake_in_another_folder(prepared, prefix, folder):
    for number in CLASS_OF:
        save(f"photos/{folder}/{number}.png", number)
    save("photos/b/99.png", 99)
    write_table(
        "t.csv", [(f"{prefix}a/99.png", "good"), *((f"{prefix}{folder}/{n}.png", c) for n, c in CLASS_OF.items())]
    )
    prepared("--labels", "t.csv")
    assert classes() == CLASS_OF


def test_the_source_may_be_one_of_the_tables_folders(cli):
    for number in CLASS_OF:
        save(f"b/{number}.png", number)
    write_table(
        "t.csv", [*((f"a/{n}.png", "bent") for n in CLASS_OF), *((f"b/{n}.png", c) for n, c in CLASS_OF.items())]
    )
    assert cli("prepare", "b", "data", "--labels", "t.csv")[0] == 0
    assert classes() == CLASS_OF


@pytest.mark.parametrize(
    ("file", "cell"),
    [
        ("{}.png", "/data/upload/3/0a1b2c3d-{}.png"),
        ("my photo ({}).png", "/data/upload/3/0a1b2c3d-my_photo_{}.png"),
        ("0a1b2c3d-{}.png", "/data/upload/3/0a1b2c3d-{}.png"),
        ("my photos/{}.png", "/data/local-files/?d=my%20photos/{}.png"),
    ],
)
def test_label_studios_export(prepared, file, cell):
    rows = [(task, 1, CLASS_OF[n], task, cell.format(n), task / 7) for task, n in enumerate(reversed(CLASS_OF), 1)]
    write_table("t.csv", [("annotation_id", "annotator", "choice", "id", "image", "lead_time"), *rows])
    for number in CLASS_OF:
        save(f"photos/{file.format(number)}", number)
    prepared("--labels", "t.csv")
    assert classes() == CLASS_OF


def test_row_numbers_do_not_stand_in_for_names_that_match_nothing(numbered, refused):
    write_table("t.csv", [("id", "image", "label"), *((n, f"x{n}.png", c) for n, c in CLASS_OF.items())])
    assert "No column" in refused("--labels", "t.csv")
    write_table("t.csv", [(f"{'x' * (n > 6)}{n}.png", c) for n, c in CLASS_OF.items()])
    assert "6 rows, such as x7.png, name no image" in refused("--labels", "t.csv")


def test_a_hidden_sheet_is_not_read(numbered, prepared):
    book = Workbook()
    for row in [*PLAIN[:1], *((file, f"old {name}") for file, name in PLAIN[1:])]:
        book.active.append(row)
    visible = book.create_sheet()
    for row in PLAIN[:-1]:
        visible.append(row)
    book.active.sheet_state, book.active = "hidden", visible
    book.save("t.xlsx")
    prepared("--labels", "t.xlsx")
    assert classes() == {number: name for number, name in CLASS_OF.items() if number != 12}


def test_a_table_is_not_refused_for_a_delimiter_that_it_does_not_use(numbered, prepared):
    """Between spaces this quotation mark would open a field that outgrows the parser's limit."""
    write_table("t.csv", [PLAIN[0], (*PLAIN[1], 'a 5 " nail'), *((*row, "x" * 20_000) for row in PLAIN[2:])])
    prepared("--labels", "t.csv")
    assert classes() == CLASS_OF


def test_folders_that_a_table_contradicts_are_not_taken_for_classes(prepared, refused):
    for number in CLASS_OF:
        save(f"photos/part_{number % 2}/{number}.png", number)
    write_table("photos/info.csv", PLAIN)
    prepared(*suggested(refused(), "--labels"))
    assert classes() == CLASS_OF


def test_classes_that_differ_by_case_are_refused(numbered, refused):
    write_table("t.csv", [(f"{n}.png", ("Cat", "cat", "dog")[n % 3]) for n in CLASS_OF])
    assert "spell them alike" in refused("--labels", "t.csv")


def save_with_masks(photo, mask):
    noise = np.random.default_rng(0)
    for number in range(8):
        painted = np.zeros((40, 40), np.uint8)
        painted[number:20, 5:30] = 255
        for file, pixels in ((photo, noise.integers(0, 256, (40, 40, 3), np.uint8)), (mask, painted)):
            path = Path("photos", file.format(n=number, c="ab"[number % 2]))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    ("photo", "mask"),
    [("images/{n}.jpg", "masks/{n}.png"), ("Bilder/{n}.jpg", "Masken/{n}_L.png"), ("x/img_{n}.png", "y/gt_{n}.png")],
)
def test_photos_beside_masks_are_not_two_classes(refused, photo, mask):
    save_with_masks(photo, mask)
    assert "looks like a mask of" in refused()


@pytest.mark.parametrize(
    ("photo", "mask"), [("{c}/{n}.png", "{c}/{n}_mask.png"), ("{c}/images/{n}.png", "{c}/masks/{n}.png")]
)
def test_masks_within_a_class_are_asked_about(prepared, refused, photo, mask):
    save_with_masks(photo, mask)
    assert "--pattern" in refused("--class-level", 1)
    assert "8  the pattern does not match" in prepared("--class-level", 1, "--pattern", "^(?!.*mask)")
    assert [Image.open(file).mode for file in Path("data").glob("*/*/*")] == ["RGB"] * 8


def test_a_path_finds_its_image_among_namesakes_without_looking_at_them(monkeypatch):
    files = [Path(f"photos/{folder}/{number}.png") for folder in range(300) for number in range(2)]
    looked_at = []
    monkeypatch.setattr(
        "timm_rope_vit.data.readers.image_index._closest_in_name", lambda found, _: looked_at.extend(found)
    )
    ImageIndex(Path("photos"), files).resolve([f"D:/{file}" for file in files], Path("t.csv"))
    assert looked_at == files
