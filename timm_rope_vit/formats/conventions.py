"""Decide the conventions that a file cannot show: from its tag, from the caller, or with a warning."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timm.models import get_pretrained_cfg, is_model_pretrained

from .format import Args, Format

# The arguments in which a fine-tuned copy of a tag's weights may differ from them.
_ADAPTABLE = {"num_classes", "in_chans", "img_size", "patch_size", "window_size", "global_pool"}
_ADAPTABLE |= {"coords", "rope_coords"}
_ROPE = ("rope", "rope_theta", "rope_axes")


@dataclass(frozen=True)
class Request:
    """One call of an entrypoint."""

    name: str
    defaults: Args  # every argument, as the name's published weights were trained
    named: Args  # what the caller passed
    update: Path | None = None  # which makes the tag's weights of its source's

    def trained_with(self, cfg: dict[str, Any]) -> Args:
        """The arguments to read the weights by. A tag knows its own RoPE; of any other file, the caller knows best."""
        known = {key: self.defaults[key] for key in _ROPE} if self._is_published(cfg) else {}
        return self.defaults | self.named | known

    def changes(self, name: str) -> bool:
        """Whether the caller passed this argument, rather than a saved config."""
        return name in self.named and self.named[name] != self.named.get("pretrained_model_args", {}).get(name)

    def may_hide_rope(self, found: Format | None, cfg: dict[str, Any]) -> bool:
        """Whether the weights may have been trained with axial RoPE that no key shows."""
        return found is not None and "rope_theta" in found.conventions and not self._is_published(cfg)

    @property
    def is_axial(self) -> bool:
        return (self.defaults | self.named)["rope"] == "axial"

    def check_states_its_rope(self) -> None:
        """For a file in a layout that no published axial weights have, so that nothing supports an assumption."""
        if not self.changes("rope_theta"):
            raise ValueError(
                "This file has the keys of timm's plain ViT, which show neither whether it was trained with axial RoPE "
                f"nor how. If it was, pass its rope_theta, such as rope_theta={self.defaults['rope_theta']:g}, and "
                'its rope_axes unless that is "xy". If not, pass rope="none", or add RoPE with timm_rope_vit.distil.'
            )

    def check_conventions(self, found: Format, cfg: dict[str, Any]) -> None:
        """Warn of what loading a user's file assumes, or refuse it if nothing supports the assumption."""
        args = self.defaults | self.named
        relevant = [key for key in found.conventions if args["rope"] != "none" or key not in _ROPE]
        unstated = [key for key in relevant if key not in self.named]
        if not unstated or self._is_published(cfg):
            return
        unsaid = f"This file, in the format of {found.name}, does not record its {' or '.join(unstated)}"
        remedy = "Pass the values that it was trained with"
        if found.model_types:
            remedy += ", or give its folder to timm_rope_vit.convert"
        elif "rope_theta" in unstated:
            remedy += ', or rope="none" if it has no RoPE'
        if unstated == relevant and not self._is_built_like_the_tag():
            raise ValueError(f"{unsaid}, and it is not built like any published {self.name}. {remedy}.")
        shown = ["rope", *unstated] if "rope_theta" in unstated else unstated
        assumed = ", ".join(f"{key}={args[key]!r}" for key in shown)
        warnings.warn(f"{unsaid}. Assuming {assumed}; the outputs are wrong if that is untrue. {remedy}.", stacklevel=2)

    def _is_published(self, cfg: dict[str, Any]) -> bool:
        tagged = f"{self.name}.{cfg.get('tag')}"
        if cfg.get("file") or cfg.get("state_dict") or not is_model_pretrained(tagged):
            return False
        tag = get_pretrained_cfg(tagged)
        return all(cfg.get(key) == getattr(tag, key) for key in ("hf_hub_id", "hf_hub_filename"))

    def _is_built_like_the_tag(self) -> bool:
        """The file has been found to fit the model, so the question is whether the model is the name's own."""
        fixed = [key for key in self.defaults if key not in (*_ADAPTABLE, "device", "dtype") and "drop" not in key]
        changed = [key for key in fixed if key in self.named and _plain(self.named[key]) != _plain(self.defaults[key])]
        return not changed and is_model_pretrained(self.name)


def _plain(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value
