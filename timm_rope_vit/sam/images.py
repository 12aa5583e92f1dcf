"""transformers' SAM image processor, without the padding that our encoder does not need."""

from typing import Any

import transformers
from torch import Tensor
from transformers.image_utils import SizeDict


class SamImageProcessor(transformers.SamImageProcessor):
    """`save_pretrained` records this class's name, so it keeps transformers'. Loaded again, it pads to the square."""

    def pad(self, images: list[Tensor], pad_size: SizeDict | None = None, *args: Any, **kwargs: Any) -> Any:
        """Photos are padded only to one another's shape. Segmentation maps keep their square, as `pred_masks` do."""
        are_photos = pad_size == self.pad_size
        return super().pad(images, None if are_photos else pad_size, *args, **kwargs)  # type: ignore[arg-type]
