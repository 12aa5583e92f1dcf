"""Open any source as the backbone of a new head."""

from ..hub.tasks import is_segmenter
from ..importing.convert import convert
from ..importing.describe import describe
from ..models.backbone import Backbone


def open_backbone(source: str, channels: int) -> Backbone:
    model = convert(source).float().eval()
    if model.patch_embed.num_axes == 3:
        raise ValueError(f"{source} takes clips or volumes, but fit reads images. Choose an image model.")
    if is_segmenter(model):
        model = with_pixel_head(model, 0, 0)
    own_channels = model.in_chans
    if channels == own_channels:
        return model
    model = convert(model, in_chans=channels)
    if channels > own_channels:  # a new band starts with no weight, and a frozen backbone would never see it
        kernel = model.patch_embed.proj.weight.detach()
        kernel[:, own_channels:] = kernel[:, :own_channels].mean(dim=1, keepdim=True)
        kernel *= own_channels / channels
    return model


def with_pixel_head(model: Backbone, chans: int, num_classes: int) -> Backbone:
    """A copy with a new head of this width, or with none."""
    return describe(model).create(pretrained=True, pixel_head_chans=chans, num_classes=num_classes).eval()
