"""Selects test images with a file that lists their names or indices."""

import collections
from collections.abc import Callable

import numpy as np

from robust_vit_jax.data.dataset import Split
from robust_vit_jax.data.labels import read_text, unicode_nfc
from robust_vit_jax.data.loader import read_ahead
from robust_vit_jax.errors import UserError, explain_read_errors


def read_subset(file: str) -> dict[int, str]:
    """Returns the file's entries by line number, without blank lines and # comments."""
    with explain_read_errors("eval.subset", "Check that path."):
        text = read_text(file)
    lines = enumerate((line.strip() for line in text.splitlines()), start=1)
    entries = {number: line for number, line in lines if line and not line.startswith("#")}
    if not entries:
        raise UserError(f"{file} lists no image. Give one name or index on each line.")
    return entries


def select(split: Split, entries: dict[int, str], file: str) -> Split:
    """Returns the listed examples, in the order of the split.

    Each entry must match exactly one example, and no example may be listed twice.
    """
    by_index = all(entry.isdecimal() for entry in entries.values())
    find = _index_finder(len(split)) if by_index else _name_finder(split, file)
    lines: dict[int, int] = {}
    for number, entry in entries.items():
        found, where = find(entry), f"{file}, line {number}: {entry[:200]!r}"
        if not found:
            known = f"run from 0 to {len(split) - 1}"
            if split.name and not by_index:
                known = f"have names such as {split.name(int(split.indices[0]))!r}"
            raise UserError(f"{where} is not among the test images, which {known}. Correct it.")
        if len(found) > 1:
            raise UserError(f"{where} names {len(found)} test images. Put its folder before it.")
        if found[0] in lines:
            raise UserError(f"{where} repeats line {lines[found[0]]}. List each image once.")
        lines[found[0]] = number
    return split.only(split.indices[np.sort(list(lines))])


def _index_finder(count: int) -> Callable[[str], list[int]]:
    return lambda entry: [int(entry)] if len(entry) < 20 and int(entry) < count else []


def _path_parts(name: str) -> tuple[str, ...]:
    parts = unicode_nfc(name).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", "."))


def _name_finder(split: Split, file: str) -> Callable[[str], list[int]]:
    """Returns a function that gives the positions of the examples that a path matches.

    The path and the example's name must end alike; either may have more leading folders.
    """
    if split.name is None:
        raise UserError(f"These test images have no names. List their indices in {file}.")
    by_file_name = collections.defaultdict(list)
    names = read_ahead(split.indices.tolist(), split.name, 16)  # Each may be a read from a bucket.
    for position, parts in enumerate(map(_path_parts, names)):
        by_file_name[parts[-1]].append((parts, position))

    def find(entry: str) -> list[int]:
        wanted = _path_parts(entry)
        candidates = by_file_name.get(wanted[-1], []) if wanted else []
        return [i for parts, i in candidates if parts[-len(wanted) :] == wanted[-len(parts) :]]

    return find
