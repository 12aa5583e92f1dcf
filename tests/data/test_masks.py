from pathlib import Path

import numpy as np
import pytest
from painted import COLOURS, SAVERS, as_scribbles, paint, scene
from PIL import ExifTags, Image, ImageFilter
from support import contents

from timm_rope_vit.data.dataset import open_prepared
from timm_rope_vit.data.masks.values import UNPAINTED, colours_of_keys

HERE, DATA = Path(), Path("data")


@pytest.fixture
def prepare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags, images="images", masks="masks": cli("prepare", images, DATA, "--masks", masks, *flags)


def prepared(*splits):
    """Each photo's name -> its classes, numbered as in the scenes."""
    dataset = open_prepared(DATA)
    is_blue = np.allclose(colours_of_keys(dataset.masks.values[1].key), COLOURS[2], atol=20)
    order = [2, 1] if is_blue else [1, 2]  # colours have no order of their own
    renumbered = np.array([0, *order, *range(3, 256)])
    rows = [row for row in dataset.rows if not splits or row.split in splits]
    return {Path(row.name).stem: renumbered[dataset.masks.read(row)] for row in rows}


def read_classes(folder):
    return open_prepared(folder).classes


@pytest.mark.parametrize(
    ("kind", "suffix"), list(zip(SAVERS, ["", "_mask", "-labels", "_gt", ".jpg", "", " mask", "_L"], strict=True))
)
def test_every_kind_of_mask_gives_the_same_classes(prepare, kind, suffix):
    truth = paint(HERE, range(3), SAVERS[kind], suffix)
    code, out, err = prepare()
    assert (code, err) == (0, "")
    np.testing.assert_equal(prepared("train"), truth)
    assert f"{np.mean([classes == 1 for classes in truth.values()]):.2%}" in out


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_black_and_white_are_two_classes(prepare, mode):
    truth = paint(HERE, range(2), lambda classes, stem: Image.fromarray(classes == 1).convert(mode).save(f"{stem}.png"))
    assert prepare()[0] == 0
    np.testing.assert_equal(prepared(), {name: classes == 1 for name, classes in truth.items()})


@pytest.mark.parametrize("colours", [COLOURS, np.uint8([0, 127, 255])], ids=["rgb", "grey"])
@pytest.mark.parametrize("damage", ["jpeg", "antialiasing"])
def test_stray_colours_become_no_classes(prepare, damage, colours):
    def save(classes, stem):
        image = Image.fromarray(colours[classes])
        if damage == "jpeg":
            image.save(f"{stem}.jpg", quality=85)
        else:
            image.filter(ImageFilter.GaussianBlur(0.5)).save(f"{stem}.png")

    truth = paint(HERE, range(4), save)
    _, out, err = prepare()
    assert "stray colours" in out, err
    assert len(read_classes(DATA)) == 3
    for name, classes in prepared().items():
        assert (classes == truth[name]).mean() > 0.93


def test_adjacent_greys_are_classes_but_two_spellings_of_one_are_asked_about(prepare):
    def paint_in(*greys):
        for seeds, own in zip(([0, 1], [2]), np.uint8(greys), strict=True):
            paint(HERE, seeds, lambda classes, stem, own=own: Image.fromarray(own[classes]).save(f"{stem}.png"))

    paint_in([0, 127, 255], [0, 128, 255])
    assert "Some masks have 127 and others 128" in prepare()[2]
    paint_in([41, 81, 82], [41, 81, 82])
    assert (prepare()[0], read_classes(DATA)) == (0, ["41", "81", "82"])


def test_a_line_one_pixel_wide_is_a_class(prepare):
    def with_a_crack(classes, stem):
        colours = COLOURS[classes]
        colours[47] = 255, 255, 0
        Image.fromarray(colours).save(f"{stem}.png")

    paint(HERE, range(2), with_a_crack)
    _, out, err = prepare()
    assert "#ffff00" in out, err


def test_transparent_and_ignored_pixels_are_unpainted(prepare):
    truth = paint(HERE, range(2), as_scribbles)
    assert prepare("--ignore", "20,90,250")[0] == 0
    for name, classes in prepared().items():
        expected = np.full_like(classes, UNPAINTED)
        expected[::6] = np.where(truth[name] == 2, UNPAINTED, truth[name])[::6]
        np.testing.assert_equal(classes, expected)


@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
@pytest.mark.parametrize("painted_on", ["stored", "upright"])
def test_a_mask_follows_its_photos_rotation(prepare, orientation, painted_on):
    truth, exif = paint(HERE, [1], SAVERS["index"]), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    to_stored = {2: np.fliplr, 3: lambda x: np.rot90(x, 2), 6: np.rot90, 8: lambda x: np.rot90(x, -1)}[orientation]
    Path("images/1.png").unlink()
    Image.fromarray(to_stored(np.array(scene(1)[0]))).save("images/1.jpg", exif=exif)
    if painted_on == "stored":
        Image.fromarray(to_stored(truth["1"])).save("masks/1.png")
    assert prepare()[0] == 0
    np.testing.assert_equal(prepared(), truth)


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        ("index", "value,name\n0,grass\n1,disc\n2,bar é\n"),
        ("index", "name,value\ngrass,0.0\ndisc,1.0\nbar é,2.0\n"),
        ("palette", "\ufeffgrass;0\r\ndisc;1\r\nbar é;2\r\n"),
        ("palette", "name,r,g,b\ngrass,0,0,0\ndisc,200,30,40\nbar é,20,90,250\n"),
        ("palette", "B,G,R,name\n0,0,0,grass\n40.0,30.0,200.0,disc\n250,90,20,bar é\n"),
        ("palette", "grass\t#000000\ndisc\t#C81E28\nbar é\t#145AFA\n"),
    ],
)
def test_a_table_names_the_classes(prepare, kind, table):
    paint(HERE, range(2), SAVERS[kind])
    Path("names.csv").write_text(table, encoding="utf-8")
    assert prepare("--labels", "names.csv")[0] == 0
    assert read_classes(DATA) == ["grass", "disc", "bar é"]


@pytest.mark.parametrize(
    ("count", "flags", "held_out"), [(1, [], 0), (10, [], 0), (25, [], 5), (10, ["--validation=0.2"], 2)]
)
def test_few_images_all_train(prepare, count, flags, held_out):
    paint(HERE, range(count))
    assert prepare(*flags)[0] == 0
    assert (len(prepared("train")), len(prepared("validation"))) == (count - held_out, held_out)


def test_existing_splits_are_kept_and_masks_are_found_beside_the_photos(prepare):
    truth = paint(Path("set/train"), range(6)), paint(Path("set/test"), range(6, 8))
    before = contents(Path("set"))
    assert prepare(images="set", masks="set")[0] == 0
    np.testing.assert_equal((prepared("train"), prepared("test")), truth)
    assert prepare("--overwrite", images="set", masks="set")[0] == 0
    assert contents(Path("set")) == before


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda: Image.new("RGB", (35, 25)).save("masks/1.png"), "1.png: is 35 x 25, but"),
        (lambda: Image.new("RGB", (70, 50)).save("masks/9.png"), "9.png"),
        (lambda: Image.new("RGB", (70, 50)).save("masks/1_mask.png"), "has several masks"),
        (lambda: Path("masks/1.png").write_bytes(b"\x89PNG"), "1.png: not"),
        (lambda: [scene(seed + 9)[0].save(f"masks/{seed}.png") for seed in range(2)], "as photos do"),
        (lambda: [Image.new("L", (70, 50)).save(f"masks/{seed}.png") for seed in range(2)], "needs two classes"),
    ],
)
def test_a_mask_that_cannot_be_used_is_named_and_nothing_is_written(prepare, spoil, words):
    paint(HERE, range(2))
    spoil()
    code, _, err = prepare()
    assert (code, words in err, DATA.exists()) == (1, True, False), err


def test_a_photo_without_a_mask_is_listed(prepare):
    paint(HERE, range(3))
    Path("masks/2.png").unlink()
    assert prepare()[0] == 0
    assert "2.png: it has no mask" in (DATA / "skipped.txt").read_text()
