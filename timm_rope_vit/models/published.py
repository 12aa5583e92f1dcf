"""The published weights of each entrypoint, as timm's pretrained configs."""

from dataclasses import replace
from typing import Any

from timm.models import PretrainedCfg, get_pretrained_cfg

from ..formats.notes import Cfg, write_note
from .own_weights import ANYSIZE_TAG, AUGREG_TAG, DINOV2_TAG, SOURCES, origin_of

_AUGREG = "augreg_in21k_ft_in1k"
_SWIN_TAGS = {
    "tiny": ("ms_in1k", "ms_in22k_ft_in1k", "ms_in22k"),
    "small": ("ms_in22k_ft_in1k", "ms_in1k", "ms_in22k"),
    "base": ("ms_in22k_ft_in1k", "ms_in1k", "ms_in22k"),
    "large": ("ms_in22k_ft_in1k", "ms_in22k"),
}
_BEIT_TAGS = (
    ("beit", "in22k_ft_in22k_in1k"),
    ("beit", "in22k_ft_in22k"),
    ("beitv2", "in1k_ft_in22k_in1k"),
    ("beitv2", "in1k_ft_in1k"),
    ("beitv2", "in1k_ft_in22k"),
)
_SWINV2_IN1K = ("window8_256.ms_in1k", "window16_256.ms_in1k")
_SWINV2_IN22K = (
    "window12to16_192to256.ms_in22k_ft_in1k",
    "window12to24_192to384.ms_in22k_ft_in1k",
    "window12_192.ms_in22k",
)
_SWINV2_TAGS = {
    "tiny": _SWINV2_IN1K,
    "small": _SWINV2_IN1K,
    "base": _SWINV2_IN22K + _SWINV2_IN1K,
    "large": _SWINV2_IN22K,
}
# A last stage whose map was smaller than the window was trained with the map as its window.
_SWINV2_WINDOWS: dict[str, dict[str, Any]] = {
    "window8_256": {"img_size": 256, "window_size": 8},
    "window16_256": {"img_size": 256, "window_size": (16, 16, 16, 8)},
    "window12_192": {"img_size": 192, "window_size": (12, 12, 12, 6)},
    "window12to16_192to256": {"img_size": 256, "window_size": (16, 16, 16, 8)},
    "window12to24_192to384": {"img_size": 384, "window_size": (24, 24, 24, 12)},
}


def tag_arguments(name: str, tag: str | None) -> dict[str, Any]:
    """The arguments that belong to these weights rather than to the name, such as SwinV2's sizes and windows."""
    if tag == _AUGREG:  # it was trained without RoPE, so naming that starts its frequencies at zero
        return {"init_values": 0, "rope": "mixed"}
    if tag == AUGREG_TAG:
        return {"init_values": 0}
    if tag == ANYSIZE_TAG:
        return {"init_values": 0, "coords": "rescaled"}
    variant = (tag or "").partition("_ms_")[0]
    if not name.startswith("swinv2") or variant not in _SWINV2_WINDOWS:
        return {}
    return _SWINV2_WINDOWS[variant] | ({"pretrained_window_sizes": (12, 12, 12, 6)} if "12to" in variant else {})


def pretrained_cfgs(family: str, size: str) -> dict[str, PretrainedCfg]:
    """Configs by tag, the default first. A model without published weights has an untagged one."""
    family = family.replace("pyramid_rope", "rope")  # a pyramid adds no weights to its backbone
    backbone, _, encoding = family.partition("_")
    if backbone == "swin":
        plain = PretrainedCfg(pool_size=(7, 7), first_conv="patch_embed.proj", classifier="head.fc")
    else:
        plain = PretrainedCfg(crop_pct=0.9, first_conv="patch_embed.proj", classifier="head")

    if family == "swinv2_relbias":
        return {tag.replace(".", "_"): _from_timm(f"swinv2_{size}_{tag}") for tag in _SWINV2_TAGS[size]}
    headless = replace(plain, num_classes=0, crop_pct=1.0, license="apache-2.0")
    if family == "vit_pyramid_dinov2":
        return {"lvd142m": replace(headless, hf_hub_id=f"facebook/dinov2-{size}", input_size=(3, 518, 518))}
    if family == "vit_relbias_dinov2":
        return {DINOV2_TAG: _with_our_update(headless, f"{family}_{size}.{DINOV2_TAG}")}
    if family == "vit_relbias_sam":  # SAM fits the longer side, and pads the other
        cfg = replace(headless, input_size=(3, 1024, 1024), crop_mode="border", interpolation="bilinear")
        return {"sa1b": replace(cfg, hf_hub_id=f"facebook/sam-vit-{size}")}
    if family == "swin_relbias":
        cfgs = {tag: _from_timm(f"swin_{size}_patch4_window7_224.{tag}") for tag in _SWIN_TAGS[size]}
        # As the processor in Microsoft's repositories does, these resize the whole image and crop nothing.
        repo = f"microsoft/swin-{size}-patch4-window7-224"
        cfgs["ms_hf_in1k"] = replace(plain, hf_hub_id=repo, crop_pct=1.0, crop_mode="squash", license="apache-2.0")
        return cfgs
    if family == "vit_relbias" and size in ("base", "large"):
        return {f"{name}_{tag}": _from_timm(f"{name}_{size}_patch16_224.{tag}") for name, tag in _BEIT_TAGS}
    if family.startswith("swin_rope") and size != "large":
        repo = f"naver-ai/{family}_{size}_patch4_window7_224"
        return {"naver_in1k": replace(plain, hf_hub_id=repo, hf_hub_filename="pytorch_model.bin", license="unknown")}
    if family.startswith("vit_rope") and size != "tiny":
        variant = encoding.replace("_axial", "")
        cfgs = {"naver_in1k": _from_timm(f"vit_{size}_patch16_{variant}_224.naver_in1k")}
        repo = f"naver-ai/{encoding}_deit_{size}_patch16_LS"
        cfgs["naver_original_in1k"] = replace(cfgs["naver_in1k"], hf_hub_id=repo, hf_hub_filename="pytorch_model.bin")
        if (family, size) == ("vit_rope_mixed_ape", "small"):
            cfgs[_AUGREG] = _from_timm(f"vit_small_patch16_224.{_AUGREG}")
        return cfgs | _from_augreg(family, size)
    # The star keeps the bare name the default. A tag has arguments of its own, which would change that model.
    return _from_augreg(family, size) | {"*": plain}


def _from_augreg(family: str, size: str) -> dict[str, PretrainedCfg]:
    tags = [tag for tag in (ANYSIZE_TAG, AUGREG_TAG) if f"{family}_{size}.{tag}" in SOURCES]
    source = f"vit_{size}_patch16_224.{_AUGREG}"
    return {tag: _with_our_update(_from_timm(source), f"{family}_{size}.{tag}") for tag in tags}


def _with_our_update(source: PretrainedCfg, name: str) -> PretrainedCfg:
    """timm downloads the source. The note goes with the model into every card."""
    entries: Cfg = {"hf_hub_id": SOURCES[name]}
    write_note(entries, "distilled", origin_of(name))
    return replace(source, **entries)


def _from_timm(name: str) -> PretrainedCfg:
    """timm's own preprocessing, licence and Hub id for these weights, freed from their fixed size."""
    cfg = get_pretrained_cfg(name, allow_unregistered=False)
    assert cfg is not None
    return replace(cfg, url=None, custom_load=False, fixed_input_size=False)
