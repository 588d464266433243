"""Lists the test images that are not robust, by the names of their files."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from robust_vit_jax.evaluation.report import Failure
from robust_vit_jax.evaluation.results import Results
from robust_vit_jax.evaluation.summary import class_name
from robust_vit_jax.text import printable, spreadsheet_text

FAILURES = "failures.csv"


def failures(
    results: Results, name_of: Callable[[int], str], class_names: Sequence[str]
) -> Iterator[Failure]:
    """Yields each image that is misclassified when clean, and then each that an attack broke."""
    clean, attacks = results.clean, results.within()
    correct, failed = clean.correct, np.flatnonzero(~results.worst_case())
    for position in sorted(failed.tolist(), key=lambda position: bool(correct[position])):
        breakers = (name for _, name, stages in attacks if not stages[-1].robust[position])
        yield {
            "file": printable(name_of(position)),
            "class": class_name(class_names, clean.labels[position]),
            "prediction": class_name(class_names, clean.predictions[position]),
            "attack": next(breakers) if correct[position] else "",
        }


def to_csv(rows: Iterable[Failure]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["file", "class", "prediction", "attack"])
    writer.writerows([spreadsheet_text(str(cell)) for cell in row.values()] for row in rows)
    return text.getvalue()
