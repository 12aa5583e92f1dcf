"""The model card of a Hub folder."""

import re
import string
from dataclasses import dataclass

from huggingface_hub import EvalResult, ModelCardData

from ..formats.notes import read_note
from ..models.backbone import Backbone
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from .architecture import architecture_in_words
from .naflex import max_seq_len_of
from .tasks import is_segmenter, paints_of, task_of
from .usage import Usage, input_shape

# The Hub rejects a licence outside its list unless it is declared as "other".
_HUB_LICENSES = re.compile(
    r"apache-2\.0|mit|bsd(-[23]-clause)?|[al]?gpl-3\.0|mpl-2\.0|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0"
    r"|apple-a(scl|mlr)|gemma|openrail|unlicense|unknown"
)
_METRIC_TYPES = {"top1": "accuracy", "top5": "top5_accuracy", "mIoU": "mean_iou"}
_OUTPUTS = {
    "classification": "one logit per class, for a softmax",
    "multilabel": "one logit per label, for a sigmoid",
    "regression": "values",
    "segmentation": "logits of (batch, classes, height, width), for a softmax over the classes",
}


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    dataset: str
    account: str  # follows the value: "on 40 test images of ...", and what else a reader must know of it

    def __str__(self) -> str:
        return f"The card states a {self.metric} of {self.value:.2f} {self.account}"


@dataclass(frozen=True)
class Provenance:
    """Where the weights came from."""

    summary: str  # Markdown
    score: Score | None = None  # only ever from held-out images
    seen_images: frozenset[str] = frozenset()  # the ids of those that trained or tuned the weights


def model_card(model: Backbone, provenance: Provenance, usage: Usage, title: str) -> str:
    """The card of a folder whose name is `title`."""
    cfg = model.pretrained_cfg
    facts = {
        "Architecture": architecture_in_words(backbone_of(model)),
        "Registered as": cfg["architecture"],
        "Parameters": f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        **_input_facts(model),
        "Sizes": usage.sizes,
        "Mean": ", ".join(f"{value:g}" for value in cfg["mean"]),
        "Standard deviation": ", ".join(f"{value:g}" for value in cfg["std"]),
        "White level of images with more than 8 bits": read_note(cfg, "white_level"),
        "Outputs": _OUTPUTS[task_of(model)] if model.num_classes else "features",
        "Base model": read_note(cfg, "base_model"),
        "Licence": cfg.get("license"),
    }
    if agreement := read_note(cfg, "distilled"):
        facts["Distillation"] = f"The weights are derived from the source's, whose licence applies. {agreement}"
    if score := provenance.score:
        facts[f"Score ({score.metric})"] = f"{score.value:.2f} {score.account}"
    sections = [
        f"---\n{_metadata(model, provenance, usage.library, title).to_yaml()}\n---",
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
    if isinstance(names := cfg.get("label_names"), list | tuple):
        if is_segmenter(model):
            names = [f"{name}, painted as {paint}" for name, paint in zip(names, paints_of(model), strict=False)]
        sections += ["## Classes", _fenced("\n".join(f"{index}: {name}" for index, name in enumerate(names)), "text")]
    return "\n\n".join(sections) + "\n"


def addressed_to(card: bytes, repo_id: str) -> bytes:
    """The card, with its example loading from the Hub rather than from the folder."""
    call = rb"(?<=\nmodel = timm.create_model\().local-dir:.*(?=, pretrained=True)"
    return re.sub(call, repr(f"hf-hub:{repo_id}").encode(), card, count=1)


def as_text(text: str) -> str:
    """Escape Markdown and HTML, on one line."""
    markup = set(string.punctuation) - set(".,-/():'\"%?;")
    return "".join("\\" + char if char in markup else char for char in " ".join(text.split()))


def _input_facts(model: TimmModel) -> dict[str, str]:
    shape = input_shape(model)
    sides = " x ".join(map(str, shape))
    if is_segmenter(model):
        return {"Input": f"a whole image with {shape[0]} channels, at any size, and at the scale of the painted ones"}
    if max_seq_len := max_seq_len_of(model):
        tall, wide = backbone_of(model).patch_embed.patch_size
        return {
            "Input": f"the whole image in its own shape, resized to at most {max_seq_len} patches of {tall} x {wide} "
            f"pixels (NaFlex). Tools that read only the config crop it to {sides} instead, and may score differently."
        }
    axes = "depth, height, width" if len(shape) == 4 else "height, width"
    return {f"Input (channels, {axes})": sides}


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _metadata(model: Backbone, provenance: Provenance, library: str, title: str) -> ModelCardData:
    cfg = model.pretrained_cfg
    if len(input_shape(model)) == 4:  # the Hub has no tag for volumes
        task = "video-classification" if model.num_classes else "feature-extraction"
    elif is_segmenter(model):
        task = "image-segmentation"
    else:
        task = "image-classification" if model.num_classes else "image-feature-extraction"
    tags = [library, "timm-rope-vit"]
    data = ModelCardData(library_name=library, pipeline_tag=task, tags=tags, base_model=read_note(cfg, "base_model"))
    if name := re.sub(r"[^a-z0-9.]+", "-", (cfg.get("license") or "").lower()).strip("-"):
        data.license, data.license_name = (name, None) if _HUB_LICENSES.fullmatch(name) else ("other", name)
    if score := provenance.score:
        data.model_name = title
        metric_type = _METRIC_TYPES.get(score.metric, score.metric)
        data.eval_results = [EvalResult(task, "imagefolder", score.dataset, metric_type, round(score.value, 3))]
    return data
