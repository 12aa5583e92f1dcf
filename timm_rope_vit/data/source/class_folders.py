"""Find the level of folders that holds the classes, or stop and name the flag for each reading."""

from collections import Counter, defaultdict

from ...system.shell import join
from .reading import Reading, listed
from .split_names import split_named
from .structure import Folder, Tree, names_a_group


def read_folders(tree: Tree, reading: Reading, table_flags: str | None) -> tuple[dict[Folder, int], dict[Folder, str]]:
    """For each folder of images in a class, the level of that class; and the split, where the structure shows one.

    `table_flags` would take the labels from the source's own tables. Folders within a class belong to it, whereas
    train.py makes them classes.
    """
    top, given = tree.unwrapped(), reading.class_level
    splits = tree.splits(reading.split_names) if given is None or given > len(top) + 1 else {}
    roots = {root: len(tree.unwrapped(root)) + 1 for root in splits or [top]}
    levels, marks = {}, {}
    members: defaultdict[Folder, list[Folder]] = defaultdict(list)
    for folder in tree.sizes:
        root = folder[: len(top) + 1] if folder[: len(top) + 1] in roots else top
        if root != top:
            marks[folder] = splits[root]
        level = given or roots.get(root)
        if level and len(folder) >= level and folder[level - 1].strip():
            levels[folder] = level
            members[root].append(folder)
    if given is None:
        for root in (root for root in roots if splits.get(root, "train") == "train"):
            _check_one_reading(tree, members[root], roots[root], not splits, reading, table_flags)
    return levels, marks


def _check_one_reading(
    tree: Tree, folders: list[Folder], level: int, may_be_splits: bool, reading: Reading, table_flags: str | None
) -> None:
    """Stop unless the names at `level` of these folders can only be classes."""
    classes = sorted({folder[level - 1] for folder in folders})
    place = tree.source.joinpath(*folders[0][: level - 1]) if folders else tree.source
    with_table = f"{table_flags or '--labels FILE'} if a table has the labels"
    if len(classes) < 2 and table_flags:
        raise ValueError(f"The images in {place} are not in a folder per class. Pass {with_table}.")

    held_out = [name for name in classes if split_named(name) in ("validation", "test")] if may_be_splits else []
    inner = _inner_levels(folders, level, reading)
    may_be_labelled_by_table = table_flags and "train" in map(split_named, classes)
    if not (held_out or inner or may_be_labelled_by_table):
        return
    readings = [f"--class-level {level} if the classes are {listed(classes)}"]
    for depth, names in inner.items():
        readings.append(f"--class-level {depth} if they are {listed(names)}")
    if inner and reading.group_level is None:
        readings.append(_as_groups(classes, level, inner))
    if "train" not in map(split_named, classes):
        readings += [f"{join(['--test', name])} if that folder is no class, and holds test images" for name in held_out]
    if inner and may_be_splits and not held_out:
        flag = join(["--train", _likeliest_for_training(tree, folders, level)])
        readings.append(f"{flag} if that folder holds the classes, and the others are for testing")
    if table_flags or not inner:
        readings.append(with_table)
    raise ValueError(f"The folders in {place} have more than one reading. Pass {'; or '.join(readings)}.")


def _as_groups(names: list[str], level: int, inner: dict[int, list[str]]) -> str:
    """The reading in which one of two levels holds patients. The one with fewer names likelier holds the classes."""
    depth = min(inner)
    if len(inner[depth]) <= len(names):
        return f"--class-level {depth} --group-level {level} if each of {listed(names)} is one patient or scene"
    return f"--group-level {depth} if each of {listed(inner[depth])} is one patient or scene"


def _likeliest_for_training(tree: Tree, folders: list[Folder], level: int) -> str:
    sizes: Counter[str] = Counter()
    for folder in folders:
        sizes[folder[level - 1]] += tree.sizes[folder]
    return max(sizes, key=lambda name: (split_named(name) == "train", sizes[name]))


def _inner_levels(folders: list[Folder], class_level: int, reading: Reading) -> dict[int, list[str]]:
    """The levels within the classes that could be classes themselves, with their names."""
    found: dict[int, list[str]] = {}
    for level in range(class_level + 1, max(map(len, folders), default=0) + 1):
        reaching = [folder for folder in folders if len(folder) >= level and not _is_split(folder[level - 1], reading)]
        pairs = {(folder[class_level - 1], folder[level - 1]) for folder in reaching}
        uses = Counter(name for _, name in pairs)
        if level == reading.group_level or all(map(names_a_group, uses)):
            continue
        divided = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
        is_repeated = sum(count > 1 for count in uses.values()) > 1
        is_complete = len(reaching) == len(folders) or bool(found)
        if is_repeated or (divided and is_complete) or "train" in map(split_named, divided):
            found[level] = sorted(uses)
    return found


def _is_split(name: str, reading: Reading) -> bool:
    return bool(reading.split_names.among([name]))
