"""Computes how each row differs from the first, on the same images."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from robust_vit_jax.comparison.pairing import (
    differ_unexplained,
    paired_radii,
    same_images,
    source_of,
)
from robust_vit_jax.comparison.rows import Row
from robust_vit_jax.evaluation.image_rows import IMAGES
from robust_vit_jax.evaluation.intervals import difference_interval, median_ratio

MEDIAN = "median_radius"


class Difference(NamedTuple):
    """A difference in percentage points, or a ratio of median radii, with its 95% interval."""

    value: float
    low: float
    high: float


def differences(first: Row, row: Row, columns: Sequence[str]) -> dict[str, Difference]:
    """Returns how the row differs in those of these columns in which its images can be paired."""
    runs, split = [*first.runs, *row.runs], len(first.runs)
    if not all(run.final_report for run in runs):
        return {}
    paired = [paired_radii(runs[0], run) for run in runs]
    if any(each is None for each in paired):
        return {}
    # Each run has its own ε, since two that count as equal may differ in their last digits.
    radii, eps = np.array(paired), np.array([[run.report["threat"]["eps"]] for run in runs])
    found = {}
    for column, correct in (("natural", radii > 0), ("worst_case", radii > eps)):
        if column in columns:
            ours, theirs = correct[split:], correct[:split]
            gain = 100 * float(ours.mean() - theirs.mean())
            found[column] = Difference(gain, *difference_interval(ours, theirs))
    if MEDIAN in columns and len(runs) == 2 and (ratio := median_ratio(radii[1], radii[0])):
        found[MEDIAN] = Difference(*ratio)
    return found


def pairing_notes(rows: Sequence[Row]) -> Iterator[str]:
    """Says why any differences are missing, and which rest on the images' names alone."""
    runs = [run for row in rows for run in row.runs if run.final_report]
    if len(rows) > 1 and (lacking := [run.path for run in runs if not run.images]):
        yield f"Paired differences need {IMAGES}. To get it, evaluate again: {', '.join(lacking)}."
    for first, run in itertools.product(runs[:1], runs[1:]):
        both = f"{first.path} and {run.path}"
        if not (same_images(first, run) or (source_of(first) and source_of(run))):
            yield (
                f"The test images of {both} are not known to be the same, since those given in "
                "Python have no names. Only their numbers could be compared, and none are paired."
            )
        elif differ_unexplained(first, run):
            yield (
                f"{both} list the same images, but their models got other pixels or class numbers. "
                "If the files have changed in between, evaluate again."
            )
