"""Draws the charts of a report, and a batch of training images."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robust_vit_jax.evaluation.curves import Curve, plot_curve, set_radius_axes
from robust_vit_jax.evaluation.report import Report, is_attacked
from robust_vit_jax.text import LEVELS, format_levels, printable

# These are accuracies in percent, by their legend and then by the epoch.
TrainingCurves = dict[str, dict[float, float]]
_CHART_INCHES = 5.6, 3.8  # At this size, the text can still be read on a phone.


def draw_batch(pixels: np.ndarray, class_names: Sequence[str], file: Path) -> None:
    """Draws the first 64 of these uint8 images in a grid, each under its class name."""
    count = min(len(pixels), 64)
    columns = min(count, 8)
    rows = -(-count // columns)
    figure = new_figure(1.5 * columns, 1.7 * rows)
    for index in range(count):
        _show(figure.add_subplot(rows, columns, index + 1), pixels[index] / 255, class_names[index])
    save_figure(figure, file)


def draw_curve(report: Report, curve: Curve, before: Curve | None = None) -> bytes:
    """Returns a PNG file of the report's curve, on which the median and the tested ε are marked."""
    figure = new_figure(*_CHART_INCHES)
    axes, norm, eps = figure.subplots(), report["threat"]["norm"], report["threat"]["eps"]
    curves, label = [curve], "After" if before else "Accuracy and 95% interval"
    if before:
        plot_curve(axes, before, color="0.45", linewidth=2, label="Before")
        curves.append(before)
    plot_curve(axes, curve, color="#1f5fa8", linewidth=2, label=label)
    if (radii := report.get("radii")) and (median := radii["median"]):
        label = f"Half are broken: {format_levels(median)}"
        axes.axvline(LEVELS * median, color="#c77700", linestyle="--", label=label)
    if is_attacked(report):
        label = f"Tested: {format_levels(eps)}"
        axes.axvline(LEVELS * eps, color="0.2", linestyle=":", label=label)
    if norm == "linf" and any(np.any((c.eps > 0) & (c.eps < 1 / LEVELS)) for c in curves):
        axes.axvspan(0, 1, color="0.94", zorder=0, label="Too small for an 8-bit file")
    set_radius_axes(axes, curves, norm)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return _png(figure)


def draw_training(curves: TrainingCurves) -> bytes:
    """Returns a PNG file of the accuracy on training and on held-out images against the epoch."""
    figure = new_figure(*_CHART_INCHES)
    axes = figure.subplots()
    for legend, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker=".", clip_on=False, label=legend)
    axes.set(xlabel="Epoch", ylabel="Accuracy (%)", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    axes.grid(alpha=0.25)
    return _png(figure)


def _png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=180)
    return file.getvalue()


def _show(axes: Any, image: np.ndarray, title: str) -> None:
    axes.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    title = printable(title)
    # A class name with dollar signs in it must not be read as mathematics.
    axes.set_title(title if len(title) <= 20 else f"{title[:19]}…", size=9, parse_math=False)
    axes.set(xticks=[], yticks=[])


def new_figure(width: float, height: float) -> Any:
    """Returns a figure of that size in inches. It bypasses pyplot, so it needs no display."""
    from matplotlib.figure import Figure  # Matplotlib is slow to import.

    return Figure((width, height), layout="constrained")


def save_figure(figure: Any, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings():
        # Characters that the font lacks show as boxes.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, dpi=120)
