"""The model card of a Hub folder."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field

from huggingface_hub import EvalResult, ModelCardData

from ..formats.notes import read_note
from ..layers.bias import DecomposedBias, MlpBias, RelativeBias
from ..layers.distance import DistanceBias
from ..layers.rope import AxialRope, MixedRope
from ..models.backbone import Backbone
from ..models.features import backbone_of
from .inputs import input_shape, levels_of, max_seq_len_of
from .usage import TaskCard, Usage

# The Hub rejects a licence outside its list unless it is declared as "other".
_HUB_LICENSES = re.compile(
    r"apache-2\.0|mit|bsd(-[23]-clause)?|[al]?gpl-3\.0|mpl-2\.0|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0"
    r"|apple-a(scl|mlr)|gemma|openrail|unlicense|unknown"
)
_METRIC_TYPES = {"top1": "accuracy", "top5": "top5_accuracy", "mIoU": "mean_iou"}
_FAMILIES = {"vit": "ViT", "swin": "Swin"}
_ENCODINGS: dict[type, str] = {
    AxialRope: "axial RoPE",
    MixedRope: "mixed RoPE",
    RelativeBias: "a bias table",
    MlpBias: "an MLP bias",
    DecomposedBias: "SAM's bias",
    DistanceBias: "the distance bias",
}


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    account: str  # follows the value: "on 40 test images", and what else a reader must know of it

    def __str__(self) -> str:
        return f"The card states a {self.metric} of {self.value:.2f} {self.account}"


@dataclass(frozen=True)
class Provenance:
    """Where the weights came from."""

    summary: str  # Markdown
    score: Score | None = None  # only ever from held-out images
    seen_images: frozenset[str] = frozenset()  # the ids of those that trained or tuned the weights
    local_files: Mapping[str, bytes] = field(default_factory=dict)  # by name; like that list, they are never uploaded


def model_card(model: Backbone, task: TaskCard, provenance: Provenance, usage: Usage, title: str) -> str:
    """The card of a folder whose name is `title`. It holds no other name from the user's disk."""
    cfg, levels = model.pretrained_cfg, levels_of(model)
    facts = {
        "Architecture": architecture_in_words(backbone_of(model)),
        "Registered as": cfg["architecture"],
        "Parameters": f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        **_input_facts(model, task),
        "Sizes": usage.sizes,
        "Mean": ", ".join(f"{value:g}" for value in cfg["mean"]),
        "Standard deviation": ", ".join(f"{value:g}" for value in cfg["std"]),
        "Black and white in images of more than 8 bits": levels and f"{levels.black:g} and {levels.white:g}",
        "Outputs": task.outputs,
        "Base model": read_note(cfg, "base_model"),
        "Licence": cfg.get("license"),
    }
    if agreement := read_note(cfg, "distilled"):
        facts["Distillation"] = f"The weights are derived from the source's, whose licence applies. {agreement}"
    if score := provenance.score:
        facts[f"Score ({score.metric})"] = f"{score.value:.2f} {score.account}"
    sections = [
        f"---\n{_metadata(model, task, provenance, usage.library).to_yaml()}\n---",
        f"# {as_text(title)}",
        usage.needs,
        provenance.summary,
        "\n".join(f"- **{as_text(name)}:** {as_text(value)}" for name, value in facts.items() if value),
        "## Use",
        _fenced(usage.install, "sh"),
        _fenced(usage.code, "python"),
    ]
    if usage.example:
        sections.append(_fenced(usage.example, "python"))
    if task.classes:
        lines = (f"{index}: {line}" for index, line in enumerate(task.classes))
        sections += ["## Classes", _fenced("\n".join(lines), "text")]
    return "\n\n".join(sections) + "\n"


def addressed_to(card: str, folder: str, repo_id: str) -> str:
    """The card under the name of its repository, and loading from there rather than from the folder."""
    name = repo_id.rpartition("/")[2]
    call = r"(?<=\nmodel = timm.create_model\().local-dir:.*(?=, pretrained=True)"
    card = re.sub(call, repr(f"hf-hub:{repo_id}"), card, count=1)
    return card.replace(f"\n# {as_text(folder)}\n", f"\n# {as_text(name)}\n", 1)


def architecture_in_words(model: Backbone) -> str:
    """Such as "a ViT of width 192 with an absolute embedding and mixed RoPE"."""
    encodings = ["an absolute embedding"] if model.pos_embed is not None else []
    for name, module in model.named_modules():
        if name.endswith((".rope", ".rel_bias")):
            encodings.append(_ENCODINGS.get(type(module), type(module).__name__))
    family = _FAMILIES[model.family]
    position = " and ".join(dict.fromkeys(encodings)) or "no position encoding"
    return f"a {family} of width {model.embed_dim} with {position}"


def as_text(text: str) -> str:
    """Escape Markdown and HTML, on one line."""
    markup = set(string.punctuation) - set(".,-/():'\"%?;")
    return "".join("\\" + char if char in markup else char for char in " ".join(text.split()))


def _input_facts(model: Backbone, task: TaskCard) -> dict[str, str]:
    shape = input_shape(model)
    sides = " x ".join(map(str, shape))
    if not task.resizes:
        return {"Input": f"a whole image with {shape[0]} channels, at any size, and at the scale of the painted ones"}
    if max_seq_len := max_seq_len_of(model):
        tall, wide = backbone_of(model).patch_embed.patch_size
        return {
            "Input": f"the whole image in its own shape, resized to at most {max_seq_len} patches of {tall} x {wide} "
            f"pixels (NaFlex). Tools that read only the config resize it to {sides} instead, and may score differently."
        }
    axes = "depth, height, width" if len(shape) == 4 else "height, width"
    return {f"Input (channels, {axes})": sides}


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _metadata(model: Backbone, task: TaskCard, provenance: Provenance, library: str) -> ModelCardData:
    cfg, tag = model.pretrained_cfg, task.pipeline_tag
    if len(input_shape(model)) == 4:  # the Hub has no tag for volumes
        tag = "video-classification" if model.num_classes else "feature-extraction"
    tags = [library, "timm-rope-vit"]
    data = ModelCardData(library_name=library, pipeline_tag=tag, tags=tags, base_model=read_note(cfg, "base_model"))
    if name := re.sub(r"[^a-z0-9.]+", "-", (cfg.get("license") or "").lower()).strip("-"):
        data.license, data.license_name = (name, None) if _HUB_LICENSES.fullmatch(name) else ("other", name)
    if score := provenance.score:
        data.model_name = cfg["architecture"]
        metric_type = _METRIC_TYPES.get(score.metric, score.metric)
        data.eval_results = [EvalResult(tag, "imagefolder", "held-out images", metric_type, round(score.value, 3))]
    return data
