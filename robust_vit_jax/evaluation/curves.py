"""Draws accuracy against the radius, in grey levels, on an axis that spans several decades."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from robust_vit_jax.evaluation.intervals import wilson_interval
from robust_vit_jax.evaluation.report import Estimate, Report, is_attacked
from robust_vit_jax.text import LEVELS

_MOST_DECADES = 5
_AXIS_TITLES = {
    "linf": "Largest change to any pixel",
    "l2": "Euclidean length of the change",
    "l1": "Sum of all changes to the pixels",
}


class Curve(NamedTuple):
    """The worst-case accuracy at increasing radii, in percent, with its 95% interval.

    It is `stepped` if it comes from each image's own radius, and not from a few chosen radii.
    """

    eps: np.ndarray
    accuracy: np.ndarray
    intervals: np.ndarray
    stepped: bool


def curve_of(report: Report) -> Curve | None:
    """Returns the report's curve, if it searched for radii or was given several."""
    if radii := report.get("radii"):
        eps, accuracy, count = radii["curve"]["eps"], radii["curve"]["accuracy"], report["examples"]
        intervals = [wilson_interval(round(each * count / 100), count) for each in accuracy]
        return Curve(np.array(eps), np.array(accuracy), np.array(intervals), True)
    if not report["curve"]:
        return None
    worst: dict[float, Estimate] = {point["eps"]: point for point in report["curve"]}
    if is_attacked(report):  # A line between two radii could pass above this point.
        worst.setdefault(report["threat"]["eps"], report["worst_case"])
    eps = sorted(worst)
    accuracy, intervals = [worst[x]["accuracy"] for x in eps], [worst[x]["interval"] for x in eps]
    return Curve(np.array(eps), np.array(accuracy), np.array(intervals), False)


def plot_curve(axes: Any, curve: Curve, **style: Any) -> Any:
    """Draws a curve over its 95% band, and returns the line. `style` is as for `axes.plot`."""
    levels = LEVELS * curve.eps
    shape = {"drawstyle": "steps-post"} if curve.stepped else {"marker": "o"}
    (line,) = axes.plot(levels, curve.accuracy, clip_on=False, zorder=3, **shape, **style)
    step = "post" if curve.stepped else None
    band = {"color": line.get_color(), "alpha": 0.15, "linewidth": 0}
    axes.fill_between(levels, *curve.intervals.T, step=step, **band)
    return line


def set_radius_axes(axes: Any, curves: Sequence[Curve], norm: str) -> None:
    """Scales and labels the axes for those curves. After 0, the radius is logarithmic."""
    levels = LEVELS * np.concatenate([curve.eps for curve in curves])
    positive = levels[levels > 0] if levels.any() else np.ones(1)
    last = 1.25 * positive.max()
    top = math.ceil(math.log10(last))
    bottom = max(math.floor(math.log10(positive.min())), top - _MOST_DECADES)
    decades = math.log10(last) - bottom
    multiples = (1, 2, 5) if decades < 2.4 else (1, 3) if decades < 3.4 else (1,)
    ticks = [0, *(each * 10.0**power for power in range(bottom, top) for each in multiples)]
    axes.set_xscale("symlog", linthresh=10.0**bottom, linscale=max(decades, 1) / 8)
    axes.set_xticks(ticks, [np.format_float_positional(x, 12, trim="-") for x in ticks])
    axes.set(xlim=(0, last), ylim=(0, 100), ylabel="Images classified correctly (%)")
    axes.set_xlabel(f"{_AXIS_TITLES.get(norm, norm)}, in grey levels")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
