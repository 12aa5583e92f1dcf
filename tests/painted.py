"""Photos of shapes with their masks, saved as people save them."""

import numpy as np
import tifffile
from PIL import Image, ImageDraw

COLOURS = np.array([(0, 0, 0), (200, 30, 40), (20, 90, 250)], np.uint8)
_LOOKS = np.array([(90, 140, 70), (220, 200, 60), (40, 40, 160)])


def scene(seed, size=(70, 50)):
    """A noisy photo of a disc and a bar on grass, and each pixel's class."""
    draw, mask = np.random.default_rng(seed), Image.new("L", size)
    x, y, bar = (int(draw.integers(2, side)) for side in (size[0] // 2 - 5, size[1] - 26, size[0] // 2 - 14))
    ImageDraw.Draw(mask).ellipse((x, y, x + 22, y + 22), fill=1)
    ImageDraw.Draw(mask).rectangle((size[0] - bar - 10, 4, size[0] - bar, size[1] // 2 + 9), fill=2)
    classes = np.array(mask)
    return Image.fromarray((_LOOKS[classes] + draw.integers(0, 30, (*classes.shape, 3))).astype(np.uint8)), classes


def _with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette(COLOURS.tobytes())
    return image


SAVERS = {
    "palette": lambda classes, stem: _with_palette(classes).save(f"{stem}.png"),
    "rgb": lambda classes, stem: Image.fromarray(COLOURS[classes]).save(f"{stem}.png"),
    "grey": lambda classes, stem: Image.fromarray(np.uint8([0, 127, 255])[classes]).save(f"{stem}.png"),
    "index": lambda classes, stem: Image.fromarray(classes).save(f"{stem}.png"),
    "16 bits": lambda classes, stem: Image.fromarray(classes * np.uint16(1000)).save(f"{stem}.png"),
    "index tiff": lambda classes, stem: tifffile.imwrite(f"{stem}.tif", classes.astype(np.int32)),
    "palette tiff": lambda classes, stem: _with_palette(classes).save(f"{stem}.tif"),
    "rgb tiff": lambda classes, stem: tifffile.imwrite(f"{stem}.tif", COLOURS[classes]),
}


def paint(root, seeds, save=SAVERS["rgb"], suffix="", **options):
    """root/images/N.png and root/masks/N, whose classes it returns by name."""
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    truth = {}
    for seed in seeds:
        photo, truth[str(seed)] = scene(seed, **options)
        photo.save(root / f"images/{seed}.png")
        save(truth[str(seed)], root / f"masks/{seed}{suffix}")
    return truth


def as_scribbles(classes, stem):
    """Every sixth row is painted, on a transparent layer."""
    alpha = np.zeros_like(classes)
    alpha[::6] = 255
    Image.fromarray(np.dstack([COLOURS[classes] * (alpha[..., None] > 0), alpha])).save(f"{stem}.png")
