"""Facts that timm's config has no field for. It refuses new fields, but carries `notes` through every save and load."""

from typing import Any

Cfg = dict[str, Any]  # a `pretrained_cfg`


def read_note(cfg: Cfg, name: str) -> str | None:
    prefix = f"{name}: "
    return next((note.removeprefix(prefix) for note in _notes(cfg) if note.startswith(prefix)), None)


def write_note(cfg: Cfg, name: str, value: object) -> None:
    """Replace the note of this name. None removes it."""
    others = [note for note in _notes(cfg) if not note.startswith(f"{name}: ")]
    cfg["notes"] = tuple(others if value is None else [*others, f"{name}: {value}"])
    if not cfg["notes"]:
        del cfg["notes"]


def record_base_model(cfg: Cfg) -> None:
    """Note where on the Hub the weights that timm has just loaded came from. A local folder keeps its own note."""
    if cfg.get("hf_hub_id") and not (cfg.get("file") or cfg.get("state_dict")):
        write_note(cfg, "base_model", cfg["hf_hub_id"].partition("@")[0])


def without_head(cfg: Cfg) -> Cfg:
    """The config, less what was true only of its classifier."""
    cfg = {key: value for key, value in cfg.items() if key not in ("label_names", "label_descriptions")}
    for name in ("task", "paints", "novelty"):
        write_note(cfg, name, None)
    return cfg


def _notes(cfg: Cfg) -> list[str]:
    notes = cfg.get("notes") or ()
    return [notes] if isinstance(notes, str) else list(notes)
