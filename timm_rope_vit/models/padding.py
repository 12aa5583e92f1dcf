"""Make one batch of images that differ in size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate


def pad_batch(samples: Sequence[Tensor] | Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """Pad images with zeros at the bottom and right, for `model(batch, image_sizes=image_sizes)`.

    It also serves as a `DataLoader`'s `collate_fn`, and for clips and volumes.

    Args:
        samples: Images of (channels, height, width), or tuples that each begin with one.

    Returns:
        The batch and its `image_sizes`, followed by the rest of the tuples as `default_collate` joins it.
    """
    if len(samples) == 0:
        raise ValueError("pad_batch needs at least one image.")
    rows = [sample if isinstance(sample, tuple | list) else (sample,) for sample in samples]
    images, *others = zip(*rows, strict=True)
    if not all(isinstance(image, Tensor) and image.ndim >= 3 for image in images):
        raise ValueError("pad_batch takes tensors of (channels, height, width). Apply the model's transform first.")
    if len({(image.ndim, image.shape[0], image.dtype) for image in images}) > 1:
        raise ValueError("The images differ in their channels, axes or dtype. Convert them all alike.")

    image_sizes = torch.tensor([image.shape[1:] for image in images])
    batch = images[0].new_zeros(len(images), images[0].shape[0], *image_sizes.amax(dim=0).tolist())
    for index, image in enumerate(images):
        batch[(index, *map(slice, image.shape))] = image
    return batch, image_sizes, *(default_collate(list(values)) for values in others)
