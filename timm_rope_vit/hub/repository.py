"""The files of a model, in a local folder or on the Hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from timm.models import load_state_dict

from ..formats.format import Config, State


@dataclass(frozen=True)
class Repository:
    name: str  # a folder, or a Hub id with an optional @revision
    is_local: bool

    def file(self, name: str) -> Path:
        if self.is_local:
            (path := Path(self.name, name)).stat()  # raises if it is absent
            return path
        repo, _, revision = self.name.partition("@")
        return Path(hf_hub_download(repo, name, revision=revision or None))

    def optional(self, name: str) -> Path | None:
        try:
            return self.file(name)
        except (FileNotFoundError, EntryNotFoundError):
            return None

    def read_json(self, file: Path) -> Config:
        try:
            content = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"The {file.name} of {self.name} is damaged ({error}). Save it again.") from error
        if not isinstance(content, dict):
            raise ValueError(f"The {file.name} of {self.name} is damaged: it holds no JSON object. Save it again.")
        return content

    def weights(self) -> State:
        """transformers' tensors, from one file or from shards. A pickle may hold nothing but weights."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            if file := self.optional(name):
                return dict(load_state_dict(str(file)))
            if index := self.optional(f"{name}.index.json"):
                shards = sorted(set(self.read_json(index).get("weight_map", {}).values()))
                if lost := [shard for shard in shards if not self.optional(shard)]:
                    raise FileNotFoundError(f"{self.name} lacks the shard {lost[0]}. Copy or download it again.")
                return {key: value for shard in shards for key, value in load_state_dict(str(self.file(shard))).items()}
        raise FileNotFoundError(
            f"Found neither model.safetensors nor pytorch_model.bin in {self.name}. Save the model with "
            "save_pretrained, or for a Hub id check your connection."
        )

    def processor(self) -> Config | None:
        """The image processor's settings, from their own file or from that of a processor with several parts."""
        whole = self.optional("processor_config.json")
        if whole and (nested := self.read_json(whole).get("image_processor")):
            return dict(nested)
        file = self.optional("preprocessor_config.json")
        return self.read_json(file) if file else None

    def license(self) -> str:
        """What the model card declares."""
        card = self.optional("README.md")
        text = card.read_text(encoding="utf-8-sig", errors="replace") if card else ""
        header = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
        try:
            metadata = dict((header and yaml.safe_load(header[1])) or {})
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise ValueError(f"The README.md of {self.name} has damaged metadata ({error}). Correct it.") from error
        name = metadata.get("license_name") or metadata.get("license") or "unknown"
        return ", ".join(name) if isinstance(name, list) else str(name)
