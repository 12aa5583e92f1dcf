"""One vector for each image, or its whole feature map, and the file that holds them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.errors import UnreadableImageError
from ..data.images import ImageSource
from ..formats.notes import read_note
from ..hub.outputs import has_projection
from ..models.features import backbone_of
from ..models.segmenter import Segmenter
from ..models.timm_api import TimmModel
from .running import Runner
from .transforms import check_time_is_bearable, eval_transform, native_transform, normalising, whole_transform

_PICTURE_SIDE = 1024  # the least length of a picture's longer side
_SAMPLE = 2**14  # patches that decide the components and the colours' range


@dataclass(frozen=True)
class Embedding:
    image: str | None  # its file
    features: np.ndarray | None = None  # (width,), or if dense (rows, columns, width)
    error: str | None = None  # why there are none


def embeddings(
    runner: Runner, images: Iterable[ImageSource], dense: bool, native: bool, crop: bool
) -> Iterator[Embedding]:
    """A model that records its task keeps its own preprocessing. Any other sees the whole image unless `crop`."""
    model = runner.model
    if isinstance(model, Segmenter) and not dense:
        raise ValueError("A segmenter pools nothing. Pass dense=True for its feature maps, or embed with its backbone.")
    if dense:
        results = runner.run(images, partial(_at_its_own_size, model), partial(_feature_maps, model))
    else:
        keeps_own = crop or read_note(model.pretrained_cfg, "task")
        transform = native_transform if native else eval_transform if keeps_own else whole_transform
        results = runner.run(images, transform(model), partial(_vectors, model))
    for image, outputs in results:
        name = image if isinstance(image, str) else None
        if isinstance(outputs, UnreadableImageError):
            yield Embedding(name, error=outputs.reason)
        else:
            yield Embedding(name, outputs[0].numpy())


def write_embeddings(results: Iterable[Embedding], file: Path, pictures: Sequence[Path]) -> list[Embedding]:
    """Write `embeddings` or each `features_N`, and `paths`. Maps are written one at a time, and not returned."""
    kept, vectors, paths = [], [], list[str]()
    with ZipFile(file, "w") as archive:

        def save(name: str, array: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)

        for result in results:
            if result.features is not None and result.features.ndim == 3:
                save(f"features_{len(paths)}", result.features)
                if pictures:
                    enlarged(principal_picture(torch.from_numpy(result.features))).save(pictures[len(paths)])
                result = Embedding(result.image)
            kept.append(result)
            vectors += [] if result.features is None else [result.features]
            paths += [] if result.error else [result.image or ""]
        if not paths:
            reason = f" {kept[0].image}: {kept[0].error}" if kept else ""
            raise ValueError(f"None of the images can be used, so nothing was written.{reason}")
        if len({vector.shape for vector in vectors}) > 1:
            raise ValueError("This model does not pool, so its width follows the image. Pass crop=True instead.")
        if vectors:
            save("embeddings", np.stack(vectors))
        save("paths", np.array(paths))
    return kept


def _at_its_own_size(model: TimmModel, image: Image.Image) -> Tensor:
    check_time_is_bearable(model, image.width * image.height)
    return normalising(model, image)


def _feature_maps(model: TimmModel, features: Tensor, size: Sequence[int]) -> list[Tensor]:
    return [backbone_of(model).as_feature_map(features, size)]


def _vectors(model: TimmModel, features: Tensor, size: Sequence[int]) -> list[Tensor]:
    """What a classifier reads, or CLIP's projection into the space that text shares."""
    return [model.forward_head(features, pre_logits=not has_projection(model)).flatten(1)]


def principal_picture(features: Tensor) -> Image.Image:
    """The first three principal components of (rows, columns, width) as colours, with one pixel for each patch."""
    tokens = features.flatten(0, 1)
    chosen = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))[:_SAMPLE]
    centred = tokens[chosen] - tokens[chosen].mean(dim=0)
    components = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -3:].flip(1)
    scores = tokens @ components
    low, high = scores[chosen].quantile(torch.tensor([0.01, 0.99]), dim=0)  # a few tokens lie far outside
    colours = ((scores - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)
    return Image.fromarray((255 * colours).round().byte().view(*features.shape[:2], 3).numpy())


def enlarged(picture: Image.Image) -> Image.Image:
    """Each patch as a square of pixels, so that a person can look at it."""
    zoom = math.ceil(_PICTURE_SIDE / max(picture.size))
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
