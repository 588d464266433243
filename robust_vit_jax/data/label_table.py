"""Loads a folder of images whose labels are in a CSV file, as spreadsheets save one."""

import collections
import csv
import hashlib
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robust_vit_jax.data.dataset import TEST_FOLDERS, Dataset, sample_test_set
from robust_vit_jax.data.decode import SUFFIXES
from robust_vit_jax.data.labels import LABEL_COLUMNS, caseless
from robust_vit_jax.data.listing import Listing, PackedStrings, as_split, fingerprint, scan
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours
from robust_vit_jax.runtime.console import log

TABLE_SUFFIXES = (".csv", ".tsv")
_FILE_COLUMNS = re.compile(r"(file|image|img|photo)[ _]?(name|id|path)?|path|id|name")
_SPLIT_COLUMNS = ("split", "set", "subset")
_NO_LABELS = ("", "#n/a", "n/a", "nan")
_DELIMITERS = ",;\t|"
_ROWS_TO_EXAMINE = 50
_Line = tuple[int, list[str]]  # This is a line's number in the file, and its cells.


class _Row(NamedTuple):
    file: str
    label: str
    split: str


class _Images:
    """The images below a folder, found by any end of their path, with or without the extension."""

    def __init__(self, root: Path) -> None:
        self.sizes: dict[str, int] = {}
        self._by_ending: dict[str, list[str]] = collections.defaultdict(list)
        self._root = caseless(os.path.join(root.absolute(), "").replace(os.sep, "/"))
        for entry, holds_image in scan(root):
            if holds_image:
                name = os.path.relpath(entry.path, root).replace(os.sep, "/")
                self.sizes[name] = entry.stat().st_size if entry.is_file() else 0
                parts = caseless(name).split("/")
                endings = {"/".join(parts[start:]) for start in range(len(parts))}
                for ending in endings | {os.path.splitext(ending)[0] for ending in endings}:
                    self._by_ending[ending].append(name)

    def find(self, cell: str) -> list[str]:
        if cell in self.sizes:
            return [cell]
        name = caseless(cell.replace("\\", "/")).removeprefix(self._root).removeprefix("./")
        return self._by_ending.get(name, [])


def load_table(
    table: Path, seed: int, training: bool, colours: Colours, label_column: str = ""
) -> Dataset:
    """Loads the images that a CSV file lists. Without a column `split`, `seed` samples a test set.

    The result does not depend on the order of the rows.
    """
    images = _Images(table.parent)
    rows, doubtful = _labelled_rows(table, images, label_column)
    # Of the spellings that differ only in case, the commonest names the class.
    counts = collections.Counter(row.label for row in rows)
    spelling = {caseless(label): label for label in sorted(counts, key=lambda k: (counts[k], k))}
    class_names = tuple(sorted(spelling.values()))
    if training and len(class_names) < 2:
        raise UserError(f"{table} has only one class. Give images of two or more classes.")
    if lone := [name for name in class_names if counts[name] == 1]:
        log.warning("The class %r has only one image in %s. Check its spelling.", lone[0], table)
    numbers = {caseless(name): number for number, name in enumerate(class_names)}
    rows.sort(key=lambda row: (numbers[caseless(row.label)], row.file))

    names = PackedStrings()
    for row in rows:
        names.append(row.file)
    labels = np.array([numbers[caseless(row.label)] for row in rows])
    unlisted = sorted(images.sizes.keys() - {row.file for row in rows})
    listing = Listing(names, labels, np.array([images.sizes[row.file] for row in rows]), [])
    every, splits = as_split(table.parent, listing, colours), np.array([row.split for row in rows])
    if test_name := next((name for name in TEST_FOLDERS if name in splits), None):
        train, test = (every.only(np.flatnonzero(splits == name)) for name in ("train", test_name))
    else:
        train, test = sample_test_set(every, seed)
    if training and not (len(train) and len(test)):
        raise UserError(
            f"{table} leaves no images to train on or none to test, in its {len(class_names)} "
            "classes. List more images of each, or check data.label_column."
        )
    # A file's name does not show its label, as it does in class folders.
    facts = fingerprint(listing, train), class_names, labels[train.indices].tolist()
    return Dataset(
        train,
        test,
        class_names,
        channels=3,
        fingerprint=hashlib.sha256(ascii(facts).encode()).hexdigest(),
        sampled_test=not test_name,
        ignored=[str(table.parent / name) for name in unlisted] + doubtful,
    )


def _labelled_rows(table: Path, images: _Images, label_column: str) -> tuple[list[_Row], list[str]]:
    """Returns a row for each listed image, and the lines that may be rows or comments.

    It raises at the first faulty line.
    """
    lines, files = _read_lines(table, images)
    # Above the first image there may be a title, and then a header.
    column = [cells[files] for _, cells in lines]
    first = next(i for i, x in enumerate(column) if images.find(x) or x.lower().endswith(SUFFIXES))
    first = next(
        (i + 1 for i in range(first)[::-1] if _FILE_COLUMNS.fullmatch(caseless(column[i]))), first
    )
    header = [caseless(cell) for cell in lines[first - 1][1]] if first else []
    splits = next((index for index, name in enumerate(header) if name in _SPLIT_COLUMNS), None)
    named_width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    labels = _label_column(table, header, lines[first:], files, label_column)
    rows: dict[str, tuple[int, _Row]] = {}
    doubtful = []
    for number, cells in lines[first:]:
        where, found = f"{table}, line {number}: {cells[files][:200]!r}", images.find(cells[files])
        if cells[0].startswith("#") and not found:
            if cells[files].lower().endswith(SUFFIXES):  # A file's name may start with # too.
                doubtful.append(where)
            continue
        if len(found) > 1:  # train.csv lists the images of train/, whatever test/ holds.
            found = [name for name in found if name.startswith(table.stem)] or found
        if not found:
            raise UserError(f"{where} is no image in {table.parent}. Correct or remove that line.")
        if len(found) > 1:
            raise UserError(f"{where} may be {found[0]} or {found[1]}. Give its whole path.")
        if labels + 1 == named_width and any(cells[named_width:]):
            raise UserError(f"{where} has more cells than the header. Put its label in quotes.")
        if "\n" in cells[labels]:
            raise UserError(f"{where} has a label of several lines. Look for a stray quote there.")
        if caseless(cells[labels]) in _NO_LABELS:
            raise UserError(f"{where} has no label. Give it one, or remove that line.")
        split = "train" if splits is None else caseless(cells[splits])
        if split not in ("train", *TEST_FOLDERS):
            raise UserError(f"{where} is in the split {split!r}. Write train or test.")
        label = re.sub(r"^(\d+)\.0$", r"\1", " ".join(cells[labels].split()))  # pandas writes 1.0.
        row = _Row(found[0], label, split)
        line, earlier = rows.setdefault(row.file, (number, row))
        if (caseless(earlier.label), earlier.split) != (caseless(row.label), split):
            raise UserError(f"{where} has another label or split on line {line}. Keep one of them.")
    return [row for _, row in rows.values()], doubtful


def _read_lines(table: Path, images: _Images) -> tuple[list[_Line], int]:
    """Returns the lines that are not empty, and the column that names the images.

    The delimiter is the one under which a column names the most images.
    """
    try:
        text = table.read_bytes().decode("utf-8-sig")
        readings = [_cells(text, delimiter) for delimiter in _DELIMITERS]
    except (UnicodeError, csv.Error) as error:
        raise UserError(f"{table} is not a CSV file in UTF-8. Save it as CSV UTF-8.") from error
    candidates = []
    for lines in readings:
        for column, cells in enumerate(zip(*(c for _, c in lines[:_ROWS_TO_EXAMINE]), strict=True)):
            # A label or a row's number may match a file's name too, so the header counts first.
            if found := [tuple(names) for names in map(images.find, cells) if names]:
                named = any(_FILE_COLUMNS.fullmatch(caseless(cell)) for cell in cells)
                whole = any(cell.lower().endswith(SUFFIXES) for cell in cells)
                candidates.append(((whole, named, len(set(found))), found, lines, column))
    if not candidates:
        raise UserError(
            f"No column of {table} names images in {table.parent}. Put the file beside the images, "
            "with a column of file names and a column of labels."
        )
    score, found, lines, column = max(candidates, key=lambda candidate: candidate[0])
    if any(other[0] == score and other[1] != found for other in candidates):
        raise UserError(f"Two columns of {table} may name the images. Head the right one file.")
    return lines, column


def _cells(text: str, delimiter: str) -> list[_Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    width = max((len(cells) for _, cells in lines), default=0)
    return [(number, cells + [""] * (width - len(cells))) for number, cells in lines if any(cells)]


def _label_column(table: Path, header: list[str], lines: list[_Line], files: int, name: str) -> int:
    """Returns the column of the labels: the one with that name, a usual name, or the only other."""
    columns = enumerate(zip(*(cells for _, cells in lines), strict=True))
    filled = [index for index, cells in columns if any(cells)]
    others = [index for index in filled if index != files]
    others = [index for index in others if not header or header[index] not in _SPLIT_COLUMNS]
    names = [caseless(name)] if name else LABEL_COLUMNS
    for wanted in names:
        if len(named := [index for index in others if header and header[index] == wanted]) == 1:
            return named[0]
    if len(others) == 1 and not name:
        if header:
            log.info("The labels are taken from the column %r of %s.", header[others[0]], table)
        return others[0]
    for index, cell in enumerate(header):
        if cell in names and index not in filled:
            raise UserError(f"The column {cell!r} of {table} is empty. Give each image a label.")
    listed = ", ".join(repr(cell[:40]) for cell in header[:20] if cell) or "no header"
    raise UserError(
        f"{table} has no single column named {name or 'label'!r}; it has {listed}. Name the column "
        "of labels so, or set data.label_column."
    )
