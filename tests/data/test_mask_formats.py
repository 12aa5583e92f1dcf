"""Masks as labelling tools save them are read exactly, or `prepare` stops and names the flag."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from painted import SAVERS, scene
from PIL import Image
from sources import suggested

from timm_rope_vit.data.dataset import open_prepared
from timm_rope_vit.data.masks.values import UNPAINTED, MaskValue, shown_colours

MASKS = "--masks", "masks"


def store(masks, save=SAVERS["index"]):
    for folder in ("photos", "masks"):
        Path(folder).mkdir(exist_ok=True)
    for number, mask in enumerate(masks):
        photo = np.random.default_rng(number).integers(256, size=(*mask.shape[:2], 3), dtype=np.uint8)
        Image.fromarray(photo).save(f"photos/{number}.png")
        save(mask, f"masks/{number}")


def named_pixels():
    """For each photo in order, the name of each pixel's class, which is empty where it is unpainted."""
    dataset = open_prepared(Path("data"))
    names = np.array([*dataset.classes, *[""] * (UNPAINTED + 1 - len(dataset.classes))])
    return [names[dataset.masks.read(row)] for row in sorted(dataset.rows, key=lambda row: int(Path(row.name).stem))]


def square(value, dtype=np.uint8):
    return np.pad(np.full((12, 12), value, dtype), 4)


@pytest.mark.parametrize("ids", [range(1, 101), (70, 71)], ids=["1 to 100", "70 and 71"])
def test_every_id_stays_a_class(prepared, ids):
    store(masks := list(map(square, ids)))
    prepared(*MASKS, "--validation", 0)
    np.testing.assert_equal(named_pixels(), [mask.astype(str) for mask in masks])


def test_ids_in_the_red_channel_stay_apart(prepared):
    store([np.dstack([square(value), square(0), square(0)]) for value in (1, 2, 3)])
    prepared(*MASKS)
    assert [own[9, 9] for own in named_pixels()] == ["#010000", "#020000", "#030000"]


@pytest.mark.parametrize("form", ["nodata", "VOC"])
def test_declared_nodata_and_vocs_border_are_unpainted(prepared, form):
    def save(mask, stem):
        tags = [(42113, "s", 0, "9", True)]
        return (
            tifffile.imwrite(f"{stem}.tif", mask, extratags=tags) if form == "nodata" else SAVERS["index"](mask, stem)
        )

    masks = [square(1), square(2)]
    for mask in masks:
        mask[3] = 9 if form == "nodata" else 255
    store(masks, save)
    prepared(*MASKS)
    np.testing.assert_equal(named_pixels(), [np.where(mask > 2, "", mask.astype(str)) for mask in masks])


def test_one_and_255_for_the_foreground_are_asked_about(prepared, refused):
    store([square(1), square(255), square(1)])
    prepared(*MASKS, *suggested(refused(*MASKS), "--binary")[:1])
    assert [own[9, 9] for own in named_pixels()] == ["foreground"] * 3


def test_specks_and_a_second_middle_grey_are_asked_about_in_turn(prepared, refused):
    masks = [np.kron([[0, grey, 255]], np.ones((200, 100))).astype(np.uint8) for grey in (127, 128)]
    masks[1][5, 5:8] = 233
    store(masks)
    ignoring = suggested(refused(*MASKS), "--ignore")
    assert "Some masks have 127 and others 128" in refused(*MASKS, *ignoring)
    Path("names.csv").write_text("myelin,127\nmyelin,128\n")
    prepared(*MASKS, *ignoring, "--labels", "names.csv")
    assert [set(own.flat) for own in named_pixels()] == [{"0", "myelin", "255"}, {"", "0", "myelin", "255"}]


def test_scribbles_on_0_are_asked_about(prepared, refused):
    strokes = np.zeros((60, 60), np.uint8)
    strokes[10:13, 5:40], strokes[40:43, 20:55] = 1, 2
    store([strokes, strokes.T])
    message = refused(*MASKS)
    prepared(*MASKS, *suggested(message, "--ignore"))
    assert set(named_pixels()[0].flat) == {"", "1", "2"}
    prepared(*MASKS, *suggested(message, "--background"))
    assert set(named_pixels()[0].flat) == {"background", "1", "2"}


@pytest.mark.parametrize("form", ["numbers", "files"])
def test_objects_become_one_class_by_the_flag_that_is_named(prepared, refused, form):
    def in_files(mask, stem):
        Path(stem).mkdir()
        for number in range(1, mask.max() + 1):
            Image.fromarray(mask == number).save(f"{stem}/object {number}.png")

    masks = [np.kron(np.arange(1, 1 + 4 * rows).reshape(rows, 4), square(1)).astype(np.uint16) for rows in (4, 5)]
    store(masks, in_files if form == "files" else SAVERS["index"])
    assert "--binary" in refused(*MASKS)
    prepared(*MASKS, "--binary")
    np.testing.assert_equal(named_pixels(), [np.where(mask, "foreground", "background") for mask in masks])


def test_vocs_folder_of_objects_is_not_taken_for_classes(refused):
    store([square(1), square(2)])
    assert "--binary" in refused("--masks", Path("masks").rename("SegmentationObject"))


def test_ten_thousand_ids_are_refused(refused):
    store([np.kron(np.arange(10_000).reshape(100, 100), np.ones((8, 8))).astype(np.uint16)])
    assert "more than 255 values" in refused(*MASKS)


@pytest.mark.parametrize("tool", ["LabelMe", "COCO"])
def test_polygons_are_drawn_with_their_names(prepared, tool):
    store([square(0), square(0)], lambda *_: None)
    triangle, names = [(2, 2), (18, 2), (2, 18)], ["cat", "dog"]
    if tool == "LabelMe":
        for number, name in enumerate(names):
            shapes = [{"label": name, "points": triangle, "shape_type": "polygon"}]
            Path(f"photos/{number}.json").write_text(json.dumps({"shapes": shapes, "imagePath": "elsewhere.png"}))
    else:
        outline = [np.ravel(triangle).tolist()]
        content = {
            "images": [{"id": n, "file_name": f"{n}.png", "height": 20, "width": 20} for n in range(2)],
            "categories": [{"id": 5 + n, "name": name} for n, name in enumerate(names)],
            "annotations": [{"image_id": n, "category_id": 5 + n, "segmentation": outline} for n in range(2)],
        }
        Path("masks/instances.json").write_text(json.dumps(content))
    prepared("--masks", "photos" if tool == "LabelMe" else "masks")
    assert [(own[5, 5], own[15, 15]) for own in named_pixels()] == [("cat", "background"), ("dog", "background")]


def test_labelmes_numbers_are_matched_through_their_names(prepared):
    def save(mask, stem):
        Path(stem).mkdir()
        Image.fromarray(mask).save(f"{stem}/label.png")
        Path(stem, "label_names.txt").write_text("_background_\n" + ("cat" if stem.endswith("0") else "dog"))

    store([square(1), square(1)], save)
    prepared(*MASKS)
    assert [own[9, 9] for own in named_pixels()] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("kind", "file", "text"),
    [
        ("rgb", "labelmap.txt", "# label:color_rgb:parts:actions\ngrass:0,0,0::\ndisc:200,30,40::\nbar:20,90,250::\n"),
        ("index", "masks/_classes.csv", "Pixel Value, Class\n0, grass\n1, disc\n2, bar\n"),
    ],
)
def test_a_tools_table_names_the_classes_without_a_flag(prepared, kind, file, text):
    store(masks := [scene(seed)[1] for seed in range(2)], SAVERS[kind])
    Path(file).write_text(text)
    prepared(*MASKS)
    np.testing.assert_equal(named_pixels(), np.array(["grass", "disc", "bar"])[np.array(masks)])


def test_ids_are_shown_in_colours_that_can_be_told_apart():
    colours = shown_colours(list(map(MaskValue, range(11)))).astype(float)
    assert np.sort(np.linalg.norm(colours[:, None] - colours, axis=2), axis=1)[:, 1].min() > 80
