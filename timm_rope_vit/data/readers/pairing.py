"""Find the photo of each mask, by their names and folders."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from unicodedata import normalize

from ...system.wording import counted, listed
from ..finding import find_images
from ..masks.polygons import photos_of_polygons
from .options import Log, SourceOptions

_MASK_WORDS = re.compile(r"mask|label|annot|scribble|ground.?truth|(?<![a-z])(gt|seg)|_l\.", re.IGNORECASE)
_LAST_WORD, _FIRST_WORD = re.compile(r"[\W_]+[^\W\d_][^\W_]*$"), re.compile(r"^[^\W\d_]+[\W_]+")
_LABELME_PICTURE = "label_viz.png"


def pair_masks(
    source: Path, images: list[Path], others: dict[Path, str], options: SourceOptions, log: Log
) -> tuple[list[Path], dict[Path, list[Path]]]:
    """The photos among the source's images, and the masks of those that have any. A mask without one is an error.

    `others` holds the files that are no images. It gains those among the masks, and loses those that hold polygons.
    """
    masks, polygons = [], dict[Path, list[str]]()
    for place in map(Path, options.masks):
        found, drawn = _masks_in(place, source, images, others)
        masks += [] if drawn else found
        polygons |= drawn
    identities = {_identity(mask): mask for mask in masks}
    photos = [image for image in images if _identity(image) not in identities]
    masks = [mask for mask in identities.values() if mask.name != _LABELME_PICTURE]
    if not photos or not (masks or polygons):
        raise ValueError(
            f"Found {counted(len(photos), 'photo')} in {source}, and {counted(len(masks), 'mask')}. Give `masks` a "
            "folder of their own, or their files. Beside their photos, they need a word such as mask in their paths."
        )
    masks_of = _match(photos, masks, polygons, log)
    for photo, own in masks_of.items():
        if len(own) > 1 and not options.binary:
            raise ValueError(
                f"{photo} has several masks: {listed(own)}. Pass binary=True if each holds an object of one class. "
                "If not, paint all classes into one, or give `masks` only the files that you mean."
            )
    return photos, masks_of


def _masks_in(
    place: Path, source: Path, images: list[Path], others: dict[Path, str]
) -> tuple[list[Path], dict[Path, list[str]]]:
    """Its images that are masks, and its files of polygons with the names of their photos."""
    if not place.exists():
        raise FileNotFoundError(f"There is no {place}. Give `masks` the folder of the masks, or their files.")
    if place.is_file():
        masks, candidates = [place], [place]
    elif place.samefile(source):
        masks, candidates = _named_like_masks(images, source), list(others)
    else:
        skipped: dict[Path, str] = {}
        is_above = source.resolve().is_relative_to(place.resolve())
        masks = [file for file in find_images(place, skipped.__setitem__) if not (is_above and _lies_in(file, source))]
        candidates = list(skipped)
        others |= skipped
    polygons = {file: names for file in candidates if (names := photos_of_polygons(file))}
    for file in polygons:
        others.pop(file, None)
    return masks, polygons


def _named_like_masks(images: list[Path], source: Path) -> list[Path]:
    """Those with more of such words than others, since a folder above all of them may be called "segmentation"."""
    counts = [len(_MASK_WORDS.findall(image.relative_to(source).as_posix())) for image in images]
    fewest = min(counts, default=0)
    return [image for image, count in zip(images, counts, strict=True) if count > fewest]


def _match(photos: list[Path], masks: list[Path], polygons: dict[Path, list[str]], log: Log) -> dict[Path, list[Path]]:
    """By the mask's name, then by its folder's, and last by lying with one photo in a folder of their own."""
    by_name, by_core = _index(photos, map(_name, photos)), _index(photos, _cores(photos))
    by_name |= _index(photos, (_name(photo).removesuffix("_0000") for photo in photos)) | by_name  # nnU-Net's channel
    by_folder: defaultdict[Path, list[Path]] = defaultdict(list)
    for photo in photos:
        for folder in _identity(photo).parents[:2]:
            by_folder[folder].append(photo)

    def namesakes(name: str) -> list[Path]:
        return next((by_name[shorter] for shorter in _shortened(name) if shorter in by_name), [])

    def companions(mask: Path) -> list[Path]:
        own = next(filter(None, map(by_folder.get, _identity(mask).parents[:2])), [])
        return own if len(own) == 1 and (len(photos) > 1 or len(masks) == 1) else []

    claims: defaultdict[Path, list[Path]] = defaultdict(list)
    orphans = []
    for mask, core in zip(masks, _cores(masks), strict=True):
        by_its_folder = by_name.get(mask.parent.name.removesuffix("_json").casefold())
        if found := by_its_folder or companions(mask) or namesakes(_name(mask)) or by_core.get(core):
            claims[_nearest(mask, found)].append(mask)
        else:
            orphans.append(mask)
    for file, names in polygons.items():
        found_by_name = {name: by_name.get(_name(Path(name))) for name in names}
        orphans += [] if any(found_by_name.values()) else [file]
        for name, found in found_by_name.items():
            if found:
                claims[_nearest(file.parent / name, found)].append(file)
            else:
                log.skip(name, f"annotated, but there is no such image ({file}).")
    if orphans:
        raise ValueError(
            f"{len(orphans)} of the masks have no photo: {listed(orphans)}. Name a mask like its photo, as in "
            "7.png or 7_mask.png for 7.jpg, or remove it."
        )
    return claims


def _nearest(mask: Path, namesakes: list[Path]) -> Path:
    """Of several photos with one name, that whose folders are named most like the mask's."""
    words = _folder_words(mask)
    differences = [len(words ^ _folder_words(photo)) for photo in namesakes]
    nearest = [photo for photo, count in zip(namesakes, differences, strict=True) if count == min(differences)]
    if len(nearest) > 1:
        raise ValueError(f"{mask} may belong to {listed(nearest)}. Give each photo a name of its own.")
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


def base_names(file: Path) -> set[str]:
    """What a mask's name may share with its photo's."""
    return set(_shortened(_name(file)))
