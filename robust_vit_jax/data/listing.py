"""Lists the image files in a folder, fast and compactly enough for millions of them."""

import array
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from robust_vit_jax.data.dataset import Example, Split
from robust_vit_jax.data.decode import SUFFIXES, is_image, read_image
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
_THUMBNAILS = f"{os.sep}@eaDir{os.sep}"  # Synology's file servers keep thumbnails there.
# Such files often accompany every image, and opening each would double the time of a listing.
_NEVER_IMAGES: tuple[str, ...] = (".txt", ".xml", ".json", ".csv", ".md", ".xmp", ".npy")
_NEVER_IMAGES += (".aae", ":zone.identifier")  # iPhones and Windows add these.


class PackedStrings:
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

    names: PackedStrings
    labels: np.ndarray
    sizes: np.ndarray
    ignored: list[str]


def subfolders(root: Path) -> list[Path]:
    """Returns the visible subfolders of `root`, sorted by name.

    A broken link that may be a folder is an error: without that class, later labels would shift.
    """
    found = []
    for entry in _entries(str(root)):
        if entry.is_dir() and entry.name != _THUMBNAILS.strip(os.sep):
            found.append(Path(entry.path))
        elif entry.is_symlink() and not os.path.exists(entry) and "." not in entry.name:
            raise UserError(f"{entry.path} is a broken link. Repair or remove it.")
    return found


def list_images(root: Path, labels: dict[Path, int], by_extension: bool = False) -> Listing:
    """Lists the images, at any depth, in the class folders that `labels` maps to labels.

    A file without an image's extension is recognised by its content. With `by_extension`, only the
    extension counts, as it did in some stored runs.
    """
    names, sizes, counts, ignored = PackedStrings(), array.array("q"), [], []
    for folder in labels:
        before, start = len(names), len(str(folder)) - len(folder.name)
        for entry, holds_image in scan(folder, {_inode(root)}, by_extension):
            if holds_image:
                names.append(entry.path[start:].replace(os.sep, "/"))  # As on every system.
                # A broken link is listed, so that reading it gives an error with its name.
                sizes.append(entry.stat().st_size if entry.is_file() else 0)
            else:
                ignored.append(entry.path)
        counts.append(len(names) - before)
    loose = [entry for entry in _entries(str(root)) if entry.name.lower().endswith(SUFFIXES)]
    ignored += [entry.path for entry in loose if entry.is_file()]
    image_labels = np.repeat(np.array([*labels.values()], int), counts)
    return Listing(names, image_labels, np.array(sizes), ignored)


def scan(
    folder: Path, ancestors: Iterable[tuple[int, int]] = (), by_extension: bool = False
) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Yields each file that might be meant as an image, at any depth, and whether it is one."""
    for entry in _files(str(folder), set(ancestors)):
        name = entry.name.lower()
        if name.endswith(_NEVER_IMAGES) or (_THUMBNAILS in entry.path and not by_extension):
            continue
        named = name.endswith(SUFFIXES)
        yield entry, named or (not by_extension and entry.is_file() and is_image(entry.path))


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


def fingerprint(listing: Listing, split: Split) -> str:
    """Returns a digest of the names and sizes of the split's files."""
    digest = hashlib.sha256()
    for index in split.indices:
        digest.update(os.fsencode(f"{listing.names[index]}\0{listing.sizes[index]}\0"))
    return digest.hexdigest()


def as_split(root: Path, listing: Listing, colours: Colours) -> Split:
    """Returns the split that reads the listed files below `root`."""
    prefix, names, labels = os.path.join(root, ""), listing.names, listing.labels

    def read(index: int) -> Example:
        return read_image(prefix + names[index], colours), int(labels[index])

    return Split(read, np.arange(len(labels)), names.__getitem__, labels)
