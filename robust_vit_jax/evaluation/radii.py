"""Summarises the radii at which the test images break: their median, curve and confusions."""

import collections
import math
from collections.abc import Callable

import numpy as np

from robust_vit_jax.attacks.verdicts import Breaks
from robust_vit_jax.evaluation.intervals import median_interval
from robust_vit_jax.evaluation.report import Confusion, Radii, Steps

_MOST_STEPS, _MOST_CONFUSIONS = 100, 10


def summarize_radii(
    breaks: Breaks, labels: np.ndarray, eps: float, name_of: Callable[[int], str]
) -> Radii:
    """Returns the report's field `radii`. `name_of` returns the name of a class."""
    radii = breaks.radii.astype(np.float64)
    return {
        "median": median_radius(radii),
        "interval": [_finite(bound) for bound in median_interval(radii[radii > 0])],
        "curve": _steps(radii, eps),
        "confusions": _confusions(breaks, labels, name_of),
    }


def median_radius(radii: np.ndarray) -> float | None:
    """Returns the median over the images that are classified correctly, or 0 if there is none."""
    correct = radii[radii > 0].astype(np.float64)
    return _finite(float(np.median(correct))) if len(correct) else 0.0


def _finite(radius: float) -> float | None:
    return radius if radius < math.inf else None


def _steps(radii: np.ndarray, eps: float) -> Steps:
    """Returns the accuracy at 0, at ε, and at radii of evenly spaced ranks."""
    found = np.sort(radii[(radii > 0) & (radii < np.inf)])
    ranks = np.linspace(0, len(found) - 1, min(len(found), _MOST_STEPS)).round().astype(int)
    points = np.unique([0, eps, *found[ranks]]).tolist()
    return {
        "eps": points,
        "accuracy": [100 * int(np.sum(radii > point)) / len(radii) for point in points],
    }


def _confusions(
    breaks: Breaks, labels: np.ndarray, name_of: Callable[[int], str]
) -> list[Confusion]:
    """Returns the commonest mistakes. Among equals, the one that is easiest to cause is first."""
    order = np.argsort(breaks.radii, kind="stable")
    broken = order[(breaks.radii[order] > 0) & (breaks.classes[order] >= 0)]
    pairs = collections.Counter(
        zip(labels[broken].tolist(), breaks.classes[broken].tolist(), strict=True)
    )
    return [
        {"class": name_of(label), "adversarial_class": name_of(wrong), "count": count}
        for (label, wrong), count in pairs.most_common(_MOST_CONFUSIONS)
    ]
