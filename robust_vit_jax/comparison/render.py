"""Renders the table as Markdown, CSV and LaTeX. Names are escaped, whatever they contain."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

from robust_vit_jax.comparison.accuracy_curves import draw_accuracy, has_accuracy_curve
from robust_vit_jax.comparison.curves import draw_curves
from robust_vit_jax.comparison.differences import MEDIAN, Difference
from robust_vit_jax.comparison.rows import Row
from robust_vit_jax.comparison.table import UNION, Cell, Line, Table
from robust_vit_jax.evaluation.attack_names import title
from robust_vit_jax.evaluation.markdown import pipe_table
from robust_vit_jax.storage.replacing import replacing_files
from robust_vit_jax.text import format_levels, spreadsheet_text, verbatim_cell

# The escapes of tabulate itself leave out quotes, bars and Greek letters.
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        # The default font would print other glyphs for these.
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
        # These symbols of the paper would stop pdfLaTeX.
        "α": r"$\alpha$",
        "β": r"$\beta$",
        "δ": r"$\delta$",
        "ε": r"$\varepsilon$",
        "λ": r"$\lambda$",
        "∞": r"$\infty$",
    }
)


def markdown_table(table: Table) -> str:
    """Returns the bare table in Markdown, with aligned columns so that it reads well as text.

    The differences from the first row follow it.
    """
    header = ["Run", "Seeds", *map(_markdown, _headings(table))]
    rows = [[verbatim_cell(line.name), *_cells(table, line, "±", "—")] for line in table.lines]
    parts = [pipe_table(header, rows, text_columns=1)]
    if table.compared:
        header, *rows = _differences(table, verbatim_cell, str, "—")
        parts += [_markdown(_differences_caption(table)), pipe_table(header, rows, text_columns=1)]
    return "\n\n".join(parts)


def to_markdown(table: Table) -> str:
    """Returns the table in Markdown, with its caption and its notes."""
    notes = (f"**Warning:** {_markdown(note)}" for note in table.notes)
    return "\n\n".join([_markdown(table.caption), markdown_table(table), *notes]) + "\n"


def to_csv(table: Table) -> str:
    """Returns the table as CSV, at full precision. A missing value is an empty field."""
    output = io.StringIO()
    # The quotes keep a name whole even in a spreadsheet that splits at semicolons.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    columns = [*table.columns, *table.threats, *([MEDIAN] if table.has_medians else [])]
    fields = [f"{column}_{part}" for column in columns for part in ("mean", "std")]
    for column in table.compared:
        kind = "ratio" if column == MEDIAN else "difference"
        fields += [f"{column}_{kind}{part}" for part in ("", "_low", "_high")]
    writer.writerow(["name", "seeds", *map(spreadsheet_text, fields)])
    for name, seeds, cells, differences in table.lines:
        values = [value for cell in cells for value in cell or (None, None)]
        values += [x for column in table.compared for x in differences.get(column, [None] * 3)]
        writer.writerow([spreadsheet_text(name), seeds, *values])
    text = output.getvalue()
    return text if text.isascii() else f"\ufeff{text}"  # Excel needs the BOM to detect UTF-8.


def to_latex(table: Table) -> str:
    """Returns a LaTeX `tabular` that needs no package, with the caption and notes as comments."""
    header = ["Run", "Seeds", *map(_latex, _headings(table))]
    rows = [[_latex_name(line.name), *_cells(table, line, r"$\pm$", "---")] for line in table.lines]
    return _tabular(header, rows, [table.caption, *table.notes])


def differences_to_latex(table: Table) -> str:
    header, *rows = _differences(table, _latex_name, "${}$".format, "---")
    return _tabular(header, rows, [_differences_caption(table), *table.notes])


def _tabular(header: list[str], rows: list[list[str]], comments: list[str]) -> str:
    tabular = tabulate(
        rows, header, "latex_raw", stralign="right", colalign=["left"], disable_numparse=True
    )
    return "".join(f"% {text}\n" for text in comments) + tabular + "\n"


def _headings(table: Table) -> list[str]:
    threats = (
        "Union" if name == UNION else name.replace(":", " at ε = ") for name in table.threats
    )
    median = ["Median radius (/255)"] if table.has_medians else []
    return [*map(title, table.columns), *threats, *median]


def _cells(table: Table, line: Line, plus_minus: str, missing: str) -> list[str]:
    """Returns the line's number of seeds and its figures, as text."""

    def text(cell: Cell | None, is_radius: bool) -> str:
        numbers = (x for x in cell or () if x is not None)
        written = (format_levels(x) if is_radius else f"{x:.2f}" for x in numbers)
        return f" {plus_minus} ".join(written) or missing

    accuracies = len(table.columns) + len(table.threats)
    return [str(line.seeds), *(text(cell, i >= accuracies) for i, cell in enumerate(line.cells))]


def _differences(
    table: Table, name: Callable[[str], str], numbers: Callable[[str], str], missing: str
) -> list[list[str]]:
    """Returns the header and the rows of the differences. The functions mark up their text."""

    def text(column: str, difference: Difference | None) -> str:
        if difference is None:
            return missing
        value, low, high = (_ratio(x) if column == MEDIAN else f"{x:+z.2f}" for x in difference)
        return f"{numbers(value)} ({numbers(low)} to {numbers(high)})"

    header = ["Median radius, ratio" if each == MEDIAN else title(each) for each in table.compared]
    rows = (
        [name(line.name), *(text(each, line.differences.get(each)) for each in table.compared)]
        for line in table.lines[1:]
    )
    return [["Run", *header], *rows]


def _ratio(ratio: float) -> str:
    return np.format_float_positional(ratio, 3, fractional=False, trim="-")


def _differences_caption(table: Table) -> str:
    seeds = (
        ", which allows for the choice of seeds too"
        if any(x.seeds > 1 for x in table.lines)
        else ""
    )
    return (
        "Difference from the first row on the same images, in percentage points, with "
        f"its 95% confidence interval{seeds}:"
    )


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<&|$~]", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX))  # Two hyphens would become a dash.


def _latex_name(name: str) -> str:
    # The braces keep the \\ before a name from taking its [ or * as an argument.
    return f"{{{_latex(name)}}}"


def write_outputs(table: Table, rows: Sequence[Row], folder: Path) -> None:
    """Writes the tables and the figures, and keeps any different files that they replace."""
    texts = {"table.md": to_markdown, "table.csv": to_csv, "table.tex": to_latex}
    optional = "differences.tex", "curves.png", "accuracy.png"
    endings = {name: f"/{name}" for name in (*texts, *optional)}
    if table.compared:
        texts["differences.tex"] = differences_to_latex
    with replacing_files(folder, endings, f"{folder}/earlier.", obsolete=optional) as new:
        for name, render in texts.items():
            (new / name).write_bytes(render(table).encode())
        if any(run.curves for row in rows for run in row.runs):
            draw_curves(rows, new / "curves.png")
        if any(has_accuracy_curve(run) for row in rows for run in row.runs):
            draw_accuracy(rows, new / "accuracy.png")
