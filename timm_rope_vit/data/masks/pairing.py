"""Find the photo of each mask, by their names and folders."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from ..finding import Skip, find_images
from ..source.labelling import Labelled
from ..source.reading import Reading, listed
from ..source.structure import Tree, names_a_group

PHOTOS, MASKS = "images", "masks"  # the folders in each split of a prepared data set
_MASK_WORDS = re.compile(r"mask|label|annot|scribble|ground.?truth|(?<![a-z])(gt|seg)|_l\.", re.IGNORECASE)
_LAST_WORD, _FIRST_WORD = re.compile(r"[\W_]+[^\W\d_][^\W_]*$"), re.compile(r"^[^\W\d_]+[\W_]+")


class Pair(NamedTuple):
    photo: Labelled
    mask: str


def find_pairs(source: Path, reading: Reading, skip: Skip) -> list[Pair]:
    """In the photos' order. A photo without a mask is skipped, and a mask without a photo is an error."""
    photos, masks = _photos_and_masks(source, reading.masks, skip)
    mask_of = _match(photos, masks)
    for photo in photos:
        if photo not in mask_of:
            skip(photo, "it has no mask.")
    tree = Tree(source, mask_of)
    splits = tree.marks(reading.split_names, {}, {})

    def labelled(photo: Path) -> Labelled:
        folder = tree.folder_of(photo)
        groups = [] if reading.no_groups else [name for name in folder[tree.shared_depth :] if names_a_group(name)]
        if reading.group_level:
            if len(folder) < reading.group_level:
                raise ValueError(f"{photo} lies in no folder of level {reading.group_level}. Correct --group-level.")
            groups = [folder[reading.group_level - 1]]
        return Labelled(photo, splits[folder], PHOTOS, tuple(groups))

    return [Pair(labelled(photo), str(mask_of[photo])) for photo in photos if photo in mask_of]


def _photos_and_masks(source: Path, places: Sequence[Path], skip: Skip) -> tuple[list[Path], list[Path]]:
    images = list(find_images(source, skip))
    masks = []
    for place in places:
        if not place.exists():
            raise FileNotFoundError(f"There is no {place}. Give --masks the folder of the masks, or their files.")
        if place.is_file():
            masks.append(place)
        elif place.samefile(source):
            masks += _named_like_masks(images, source)
        else:
            is_above = source.resolve().is_relative_to(place.resolve())
            masks += [file for file in find_images(place, skip) if not (is_above and _lies_in(file, source))]
    identities = {_identity(mask): mask for mask in masks}
    photos = [image for image in images if _identity(image) not in identities]
    if not photos or not masks:
        raise ValueError(
            f"Found {len(photos)} photos in {source}, and {len(masks)} masks. Give --masks a folder of their own, "
            "or the masks' files. Beside their photos, they need a word such as mask or label in their paths."
        )
    return photos, list(identities.values())


def _named_like_masks(images: list[Path], source: Path) -> list[Path]:
    """Those with more of such words than others, since a folder above all of them may be called "segmentation"."""
    counts = [len(_MASK_WORDS.findall(image.relative_to(source).as_posix())) for image in images]
    fewest = min(counts, default=0)
    return [image for image, count in zip(images, counts, strict=True) if count > fewest]


def _match(photos: list[Path], masks: list[Path]) -> dict[Path, Path]:
    by_name, by_core = _index(photos, map(_name, photos)), _index(photos, _cores(photos))
    claims: defaultdict[Path, list[Path]] = defaultdict(list)
    orphans = []
    for mask, core in zip(masks, _cores(masks), strict=True):
        namesakes = next((by_name[name] for name in _shortened(_name(mask)) if name in by_name), by_core.get(core))
        if namesakes:
            claims[_nearest(mask, namesakes)].append(mask)
        else:
            orphans.append(str(mask))
    if orphans:
        raise ValueError(
            f"{len(orphans)} of the masks have no photo: {listed(orphans)}. Name a mask like its photo, as in "
            "7.png or 7_mask.png for 7.jpg, or remove it."
        )
    for photo, own in claims.items():
        if len(own) > 1:
            raise ValueError(
                f"{photo} has several masks: {listed(map(str, own))}. Paint all classes into one, or give --masks "
                "only the files that you mean, as in masks/*_labels.png."
            )
    return {photo: mask for photo, (mask,) in claims.items()}


def _nearest(mask: Path, namesakes: list[Path]) -> Path:
    """Of several photos with one name, that whose folders are named most like the mask's."""
    words = _folder_words(mask)
    differences = [len(words ^ _folder_words(photo)) for photo in namesakes]
    nearest = [photo for photo, count in zip(namesakes, differences, strict=True) if count == min(differences)]
    if len(nearest) > 1:
        raise ValueError(f"{mask} may belong to {listed(map(str, nearest))}. Give each photo a name of its own.")
    return nearest[0]


def _folder_words(file: Path) -> set[str]:
    """The names of its folders, whole and word by word. `trainannot` counts as `train`."""
    names = [_MASK_WORDS.sub("", name) for name in _identity(file).parent.parts]
    return {word for name in names for word in (name, *re.findall(r"[^\W_]+", name))}


def _name(file: Path) -> str:
    return normalize("NFC", file.stem).casefold()


def _shortened(name: str) -> Iterator[str]:
    """The name, and then with ever fewer words at its ends. A number always stays."""
    while True:
        yield name
        yield _FIRST_WORD.sub("", name)
        if (shorter := _LAST_WORD.sub("", name)) == name:
            return
        name = shorter


def _cores(files: list[Path]) -> list[str]:
    """Each name less the words that all have at their ends, so that `img_7` can meet `mask_7`."""
    names = list(map(_name, files))
    for affix in (_LAST_WORD, _FIRST_WORD):
        while len(found := {match and match[0] for match in map(affix.search, names)}) == 1 and None not in found:
            names = [affix.sub("", name) for name in names]
    return names


def _index(files: list[Path], names: Iterable[str]) -> dict[str, list[Path]]:
    index: dict[str, list[Path]] = {}
    for file, name in zip(files, names, strict=True):
        index.setdefault(name, []).append(file)
    return index


def _identity(file: Path) -> Path:
    return file.parent.resolve() / file.name


def _lies_in(file: Path, folder: Path) -> bool:
    return _identity(file).is_relative_to(folder.resolve())
