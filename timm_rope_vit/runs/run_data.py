"""Open a run's data set again: for its class names, and for the images that it trained on."""

import re
from pathlib import Path
from typing import Any

from timm.data import create_dataset
from timm.data.readers.class_map import load_class_map

from ..data.dataset import open_prepared
from ..data.prepared import ids_ever_in, read_record
from .checkpoints import Checkpoint

_REMEDY = "Pass `data` with the data set's folder, or `labels` with a text file of one name per line."


class MissingDataError(ValueError):
    """The run's data is not here, or does not say what is needed."""


class RunData:
    """The data of `checkpoint`'s run. `moved_to` replaces its --data-dir.

    `prepared` is set if the run trained and validated on the splits of a folder that `prepare` wrote.
    """

    def __init__(self, checkpoint: Checkpoint, moved_to: Path | None = None) -> None:
        self._checkpoint, self._args = checkpoint, (args := checkpoint.args)
        if moved_to is not None and not moved_to.exists():
            raise FileNotFoundError(f"There is no {moved_to}. Pass `data` with the run's data set.")
        self._root = root = moved_to or (checkpoint.locate(args.data_dir, args.train_split) if args.data_dir else None)
        is_as_prepared = not args.dataset and (args.train_split, args.val_split) == ("train", "validation")
        self.prepared = open_prepared(root) if is_as_prepared and root and read_record(root) else None

    def ids_ever_in(self, split: str) -> set[str]:
        """The folder may have been prepared again since the run, so every image that it ever had there counts."""
        return ids_ever_in(self._root, split) if self.prepared and self._root else set()

    def count_validation_images(self) -> int | None:
        try:
            return len(self._open(self._args.val_split, self._class_map()))
        except (MissingDataError, TypeError):  # a stream has no length
            return None

    def has_separate_splits(self) -> bool:
        """Without a validation folder, train.py scores the training images."""
        args = self._args
        if re.match(r"(hfi?ds|tfds|wds|torch)/(?!(image_)?folder$)", args.dataset, re.IGNORECASE):
            train, validation = (re.findall(r"[a-z_]+", own.lower()) for own in (args.train_split, args.val_split))
            return not set(train) & set(validation)
        try:
            readers = [_reader(self._open(split, None)) for split in (args.train_split, args.val_split)]
        except MissingDataError:
            return False
        train_root, validation_root = (Path(getattr(reader, "root", "")).resolve() for reader in readers)
        return not (train_root.is_relative_to(validation_root) or validation_root.is_relative_to(train_root))

    def classes(self) -> dict[str, int]:
        """Class name -> output, as in training."""
        classes = self._class_map() or self._own_classes()
        if not all(isinstance(key, str) for key in classes):  # a map of the data set's own numbers
            names = {index: name for name, index in self._own_classes().items()}
            classes = {names.get(key, str(key)): index for key, index in classes.items()}
        if not classes:
            raise MissingDataError(f"The run's data set does not name its classes. {_REMEDY}")
        return classes

    def _own_classes(self) -> dict[Any, int]:
        return getattr(_reader(self._open(self._args.train_split, None)), "class_to_idx", None) or {}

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

    def _open(self, split: str, class_map: dict[Any, int] | None) -> Any:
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


def _reader(dataset: Any) -> Any:
    return getattr(dataset, "reader", dataset)
