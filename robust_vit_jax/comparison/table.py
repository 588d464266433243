"""Makes a table of the rows, with its caption and its notes."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from robust_vit_jax.comparison.comparable import evaluate_like
from robust_vit_jax.comparison.differences import MEDIAN, Difference, differences, pairing_notes
from robust_vit_jax.comparison.rows import Row
from robust_vit_jax.comparison.runs import Run, describe_threat, most_attacked_first
from robust_vit_jax.data.dataset import ARRAYS
from robust_vit_jax.evaluation.attack_names import title
from robust_vit_jax.text import printable

UNION = "union"


class Cell(NamedTuple):
    """A figure's mean and sample standard deviation over seeds. One seed gives no `std`."""

    mean: float
    std: float | None


class Line(NamedTuple):
    """The figures of one row. A cell is None unless every seed has that column.

    `differences` are those from the first row, by their column.
    """

    name: str
    seeds: int
    cells: list[Cell | None]
    differences: Mapping[str, Difference] = {}


@dataclasses.dataclass(frozen=True)
class Table:
    """A comparison, ready to render.

    `columns` are named as in a report. The columns of `threats` follow them: each further threat
    model, named as in `eval.threats`, and their union. The median radius comes last, if the table
    `has_medians`. All text is plain, and on one line.
    """

    columns: list[str]
    lines: list[Line]
    caption: str
    notes: list[str]
    threats: Sequence[str] = ()
    has_medians: bool = False

    @property
    def compared(self) -> list[str]:
        """The columns in which some row has a difference from the first."""
        found = {column for line in self.lines for column in line.differences}
        return [column for column in (*self.columns, MEDIAN) if column in found]


def make_table(rows: Sequence[Row]) -> Table:
    """Returns the table of the rows, whose runs must have passed `check_comparable`."""
    runs = [run for row in rows for run in row.runs]
    evaluated = most_attacked_first(runs)
    columns = list(dict.fromkeys(["natural", *(n for run in evaluated for n in run.accuracy)]))
    shown = ["worst_case", *columns] if len(columns) > 1 else columns
    threats = list(dict.fromkeys(name for run in evaluated for name in run.threats))
    further = [*threats, UNION] if threats else []
    has_medians = any("radii" in run.report for run in evaluated)
    lines: list[Line] = []
    for row in rows:
        seeds = [_figures(run, columns) for run in row.runs]
        under_threats = [_threat_figures(run, columns, threats) for run in row.runs]
        cells = [_cell(seeds, name) for name in shown] + [_cell(under_threats, n) for n in further]
        cells += [_median_cell(row)] if has_medians else []
        line = Line(row.name, len(seeds), cells)
        if lines:
            pairs = zip((*shown, *further, MEDIAN), lines[0].cells, cells, strict=False)
            in_both = [column for column, theirs, ours in pairs if theirs and ours]
            line = line._replace(differences=differences(rows[0], row, in_both))
        lines.append(line)
    notes = [note for run in runs for note in run.notes]
    notes += [*_missing_results(evaluated, columns, threats), *_warnings(evaluated)]
    notes += pairing_notes(rows)
    if keys := next((row.unmentioned for row in rows if row.unmentioned), None):
        notes.append(f"The rows also differ in {', '.join(keys)}.")
    caption = printable(_caption(evaluated, bool(threats), has_medians))
    shown, notes, further = (list(map(printable, texts)) for texts in (shown, notes, further))
    return Table(shown, lines, caption, notes, further, has_medians)


def _figures(run: Run, columns: list[str]) -> dict[str, float]:
    """Returns a run's accuracies. Its worst case would flatter it unless it faced every attack."""
    if run.accuracy.keys() != set(columns):
        return run.accuracy
    return {"worst_case": run.report["worst_case"]["accuracy"], **run.accuracy}


def _threat_figures(run: Run, columns: list[str], threats: list[str]) -> dict[str, float]:
    """Returns a run's worst case under each further threat, and their union if it faced all."""
    attacks = set(columns) - {"natural"}
    figures = {
        name: threat["worst_case"]["accuracy"]
        for name, threat in run.threats.items()
        if threat["accuracy"].keys() >= attacks
    }
    if figures and len(figures) == len(threats) and "union" in run.report:
        figures[UNION] = run.report["union"]["accuracy"]
    return figures


def _cell(seeds: list[dict[str, float]], column: str) -> Cell | None:
    if any(column not in figures for figures in seeds):
        return None
    values = [float(figures[column]) for figures in seeds]
    return Cell(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None)


def _median_cell(row: Row) -> Cell | None:
    medians = []
    for run in row.runs:
        radii = run.report.get("radii") if run.final_report else None
        medians.append({MEDIAN: radii["median"]} if radii and radii["median"] else {})
    return _cell(medians, MEDIAN)


def _caption(evaluated: list[Run], has_threats: bool, has_medians: bool) -> str:
    if not evaluated:
        return "No run has a result yet."
    run, report = evaluated[0], evaluated[0].report
    source = run.image_folder or (report["data"]["name"] if "data" in report else ARRAYS)
    images = f"{report['examples']:,} test images of {source}"
    threat = f", under {describe_threat(**report['threat'])}" if len(run.accuracy) > 1 else ""
    caption = f"Accuracy (%) on {images}{threat}: mean ± sample standard deviation over seeds."
    if "source" in report:
        caption += f" The attacks are transferred from {report['source']}."
    if has_threats:
        caption += (
            " After the attacks comes the worst case under each further threat, and under all."
        )
    if has_medians:
        caption += " The median radius is in grey levels, over the images that a model gets right."
    return caption


def _missing_results(evaluated: list[Run], columns: list[str], threats: list[str]) -> Iterator[str]:
    for run in evaluated:
        attacks = [title(column) for column in columns if column not in run.accuracy]
        if lacking := [*attacks, *(name for name in threats if name not in run.threats)]:
            yield (
                f"{run.path} lacks {', '.join(lacking)}, so its row has no "
                f"{'worst case' if attacks else 'union'}. To fill it in: "
                f"{evaluate_like(run, evaluated[0], columns, threats)}"
            )
        if "radii" in run.report and run.report["radii"]["median"] is None:
            yield f"{run.path} has no median radius, since half of its images were not broken."


def _warnings(evaluated: list[Run]) -> Iterator[str]:
    """Yields the reports' warnings, and differences too common in published tables to refuse."""
    for warning in dict.fromkeys(w for run in evaluated for w in run.report["warnings"]):
        paths = [run.path for run in evaluated if warning in run.report["warnings"]]
        where = "Every evaluated run" if 1 < len(paths) == len(evaluated) else ", ".join(paths)
        yield f"{where}: {warning}"
    preprocessing, release = {}, {}
    for run in evaluated:
        if "data" in run.report:
            preprocessing[run.report["data"]["preprocessing"]] = run.path
        release[run.report["versions"]["robust_vit_jax"]] = run.path
    for field, paths_by_value in (("preprocessing", preprocessing), ("release", release)):
        if len(paths_by_value) > 1:
            found = "; ".join(f"{value} in {path}" for value, path in paths_by_value.items())
            yield f"The evaluations differ in their {field}: {found}."
