"""The table's figures, and what its reader must know of them."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from robust_vit_jax.comparison.comparable import describe_threat, evaluate_like, most_attacked_first
from robust_vit_jax.comparison.rows import Row
from robust_vit_jax.comparison.runs import Run
from robust_vit_jax.console import printable
from robust_vit_jax.data.sources import ARRAYS
from robust_vit_jax.evaluation.attack_names import title


class Cell(NamedTuple):
    """One seed has no `deviation`."""

    mean: float
    deviation: float | None


class Line(NamedTuple):
    """A cell is None unless every seed has that column."""

    name: str
    seeds: int
    cells: list[Cell | None]


@dataclasses.dataclass(frozen=True)
class Table:
    """`columns` are named as in a report. All text is plain, and each piece is on one line."""

    columns: list[str]
    lines: list[Line]
    caption: str
    notes: list[str]


def make_table(rows: Sequence[Row]) -> Table:
    """Of runs that `check_comparable` has passed."""
    runs = [run for row in rows for run in row.runs]
    evaluated = most_attacked_first(runs)
    columns = list(dict.fromkeys(["natural", *(n for run in evaluated for n in run.accuracy)]))
    lines = [
        Line(row.name, len(row.runs), [_cell(row.runs, column) for column in columns])
        for row in rows
    ]
    notes = [
        *(note for run in runs for note in run.notes),
        *_missing_attacks(evaluated, columns),
        *_cautions(evaluated),
    ]
    if keys := next((row.unmentioned for row in rows if row.unmentioned), None):
        notes.append(f"The rows also differ in {', '.join(keys)}.")
    return Table(columns, lines, printable(_caption(evaluated)), list(map(printable, notes)))


def _cell(runs: list[Run], column: str) -> Cell | None:
    if any(column not in run.accuracy for run in runs):
        return None
    values = [run.accuracy[column] for run in runs]
    return Cell(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None)


def _caption(evaluated: list[Run]) -> str:
    if not (evaluated and (result := evaluated[0].result)):
        return "No run has a result yet."
    images = f"{result.examples:,} test images of {result.folder or result.dataset}"
    attacked = len(result.accuracy) > 1
    threat = f", under {describe_threat(result.norm, result.eps)}" if attacked else ""
    return f"Accuracy (%) on {images}{threat}: mean ± sample standard deviation over seeds."


def _missing_attacks(evaluated: list[Run], columns: list[str]) -> Iterator[str]:
    for run in evaluated:
        if lacking := [title(column) for column in columns if column not in run.accuracy]:
            yield (
                f"{run.path} lacks {', '.join(lacking)}, so its row does too. To fill it in: "
                f"{evaluate_like(run, evaluated[0], columns)}"
            )


def _cautions(evaluated: list[Run]) -> Iterator[str]:
    """Each report's warnings, and differences that are too common in published tables to refuse."""
    results = {run.path: run.result for run in evaluated if run.result}
    for warning in dict.fromkeys(w for result in results.values() for w in result.warnings):
        paths = [path for path, result in results.items() if warning in result.warnings]
        where = "Every evaluated run" if 1 < len(paths) == len(results) else ", ".join(paths)
        yield f"{where}: {warning}"
    for field in ("preprocessing", "release"):
        places = {getattr(result, field): path for path, result in results.items()}
        if len(places) > 1:
            found = "; ".join(f"{value} in {path}" for value, path in places.items())
            yield f"The evaluations differ in their {field}: {found}."
    if len(results) > 1 and any(result.dataset == ARRAYS for result in results.values()):
        yield "The test images were given in Python, so only their numbers could be compared."
