"""A classifier's part of its card."""

from ...hub.outputs import class_names, has_projection, task_of
from ...hub.usage import TaskCard
from ...models.timm_api import TimmModel

_OUTPUTS = {
    "classification": "one logit per class, for a softmax",
    "multilabel": "one logit per label, for a sigmoid",
    "regression": "values",
}
_PRINTS = {
    "classification": "print(names[{logits}.argmax()])",
    "multilabel": "print([name for name, logit in zip(names, {logits}) if logit > 0])",
    "regression": "print({logits})",
}


def card(model: TimmModel) -> TaskCard:
    if has_projection(model):
        return TaskCard()
    task, saved = task_of(model), model.pretrained_cfg.get("label_names")
    classes = list(saved) if isinstance(saved, list | tuple) else []
    names = class_names(model, descriptive=True) or [str(index) for index in range(model.num_classes)]
    example = 'names = model.pretrained_cfg["label_names"]\n' + _PRINTS[task].format(logits='predict("photo.jpg")[0]')
    return TaskCard(
        pipeline_tag="image-classification",
        outputs=_OUTPUTS[task],
        classes=classes,
        example=example if classes else TaskCard.example,
        onnx_example='names = config["label_names"]\n' + _PRINTS[task].format(logits="outputs[0]"),
        onnx_config={"task": task, "label_names": names},
    )
