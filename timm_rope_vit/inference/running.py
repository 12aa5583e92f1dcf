"""From images to outputs, on the user's device and in its precision. Every command takes this path."""

import copy
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor, nn

from ..data.errors import RefusedImageError, UnreadableImageError
from ..data.images import ImageSource, as_shown, levels_among, opened
from ..data.levels import Levels
from ..data.rows import Row
from ..hub.inputs import levels_of
from ..importing.sources import load_model
from ..models.backbone import Backbone
from ..models.features import Features
from ..models.timm_api import TimmModel
from ..system.devices import Device, usable_device, uses_bf16
from ..system.staging import recover
from ..system.threads import in_threads
from ..system.wording import counted
from .transforms import Transform, input_size

MAX_BATCH_PIXELS = 4096 * 4096
_READ_AHEAD = 8  # images, while the model runs

ModelSource = str | os.PathLike[str] | nn.Module
Head = Callable[[Tensor, Sequence[int]], list[Tensor]]  # a batch's features and its images' sides -> its outputs
Outputs = list[Tensor] | UnreadableImageError  # of one image


def open_model(source: ModelSource, **model_args: Any) -> TimmModel:
    """A model of our own to work with. Its folder is restored first, if a command was killed while replacing it."""
    if isinstance(source, nn.Module):
        model = cast(TimmModel, copy.deepcopy(source).float().eval())
    else:
        if not Path(source).exists():
            recover(Path(source))
        model = load_model(os.fspath(source), **model_args)
    if isinstance(model, Features):
        raise ValueError("This model gives feature maps for a decoder. Load it with timm.create_model.")
    if isinstance(model, Backbone) and model.patch_embed.num_axes == 3:
        raise ValueError(
            "This model takes clips or volumes, but this command reads images. Load it with timm.create_model, "
            "and call it on a tensor of (batch, channels, depth, height, width)."
        )
    return model


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    is_bf16: bool
    batch_size: int

    @classmethod
    def of(cls, device: Device = None, precision: str = "auto", batch_size: int = 32) -> "Hardware":
        if batch_size < 1:
            raise ValueError(f"`batch_size` must be positive, not {batch_size}.")
        device = usable_device(device)
        return cls(device, uses_bf16(device, precision), batch_size)

    def autocast(self) -> torch.autocast:
        """For a backbone. Heads stay in float32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_bf16)


class Runner:
    """A model on its hardware. If it records no levels, it takes those of `files`, which then keep their contrast."""

    def __init__(self, model: TimmModel, hardware: Hardware, files: Iterable[ImageSource] = ()) -> None:
        self.model, self.hardware = model.to(hardware.device), hardware
        self.levels: Levels | None = levels_of(model) or levels_among(files)

    def read(self, image: ImageSource) -> Image.Image:
        """In the model's channels, and on its scale."""
        with opened(image) as stored:
            return as_shown(stored, input_size(self.model)[0], self.levels)

    def run(
        self, images: Iterable[ImageSource], transform: Transform, head: Head, title: str = "Running"
    ) -> Iterator[tuple[ImageSource, Outputs]]:
        """Each image in order, with its outputs in float32 on the CPU, or with the reason for none."""

        def preprocess(image: ImageSource) -> Tensor | UnreadableImageError:
            try:
                return transform(self.read(image))
            except ValueError as error:
                return error if isinstance(error, UnreadableImageError) else UnreadableImageError(image, str(error))

        waiting, inputs, pixels = [], [], 0
        for image, job in in_threads(preprocess, images, title, _READ_AHEAD):
            waiting.append(image)
            inputs.append(own := job.result())
            size = own[0].numel() if isinstance(own, Tensor) else 0
            pixels += size
            if len(waiting) >= self.hardware.batch_size or pixels + size > MAX_BATCH_PIXELS:
                yield from zip(waiting, self._outputs(inputs, head), strict=True)
                waiting, inputs, pixels = [], [], 0
        yield from zip(waiting, self._outputs(inputs, head), strict=True)

    def run_rows(
        self, rows: Sequence[Row], transform: Transform, head: Head, title: str
    ) -> Iterator[tuple[Row, list[Tensor]]]:
        """The same for the rows that can be read. One warning counts the others."""
        failures = []
        results = self.run([row.file for row in rows], transform, head, title)
        for row, (_, outputs) in zip(rows, results, strict=True):
            if isinstance(outputs, RefusedImageError):
                raise outputs
            if isinstance(outputs, UnreadableImageError):
                failures.append(f"{row.name}: {outputs.reason}")
            else:
                yield row, outputs
        if failures:
            warnings.warn(f"Left out {counted(len(failures), 'image')}. The first: {failures[0]}", stacklevel=2)

    @torch.no_grad()
    def _outputs(self, inputs: Sequence[Tensor | UnreadableImageError], head: Head) -> list[Outputs]:
        """Images of one shape run together, so none needs padding."""
        by_shape: defaultdict[torch.Size, dict[int, Tensor]] = defaultdict(dict)
        for index, image in enumerate(inputs):
            if isinstance(image, Tensor):
                by_shape[image.shape][index] = image
        with self.hardware.autocast():  # around all shapes, so that the weights are cast once
            features = [self._features(torch.stack(list(images.values()))) for images in by_shape.values()]
        outputs: list[Any] = list(inputs)
        for (shape, images), own in zip(by_shape.items(), features, strict=True):
            parts = [part.cpu() for part in head(own.float(), shape[1:])]
            for place, index in enumerate(images):
                outputs[index] = [part[place].clone() for part in parts]  # a view would keep its whole batch
        return outputs

    def _features(self, batch: Tensor) -> Tensor:
        try:
            return self.model.forward_features(batch.to(self.hardware.device))
        except AssertionError as error:  # how timm's own ViTs and Swins refuse a size
            raise ValueError(
                f"This model cannot run at {batch.shape[2]} x {batch.shape[3]} ({str(error).rstrip('.')}). "
                "`timm-rope-vit convert` makes a copy that takes any size."
            ) from error
