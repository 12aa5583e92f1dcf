"""Read a transformers model, saved or live, as our arguments and our state dict."""

import re
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor, nn

from ..formats import FORMATS
from ..formats.format import Args, Config, Format, Size, State, Target
from ..formats.loading import summarise
from ..formats.notes import write_note
from ..formats.tensors import divides
from ..formats.transformers.preprocessing import read_preprocessing
from ..hub.repository import Repository
from ..hub.tasks import record_problem_type
from ..models.limits import check_ranges
from .description import Description

_OTHER_HEADS = r"(\w+\.)?pooler\.dense|decoder|lm_head|decode_head|auxiliary_head|fpn\d?"
_OTHER_HEADS += "|prompt_encoder|mask_decoder|shared_image_embedding"


def is_transformers_model(model: nn.Module) -> bool:
    return any(base.__module__ == "transformers.modeling_utils" for base in type(model).__mro__)


def describe_saved(repository: Repository, config: Config) -> Description:
    family = family_of(config)  # before the download
    return _describe(family, config, repository.weights(), repository)


def describe_live(model: Any) -> Description:
    """The model does not hold its preprocessing and licence, so they come from where it was loaded."""
    config = model.config.to_dict()
    return _describe(family_of(config), config, dict(model.state_dict()), origin_of(model.name_or_path))


def outputs_to_compare(source: Any, images: Tensor, converted: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """What a live model on `images` and our copy on `x` should agree on: the head's output, or the last features."""
    if source.config.model_type.startswith("sam"):
        encoder = getattr(source, "vision_encoder", source)
        return encoder(images, return_dict=True).last_hidden_state, converted.forward_features(x)
    if not converted.num_classes:
        tower = source if hasattr(source, "embeddings") else getattr(source, "vision_model", source.base_model)
        outputs = tower(images, return_dict=True)
        if "last_hidden_state" not in outputs:
            raise ValueError(f"Cannot convert a {type(source).__name__}. Load it with AutoModel, or give its folder.")
        return outputs.last_hidden_state, converted.forward_features(x).flatten(1, -2)
    if hasattr(source, "visual_projection"):
        pooled = source.vision_model(images, return_dict=True).pooler_output
        return source.visual_projection(pooled), converted(x)
    return source(pixel_values=images, return_dict=True).logits, converted(x)


def family_of(config: Config) -> Format:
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


def _describe(family: Format, config: Config, state: State, repository: Repository | None) -> Description:
    assert family.read_config and family.backbone
    state = _without_other_heads(state)
    args = family.read_config(config, family.rename(state))
    check_ranges(args)
    processor = repository.processor() if repository else None
    cfg = read_preprocessing(processor, config["model_type"], (args["in_chans"], *args["img_size"]))
    check_ranges(cfg)
    size = cfg["input_size"][1:]
    if size != args["img_size"]:
        _resize_as_transformers_does(args, size)

    cfg["license"] = repository.license() if repository else "unknown"
    write_note(cfg, "base_model", repository.hub_id if repository else None)
    if "classifier.weight" in state:
        cfg["label_names"] = _labels(config, args["num_classes"])
        record_problem_type(cfg, config.get("problem_type"))
    state = family.translate(state, Target({"proj_bias": True} | args, args["img_size"]))
    return Description(family.backbone, args, state, cfg, family.caveat(args | {"img_size": size}))


def _resize_as_transformers_does(args: Args, size: Size) -> None:
    """The processor gives another size than the weights are stored for, so the rules for resizing them matter."""
    args.setdefault("pos_embed_antialias", False)
    if "dynamic_img_pad" in args:  # a ViT
        args["dynamic_img_pad"] &= divides(args["patch_size"], size)
        if args["rel_bias"] == "table":
            warnings.warn(
                f"The processor gives images of {size}, but the model's image_size is {args['img_size']}. "
                "We stretch the bias tables by another rule than transformers, so the outputs differ there.",
                stacklevel=2,
            )


def _without_other_heads(state: State) -> State:
    pattern = _OTHER_HEADS + "|layernorm" * ("lm_head.weight" in state)  # that norm belongs to BEiT's masked-image head
    others = [key for key in state if re.match(rf"({pattern})\.", key)]
    if others:
        warnings.warn(f"Only a backbone and a classifier come over; this leaves out {summarise(others)}.", stacklevel=2)
    return {key: tensor for key, tensor in state.items() if key not in others}


def _labels(config: Config, count: int) -> list[str]:
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if names and set(names) != set(range(count)):
        raise ValueError(f"The config's id2label does not name the classifier's outputs, 0 to {count - 1}. Correct it.")
    return [names.get(index, f"LABEL_{index}") for index in range(count)]
