"""The published weights of each entrypoint, as timm's pretrained configs."""

from dataclasses import replace

from timm.models import PretrainedCfg, get_pretrained_cfg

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


def pretrained_cfgs(family: str, size: str) -> dict[str, PretrainedCfg]:
    """Configs by tag, the default first. A model without weights has one, untagged."""
    backbone, _, encoding = family.partition("_")
    if backbone == "swin":
        plain = PretrainedCfg(pool_size=(7, 7), first_conv="patch_embed.proj", classifier="head.fc")
    else:
        plain = PretrainedCfg(crop_pct=0.9, first_conv="patch_embed.proj", classifier="head")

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
        return cfgs
    return {"": plain}


def _from_timm(name: str) -> PretrainedCfg:
    """timm's own preprocessing, licence and Hub id for these weights, freed from their fixed size."""
    cfg = get_pretrained_cfg(name, allow_unregistered=False)
    assert cfg is not None
    return replace(cfg, url=None, fixed_input_size=False)
