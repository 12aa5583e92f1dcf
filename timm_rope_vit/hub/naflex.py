"""NaFlex preprocessing: an image keeps its shape, and is resized to at most `max_seq_len` patches."""

import math

import torch
from einops import rearrange

from ..formats.notes import read_note, write_note
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from ..models.vit import VisionTransformer


def record_max_seq_len(model: TimmModel, max_seq_len: int) -> None:
    """Add it to the model's config. Tools that know only crops get the one that NaFlex equals on a square image."""
    if not _takes_naflex(model):
        raise ValueError("max_seq_len is for a ViT on images. Describe this model's input with input_size instead.")
    if type(max_seq_len) is not int or max_seq_len < 1:
        raise ValueError(f"max_seq_len must be a positive whole number of patches, not {max_seq_len!r}.")
    cfg = model.pretrained_cfg
    cfg.update(input_size=_square_input(model, max_seq_len), crop_pct=1.0, crop_mode="center")
    write_note(cfg, "max_seq_len", max_seq_len)


def max_seq_len_of(model: TimmModel) -> int | None:
    """The recorded number of patches. None if the model crops its images, or was given another input size since."""
    recorded = read_note(model.pretrained_cfg, "max_seq_len") if _takes_naflex(model) else None
    if recorded is None or tuple(model.pretrained_cfg["input_size"][1:]) != _square_input(model, int(recorded))[1:]:
        return None
    return int(recorded)


@torch.no_grad()
def undo_channels_first(model: TimmModel) -> None:
    """Reorder a stem that was trained on flat channels-first patches, so that it computes the same on images.

    A flat patch does not show its order, so the model read each as (row, column, channel), and learned to fit that.
    """
    weight = backbone_of(model).patch_embed.proj.weight
    weight.copy_(rearrange(weight, "dim channel row column -> dim (row column channel)").clone().view_as(weight))


def _takes_naflex(model: TimmModel) -> bool:
    return isinstance(model, VisionTransformer) and model.patch_embed.num_axes == 2


def _square_input(model: TimmModel, max_seq_len: int) -> tuple[int, ...]:
    return backbone_of(model).in_chans, *(
        math.isqrt(max_seq_len) * side for side in backbone_of(model).patch_embed.patch_size
    )
