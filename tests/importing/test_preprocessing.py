"""An image processor's settings, against the processor itself on a real photo."""

import math
import random

import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from timm.data import create_transform
from torch.testing import assert_close

from timm_rope_vit.formats.transformers.preprocessing import read_preprocessing

PHOTO = Image.fromarray(load_sample_image("china.jpg"))


def read(processor, **settings):
    return read_preprocessing({"image_processor_type": f"{processor}ImageProcessor", **settings}, "vit", (3, 224, 224))


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        *[(name, {}) for name in ("ViT", "DeiT", "Beit", "Bit", "CLIP", "Siglip", "DINOv3ViT")],
        ("ViT", {"size": {"height": 96, "width": 160}, "resample": 3, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.4}),
        ("ViT", {"size": 100, "do_normalize": False}),
        ("ViT", {"rescale_factor": 1 / 127.5}),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}),
        ("Beit", {"size": 233, "crop_size": 224, "do_center_crop": True}),
        ("CLIP", {"size": 336, "crop_size": 336}),
        ("Bit", {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}),
    ],
)
def test_a_photo_comes_out_as_from_the_processor(processor, settings):
    cfg, photo = read(processor, **settings), PHOTO.crop((0, 0, 636, 427))  # its crops need no rounding up
    expected = getattr(transformers, f"{processor}ImageProcessor")(**settings)(photo, return_tensors="pt").pixel_values
    grey_levels = 255 * torch.tensor(cfg["std"])[:, None, None]
    error = (create_transform(**cfg)(photo) - expected[0]).abs() * grey_levels
    assert error.max() < 2.01 and error.mean() < 0.4  # Pillow and torchvision round their resizing differently


def test_a_crop_may_lie_one_pixel_from_transformers_and_no_one_is_warned():
    cfg = read("Bit", size=256)
    expected = transformers.BitImageProcessor(size=256)(PHOTO, return_tensors="pt").pixel_values[0]
    assert_close(create_transform(**cfg)(PHOTO)[..., :-1], expected[..., 1:], rtol=0, atol=0.04)


def test_timm_resizes_to_the_processors_size_whatever_the_crop():
    numbers = random.Random(0)
    for _ in range(2000):
        crop = numbers.randint(8, 600)
        size = numbers.randint(crop, 700)
        assert math.floor(crop / read("DeiT", size=size, crop_size=crop)["crop_pct"]) == size


@pytest.mark.parametrize(
    ("processor", "settings", "named"),
    [
        ("ViT", {"do_resize": False}, "do_resize=false"),
        ("ViT", {"size": {"shortest_edge": 224}}, "shortest_edge without do_center_crop"),
        ("Bit", {"size": {"shortest_edge": 224, "longest_edge": 300}}, "longest_edge"),
        ("DeiT", {"crop_size": {"height": 224, "width": 128}}, "crop_size of"),
        ("ViT", {"do_pad": True}, "do_pad=true"),
        ("ConvNext", {}, "ConvNextImageProcessor"),
    ],
)
def test_what_timm_cannot_say_is_named(processor, settings, named):
    with pytest.warns(UserWarning, match=named):
        read(processor, **settings)


@pytest.mark.parametrize("value", [None, "N/A", math.nan])
def test_a_mean_that_is_no_number_is_refused(value):
    with pytest.raises(ValueError, match="image_mean and image_std must be numbers"):
        read("ViT", image_mean=[0.5, value, 0.5])


@pytest.mark.parametrize(("model_type", "red"), [("vit", 0.5), ("swin", 0.485), ("dinov2_with_registers", 0.485)])
def test_without_a_processor_the_familys_statistics_are_assumed_aloud(model_type, red):
    with pytest.warns(UserWarning, match=rf"No preprocessor_config.*\(32, 48\).*mean \({red}"):
        cfg = read_preprocessing(None, model_type, (3, 32, 48))
    assert (cfg["input_size"], cfg["mean"][0]) == ((3, 32, 48), red)
