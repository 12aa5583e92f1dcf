"""Take a timm model out of transformers' wrapper, which keeps its preprocessing, labels and licence to itself."""

from typing import Any

from torch import nn

from ..formats.notes import without_head, write_note
from ..formats.wrappers import shallow_copy, unwrapped
from ..hub.outputs import record_problem_type
from .from_transformers import origin_of


def bare_model(model: nn.Module) -> Any:
    """The model within any wrappers, with the config that they held. `model` stays as it is."""
    if hasattr(model, "peft_config"):
        raise ValueError("This model has a PEFT adapter. Merge it first: model = model.merge_and_unload().")
    bare = unwrapped(model)
    if "timm_model" in bare._modules:
        return shallow_copy(bare.timm_model, pretrained_cfg=_config_of(bare))
    is_built_by_transformers = any(hasattr(module, "_is_hf_initialized") for module in bare.modules())
    is_backbone = hasattr(bare, "out_indices")  # which transformers' TimmBackbone builds with its whole config
    if hasattr(bare, "pretrained_cfg") and is_built_by_transformers and not is_backbone:
        raise ValueError(
            "transformers built this model, and holds its preprocessing, labels and licence. "
            "Pass transformers' model in place of its timm_model."
        )
    return bare


def _config_of(wrapper: Any) -> dict[str, Any]:
    model, config = wrapper.timm_model, wrapper.config
    saved = getattr(config, "pretrained_cfg", None)
    cfg = model.pretrained_cfg if saved is None else saved | {"architecture": config.architecture}
    cfg = dict(cfg, num_classes=getattr(model, "num_classes", 0))
    names = [name for _, name in sorted(config.id2label.items())]
    if names != (getattr(config, "label_names", None) or cfg.get("label_names")):  # the head is not the saved one
        cfg = without_head(cfg)
    if len(names) == cfg["num_classes"] and names != [f"LABEL_{index}" for index in range(len(names))]:
        cfg["label_names"] = names
    record_problem_type(cfg, config.problem_type)
    if (origin := origin_of(config.name_or_path)) and origin.hub_id:
        write_note(cfg, "base_model", origin.hub_id)
    return cfg
