"""One description per checkpoint format, shared by `pretrained=True` and `convert`.

To add a format, describe it as a `Format` in a file of its own, and list it here.
"""

from dataclasses import replace

from . import sam, swin, video_swin, vit
from .format import Format
from .transformers import beit, clip, dinov2, dinov3, siglip
from .transformers import sam as transformers_sam
from .transformers import swin as transformers_swin
from .transformers import vit as transformers_vit

# Our files record their conventions, so they are whatever has our stem and no other format's evidence.
OURS = Format("timm_rope_vit", None, r"patch_embed\.proj\.weight", lambda state, target: state)

FORMATS = (
    transformers_swin.SWIN,
    transformers_swin.SWINV2,
    transformers_sam.SAM,
    dinov3.DINOV3,
    dinov2.DINOV2,
    beit.BEIT,
    transformers_vit.VIT,
    clip.CLIP,
    siglip.SIGLIP,
    swin.SWIN,
    swin.SWINV2,
    video_swin.VIDEO_SWIN,
    sam.SAM,
    vit.NAVER_MIXED,
    vit.TIMM_MIXED,
    vit.BEIT,
    vit.AXIAL_OR_NONE,
    replace(OURS, evidence="pos_embed_grid"),
    vit.PLAIN,
    OURS,
)
