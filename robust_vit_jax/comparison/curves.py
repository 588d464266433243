"""Draws the runs' training curves, with a colour for each row and a line for each seed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robust_vit_jax.comparison.legend import figure_with_legend, row_style
from robust_vit_jax.comparison.rows import Row
from robust_vit_jax.comparison.runs import describe_threat
from robust_vit_jax.evaluation.attack_names import title
from robust_vit_jax.evaluation.figures import save_figure
from robust_vit_jax.runs.metrics import HOLDOUT_ATTACK, HOLDOUT_NATURAL, HOLDOUT_ROBUST

_PANELS = {
    HOLDOUT_NATURAL: "Natural accuracy, held out (%)",
    HOLDOUT_ROBUST: f"Robust accuracy, held out, {title(HOLDOUT_ATTACK)} (%)",
    "accuracy": "Training accuracy, attacked unless natural (%)",
    "loss": "Training loss",
    "grad_norm": "Gradient norm, before clipping",
    "warmup_p": "Warm-up rate p",
}
_AVERAGED = ("accuracy", "loss")  # These are so noisy that one curve would hide the others.
_MAX_POINTS = 25


def draw_curves(rows: Sequence[Row], file: Path) -> None:
    save_figure(make_figure(rows), file)


def make_figure(rows: Sequence[Row]) -> Any:
    held_out = any(HOLDOUT_ROBUST in run.curves for row in rows for run in row.runs)
    fields = [field for field in _PANELS if held_out or not field.startswith("holdout")]
    drawn = {
        index: row
        for index, row in enumerate(rows)
        if any(field in run.curves for run in row.runs for field in fields)
    }
    rows, styles = list(drawn.values()), list(map(row_style, drawn))
    figure = figure_with_legend(10, 0.4 + 1.4 * len(fields), _labels(rows), styles)
    grid = figure.subplots(len(fields) // 2, 2, sharex=True)
    for axes, field in zip(grid.flat, fields, strict=True):
        _draw_panel(axes, field, rows, styles)
    for axes in grid[-1]:
        axes.set_xlabel("Step")
    return figure


def _draw_panel(axes: Any, field: str, rows: Sequence[Row], styles: list[dict[str, Any]]) -> None:
    drawn = []
    for row, style in zip(rows, styles, strict=True):
        for run in row.runs:
            if curve := run.curves.get(field):
                steps, values = _points(curve, averaged=field in _AVERAGED)
                finite = np.pad(np.isfinite(values), 1)
                isolated = finite[1:-1] & ~finite[:-2] & ~finite[2:]  # These need a marker.
                axes.plot(steps, values, marker=".", markevery=isolated, lw=1.2, alpha=0.8, **style)
                drawn += values[finite[1:-1]].tolist()
    axes.set_title(_PANELS[field], size=11)
    axes.grid(alpha=0.3)
    if not drawn:
        axes.text(0.5, 0.5, "Not recorded", ha="center", transform=axes.transAxes)
    elif field == "warmup_p":
        axes.set_ylim(-0.05, 1.05)
    elif field in ("loss", "grad_norm") and 0 < 20 * min(drawn) < max(drawn):
        axes.set_yscale("log")


def _points(curve: dict[int, float], averaged: bool) -> np.ndarray:
    """Returns the steps and values as float[2, points]. A NaN leaves a gap, even if averaged."""
    points = np.array(sorted(curve.items()))
    if averaged and len(points) > _MAX_POINTS:
        points = np.array([window.mean(axis=0) for window in np.array_split(points, _MAX_POINTS)])
    return points.T


def _labels(rows: Sequence[Row]) -> list[str]:
    """Returns the legend's labels, which name the training threats if those differ.

    The curves were measured under the training threat, which need not be the table's.
    """
    threats = [describe_threat(**row.runs[0].config.threat) for row in rows]
    return [
        f"{row.name} ({threat})" if len(set(threats)) > 1 else row.name
        for row, threat in zip(rows, threats, strict=True)
    ]
