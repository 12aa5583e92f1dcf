import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..data.finding import Images, expand_folders
from ..data.images import ImageSource
from ..hub.folder import files_of
from ..hub.outputs import task_of
from ..importing.convert import convert
from ..inference.embedding import Embedding, embeddings, write_embeddings
from ..inference.running import Hardware, ModelSource, Runner, open_model
from ..models.backbone import Backbone
from ..system.devices import Device
from ..system.outputs import Outputs
from ..tasks import task_named
from ..tasks.destination import Destination
from ..tasks.interface import Prediction


def predict(
    model: ModelSource,
    images: Images,
    *,
    top: int = 5,
    native: bool = False,
    out: str | os.PathLike[str] | None = None,
    csv: str | os.PathLike[str] | None = None,
    overlay: bool = False,
    areas: bool = False,
    objects: bool = False,
    overwrite: bool = False,
    batch_size: int = 32,
    device: Device = None,
    precision: str = "auto",
) -> Iterator[Prediction]:
    """One result for each image, in order. One that cannot be read gets an `error`, and the others go on.

    The images run as you iterate. With `out` or `csv`, they run and are written before this returns.

    Args:
        model: A folder, a Hub id, a name or a model.
        images: A file, a folder, a Pillow image or an array of (height, width, bands), or an iterable of those.
        top: How many classes a classifier names.
        native: Do not resize the images.
        out: A folder for a segmenter's masks, or for pictures of where a classifier's answers come from.
        csv: A file for a table with one row for each image.
        overlay: Also draw each mask over its photo.
        areas: Also write areas.csv, with each class's pixels in each image.
        objects: Also write objects.csv, with each connected region's class, area, centre and box.
        overwrite: Replace earlier results, but never an input or a file that someone has changed.
        batch_size, device, precision: As in `fit`.
    """
    hardware = Hardware.of(device, precision, batch_size)
    options = {"native": native, "overlay": overlay, "areas": areas, "objects": objects}
    results = predictions(model, images, hardware, top, out, csv, overwrite, **options)
    return iter(list(results)) if out or csv else results


def predictions(
    model: ModelSource,
    images: Images,
    hardware: Hardware,
    top: int,
    out: str | os.PathLike[str] | None,
    csv: str | os.PathLike[str] | None,
    overwrite: bool,
    **options: bool,
) -> Iterator[Prediction]:
    """As `predict`, but it writes only as far as it is iterated."""
    if top < 1:
        raise ValueError(f"`top` must be positive, not {top}.")
    given = list(images) if isinstance(images, Iterator) and (out or csv) else images
    sources, known = _found(given)
    opened = open_model(model)
    task = task_named(task_of(opened))
    files = [image for image in known if isinstance(image, str)]
    paths = [
        Path(own) for own in (given if isinstance(given, list | tuple) else [given]) if isinstance(own, str | Path)
    ]
    outputs = Outputs("a prediction", overwrite, [*files, *files_of(model)])
    places = (Path(place) if place else None for place in (out, csv))
    destination = Destination(outputs, known, list(filter(Path.is_dir, paths)), *places)
    options = task.own(task.predict_options, **options)
    return task.predict(Runner(opened, hardware, known), sources, destination, top, **options)


def embed(
    model: ModelSource,
    images: Images,
    *,
    out: str | os.PathLike[str] | None = None,
    dense: bool = False,
    picture: bool = False,
    native: bool = False,
    crop: bool = False,
    overwrite: bool = False,
    batch_size: int = 32,
    device: Device = None,
    precision: str = "auto",
) -> Iterator[Embedding]:
    """The features of each whole image, in order. One that cannot be read gets an `error`, and the others go on.

    Args:
        model, images: As in `predict`.
        out: A NumPy file for the features, which is written before this returns.
        dense: Give each image's feature map at its own size, in place of one vector.
        picture: With `dense` and `out`, also draw each map.
        native: Do not resize the images.
        crop: Crop them as the model's config says, which timm does too.
        overwrite, batch_size, device, precision: As in `predict`.
    """
    if picture and not (dense and out):
        raise ValueError("`picture` draws a feature map beside its file. Pass dense=True and `out`.")
    hardware = Hardware.of(device, precision, batch_size)
    sources, known = _found(list(images) if isinstance(images, Iterator) and out else images)
    outputs = Outputs("embeddings", overwrite, [*(own for own in known if isinstance(own, str)), *files_of(model)])
    file = outputs.file(out, ".npz") if out else None
    pictures = (
        [outputs.file(file.with_name(f"{file.stem}-{i}.png")) for i in range(len(known))] if file and picture else []
    )
    opened = open_model(model)
    opened = convert(opened) if dense and not isinstance(opened, Backbone) else opened  # timm's own take one size
    results = embeddings(Runner(opened, hardware, known), sources, dense, native, crop)
    if file is None:
        return results
    with outputs.writing(file, *pictures) as draft:
        return iter(write_embeddings(results, draft, [draft.with_name(own.name) for own in pictures]))


def _found(images: Images) -> tuple[Iterable[ImageSource], list[ImageSource]]:
    """The images, and those known in advance. An iterator may be endless, so it is read only as it runs."""
    if isinstance(images, Iterator):
        return expand_folders(images), []
    found: list[ImageSource] = list(expand_folders(images))
    return found, found
