"""The weights that we distilled ourselves. Each is a published source, and an update that comes with the package.

A released file never changes: better weights get a new tag. `scripts/make_weights.py` made them.
"""

from pathlib import Path

DINOV2_TAG, AUGREG_TAG, ANYSIZE_TAG = "lvd142m_distilled", "augreg_distilled", "anysize"
_DINOV2_SMALL = "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
_AUGREG_SMALL = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k@7e2c55630205e1266030f18370f4c6ed1a514b52"
_AUGREG_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k@7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106"
SOURCES = {  # each is pinned, since an update fits no other weights
    f"vit_relbias_dinov2_small.{DINOV2_TAG}": _DINOV2_SMALL,
    f"vit_rope_axial_small.{ANYSIZE_TAG}": _AUGREG_SMALL,
    f"vit_rope_axial_small.{AUGREG_TAG}": _AUGREG_SMALL,
    f"vit_rope_axial_tiny.{ANYSIZE_TAG}": _AUGREG_TINY,
}
PHOTOS = (
    "about 2,500 photos from ImageNet and BSDS500, which are offered for non-commercial research, and from COCO and "
    "the NIPS 2017 adversarial competition, which are under Flickr's Creative Commons licences"
)


def update_file(name: str) -> Path | None:
    """The update of a name with its tag, if these weights are our own."""
    return Path(__file__).with_name("updates") / f"{name}.safetensors" if name in SOURCES else None


def repository_of(name: str) -> str:
    return SOURCES[name].partition("@")[0]


def origin_of(name: str) -> str:
    source = repository_of(name)
    return f"{name} is {source} (Apache-2.0) with an update of timm-rope-vit's (Apache-2.0), made on {PHOTOS}."
