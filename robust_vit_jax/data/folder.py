"""Images in class folders, with or without `train/` and a test folder above them.

The listing is quick and small enough for millions of files.
"""

import array
import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from robust_vit_jax.data.dataset import Dataset, Example, Split, draw_test_set
from robust_vit_jax.data.decode import FORMATS, SUFFIXES, is_image, loses_transparency, read_image
from robust_vit_jax.data.labels import match_names
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours
from robust_vit_jax.runtime.console import log

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")
_THUMBNAILS = "/@eaDir/"  # Synology's
# These often stand beside every image, and opening each would double the time.
_NEVER_IMAGES = (".txt", ".xml", ".json", ".csv", ".md", ".xmp", ".npy")
TEST_FOLDERS = ("test", "val", "valid", "validation")


class Names:
    """Many strings in one buffer: a third of a list's memory, and quick to send to a worker."""

    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array.array("q", [0])

    def append(self, name: str) -> None:
        self._text += os.fsencode(name)
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self._text[self._ends[index] : self._ends[index + 1]]))


@dataclasses.dataclass(frozen=True)
class Listing:
    """Paths from the root, in sorted order, with each one's label and size in bytes."""

    names: Names
    labels: np.ndarray
    sizes: np.ndarray
    ignored: list[str]


def subfolders(root: Path) -> list[Path]:
    found = []
    for entry in _entries(str(root)):
        if entry.is_dir() and entry.name != _THUMBNAILS.strip("/"):
            found.append(Path(entry.path))
        elif _is_broken_folder_link(entry):
            raise UserError(f"{entry.path} is a broken link. Repair or remove it.")
    return found


def list_images(root: Path, labels: dict[Path, int], by_extension: bool = False) -> Listing:
    """The images at any depth in each of these folders of the root.

    `by_extension` takes exactly the files that have an image's, as some stored runs did.
    """
    names, sizes, counts, ignored = Names(), array.array("q"), [], []
    for folder in labels:
        before, start = len(names), len(str(folder)) - len(folder.name)
        for entry in _files(str(folder), {_identity(root)}):
            name = entry.name.lower()
            if name.endswith(_NEVER_IMAGES) or (_THUMBNAILS in entry.path and not by_extension):
                continue
            if name.endswith(SUFFIXES) or (
                not by_extension and entry.is_file() and is_image(entry.path)
            ):
                names.append(entry.path[start:])
                # A broken link is listed, so that it is named when it is read.
                sizes.append(entry.stat().st_size if entry.is_file() else 0)
            else:
                ignored.append(entry.path)
        counts.append(len(names) - before)
    ignored += [entry.path for entry in _entries(str(root)) if _is_loose_image(entry)]
    return Listing(
        names, np.repeat(np.array([*labels.values()], int), counts), np.array(sizes), ignored
    )


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    return sorted(kept, key=lambda entry: entry.name)


def _files(folder: str, above: set[tuple[int, int]]) -> Iterator[os.DirEntry[str]]:
    identity = _identity(folder)
    if identity in above:  # A link back up would list the same files without end.
        return
    entries = _entries(folder)[::-1]
    while entries:  # An entry keeps its status once asked, so let go of each.
        entry = entries.pop()
        if entry.is_dir():
            yield from _files(entry.path, above | {identity})
        else:
            yield entry


def _identity(folder: str | Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _is_broken_folder_link(entry: os.DirEntry[str]) -> bool:
    """It may be a class, without which every later label would shift."""
    return entry.is_symlink() and not os.path.exists(entry) and "." not in entry.name


def _is_loose_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(SUFFIXES) and entry.is_file()


def load_folder(
    directory: str,
    seed: int,
    training: bool = True,
    by_extension: bool = False,
    colours: Colours = Colours(),
) -> Dataset:
    """Unless it is for `training`, a test folder alone will do, and so will a single class."""
    if "://" in directory:
        raise UserError(
            f"An image folder must be local, and {directory} is not. Copy it to a disk, or mount "
            "the bucket with gcsfuse."
        )
    root = Path(directory).expanduser()
    if root.exists() and not root.is_dir():
        raise UserError(
            f"{root} is not a folder. Set data.dir to your class folders; unpack an archive first."
        )
    if not root.is_dir():
        raise UserError(f"The folder {root} does not exist. Set data.dir to your class folders.")
    train_root, test_root = _layout(root, training)
    folders = subfolders(train_root)
    class_names = tuple(folder.name for folder in folders)
    if len(class_names) < (2 if training else 1):
        raise UserError(
            f"{train_root} has {len(class_names)} class folders. Set data.dir to a folder that "
            "holds one folder of images for each class, two or more."
        )
    listing = list_images(
        train_root, {folder: label for label, folder in enumerate(folders)}, by_extension
    )
    for label in np.flatnonzero(np.bincount(listing.labels, minlength=len(folders)) == 0):
        raise UserError(
            f"The class folder {folders[label]} has no images ({', '.join(FORMATS)}). Fill it or "
            "remove it."
        )
    train, ignored = _split(train_root, listing, colours), listing.ignored
    if test_root:
        test_listing = list_images(test_root, _known_labels(test_root, class_names), by_extension)
        test, ignored = _split(test_root, test_listing, colours), ignored + test_listing.ignored
    else:
        train, test = draw_test_set(train, seed)
    if not len(test) and (training or test_root):
        raise UserError(
            f"{test_root or root} gives no test images. Put some in test/<class>/ beside train/."
        )
    return Dataset(
        train,
        test,
        class_names,
        channels=3,
        fingerprint=_fingerprint(listing, train),
        drawn_test=not test_root,
        ignored=ignored,
        named_for_testing=train_root.absolute().name.lower() in TEST_FOLDERS,
        by_extension=functools.partial(load_folder, directory, seed, training, True, colours),
    )


def load_classes(root: Path, class_names: tuple[str, ...], colours: Colours) -> tuple[Split, str]:
    """The images in folders of known classes, and their fingerprint."""
    listing = list_images(root, _known_labels(root, class_names))
    if listing.ignored:
        log.warning("%d files are ignored, such as %r.", len(listing.ignored), listing.ignored[0])
    split = _split(root, listing, colours)
    return split, _fingerprint(listing, split)


def _fingerprint(listing: Listing, split: Split) -> str:
    digest = hashlib.sha256()
    for index in split.indices:
        digest.update(os.fsencode(f"{listing.names[index]}\0{listing.sizes[index]}\0"))
    return digest.hexdigest()


def _layout(root: Path, training: bool) -> tuple[Path, Path | None]:
    """The folder that names the classes, and that of test classes if it is another."""
    # A folder without subfolders is a class, even if it is a class of trains.
    folders = subfolders(root)
    named = (folder for folder in folders if folder.name.lower() in ("train", *TEST_FOLDERS))
    parts = {folder.name.lower(): folder for folder in named if subfolders(folder)}
    test_root = next((parts[name] for name in TEST_FOLDERS if name in parts), None)
    if "train" not in parts:
        if test_root and training:
            raise UserError(
                f"{root} has {test_root.name}/ but no train/. Put the training classes in train/."
            )
        return test_root or root, None
    others = [folder.name for folder in folders if folder != parts["train"]]
    if others and not test_root:
        raise UserError(
            f"{root} has {others[0]}/ beside train/, but no test/ or val/ with class folders. Put "
            f"the test classes in test/, or set data.dir={parts['train']} to test on a fifth of it."
        )
    return parts["train"], test_root


def _known_labels(root: Path, class_names: tuple[str, ...]) -> dict[Path, int]:
    folders, labels = subfolders(root), {}
    found = match_names([folder.name for folder in folders], class_names)
    for folder, label in zip(folders, found, strict=True):
        if label is None:
            raise UserError(f"{folder} is not a class of the training set. Rename or remove it.")
        labels[folder] = label
    return labels


def _split(root: Path, listing: Listing, colours: Colours) -> Split:
    prefix, names, labels = os.path.join(root, ""), listing.names, listing.labels

    def read(index: int) -> Example:
        return read_image(prefix + names[index], colours), int(labels[index])

    def transparent(index: int) -> bool:
        return loses_transparency(prefix + names[index], colours)

    return Split(read, np.arange(len(labels)), names.__getitem__, labels, transparent)
