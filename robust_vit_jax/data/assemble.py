"""Makes a dataset of a table. Each rule on splits and labels acts here, for every layout."""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from robust_vit_jax.data.classes import (
    class_numbers,
    in_class_order,
    is_missing,
    real_labels,
    spellings,
    tidy,
)
from robust_vit_jax.data.dataset import Dataset, Example, Split, UnreadableImage
from robust_vit_jax.data.decode import Encoded
from robust_vit_jax.data.split_names import TEST, TRAIN, VALIDATION, role, roles
from robust_vit_jax.data.table import Part, Reading, Table
from robust_vit_jax.errors import UserError
from robust_vit_jax.text import printable

_LITERAL = "data.literal_labels=true"


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Reads the rows of all parts by one index. `starts` has the index of each part's first."""

    parts: Sequence[Part]
    starts: Sequence[int]
    labels: np.ndarray | None = None

    def locate(self, index: int) -> tuple[Any, int]:
        part = bisect.bisect_right(self.starts, index) - 1
        return self.parts[part], int(index) - self.starts[part]

    def by_part(self, chosen: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields each part that has chosen rows, and which of its own those are."""
        pieces = zip(self.parts, np.split(chosen, self.starts[1:-1]), strict=True)
        return ((part, piece) for part, piece in pieces if piece.any())

    def place(self, index: int) -> str:
        return Part.place(*self.locate(index))

    def name(self, index: int) -> str:
        part, row = self.locate(index)
        return part.name(row)

    def file(self, index: int) -> Encoded:
        part, row = self.locate(index)
        return part.file(row)

    def read(self, index: int) -> Example:
        if self.labels is not None:
            return self.file(index).pixels(), int(self.labels[index])
        part, row = self.locate(index)
        return part.read(row)


class _Column:
    """A column as its distinct values, and each row's index among them."""

    def __init__(self, pieces: Iterable[Iterable[Any]]) -> None:
        seen: dict[Any, int] = {}
        cells = itertools.chain.from_iterable(pieces)
        self.codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.int32)
        self.values = list(seen)

    def __getitem__(self, index: int) -> Any:
        return self.values[self.codes[index]]

    def among(self, values: Iterable[Any]) -> np.ndarray:
        """Returns which rows hold one of these values."""
        wanted = set(values)
        return np.array([value in wanted for value in self.values], bool)[self.codes]

    def counts(self, rows: np.ndarray) -> dict[Any, int]:
        """Returns how often each value occurs in these rows."""
        counts = np.bincount(self.codes[rows]).tolist()
        return {value: count for value, count in zip(self.values, counts, strict=False) if count}


def assemble(table: Table, reading: Reading) -> Dataset:
    """Returns the table's dataset. If it has no test split, all of its images are in `train`."""
    if not (reading.labelled or table.version):
        unlabelled = [part._replace(labels=[0] * len(part.splits)) for part in table.parts]
        table = dataclasses.replace(table, parts=unlabelled, classes=("unlabelled",))
    parts = table.parts
    rows = _Rows(parts, [0, *itertools.accumulate(len(part.splits) for part in parts)])
    splits = _Column(part.splits for part in parts)
    labels = _Column([0] * len(p.splits) if p.labels is None else p.labels for p in parts)
    literal = reading.literal_labels or bool(table.classes)
    labelled = labels.among(real_labels(labels.values, literal))
    role_of = roles(splits.counts(labelled))
    side = {
        kind: labelled & splits.among(name for name in role_of if role_of[name] == kind)
        for kind in (TRAIN, VALIDATION, TEST)
    }
    used = side[TRAIN] | side[VALIDATION] | side[TEST]
    if not side[TRAIN].any() and (reading.training or not used.any()):
        raise _nothing_to_train_on(table, splits.counts(labelled))
    unused, set_aside = _left_out(table, rows, splits, labels, role_of, labelled, used)
    classes, numbers, merged = _classes(table, reading, rows, labels, used)
    known = numbers if all(part.labels is not None for part in parts) else None
    if reading.training and reading.labelled and known is not None:
        _check_classes(table, rows, classes, known, side, literal)

    # Workers get the parts without their columns, which may be millions of rows long.
    light = _Rows([p._replace(splits=(), labels=(), lines=()) for p in parts], rows.starts, known)
    source = Split(light.read, np.arange(0), parts[0].name and light.name, known)
    train, validation, test = (source.only(np.flatnonzero(chosen)) for chosen in side.values())
    _open_parts(light, used if reading.training or not len(test) else side[TEST])
    notes = [*table.notes, *set_aside, *merged]
    notes += [
        f"{n!r} is the {kind} split" for n, kind in role_of.items() if n.lower() not in ("", kind)
    ]
    if known is not None and reading.training:
        lone = np.flatnonzero(np.bincount(known[side[TRAIN]]) == 1)
        notes += _for_example([f"the class {classes[k]!r} has only one image" for k in lone])

    shaping = side[TRAIN], side[VALIDATION]

    def published(split: Split) -> str:
        return f"{table.version}:{len(split)}"

    return Dataset(
        train,
        test,
        classes,
        channels=table.channels,
        medium=table.medium,
        fingerprint=published(train) if table.version else _outline(classes, light, *shaping),
        sampled_test=not len(test),
        ignored=[*table.unused, *unused],
        numbered=bool(table.version),
        validation=validation if len(validation) else None,
        notes=notes,
        identify=published if table.version else None,
        file=None if known is None else light.file,
    )


def _left_out(
    table: Table,
    rows: _Rows,
    splits: _Column,
    labels: _Column,
    role_of: dict[str, str],
    labelled: np.ndarray,
    used: np.ndarray,
) -> tuple[list[str], list[str]]:
    """Returns the rows that only `data.skip_files` leaves out, and notes on harmless splits.

    Those are a further test set, one with secret labels, and any other of a published dataset.
    """
    unused, notes, spared = [], [], []
    given, not_secret = splits.counts(~labels.among([""])), splits.counts(labelled)
    for name, count in splits.counts(~used).items():
        for_testing = role(name) in (VALIDATION, TEST) and name in given
        if name not in role_of and (for_testing or table.version):
            why = "" if name in not_secret else ", which has no labels,"
            notes.append(f"the split {name!r}{why} is not used ({count:,} images)")
            spared.append(name)
    for index in np.flatnonzero(~used & ~splits.among(spared)).tolist():
        if is_missing(label := labels[index], literal=True):
            why = "it has no label"
        elif not labelled[index]:
            why = f"its label is {label!r}, which is a class only with {_LITERAL}"
        else:
            why = f"its split is {splits[index][:40]!r}, not train, val or test"
        unused.append(f"{rows.place(index)} ({why})")
    return unused, notes


def _nothing_to_train_on(table: Table, splits: Iterable[str]) -> UserError:
    if names := ", ".join(repr(name[:40]) for name in itertools.islice(splits, 5)):
        return UserError(
            f"{printable(table.origin)} has labelled images in the splits {names}. Name those to "
            "train on train, and any others val or test. If these are no splits, set "
            "data.split_column=none, or for folders data.layout=classes."
        )
    return UserError(
        f"No image in {printable(table.origin)} has a label. Put the images in a folder for each "
        "class, or list their labels in a table. If its folders are the classes, set "
        "data.layout=classes."
    )


def _classes(
    table: Table, reading: Reading, rows: _Rows, labels: _Column, used: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray, list[str]]:
    """Returns the classes' names, each row's number among them, and a note on merged spellings."""
    counts, classes, merged = labels.counts(used), table.classes, []
    named = {label: label for label in counts}
    if not classes and reading.literal_labels:
        classes = in_class_order({tidy(label) for label in counts})
    elif not classes:
        named = spellings(counts)
        classes = in_class_order(set(named.values()))
        merged = [f"{a!r} counts as {b!r}" for a, b in named.items() if tidy(a) != b]
    number = class_numbers(named.values(), classes)
    numbers = np.array([number.get(named.get(x), -1) for x in labels.values], int)[labels.codes]
    for index in np.flatnonzero(used & (numbers < 0))[:1].tolist():
        raise UserError(
            f"{printable(rows.place(index))} has the label {labels[index]!r}, which is not a class "
            "of the training set. Correct or remove it."
        )
    return classes, numbers.clip(0, out=numbers), _for_example(merged)


def _check_classes(
    table: Table,
    rows: _Rows,
    classes: tuple[str, ...],
    numbers: np.ndarray,
    side: dict[str, np.ndarray],
    literal: bool,
) -> None:
    if len(classes) < 2:
        raise UserError(
            f"{printable(table.origin)} has only the class {classes[0]!r}. Give images of two or "
            "more classes."
        )
    untrained = (side[VALIDATION] | side[TEST]) & ~np.isin(numbers, numbers[side[TRAIN]])
    for index in () if literal else np.flatnonzero(untrained)[:1].tolist():
        raise UserError(
            f"{printable(rows.place(index))} has the label {classes[numbers[index]]!r}, which is "
            f"not a class of the training set. Correct or remove it, or set {_LITERAL}."
        )


def _open_parts(rows: _Rows, needed: np.ndarray) -> None:
    """Has each part that is needed make its index or its copy now, and not once in each worker."""
    for part, chosen in rows.by_part(needed):
        with contextlib.suppress(UnreadableImage):
            (part.file or part.read)(int(chosen.argmax()))


def _for_example(notes: list[str]) -> list[str]:
    return [f"{notes[0]}, and {len(notes) - 1:,} more like it"] if notes[1:] else notes


def _outline(classes: tuple[str, ...], rows: _Rows, *sides: np.ndarray) -> str:
    """Returns a digest of the classes, and of the names and labels of the rows on these sides."""
    assert rows.labels is not None
    digest = hashlib.sha256(ascii(classes).encode())
    for side in sides:
        digest.update(rows.labels[side].astype("<i4").tobytes() + b"\n")
        for part, chosen in rows.by_part(side):
            for name in map(part.name, itertools.compress(itertools.count(), chosen.tolist())):
                digest.update(name.encode("utf-8", "surrogatepass") + b"\0")
    return digest.hexdigest()
