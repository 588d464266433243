"""Loads images from class folders, with or without `train/` and a test folder above them.

The listing is fast and compact enough for millions of files.
"""

import array
import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from robust_vit_jax.data.dataset import Dataset, Example, Split, sample_test_set
from robust_vit_jax.data.decode import FORMATS, SUFFIXES, is_image, loses_transparency, read_image
from robust_vit_jax.data.labels import match_names
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours
from robust_vit_jax.runtime.console import log

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
_THUMBNAILS = "/@eaDir/"  # Synology's file servers keep thumbnails there.
# Such files often accompany every image, and opening each would double the time of a listing.
_NEVER_IMAGES = (".txt", ".xml", ".json", ".csv", ".md", ".xmp", ".npy")
TEST_FOLDERS = ("test", "val", "valid", "validation")


class _PackedStrings:
    """A list of strings in one buffer. It takes a third of the memory, and pickles quickly."""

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
    """The images' sorted relative paths, labels and sizes in bytes, and the ignored files."""

    names: _PackedStrings
    labels: np.ndarray
    sizes: np.ndarray
    ignored: list[str]


def subfolders(root: Path) -> list[Path]:
    """Returns the visible subfolders of `root`, sorted by name.

    A broken link that may be a folder is an error: without that class, later labels would shift.
    """
    found = []
    for entry in _entries(str(root)):
        if entry.is_dir() and entry.name != _THUMBNAILS.strip("/"):
            found.append(Path(entry.path))
        elif entry.is_symlink() and not os.path.exists(entry) and "." not in entry.name:
            raise UserError(f"{entry.path} is a broken link. Repair or remove it.")
    return found


def list_images(root: Path, labels: dict[Path, int], by_extension: bool = False) -> Listing:
    """Lists the images, at any depth, in the class folders that `labels` maps to labels.

    A file without an image's extension is recognised by its content. With `by_extension`, only the
    extension counts, as it did in some stored runs.
    """
    names, sizes, counts, ignored = _PackedStrings(), array.array("q"), [], []
    for folder in labels:
        before, start = len(names), len(str(folder)) - len(folder.name)
        for entry in _files(str(folder), {_inode(root)}):
            name = entry.name.lower()
            if name.endswith(_NEVER_IMAGES) or (_THUMBNAILS in entry.path and not by_extension):
                continue
            if name.endswith(SUFFIXES) or (
                not by_extension and entry.is_file() and is_image(entry.path)
            ):
                names.append(entry.path[start:])
                # A broken link is listed, so that reading it gives an error with its name.
                sizes.append(entry.stat().st_size if entry.is_file() else 0)
            else:
                ignored.append(entry.path)
        counts.append(len(names) - before)
    loose = [entry for entry in _entries(str(root)) if entry.name.lower().endswith(SUFFIXES)]
    ignored += [entry.path for entry in loose if entry.is_file()]
    image_labels = np.repeat(np.array([*labels.values()], int), counts)
    return Listing(names, image_labels, np.array(sizes), ignored)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """Returns a folder's entries in sorted order, without hidden files and system files."""
    with os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_FILES]
    return sorted(kept, key=lambda entry: entry.name)


def _files(folder: str, ancestors: set[tuple[int, int]]) -> Iterator[os.DirEntry[str]]:
    """Yields the files at any depth in a folder, in sorted order, following links."""
    identity = _inode(folder)
    if identity in ancestors:  # A link to a parent would list the same files without end.
        return
    entries = _entries(folder)[::-1]
    while entries:  # An entry caches its stat result, so each is released after use.
        entry = entries.pop()
        if entry.is_dir():
            yield from _files(entry.path, ancestors | {identity})
        else:
            yield entry


def _inode(folder: str | Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def load_folder(
    directory: str,
    seed: int,
    training: bool = True,
    by_extension: bool = False,
    colours: Colours = Colours(),
) -> Dataset:
    """Loads a dataset from class folders. If it has no test folder, `seed` samples a test set.

    Unless `training` is set, a test folder alone is enough, and so is a single class.
    """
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
    train_root, test_root = _find_split_folders(root, training)
    folders = subfolders(train_root)
    class_names = tuple(folder.name for folder in folders)
    if len(class_names) < (2 if training else 1):
        raise UserError(
            f"{train_root} has {len(class_names)} class folders. Set data.dir to a folder that "
            "holds one folder of images for each class, and at least two classes."
        )
    labels = {folder: label for label, folder in enumerate(folders)}
    listing = list_images(train_root, labels, by_extension)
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
        train, test = sample_test_set(train, seed)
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
        sampled_test=not test_root,
        ignored=ignored,
        named_for_testing=train_root.absolute().name.lower() in TEST_FOLDERS,
        by_extension=functools.partial(load_folder, directory, seed, training, True, colours),
    )


def load_classes(root: Path, class_names: tuple[str, ...], colours: Colours) -> tuple[Split, str]:
    """Returns the images in folders that are named after known classes, and their fingerprint."""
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


def _find_split_folders(root: Path, training: bool) -> tuple[Path, Path | None]:
    """Returns the folder whose subfolders name the classes, and any separate test folder.

    A folder without subfolders is a class, even if it is called `train`.
    """
    folders = subfolders(root)
    named = (folder for folder in folders if folder.name.lower() in ("train", *TEST_FOLDERS))
    splits = {folder.name.lower(): folder for folder in named if subfolders(folder)}
    train_root = splits.get("train")
    test_root = next((splits[name] for name in TEST_FOLDERS if name in splits), None)
    if not train_root:
        if test_root and training:
            raise UserError(
                f"{root} has {test_root.name}/ but no train/. Put the training classes in train/."
            )
        return test_root or root, None
    others = [folder.name for folder in folders if folder != train_root]
    if others and not test_root:
        raise UserError(
            f"{root} has {others[0]}/ beside train/, but no test/ or val/ with class folders. Put "
            f"the test classes in test/, or set data.dir={train_root} to test on a fifth of it."
        )
    return train_root, test_root


def _known_labels(root: Path, class_names: tuple[str, ...]) -> dict[Path, int]:
    """Maps each subfolder of `root` to the label of the training class of that name."""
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
