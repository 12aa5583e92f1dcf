"""Draw the shapes of LabelMe's and COCO's JSON files as masks."""

import base64
import io
import json
import math
from collections import defaultdict
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco

BACKGROUND = "background"  # whatever no shape covers
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as LabelMe draws them


def photos_of_polygons(file: Path) -> list[str]:
    """The names of the photos that this file annotates. Any other file has none."""
    content = _load(file) if file.suffix.lower() == ".json" and file.is_file() else {}
    if "shapes" in content:
        return [f"{file.stem}.json"]  # it follows a photo that was renamed with it, as `imagePath` does not
    return list(content.get("by_photo", ()))


def draw_polygons(file: str, photo: str, size: tuple[int, int]) -> tuple[np.ndarray, list[str]]:
    """A map of values, and the name of each. Its size is the one that the file states, or else `size`."""
    content = _load(Path(file))
    names = {BACKGROUND: 0}
    if "shapes" in content:
        canvas = Image.new("I", (content.get("imageWidth") or size[0], content.get("imageHeight") or size[1]))
        for shape in content["shapes"]:
            _draw_shape(canvas, shape, names.setdefault(shape["label"], len(names)))
        return np.asarray(canvas), list(names)

    namesakes = [name for name in content["by_photo"] if Path(name).stem.casefold() == Path(photo).stem.casefold()]
    image, annotations = content["by_photo"][max(namesakes, key=Path(photo).absolute().match)]
    height, width = image.get("height") or size[1], image.get("width") or size[0]
    name_of = {category["id"]: category["name"] for category in content["categories"]}
    values = np.zeros((height, width), np.int32)
    for annotation in sorted(annotations, key=lambda own: -own.get("area", 0)):  # small objects stay in view
        if not (shape := annotation.get("segmentation")):
            raise ValueError("an object has a box but no outline; export it with segmentations")
        is_encoded = isinstance(shape, dict) and isinstance(shape["counts"], str)
        runs = shape if is_encoded else coco.frPyObjects(shape, height, width)
        is_inside = np.atleast_3d(coco.decode(runs)).any(axis=2)
        values[is_inside] = names.setdefault(name_of[annotation["category_id"]], len(names))
    return values, list(names)


def _draw_shape(canvas: Image.Image, shape: dict[str, Any], value: int) -> None:
    draw, points, kind = ImageDraw.Draw(canvas), list(map(tuple, shape["points"])), shape.get("shape_type") or "polygon"
    (left, top), (right, bottom) = np.min(points, axis=0), np.max(points, axis=0)
    if kind == "rectangle":
        draw.rectangle((left, top, right, bottom), value)
    elif kind in ("circle", "point"):
        (x, y), radius = points[0], math.dist(*points) if kind == "circle" else _POINT_RADIUS
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), value)
    elif kind in ("line", "linestrip"):
        draw.line(points, value, _LINE_WIDTH)
    elif kind == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as picture:
            canvas.paste(value, (int(left), int(top)), Image.fromarray(np.asarray(picture) > 0))
    elif kind in ("polygon", "oriented_rectangle"):
        draw.polygon(points, value)
    else:
        raise ValueError(f"it has a shape of the kind {kind!r}; draw that as a polygon")


@lru_cache(maxsize=4)
def _parsed(file: Path, version: object) -> dict[str, Any]:
    """A COCO file gains `by_photo`: each photo's name -> its entry and its annotations."""
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}). Export it again, or move it away.") from error
    if not isinstance(content, dict):
        return {}
    if {"images", "annotations", "categories"} <= content.keys():
        annotations = defaultdict(list)
        for annotation in content["annotations"]:
            annotations[annotation["image_id"]].append(annotation)
        names = {PureWindowsPath(image["file_name"]).as_posix(): image for image in content["images"]}
        content["by_photo"] = {name: (image, annotations[image["id"]]) for name, image in names.items()}
    return content


def _load(file: Path) -> dict[str, Any]:
    return _parsed(file.absolute(), file.stat().st_mtime_ns)
