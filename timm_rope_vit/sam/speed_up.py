"""Run transformers' SAM with our attention."""

import copy
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

if TYPE_CHECKING:
    from transformers import SamProcessor

Sam = TypeVar("Sam", bound=nn.Module)

_TRANSFORMERS = "transformers>=5.4"  # the first with today's image processors
_PATCH, _MASK_STRIDE = 16, 4  # in pixels of the input


def speed_up_sam(sam: Sam) -> Sam:
    """Give a transformers `SamModel` our encoder, in place, and return it.

    It computes the same masks in less time and memory, and also takes what `sam_processor` makes: other sizes, and
    no padding. Its modules and parameters stay the same objects, so `save_pretrained` writes a stock model,
    and optimizers and LoRA adapters serve both. The encoder no longer returns its attention weights.
    """
    _require_transformers()
    import transformers

    from . import encoder, prompts

    if isinstance(sam, prompts.SamModel):
        return sam
    if type(sam) is not transformers.SamModel:
        raise ValueError(f"speed_up_sam takes transformers' SamModel, unwrapped, not a {type(sam).__name__}.")
    model: Any = sam
    vision = model.vision_encoder
    classes: dict[nn.Module, type[nn.Module]] = {
        model: prompts.SamModel,
        model.prompt_encoder: prompts.PromptEncoder,
        vision: encoder.SamVisionEncoder,
        vision.patch_embed: encoder.PatchEmbeddings,
    }
    for layer in vision.layers:
        classes |= {layer: encoder.Layer, layer.attn: encoder.Attention}
    if any("forward" in vars(module) or not isinstance(module, cls.__bases__) for module, cls in classes.items()):
        raise ValueError("This SAM is patched or wrapped, as by a device_map. Load it plainly, and speed it up first.")
    with torch.device("meta"):  # transformers learns which outputs a class records when it first builds one
        prompts.SamModel(copy.deepcopy(model.config))
        encoder.SamVisionEncoder(copy.deepcopy(vision.config))
    for module, cls in classes.items():
        module.__class__ = cls
    fit = partial(prompts.fit_decoder_inputs, model.prompt_encoder, model.shared_image_embedding)
    model.mask_decoder.register_forward_pre_hook(fit, with_kwargs=True)
    return sam


def sam_processor(name: str | PathLike[str], size: int = 1024, **loading: Any) -> "SamProcessor":
    """The processor of the SAM in a repository or folder, for a model that `speed_up_sam` has changed.

    It brings a photo's longer side to `size` pixels, with its prompts and masks, and pads only as far as a batch
    needs. `loading` goes to `from_pretrained`, as `revision` or `token` do.
    """
    if not isinstance(size, int) or size < _PATCH or size % _PATCH:
        raise ValueError(f"size must be a positive multiple of {_PATCH}, such as 512 or 1024, not {size!r}.")
    _require_transformers()
    import transformers

    from .images import SamImageProcessor

    mask_size = size // _MASK_STRIDE
    images = SamImageProcessor.from_pretrained(
        name,
        do_pad=True,
        size={"longest_edge": size},
        pad_size={"height": size, "width": size},
        mask_size={"longest_edge": mask_size},
        mask_pad_size={"height": mask_size, "width": mask_size},
        **loading,
    )
    return transformers.SamProcessor(images)


def _require_transformers() -> None:
    """transformers is optional, so the modules that subclass it are imported only after this check."""
    try:
        from transformers.utils.versions import require_version

        require_version(_TRANSFORMERS)
    except ImportError as error:
        raise ImportError(f'SAM needs a recent transformers. Run: pip install "{_TRANSFORMERS}"') from error
