"""Writes and reads `images.csv`, which has a row for each test image."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.evaluation.summary import class_name
from robust_vit_jax.text import printable, spreadsheet_text

IMAGES = "images.csv"
_COLUMNS = ("file", "class", "prediction", "radius", "adversarial_class", "grey_levels")
_ENCODING = "utf-8-sig"  # Without the byte-order mark, Excel would not read the names as UTF-8.


class ImageRow(NamedTuple):
    """An image's file and class, as the table spells them, and its radius in `Breaks`."""

    file: str
    label: str
    radius: float


def to_csv(results: Results, name_of: Callable[[int], str], class_names: Sequence[str]) -> bytes:
    clean, breaks = results.clean, results.breaks()
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS)
    for position, (radius, wrong) in enumerate(zip(*(x.tolist() for x in breaks), strict=True)):
        label, prediction, adversarial = (
            spreadsheet_text(class_name(class_names, index)) if index >= 0 else ""
            for index in (clean.labels[position], clean.predictions[position], wrong)
        )
        length, levels = (repr(radius), f"{255 * radius:.4g}") if radius < math.inf else ("", "")
        file = spreadsheet_text(printable(name_of(position)))
        writer.writerow([file, label, prediction, length, adversarial, levels])
    return text.getvalue().encode(_ENCODING)


def parse_csv(contents: bytes) -> list[ImageRow]:
    """Reads the table.

    Raises:
        ValueError: if it is not one that `to_csv` wrote.
    """
    try:
        rows = csv.DictReader(io.StringIO(contents.decode(_ENCODING), newline=""))
        return [ImageRow(row["file"], row["class"], float(row["radius"] or "inf")) for row in rows]
    except (csv.Error, KeyError) as error:
        raise ValueError(f"it is not a table of images ({error})") from error
