"""A segmenter's part of its config and of its card."""

import json
from collections.abc import Sequence

from ...data.masks.values import MaskValue, shown_colours
from ...formats.notes import read_note, write_note
from ...hub.outputs import class_names
from ...hub.usage import TaskCard
from ...models.timm_api import TimmModel

_PAINT = """\
mask = Image.fromarray({classes}.astype("uint8"))
mask.putpalette(bytes.fromhex("".join(colours).replace("#", "")))
mask.save("photo_mask.png")"""


def card(model: TimmModel) -> TaskCard:
    names, values, colours = names_of(model), values_of(model), colours_of(model)
    painting = _PAINT.format(classes='predict("photo.jpg")[0].argmax(dim=0).numpy()')
    labels = {"label_names": names, "label_colours": colours, "label_values": [own.value for own in values]}
    return TaskCard(
        pipeline_tag="image-segmentation",
        outputs="logits of (batch, classes, height, width), for a softmax over the classes",
        classes=[f"{name}, painted as {value}" for name, value in zip(names, values, strict=False)],
        resizes=False,
        example=f"from PIL import Image\n\ncolours = {colours}\n{painting}",
        onnx_example='colours = config["label_colours"]\n' + _PAINT.format(classes="outputs[0].argmax(axis=0)"),
        onnx_config={"task": "segmentation"} | labels,
    )


def record_values(model: TimmModel, values: Sequence[MaskValue]) -> None:
    write_note(model.pretrained_cfg, "paints", json.dumps(values))


def values_of(model: TimmModel) -> list[MaskValue]:
    """What stood for each class in the masks, or else the class's index."""
    values = [MaskValue(*own) for own in json.loads(read_note(model.pretrained_cfg, "paints") or "[]")]
    return values if len(values) == model.num_classes else list(map(MaskValue, range(model.num_classes)))


def names_of(model: TimmModel) -> list[str]:
    return class_names(model) or list(map(str, values_of(model)))


def colours_of(model: TimmModel) -> list[str]:
    return [f"#{bytes(colour).hex()}" for colour in shown_colours(values_of(model))]
