"""Lists the files in a folder, fast and compactly enough for millions of them."""

import array
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from robust_vit_jax.data.decode import SUFFIXES, is_image, read_file
from robust_vit_jax.data.table import Part
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours
from robust_vit_jax.storage import JOURNAL

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")  # The last is Synology's.
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
_DOCUMENTS = (*TABLES, ".txt", ".json")
# Such files often accompany every image, and opening each would double the time of a listing.
_NEVER_IMAGES: tuple[str, ...] = (*_DOCUMENTS, ".xml", ".md", ".xmp", ".npy")
_NEVER_IMAGES += (".aae", ":zone.identifier")  # iPhones and Windows add these.


class PackedStrings:
    """A list of strings in one buffer. It takes a third of the memory, and pickles quickly."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._text, self._ends = bytearray(), array.array("q", [0])
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        self._text += name.encode("utf-8", "surrogatepass")
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._ends[index] : self._ends[index + 1]].decode(
            "utf-8", "surrogatepass"
        )

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


@dataclasses.dataclass(frozen=True)
class Listing:
    """The files below `root`, by their sorted relative paths.

    Attributes:
        documents: the files that may be tables, in `root` and in its subfolders but no deeper.
        others: the files that are neither images nor known system or annotation files.
    """

    root: Path
    images: PackedStrings
    documents: list[str]
    others: list[str]


def list_files(root: Path, without: str = "") -> Listing:
    """Lists a folder at any depth, without work directories, such as `without`."""
    listing, start = Listing(root, PackedStrings(), [], []), len(os.path.join(root, ""))
    skipped = {_inode(without)} - {_inode(root)} if os.path.isdir(without) else set()
    for entry in _files(str(root), skipped):
        name, lower = entry.path[start:].replace(os.sep, "/"), entry.name.lower()
        if lower.endswith(_DOCUMENTS) and name.count("/") < 2:
            listing.documents.append(name)
        elif not lower.endswith(_NEVER_IMAGES):
            (listing.images if _holds_image(entry) else listing.others).append(name)
    return listing


def file_part(
    origin: str,
    folder: Path,
    names: PackedStrings,
    splits: Sequence[str],
    labels: Sequence[str],
    colours: Colours,
) -> Part:
    """Returns the rows whose images are the files of these names in a folder."""
    prefix = os.path.join(folder, "")
    return Part(
        origin, splits, labels, names.__getitem__, lambda i: read_file(prefix + names[i], colours)
    )


def subfolders(root: Path) -> list[Path]:
    """Returns the visible subfolders of `root`, sorted by name.

    A broken link that may be a folder is an error: without that class, later labels would shift.
    """
    found = []
    for entry in _entries(str(root)):
        if entry.is_dir():
            found.append(Path(entry.path))
        elif entry.is_symlink() and not os.path.exists(entry) and "." not in entry.name:
            raise UserError(f"{entry.path} is a broken link. Repair or remove it.")
    return found


def scan(folder: Path) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Yields each file that might be meant as an image, at any depth, and whether it is one."""
    for entry in _files(str(folder), set()):
        if not entry.name.lower().endswith(_NEVER_IMAGES):
            yield entry, _holds_image(entry)


def _holds_image(entry: os.DirEntry[str]) -> bool:
    """A broken link counts by its name, so that reading it gives an error with that name."""
    return entry.name.lower().endswith(SUFFIXES) or (entry.is_file() and is_image(entry.path))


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
        if not entry.is_dir():
            yield entry
        elif not os.path.exists(os.path.join(entry.path, JOURNAL)):  # A work directory is no data.
            yield from _files(entry.path, ancestors | {identity})


def _inode(folder: str | Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def names_and_sizes(folder: str | Path, names: Iterable[str]) -> str:
    """Returns a digest of the names and sizes of these files in a folder."""
    digest = hashlib.sha256()
    for name in names:
        size = os.path.getsize(path) if os.path.isfile(path := os.path.join(folder, name)) else 0
        digest.update(os.fsencode(f"{name}\0{size}\0"))
    return digest.hexdigest()
