import random

import pytest
from openpyxl import Workbook
from PIL import Image

LABELS = {"007": "café", "008": "café", "009": "café", "010": "a, b", "011": "a, b", "012": "a, b"}
PLAIN = [("file", "label"), *((f"{name}.png", label) for name, label in LABELS.items())]


@pytest.fixture
def prepare(tmp_path, monkeypatch, cli):
    """Kaggle's layout, where the unlabelled images have the same names. Gives each training picture's class."""
    monkeypatch.chdir(tmp_path)
    for split, first in (("train", 0), ("test", 100)):
        (tmp_path / "photos" / split).mkdir(parents=True)
        for name in LABELS:
            Image.new("L", (4, 4), first + int(name)).save(f"photos/{split}/{name}.png")

    def run(table, *flags):
        if isinstance(table, bytes):
            (tmp_path / "photos/train.csv").write_bytes(table)
        file = "photos/train.csv" if isinstance(table, bytes) else table
        code, _, err = cli("prepare", "photos", "data", "--labels", file, "--overwrite", *flags)
        found = {f"{Image.open(f).getpixel((0, 0)):03}": f.parent.name for f in tmp_path.glob("data/*/*/*")}
        return err if code else found

    return run


def text(rows, delimiter=",", newline="\n", encoding="utf-8"):
    quoted = lambda cell: f'"{cell}"' if "," in cell or " " in cell else cell  # noqa: E731
    return "".join(delimiter.join(map(quoted, row)) + newline for row in rows).encode(encoding)


def renamed(rename):
    return [PLAIN[0], *((rename(name), label) for name, label in LABELS.items())]


TABLES = {
    "plain": text(PLAIN),
    "no suffix": text(renamed(str)),
    "zeros dropped": text(renamed(lambda name: str(int(name)))),
    "floats": text(renamed(lambda name: f"{int(name)}.0")),
    "another machine's paths": text(renamed(lambda name: rf"C:\me\train\{name}.PNG")),
    "Excel's UTF-8": text(PLAIN, ";", "\r\n", "utf-8-sig"),
    "Excel's CSV": text(PLAIN, ",", "\r\n", "cp1252"),
    "Excel's Unicode text": text(PLAIN, "\t", "\r\n", "utf-16"),
    "spaces": text(PLAIN, ", "),
    "no header": text(PLAIN[1:], " "),
    "label first": text(row[::-1] for row in PLAIN),
    "titles and gaps": text([("My photos", ""), ("Saved", "today"), ("", ""), *PLAIN[:3], ("", ""), *PLAIN[3:]]),
    "pandas' index": text([("", "id", "breed"), *((str(i + 7), *row) for i, row in enumerate(PLAIN[:0:-1]))]),
    "more columns": text([(*PLAIN[0], "site"), *((*row, "xy"[i % 2]) for i, row in enumerate(PLAIN[1:]))]),
    "lost and repeated rows": text([PLAIN[0], ("gone.png", "café"), *PLAIN[1:], PLAIN[1]]),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it(prepare, form):
    assert prepare(TABLES[form]) == LABELS


def test_a_workbook(prepare):
    book = Workbook()
    book.active.append(["Read", "me"])
    sheet = book.create_sheet()
    for row in renamed(int):
        sheet.append(row)
    book.save("labels.xlsx")
    assert prepare("labels.xlsx") == LABELS


@pytest.mark.parametrize("seed", range(8))
def test_utf_8_is_never_taken_for_another_encoding(prepare, seed):
    draw = random.Random(seed)
    names = draw.sample(["é", "Größe", "猫", "кот", "ñu", "£5", "🌿", "µm", "قط", "狗", "≥5µm"], 2)
    labels = {name: names[i % 2] for i, name in enumerate(LABELS)}
    assert prepare(text([(name, label, f"{draw.getrandbits(128):x}") for name, label in labels.items()])) == labels


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        *(
            (names, encoding)
            for names in (("猫", "狗"), ("≥5µm", "naïve"))
            for encoding in ("utf-8", "utf-8-sig", "utf-16")
        ),
        (("Größe", "µm"), "cp1252"),
    ],
)
def test_a_short_table_keeps_its_letters(prepare, names, encoding):
    labels = {name: names[i % 2] for i, name in enumerate(list(LABELS)[:4])}
    assert prepare(text(labels.items(), encoding=encoding)) == labels


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (("½", "€", "a"), "cp1252"),
        (("é", "a", "b"), "cp1252"),
        (("猫", "犬", "鳥"), "shift_jis"),
        (("りんご", "みかん", "ぶどう"), "shift_jis"),
        (("猫", "狗", "鸟"), "gbk"),
        (("кошка", "собака", "птица"), "cp1251"),
    ],
)
def test_another_encoding_gives_the_right_names_or_a_stop_that_the_flag_settles(prepare, names, encoding):
    labels = {name: names[i % 3] for i, name in enumerate(LABELS)}
    table = text(labels.items(), encoding=encoding)
    unaided = prepare(table)
    assert unaided == labels or "pass --encoding" in unaided
    assert prepare(table, "--encoding", encoding) == labels
    assert "cannot be read as ascii" in prepare(table, "--encoding", "ascii")


def test_columns_that_are_not_evident_are_asked_for(prepare):
    table = text([("id", "site", "species"), *((n, "xy"[int(n) % 2], label) for n, label in LABELS.items())])
    assert "--label-column with one of 'site', 'species'" in prepare(table)
    assert prepare(table, "--label-column", "Species") == prepare(table, "--label-column", 3) == LABELS
    assert "Choose from 'id', 'site', 'species'" in prepare(table, "--label-column", "kind")
    pairs = text([("left", "right", "label"), *zip(LABELS, reversed(LABELS), LABELS.values(), strict=True)])
    assert "--file-column with one of 'left', 'right'" in prepare(pairs)
    assert prepare(pairs, "--file-column", "left") == LABELS
    assert "no label for it" in prepare(text([("id", "label", "site"), *((n, "", "xy"[int(n) % 2]) for n in LABELS)]))
    assert "No column" in prepare(text([("a.png", "x"), ("b.png", "y")]))


def test_labels_stay_inside_the_data_set_and_gaps_are_listed(prepare, tmp_path):
    rows = [("007", "../up"), ("008", "../up"), ("009", "b"), ("010", "b"), ("011", "b"), ("99", "b")]
    up = "\N{ONE DOT LEADER}.\N{DIVISION SLASH}up"
    assert prepare(text(rows)) == {"007": up, "008": up, "009": "b", "010": "b", "011": "b"}
    skipped = (tmp_path / "data/skipped.txt").read_text()
    for line in ("99: in the table, but", "train/012.png: the table has no label"):
        assert line in skipped
