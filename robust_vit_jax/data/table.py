"""The table of examples that the reader of every layout returns, and the limits on its size."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from robust_vit_jax.data.dataset import Example
from robust_vit_jax.data.decode import Encoded
from robust_vit_jax.errors import UserError
from robust_vit_jax.models.preprocessing import Colours

DATA_LAYOUTS = ("auto", "folders", "classes", "table", "parquet")
NO_COLUMN = "none"
LIMITS = {"rows": 20_000_000, "columns": 16_384, "cells": 100_000_000, "bytes of text": 10**9}
MAX_CELL_LENGTH = 131_072  # This is the limit of Python's csv module.
# A class's name as it is written, its number among the table's `classes`, or None if it is secret.
Label = str | int | None


class Reading(NamedTuple):
    """How a source is read. The first four fields are the `data` keys of the same names.

    Attributes:
        training: whether the training images will be read, and so must exist.
        labelled: whether labels are wanted. If not, all images are of one class.
        workdir: the run's own folder, which holds no data even if it lies among them.
    """

    layout: str = "auto"
    label_column: str = ""
    split_column: str = ""
    literal_labels: bool = False
    colours: Colours = Colours()
    training: bool = True
    workdir: str = ""
    labelled: bool = True


class Part(NamedTuple):
    """The rows that one file or folder gives, as columns. Its functions are sent to workers.

    Attributes:
        splits: each row's split as the source names it, or "" if it names none.
        labels: each row's label, or None if only `read` can tell.
        name: returns the name of a row's image.
        file: returns a row's image file.
        read: returns a row's example, in a source that has no plain files.
        lines: each row's line in `origin`, if that is text.
    """

    origin: str
    splits: Sequence[str]
    labels: Sequence[Label] | None
    name: Callable[[int], str] | None
    file: Callable[[int], Encoded] | None = None
    read: Callable[[int], Example] | None = None
    lines: Sequence[int] = ()

    def place(self, row: int) -> str:
        """Returns where a user finds a row."""
        if self.lines:
            return f"{self.origin}, line {self.lines[row]}"
        if self.origin.endswith("/") and self.name:
            return self.origin + self.name(row)
        return f"{self.origin}, row {row}"


@dataclasses.dataclass(frozen=True)
class Table:
    """Every row of a source, before any rule has acted on it.

    Attributes:
        classes: the names of the classes in their order, if the source states them.
        unused: the files that belong to the source but give no row.
        notes: what the reader chose by default, for the plan to show.
        version: the name and version of a published dataset, whose images never change.
    """

    origin: str
    parts: Sequence[Part]
    classes: tuple[str, ...] = ()
    unused: Sequence[str] = ()
    notes: Sequence[str] = ()
    version: str = ""
    channels: int = 3
    medium: str = "disk"


def check_size(origin: object, **counts: int) -> None:
    """Refuses a file that has more than `LIMITS` allows of any of these things."""
    for key, count in counts.items():
        if count > LIMITS[things := key.replace("_", " ")]:
            raise UserError(
                f"{origin} has {count:,} {things}, and the limit is {LIMITS[things]:,}. Keep only "
                "the rows and columns that the run needs."
            )
