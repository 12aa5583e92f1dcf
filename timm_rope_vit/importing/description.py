"""A source model in our terms, and the registered model that holds it."""

from dataclasses import dataclass, replace
from typing import Any, cast

import timm

from ..formats.format import Args, State
from ..formats.notes import without_head
from ..models.backbone import Backbone
from ..models.entrypoints import ENTRYPOINTS, default_cfgs


@dataclass
class Description:
    backbone: str  # "vit" or "swin"
    args: Args
    state: State
    cfg: dict[str, Any]  # preprocessing, labels and licence, as entries of a `pretrained_cfg`
    caveat: str | None = None  # why no model of ours computes the same function

    def with_caveat(self, caveat: str) -> "Description":
        return replace(self, caveat=f"{self.caveat}. {caveat}" if self.caveat else caveat)

    def create(self, pretrained: bool, **overrides: Any) -> Backbone:
        """Our model with these arguments, through `timm.create_model`, which adapts the weights to `overrides`."""
        args = self.args | overrides
        name = _closest_entrypoint(self.backbone, args)
        own = default_cfgs[name].default
        cfg = self.cfg | {"first_conv": own.first_conv, "classifier": own.classifier}
        # In the overlay, the size of the preprocessing holds even where the model is stored at another.
        overlay = {} if "img_size" in overrides else {"input_size": cfg["input_size"]}
        if args["num_classes"] != self.args["num_classes"]:
            cfg = without_head(cfg)
        cfg |= {"num_classes": self.args["num_classes"], "state_dict": self.state if pretrained else None}
        model = cast(Backbone, timm.create_model(name, pretrained, cfg, overlay, **args))
        model.pretrained_cfg.pop("state_dict", None)
        return model


def _closest_entrypoint(backbone: str, args: Args) -> str:
    """Every argument is passed explicitly, so the name is only a label; choose the least misleading."""
    if args.get("window_mode") == "padded" and args.get("window_size"):
        family = "vit_relbias_sam"
    elif backbone == "swin" and args.get("cosine_attn"):
        family = "swinv2_relbias"
    elif args["rope"] == "none" and args["rel_bias"] != "none":
        family = f"{backbone}_relbias"
    else:
        family = f"{backbone}_rope_{'axial' if args['rope'] == 'axial' else 'mixed'}"
        if backbone == "vit" and args["abs_pos"]:
            family += "_ape"

    def distance(name: str) -> tuple[int, int]:
        preset = ENTRYPOINTS[name][1]
        deeper = sum(preset.get("depths", ())) - sum(args.get("depths", ()))
        return abs(preset["embed_dim"] - args["embed_dim"]), abs(deeper)

    return min((name for name in ENTRYPOINTS if name.rsplit("_", 1)[0] == family), key=distance)
