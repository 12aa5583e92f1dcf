"""Open a run's data set again, as train.py did: for its class names, and for the images that it was scored on."""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timm.data import ImageDataset, create_dataset
from timm.data.readers.class_map import load_class_map
from tqdm import tqdm

from ..data.finding import find_images, is_hidden
from ..data.labelled import Sample, image_id, prepared_split
from ..data.prepared import read_record
from .checkpoints import Checkpoint

_REMEDY = "Pass --data with the data set's folder, or --labels with a text file of one name per line."


class MissingDataError(ValueError):
    """The run's data is not here, or does not say what is needed."""


@dataclass(frozen=True)
class Split:
    """One side of a data set, numbered as train.py numbers it."""

    dataset: Any

    @property
    def classes(self) -> dict[Any, int]:
        return getattr(self._reader, "class_to_idx", None) or {}

    @property
    def files(self) -> list[str] | None:
        """Where the images are, if each is a file."""
        samples = getattr(self._reader, "samples", None)
        is_folder = isinstance(samples, list) and len(samples[0]) == 2 and isinstance(samples[0][0], str)
        return [file for file, _ in self._reader.samples] if is_folder else None

    @property
    def samples(self) -> list[tuple[str, int]]:
        return self._reader.samples

    @property
    def has_encoded_images(self) -> bool:
        """False for streams, and for torchvision's arrays."""
        return isinstance(self.dataset, ImageDataset) or self.files is not None

    def read(self, index: int) -> tuple[bytes, Any]:
        """An image as it is stored, and its target."""
        if not isinstance(self.dataset, ImageDataset):
            file, target = self.dataset.samples[index]
            return Path(file).read_bytes(), target
        stream, target = self.dataset.reader[index]
        with stream:
            return stream.read(), target

    @property
    def _reader(self) -> Any:
        return getattr(self.dataset, "reader", self.dataset)


class RunData:
    """The data of `checkpoint`'s run. `moved_to` replaces its --data-dir."""

    def __init__(self, checkpoint: Checkpoint, moved_to: Path | None = None) -> None:
        self._checkpoint, self._args = checkpoint, checkpoint.args
        if moved_to is not None and not moved_to.exists():
            raise FileNotFoundError(f"There is no {moved_to}. Pass --data with the run's data set.")
        directory = self._args.data_dir
        self._root = moved_to or (checkpoint.locate(directory, self._args.train_split) if directory else None)
        self._splits: dict[tuple[str, bool], Split] = {}

    @property
    def name(self) -> str:
        """For the card, which should not show where a private folder lies."""
        name = re.sub(r"^hfi?ds/", "", self._args.dataset)
        if name and not (name.startswith((".", "/")) or self._checkpoint.locate(name)):
            return name
        return Path(name or self._root or self._args.data_dir or "data").resolve().name

    @property
    def white_level(self) -> int | None:
        """The scale on which `prepare` brought the images to 8 bits."""
        return read_record(self._root).get("white_level") if self._root else None

    def prepared(self, split: str) -> list[Sample]:
        """A split's images, if the run trained and validated on those of a folder that `prepare` wrote."""
        args = self._args
        is_as_prepared = not args.dataset and (args.train_split, args.val_split) == ("train", "validation")
        return prepared_split(self._root, split) if is_as_prepared and self._root and read_record(self._root) else []

    def image_ids(self, split: str) -> frozenset[str]:
        """Only of a prepared folder, whose files' names hold them. Any other would have to be decoded."""
        return frozenset(image_id(sample.file) for sample in self.prepared(split))

    def count_validation_images(self) -> int | None:
        try:
            return len(self.validation().dataset)
        except (MissingDataError, TypeError):  # a stream has no length
            return None

    def train(self) -> Split:
        return self._open(self._args.train_split)

    def validation(self) -> Split:
        return self._open(self._args.val_split)

    def classes(self) -> dict[str, int]:
        """Class name -> output, as in training."""
        classes = self._class_map() or self.train().classes
        if not all(isinstance(key, str) for key in classes):  # a map of the data set's own numbers
            names = {index: name for name, index in self._open(self._args.train_split, mapped=False).classes.items()}
            classes = {names.get(key, str(key)): index for key, index in classes.items()}
        if not classes:
            raise MissingDataError(f"The run's data set does not name its classes. {_REMEDY}")
        return classes

    def untrained_classes(self) -> list[str]:
        """The classes of the class map of which train.py saw no image."""
        train = self.train()
        if train.files is None:
            return []
        seen = {target for _, target in train.samples}
        return [str(name) for name, index in train.classes.items() if name and index not in seen]

    def ignored_folders(self) -> list[str]:
        """The folders of training images that train.py passed over, by their names or by their files' formats."""
        files = self.train().files
        if files is None:
            return []
        used = {Path(file).parent for file in files} - {self._root}
        above = {parent for folder in used for parent in folder.parents}
        beside = {path for parent in {folder.parent for folder in used} for path in parent.iterdir()} - used - above
        visible = (path for path in beside if path.is_dir() and not is_hidden(path))
        return sorted(folder.name for folder in visible if any(find_images(folder, lambda *_: None)))

    def has_separate_splits(self) -> bool:
        """Whether the names alone show that validation was held out. A folder's never do."""
        args = self._args
        train, validation = (set(re.findall(r"[a-z_]+", split.lower())) for split in (args.train_split, args.val_split))
        is_named = re.match(r"(hfi?ds|tfds|wds|torch)/(?!(image_)?folder$)", args.dataset, re.IGNORECASE)
        return bool(is_named) and not train & validation

    def count_trained_on(self, indices: Collection[int]) -> int:
        """How many of these validation images are also, byte for byte, training images."""
        if self.has_separate_splits():
            return 0
        train, validation = self.train(), self.validation()
        sample = [_fingerprint(validation, index) for index in indices]
        candidates: Iterable[int] = range(len(train.dataset))
        if (files := train.files) is not None:  # only a file of the same length needs reading
            lengths = {length for length, _ in sample}
            candidates = (
                i for i in candidates if Path(files[i]).is_file() and Path(files[i]).stat().st_size in lengths
            )
        unseen = set(sample)
        for index in tqdm(candidates, "Comparing with the training images", unit="image", disable=None, leave=False):
            unseen.discard(_fingerprint(train, index))
            if not unseen:
                break
        return sum(fingerprint not in unseen for fingerprint in sample)

    def _class_map(self) -> dict[Any, int] | None:
        name = self._args.class_map
        if not name:
            return None
        # timm looks inside the split's folder last. The others serve a map that moved with its data.
        places = [self._checkpoint.locate(name)]
        if self._root is not None:
            places += [self._root / self._args.train_split / name, self._root / name, self._root / Path(name).name]
        file = next((place for place in places if place is not None and place.is_file()), None)
        if file is None:
            raise MissingDataError(f"The run's class map {name} is gone. {_REMEDY}")
        classes: dict[Any, int] = load_class_map(str(file))  # a pickled map is read with no globals allowed
        return classes

    def _open(self, split: str, mapped: bool = True) -> Split:
        if (split, mapped) not in self._splits:
            self._splits[split, mapped] = Split(self._create(split, self._class_map() if mapped else None))
        return self._splits[split, mapped]

    def _create(self, split: str, class_map: dict[Any, int] | None) -> Any:
        args = self._args
        reader, _, name = args.dataset.partition("/")
        is_hugging_face = reader.lower() in ("hfds", "hfids")  # for these, --data-dir is only a cache
        if self._root is None and not is_hugging_face:
            raise MissingDataError(f"The run's data set, {args.data_dir}, is gone. {_REMEDY}")
        local = self._checkpoint.locate(name) if is_hugging_face else None
        options: dict[str, Any] = {
            key: getattr(args, key, None) for key in ("input_key", "target_key", "target_format")
        }
        try:
            return create_dataset(
                f"{reader}/{local}" if local else args.dataset,
                root=None if self._root is None else str(self._root),
                split=split,
                class_map=class_map,  # type: ignore[arg-type]
                **options,
            )
        except Exception as error:  # each of timm's readers passes on its own library's errors
            raise MissingDataError(f"The run's data set cannot be opened ({error}). {_REMEDY}") from error


def _fingerprint(split: Split, index: int) -> tuple[int, bytes]:
    content, _ = split.read(index)
    return len(content), hashlib.sha256(content).digest()
