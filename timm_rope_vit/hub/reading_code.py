"""The code with which a card reads an image where this package is absent. The tests hold it to `read_image`."""

from ..data.images import MODES

IMPORTS = "import io\n\nimport numpy as np\nfrom PIL import ExifTags, Image, ImageCms, ImageOps\n"

_OWN_WHITE_LEVEL = """\
    brightest = np.sort(values, axis=None)[-1 - values.size // 10_000]  # a few hot pixels do not count
    white = next(2**bits - 1 for bits in range(8, 65, 2) if brightest < 2**bits)
"""
_ON_WHITE = """\
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
"""
_WITHOUT_FOURTH_BAND = """\
    if values.shape[2:] == (4,) and np.isin(values[..., 3], (0, values[..., 3].max())).mean() <= 0.5:
        values = values[..., :3]  # a measured band, and not transparency
"""
_CODE = '''\
def to_8_bits(values):
{fourth_band}{white_level}\
    white = 1 if values.dtype.kind == "f" else min(white, np.iinfo(values.dtype).max)
    return Image.fromarray(np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8))


def read_image(file):
    """Upright, with 8 bits and in sRGB, as the model was trained. For HEIC, register pi_heif's opener first."""
    tag = ExifTags.Base
    with open(file, "rb") as stream:
        image = Image.open(stream)
        profile, tiff = image.info.get("icc_profile"), dict(getattr(image, "tag_v2", {{}}))
        is_deep = ";16" in str(image.tile) or max(tiff.get(tag.BitsPerSample, [8])) > 8
        if (is_deep and image.mode[0] not in "IF") or tag.ExtraSamples in tiff:
            import imagecodecs  # Pillow misreads deep colour and a fourth band

            orientation, values = image.getexif().get(tag.Orientation, 1), imagecodecs.imread(file)
            image = to_8_bits(np.moveaxis(values, 0, 2) if tiff.get(tag.PlanarConfiguration) == 2 else values)
            image.getexif()[tag.Orientation] = orientation
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        image = to_8_bits(np.asarray(image))
        image = ImageOps.invert(image) if tiff.get(tag.PhotometricInterpretation) == 0 else image
    if profile and (space := {{b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}}.get(profile[16:20])):
        alpha, srgb = image.convert("RGBA").getchannel("A"), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image.convert(space), io.BytesIO(profile), srgb, outputMode="RGB")
        image.putalpha(alpha)
{on_white}\
    return image.convert("{mode}")
'''


def reading_code(channels: int, white_level: int | None) -> str:
    """The definition of `read_image(file)`, which needs `IMPORTS`."""
    return _CODE.format(
        fourth_band="" if channels == 4 else _WITHOUT_FOURTH_BAND,
        white_level=f"    white = {white_level}\n" if white_level else _OWN_WHITE_LEVEL,
        on_white="" if channels == 4 else _ON_WHITE,
        mode=MODES[channels],
    )
