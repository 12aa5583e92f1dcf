"""The weights that we distilled ourselves. Each is a published source, and an update that comes with the package.

A released file never changes: better weights get a new tag. `scripts/make_weights.py` made them.
"""

from pathlib import Path

DINOV2_TAG, AUGREG_TAG = "lvd142m_distilled", "augreg_distilled"
SOURCES = {
    f"vit_relbias_dinov2_small.{DINOV2_TAG}": "facebook/dinov2-small",
    f"vit_rope_axial_small.{AUGREG_TAG}": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
}
PHOTOS = (
    "about 2,500 photos from ImageNet and BSDS500, which are offered for non-commercial research, and from COCO and "
    "the NIPS 2017 adversarial competition, which are under Flickr's Creative Commons licences"
)


def update_file(name: str) -> Path | None:
    """The update of a name with its tag, if these weights are our own."""
    return Path(__file__).with_name("updates") / f"{name}.safetensors" if name in SOURCES else None


def origin_of(name: str) -> str:
    return f"{name} is {SOURCES[name]} (Apache-2.0) with an update of timm-rope-vit's (Apache-2.0), made on {PHOTOS}."
