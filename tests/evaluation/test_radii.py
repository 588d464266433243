"""What a report makes of each image's radius."""

import itertools
import json
import statistics

import numpy as np
import pytest

from robust_vit_jax.evaluation.curves import curve_of, plot_curve, set_radius_axes
from robust_vit_jax.evaluation.figures import new_figure
from robust_vit_jax.evaluation.intervals import median_interval
from robust_vit_jax.evaluation.report import parse_report
from tests.evaluation.made_up import searched


@pytest.mark.parametrize(
    ("radii", "median"),
    [
        ([0, 0, 0, 0.1, 0.2, 0.6], 0.2),
        ([0, 0.1, 0.3, np.inf], 0.3),
        ([0, 0.1, 0.3, np.inf, np.inf], None),
        ([0, 0], 0),
    ],
)
def test_the_median_is_over_the_correct_images_and_survives_json(radii, median):
    report = searched(radii, [0] * len(radii))
    assert report["radii"]["median"] == report["per_class"][0]["median_radius"] == median
    assert parse_report(json.dumps(report, allow_nan=False).encode()) == report


def test_a_long_curve_is_short_and_exact_at_each_of_its_points():
    radii = np.exp(np.random.default_rng(0).normal(-5, 1, 5000))
    radii[:500], radii[-100:], labels = 0, np.inf, np.arange(5000) % 3
    report = searched(radii, labels)
    eps, accuracy = report["radii"]["curve"].values()
    assert len(eps) <= 102
    assert accuracy == pytest.approx([100 * np.mean(radii > each) for each in eps])
    assert (accuracy[0], accuracy[-1]) == (90, 2)
    assert -np.diff(accuracy).min() < 1
    assert accuracy[eps.index(4 / 255)] == report["worst_case"]["accuracy"]
    for label, row in enumerate(report["per_class"]):
        assert row["median_radius"] == statistics.median(x for x in radii[labels == label] if x)


@pytest.mark.parametrize("count", [1, 5, 6, 12, 100])
def test_the_interval_is_the_narrowest_that_covers_the_median_95_times_in_100(count):
    below = np.random.default_rng(0).binomial(count, 0.5, 200_000)
    low, high = median_interval(np.arange(1.0, count + 1))
    # The true median lies between the values of the ranks `below` and `below` + 1.
    assert np.mean((low <= below) & (below < high)) >= 0.95
    assert np.mean((low + 1 <= below) & (below < min(high, count + 1) - 1)) < 0.95


def test_confusions_count_only_what_an_attack_caused():
    radii = [0, 0, 0, 0.3, 0.4, 0.2, 0.1, np.inf]
    report = searched(radii, [0, 0, 0, 1, 1, 1, 2, 2], [1, 1, 1, 2, 2, 0, 0, 1], "abc")
    found = [tuple(row.values()) for row in report["radii"]["confusions"]]
    assert found == [("b", "c", 2), ("c", "a", 1), ("b", "a", 1)]


@pytest.mark.parametrize(("least", "most"), [(1e-9, 0.9), (1e-5, 0.016), (1e-4, 0.05), (2e-3, 40)])
def test_the_labels_of_the_axis_are_grey_levels_and_do_not_overlap(least, most):
    curve = curve_of(searched(np.geomspace(least, most, 9), [0] * 9))
    figure = new_figure(5.6, 3.8)
    line = plot_curve(axes := figure.subplots(), curve)
    set_radius_axes(axes, [curve], "linf")
    figure.draw_without_rendering()
    assert line.get_xdata()[1] == pytest.approx(255 * least)
    labels = [x for x in axes.get_xticklabels() if x.get_position()[0] <= axes.get_xlim()[1]]
    assert [float(x.get_text()) for x in labels] == pytest.approx(axes.get_xticks()[: len(labels)])
    boxes = [label.get_window_extent() for label in labels]
    assert len(boxes) >= 4
    assert all(left.x1 + 4 < right.x0 for left, right in itertools.pairwise(boxes))
