"""Overlays the runs' curves of accuracy against ε, with a colour for each row."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robust_vit_jax.comparison.legend import figure_with_legend, row_style
from robust_vit_jax.comparison.rows import Row
from robust_vit_jax.comparison.runs import Run
from robust_vit_jax.evaluation.attack_names import RADIUS_SEARCH, title
from robust_vit_jax.evaluation.curves import curve_of, plot_curve, set_radius_axes
from robust_vit_jax.evaluation.figures import save_figure
from robust_vit_jax.text import printable


def has_accuracy_curve(run: Run) -> bool:
    return bool(run.final_report and ("radii" in run.report or run.report["curve"]))


def draw_accuracy(rows: Sequence[Row], file: Path) -> None:
    save_figure(make_figure(rows), file)


def make_figure(rows: Sequence[Row]) -> Any:
    """Draws each seed that has a curve. The legend names the attacks, if those differ."""
    with_curves = (list(filter(has_accuracy_curve, row.runs)) for row in rows)
    drawn = {index: runs for index, runs in enumerate(with_curves) if runs}
    attacks = {index: _attacks(runs) for index, runs in drawn.items()}
    alike = len(set(attacks.values())) == 1
    labels = [rows[i].name if alike else f"{rows[i].name} ({attacks[i]})" for i in drawn]
    figure = figure_with_legend(7, 4.4, labels, list(map(row_style, drawn)))
    axes, curves = figure.subplots(), []
    for index, runs in drawn.items():
        for curve in filter(None, (curve_of(run.report) for run in runs)):
            plot_curve(axes, curve, **row_style(index))
            curves.append(curve)
    set_radius_axes(axes, curves, next(iter(drawn.values()))[0].report["threat"]["norm"])
    axes.set_title("Worst-case accuracy, with its 95% interval", size=11)
    return figure


def _attacks(runs: list[Run]) -> str:
    names: set[str] = set()
    for run in runs:
        searched = "radii" in run.report
        names.update([RADIUS_SEARCH] if searched else run.report["curve"][0]["attacks"])
    return printable(", ".join(map(title, sorted(names))))
