"""Painted images as one table of patches, from which a batch of crops is a single gather."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from tqdm import tqdm

from ..data.labelled import Sample
from ..data.masks.files import read_mask
from ..data.masks.paints import UNPAINTED, Paint, classes_of
from ..inference.dense import dense_features, dense_transform
from ..inference.running import preprocess
from ..models.backbone import Backbone

_AS_PATCHES = "... (row h) (column w) -> (row column) ... h w"
_AS_CROPS = "crop row column ... h w -> crop ... (row h) (column w)"


class Crops(NamedTuple):
    patches: Tensor  # (crops, channels, rows, columns), the backbone's features
    pixels: Tensor  # (crops, in_chans, height, width), normalised
    classes: Tensor  # (crops, height, width)


class PaintedPatches:
    """The frozen backbone sees each image once, and whole. Features and pixels are kept in 16 bits, on its device."""

    @torch.no_grad()
    def __init__(self, model: Backbone, samples: Sequence[Sample], paints: Sequence[Paint]) -> None:
        device, (tall, wide) = next(model.parameters()).device, model.patch_embed.patch_size
        features, pixels, classes, grids = [], [], [], []
        counts = np.zeros(UNPAINTED + 1)
        for sample in tqdm(samples, "Embedding", unit="image", disable=None):
            mask = classes_of(read_mask(sample.label, sample.file).keys, paints)
            counts += np.bincount(mask.ravel(), minlength=len(counts))
            image = preprocess(model, sample.file, dense_transform(model))
            image = model.patch_embed.whole_patches(image[None].to(device))
            (feature_map,) = dense_features(model)(image)  # (rows, columns, channels)
            padding = (0, image.shape[3] - mask.shape[1], 0, image.shape[2] - mask.shape[0])
            padded_mask = F.pad(torch.from_numpy(mask), padding, value=UNPAINTED).to(device)
            grids.append(feature_map.shape[:2])
            features.append(feature_map.flatten(0, 1).half())
            pixels.append(rearrange(image[0].half(), _AS_PATCHES, h=tall, w=wide))
            classes.append(rearrange(padded_mask, _AS_PATCHES, h=tall, w=wide))
        self.features, self.pixels, self.classes = map(torch.cat, (features, pixels, classes))
        self.pixel_counts = torch.tensor(counts[: len(paints)], dtype=torch.float32, device=device)  # by class
        self.longest_side = max(map(max, grids))
        self.grids = torch.tensor(grids, device=device)  # (images, 2)
        sizes = self.grids.prod(dim=1)
        self.starts = sizes.cumsum(dim=0) - sizes  # each image's first patch
        (self.painted,) = (self.classes.flatten(1).amin(dim=1) != UNPAINTED).nonzero(as_tuple=True)

    def draw(self, count: int, side: int) -> Crops:
        """Crops of `side` patches, each around a painted one, so that scribbles are found."""
        device = self.painted.device
        anchors = self.painted[torch.randint(len(self.painted), (count,), device=device)]
        images = torch.searchsorted(self.starts, anchors, right=True) - 1
        starts, grids = self.starts[images], self.grids[images]
        places = torch.stack(((anchors - starts) // grids[:, 1], (anchors - starts) % grids[:, 1]), dim=1)
        corners = (places - torch.randint_like(places, side)).minimum(grids - side).clamp(min=0)
        spans = corners[:, :, None] + torch.arange(side, device=device)  # (crops, 2, side)
        # An image that is smaller than a crop repeats its last patches, unpainted.
        is_outside = spans >= grids[:, :, None]
        rows, columns = spans.minimum(grids[:, :, None] - 1).unbind(dim=1)
        index = (starts[:, None] + rows * grids[:, 1:])[:, :, None] + columns[:, None]  # (crops, side, side)
        is_repeated = is_outside[:, 0, :, None] | is_outside[:, 1, None]
        classes = self.classes[index].masked_fill(is_repeated[..., None, None], UNPAINTED)
        return Crops(
            self.features[index].float().movedim(-1, 1),
            rearrange(self.pixels[index], _AS_CROPS).float(),
            rearrange(classes, _AS_CROPS).long(),
        )
