"""Draw attention maps over the picture that they came from."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from PIL import Image

from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from ..system.extras import explained_imports
from .attention_maps import Query, attention_maps
from .transforms import eval_transform, input_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS_PER_ROW = 4


def new_figure(width: float, height: float) -> "Figure":
    with explained_imports():
        from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def draw_attention(
    model: TimmModel,
    image: Image.Image,
    blocks: Sequence[int],
    pixel: Sequence[int] | None,
    size: tuple[int, int] | None,
) -> "Figure":
    """The whole picture, then one panel per block with the mean over its heads."""
    if size is None:
        _, height, width = input_size(model)
        zoom = math.sqrt(height * width / (image.height * image.width))
        tall, wide = getattr(getattr(model, "patch_embed", None), "patch_size", (1, 1))
        size = max(1, round(image.height * zoom / tall)) * tall, max(1, round(image.width * zoom / wide)) * wide
    query: Query = "class" if getattr(model, "global_pool", None) == "token" else "mean"
    if pixel is not None:
        if not (0 <= pixel[0] < image.height and 0 <= pixel[1] < image.width):
            raise ValueError(
                f"`pixel`, as Y X, must lie in the picture, which is {image.height} high and {image.width} wide."
            )
        query = (pixel[0] * size[0] // image.height, pixel[1] * size[1] // image.width)
    batch = eval_transform(model, size, crop_pct=1.0, crop_mode="squash")(image)[None]
    maps = attention_maps(model, batch, blocks, query)
    strides = {info.name: info.stride for info in backbone_of(model).describe_blocks()}

    columns = min(len(maps) + 1, _PANELS_PER_ROW)
    rows = math.ceil((len(maps) + 1) / columns)
    figure = new_figure(3.6 * columns, rows * (3.6 * min(image.height / image.width, 3) + 0.45))
    panels = figure.subplots(rows, columns, squeeze=False).flatten()
    extent = (0, size[1], size[0], 0)
    panels[0].imshow(image.convert("RGB"), extent=extent)
    panels[0].set_title("image")
    for panel, (name, weights) in zip(panels[1:], maps.items(), strict=False):
        heat = weights[0].mean(dim=0).float()
        # The last cells hang over the edge by their padding.
        tall, wide = strides[name]
        covered = (0, heat.shape[1] * wide, heat.shape[0] * tall, 0)
        panel.imshow(image.convert("L"), cmap="gray", extent=extent)
        # A few patches often hoard the weight, and would leave the rest black.
        ceiling = float(heat[heat > 0].quantile(0.98))
        panel.imshow(heat.numpy(), cmap="inferno", alpha=0.75, vmin=0, vmax=ceiling, extent=covered)
        panel.set(title=name, xlim=extent[:2], ylim=extent[2:])
    for panel in panels[: len(maps) + 1]:
        panel.set_aspect(image.height / image.width * size[1] / size[0])
        if not isinstance(query, str):
            panel.plot(query[1] + 0.5, query[0] + 0.5, marker="+", color="cyan", markersize=12)
    for panel in panels:
        panel.set_axis_off()
    return figure
