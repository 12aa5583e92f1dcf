"""Read a transformers model, saved or live, as our arguments and our state dict."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor, nn

from ..formats import FORMATS
from ..formats.format import Args, Config, Format, Size, State, Target
from ..formats.loading import models_in, summarise
from ..formats.notes import write_note
from ..formats.tensors import divides
from ..formats.transformers.preprocessing import read_preprocessing
from ..hub.outputs import record_problem_type
from ..hub.repository import Repository
from ..layers.checks import as_size
from ..models.limits import check_ranges
from .description import Description

_TASK_HEADS = r"(decode_head|auxiliary_head|fpn\d?)\."
# Pretraining's heads and the rest of SAM, which no one expects of an image encoder.
_UNUSED = r"((\w+\.)?pooler\.dense|decoder|lm_head|prompt_encoder|mask_decoder|shared_image_embedding)\."


def is_transformers_model(model: nn.Module) -> bool:
    return any(base.__module__ == "transformers.modeling_utils" for base in type(model).__mro__)


def describe_saved(repository: Repository, config: Config) -> Description:
    family_of(config)  # before the download
    return _describe(config, repository.weights(), repository)


def describe_live(model: Any) -> Description:
    """The model does not hold its preprocessing and licence, so they come from where it was loaded."""
    return _describe(model.config.to_dict(), dict(model.state_dict()), origin_of(model.name_or_path))


def outputs_to_compare(source: Any, images: Tensor, converted: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """What a live model on `images` and our copy on `x` should agree on: the head's output, or the last features."""
    if source.config.model_type.startswith("sam"):
        encoder = getattr(source, "vision_encoder", source)
        return _run(encoder, images).last_hidden_state, converted.forward_features(x)
    if backbone := next((module for module in source.modules() if _is_backbone(module)), None):
        return _maps_to_compare(backbone, images, converted, x)
    if not converted.num_classes:
        tower = source if hasattr(source, "embeddings") else getattr(source, "vision_model", source.base_model)
        outputs = _run(tower, images)
        if "last_hidden_state" not in outputs:
            raise ValueError(f"Cannot convert a {type(source).__name__}. Load it with AutoModel, or give its folder.")
        return outputs.last_hidden_state, converted.forward_features(x).flatten(1, -2)
    if hasattr(source, "visual_projection"):
        pooled = _run(source.vision_model, images).pooler_output
        return source.visual_projection(pooled), converted(x)
    return _run(source, images).logits, converted(x)


def _run(model: Any, images: Tensor) -> Any:
    """Some families take another size than their config's only if asked."""
    config = getattr(model.config, "vision_config", model.config)
    is_resized = images.shape[-2:] != as_size("image_size", config.image_size)
    options = {"interpolate_pos_encoding": True} if is_resized else {}
    return model(pixel_values=images, return_dict=True, **options)


def _is_backbone(module: nn.Module) -> bool:
    return any(base.__name__ == "BackboneMixin" for base in type(module).__mro__)


def _maps_to_compare(backbone: Any, images: Tensor, converted: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The maps of the blocks or stages that a backbone returns. Its index 0 is the stem, which has no map here."""
    maps = zip(backbone.out_features, _run(backbone, images).feature_maps, strict=True)
    theirs = {backbone.stage_names.index(name) - 1: own for name, own in maps if name != "stem"}
    norm = getattr(backbone.config, "apply_layernorm", False)
    ours = converted.forward_intermediates(x, list(theirs), norm=norm, intermediates_only=True)
    prefix = getattr(converted, "num_prefix_tokens", 0)
    expected = [own if own.ndim == 4 else own[:, prefix:].mT for own in theirs.values()]  # some return tokens
    return torch.cat([own.flatten() for own in expected]), torch.cat([own.flatten() for own in ours])


def _backbone_config(config: Config) -> Config:
    """A task model's is nested in its own."""
    nested = config.get("backbone_config") or config
    if nested["model_type"] == "timm_backbone":
        raise ValueError(f"This backbone is timm's {nested.get('backbone')}. Convert that model, or use it as it is.")
    return nested


def family_of(config: Config) -> Format:
    config = _backbone_config(config)
    families = {model_type: family for family in FORMATS for model_type in family.model_types}
    if config["model_type"] not in families:
        raise ValueError(
            f"Cannot read a transformers model of model_type {config['model_type']!r}. "
            f"These can be read: {', '.join(sorted(families))}."
        )
    return families[config["model_type"]]


def origin_of(name: str) -> Repository | None:
    if name and Path(name).is_dir():
        return Repository(name, is_local=True)
    try:
        return Repository(name, is_local=False) if try_to_load_from_cache(name, "config.json") else None
    except HFValidationError:  # built from a config, or its folder is gone
        return None


def _describe(config: Config, state: State, repository: Repository | None) -> Description:
    family = family_of(config)
    assert family.read_config and family.backbone
    if config.get("backbone_config"):
        config, state = _backbone_config(config), _backbone_state(family, state)
    state = _without_other_heads(state)
    args = family.read_config(config, family.rename(state))
    check_ranges(args)
    processor = repository.processor() if repository else None
    cfg = read_preprocessing(processor, config["model_type"], (args["in_chans"], *args["img_size"]))
    check_ranges(cfg)
    size = cfg["input_size"][1:]

    cfg["license"] = repository.license() if repository else "unknown"
    write_note(cfg, "base_model", repository.hub_id if repository else None)
    if "classifier.weight" in state:
        cfg["label_names"] = _labels(config, args["num_classes"])
        record_problem_type(cfg, config.get("problem_type"))
    state = family.translate(state, Target({"proj_bias": True} | args, args["img_size"]))
    if size != args["img_size"]:
        _resize_as_transformers_does(family.backbone, args, state, size)
    return Description(family.backbone, args, state, cfg, family.caveat(args | {"img_size": size}))


def _resize_as_transformers_does(backbone: str, args: Args, state: State, size: Size) -> None:
    """The processor gives another size than the weights are stored for, so the rules for resizing them matter."""
    args.setdefault("pos_embed_antialias", False)
    if backbone == "swin":  # its tables belong to its windows
        return
    args["dynamic_img_pad"] &= divides(args["patch_size"], size)
    if args["rel_bias"] == "table":  # BEiT stretches its tables by another rule than ours, so we store its result
        offsets = [2 * (side // patch) - 1 for side, patch in zip(size, args["patch_size"], strict=True)]
        for key in [key for key in state if key.endswith(".rel_bias.table")]:
            state[key] = F.interpolate(state[key][None].float(), offsets, mode="bilinear")[0]
        args["img_size"] = size


def _backbone_state(family: Format, state: State) -> State:
    found = [(prefix, inner) for prefix, format, inner in models_in(state) if format is family]
    if len(found) != 1:
        raise ValueError(f"This model holds {len(found)} backbones of {family.name}. Convert the one module instead.")
    ((prefix, inner),) = found
    _warn_of_leaving_out([key.partition(".")[0] for key in state if not key.startswith(prefix)])
    return inner


def _warn_of_leaving_out(keys: list[str]) -> None:
    if keys:
        warnings.warn(
            f"Only the backbone comes over, which leaves out {summarise(keys)}. Train a new decoder on it.",
            stacklevel=3,
        )


def _without_other_heads(state: State) -> State:
    _warn_of_leaving_out([key for key in state if re.match(_TASK_HEADS, key)])
    left_out = [_TASK_HEADS, _UNUSED]
    if "lm_head.weight" in state:
        left_out.append(r"layernorm\.")  # that norm belongs to BEiT's masked-image head
    return {key: tensor for key, tensor in state.items() if not re.match("|".join(left_out), key)}


def _labels(config: Config, count: int) -> list[str]:
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if names and set(names) != set(range(count)):
        raise ValueError(f"The config's id2label does not name the classifier's outputs, 0 to {count - 1}. Correct it.")
    return [names.get(index, f"LABEL_{index}") for index in range(count)]
