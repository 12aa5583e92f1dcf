"""The files of a model, in a local folder or on the Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import ModelCard, hf_hub_download
from safetensors import SafetensorError
from timm.models import load_state_dict

from ..formats.format import Config, State
from ..models.limits import check_ranges
from ..system.downloads import DownloadError, download_error, explained_downloads

_WEIGHTS = (  # in the order of preference
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *(f"model.{variant}.safetensors" for variant in ("fp32", "bf16", "fp16")),
    *(f"model.safetensors.index.{variant}.json" for variant in ("fp32", "bf16", "fp16")),
)


@dataclass(frozen=True)
class Repository:
    name: str  # a folder, or a Hub id with an optional @revision
    is_local: bool

    @property
    def hub_id(self) -> str | None:
        return None if self.is_local else self.name.partition("@")[0]

    def existing(self, *names: str) -> Iterator[Path]:
        """Those of these alternatives that exist. Once none is left, one that could not be asked for is an error."""
        unanswered = None
        for name in names:
            try:
                file = self._fetch(name)
            except DownloadError as error:
                unanswered = unanswered or (None if error.is_absent else error)
            else:
                if file.is_file():
                    yield file
        if unanswered:
            raise unanswered

    def config(self) -> Config:
        """The config of timm or of transformers."""
        if self._has_adapter():
            raise ValueError(
                f"{self.name} holds a PEFT adapter, which must first be merged into its base model: run "
                f"peft.PeftModel.from_pretrained(base, {self.name!r}).merge_and_unload().save_pretrained(NEW_FOLDER), "
                "and save the processor there too."
            )
        file = self._fetch("config.json")
        if not file.is_file():
            raise FileNotFoundError(
                f"{self.name} has no config.json. If it is a run of train.py, `timm-rope-vit export` it first; "
                "if it is a run of transformers, give one of its checkpoint folders."
            )
        config = self._read_json(file)
        if config.get("format") == "onnx":
            raise ValueError(
                f"{self.name} is an ONNX export. Run it as its card shows, or give the model it came from."
            )
        if "_model_class" in config:
            raise ValueError(
                f"{self.name} is a network of segmentation_models_pytorch, and our commands take a backbone or a "
                "classifier. Load it with smp.from_pretrained, and upload it with its push_to_hub or `hf upload`."
            )
        if "architecture" not in config and "model_type" not in config:
            raise ValueError(
                f"{self.name} is not a model of timm or transformers: its config.json has neither an architecture "
                "nor a model_type. Load it with the library that saved it."
            )
        for section in ("model_args", "pretrained_cfg"):  # timm's own models check nothing
            check_ranges(config[section] if isinstance(config.get(section), dict) else {})
        return config

    def weights(self) -> State:
        """transformers' tensors, from one file or from shards. A pickle may hold nothing but weights."""
        file = next(self.existing(*_WEIGHTS), None)
        if file is None:
            raise FileNotFoundError(
                f"Found neither model.safetensors nor pytorch_model.bin in {self.name}. "
                "Give the weights one of these names, or save the model with save_pretrained and no variant."
            )
        if file.suffix != ".json":
            return dict(load_state_dict(str(file)))
        state: State = {}
        for name in sorted(set(self._read_json(file).get("weight_map", {}).values())):
            if (shard := next(self.existing(name), None)) is None:
                raise FileNotFoundError(f"{self.name} lacks the shard {name}. Copy or download it again.")
            state |= load_state_dict(str(shard))
        return state

    def processor(self) -> Config | None:
        """The image processor's settings, from the file of a processor with several parts, or from their own."""
        for file in self.existing("processor_config.json", "preprocessor_config.json"):
            content = self._read_json(file)
            if file.name == "preprocessor_config.json":
                return content
            if nested := content.get("image_processor"):
                return dict(nested)
        return None

    def license(self) -> str:
        """What the model card declares. Libraries cache a model without its card, so offline that may be unknown."""
        try:
            file = next(self.existing("README.md"), None)
        except DownloadError as error:
            if not error.is_offline:
                raise
            file = None
        text = file.read_text(encoding="utf-8-sig", errors="replace") if file else ""  # Windows may add a BOM
        if not text.lstrip().startswith("---"):  # ModelCard would log that it has no metadata
            return "unknown"
        try:
            metadata = ModelCard(text, ignore_metadata_errors=True).data
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise ValueError(f"The README.md of {self.name} has damaged metadata ({error}). Correct it.") from error
        name = metadata.get("license_name") or metadata.get("license") or "unknown"
        return ", ".join(name) if isinstance(name, list) else str(name)

    def _has_adapter(self) -> bool:
        """Offline, the cache decides: whoever fetched this model with its adapter has left that there."""
        try:
            return self._fetch("adapter_config.json").is_file()
        except DownloadError:
            return False

    def _fetch(self, name: str) -> Path:
        if self.is_local:
            return Path(self.name, name)
        repository, _, revision = self.name.partition("@")
        try:
            return Path(hf_hub_download(repository, name, revision=revision or None))
        except Exception as error:  # each version of huggingface_hub passes on the errors of its own HTTP client
            raise download_error(error, self.name, name) from error

    def _read_json(self, file: Path) -> Config:
        try:
            content = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"The {file.name} of {self.name} is damaged ({error}). Save it again.") from error
        if not isinstance(content, dict):
            raise ValueError(f"The {file.name} of {self.name} is damaged: it holds no JSON object. Save it again.")
        return content


@contextmanager
def explained_loading(source: str, hub_id: str | None = None) -> Iterator[None]:
    with explained_downloads(hub_id):
        try:
            yield
        except (SafetensorError, EOFError) as error:
            raise ValueError(f"The weights of {source} are damaged ({error}). Copy or download them again.") from error
