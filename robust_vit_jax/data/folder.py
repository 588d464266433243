"""Reads class folders, with or without a folder for each split above them."""

import collections
import posixpath
import re
import sys
from pathlib import Path

from robust_vit_jax.data.classes import in_class_order
from robust_vit_jax.data.decode import FORMATS
from robust_vit_jax.data.listing import Listing, PackedStrings, file_part, subfolders
from robust_vit_jax.data.split_names import TRAIN, is_plain, role, roles
from robust_vit_jax.data.table import Reading, Table
from robust_vit_jax.errors import UserError
from robust_vit_jax.storage import JOURNAL
from robust_vit_jax.text import printable

_CONTAINERS = ("images", "imgs", "data", "dataset")
_BESIDE_SPLITS = re.compile("unlabel|pred|infer|extra|holdout|sample|annotation|meta|label", re.I)


def read_folders(listing: Listing, reading: Reading, known: tuple[str, ...] = ()) -> Table:
    """Returns a row for each image, whose label is its folder's name, among any `known` classes."""
    root = listing.root
    has_splits = reading.layout != "classes" and holds_splits(root)
    if reading.layout == "auto" and reading.labelled and not has_splits:
        _check_are_classes(listing)
    names = _by_split(listing.images) if has_splits else {"": listing.images}
    # An archive of each split unpacks as train/train/cat. One class may have subfolders too.
    inner = {split: wrapper(files) if has_splits else "" for split, files in names.items()}
    if not min((inner[split] for split in names if role(split) == TRAIN), default=""):
        inner = dict.fromkeys(names, "")
    labels = {split: [_top(n[len(inner[split]) :]) for n in names[split]] for split in names}
    parts = []
    for split, files in names.items():
        columns = [split] * len(files), labels[split]
        parts.append(file_part(f"{root / split}/", root / split, files, *columns, reading.colours))

    # The training folders state the classes, so `A` and `a` are two, and `NA` is one.
    labelled = [split for split in labels if any(labels[split])]
    training = [split for split, kind in roles(labelled).items() if kind == TRAIN]
    classes: set[str] = set()
    for split in training if reading.labelled and not known else ():
        classes |= (filled := set(labels[split]) - {""})
        _check_none_empty(listing, reading, root / split / inner[split], filled)
    unused = [str(root / name) for name in listing.others if name.count("/") > has_splits]
    return Table(str(root), parts, known or in_class_order(classes), unused)


def wrapper(paths: PackedStrings) -> str:
    """Returns any one folder, with its slash, that holds all images in several subfolders."""
    top, below = f"{_top(paths[0])}/" if paths else "", set()
    for path in paths:
        if not (path.startswith(top) and "/" in path[len(top) :]):
            return ""
        below.add(posixpath.dirname(path))
    return top if len(below) > 1 else ""


def _top(path: str) -> str:
    """Returns the first folder of a path, or ""."""
    return sys.intern(path[: max(path.find("/"), 0)])


def _by_split(paths: PackedStrings) -> dict[str, PackedStrings]:
    names: dict[str, PackedStrings] = collections.defaultdict(PackedStrings)
    for path in paths:
        split, name = path.split("/", 1) if "/" in path else ("", path)
        names[split].append(name)
    return names


def _check_are_classes(listing: Listing) -> None:
    """Refuses folders that look like splits of unknown names, or like the parts of a project."""
    inside: dict[str, set[str]] = collections.defaultdict(set)
    for folder in set(map(posixpath.dirname, listing.images)) - {""}:
        inside[folder.split("/")[0]].update(folder.split("/")[1:2])
    seen: dict[frozenset[str], str] = {}
    for name, folders in sorted(inside.items()):
        other = seen.setdefault(frozenset(folders), name)
        if len(folders) > 1 and other != name:
            doubt = f"{other!r} and {name!r} have the same subfolders, such as {min(folders)!r}"
        elif name.lower() in _CONTAINERS and len(inside) > 1:
            doubt = f"one is named {name!r}"
        else:
            continue
        raise UserError(
            f"The folders in {printable(str(listing.root))} may not be classes: {doubt}. Set "
            "data.dir to the folder of the classes, or name splits train and test. If these are "
            "the classes, set data.layout=classes."
        )


def _check_none_empty(listing: Listing, reading: Reading, parent: Path, filled: set[str]) -> None:
    """Refuses a class folder without images. One that holds documents or a run is no class."""
    documented = {listing.root / name for name in set(map(posixpath.dirname, listing.documents))}
    for folder in subfolders(parent):
        ours = reading.workdir and Path(reading.workdir).resolve().is_relative_to(folder.resolve())
        if not (
            folder.name in filled or folder in documented or ours or any(folder.rglob(JOURNAL))
        ):
            raise UserError(
                f"The class folder {printable(str(folder))} has no images ({', '.join(FORMATS)}). "
                "Fill it or remove it."
            )


def holds_splits(root: Path) -> bool:
    """Returns whether the folders in `root` are splits. Among classes, `train` is a vehicle."""
    folders = subfolders(root)
    kinds = [role(f.name) for f in folders if role(f.name) or not _BESIDE_SPLITS.match(f.name)]
    nested = [folder.name for folder in folders if role(folder.name) and subfolders(folder)]
    return (
        any(map(is_plain, nested))
        or len(set(map(role, nested))) > 1
        or len(set(kinds) - {""}) > (1 if all(kinds) else 2)
    )
