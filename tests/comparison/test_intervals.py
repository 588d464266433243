"""How often the intervals of a comparison hold the truth."""

import itertools

import numpy as np
import pytest
from scipy.stats import multinomial, norm

from robust_vit_jax.evaluation.intervals import difference_interval, median_ratio


def interval_of(wins, losses, count):
    places = np.arange(count)[None]
    return difference_interval(places < wins, (wins <= places) & (places < wins + losses))


@pytest.mark.parametrize("count", [10, 40])
def test_the_exact_coverage_holds_even_if_the_models_hardly_ever_disagree(count):
    tables = [(w, x, count - w - x) for w in range(count + 1) for x in range(count + 1 - w)]
    low, high = np.transpose([interval_of(wins, losses, count) for wins, losses, _ in tables])
    coverages = []
    for win, loss in itertools.product([0, 0.003, 0.01, 0.03, 0.07, 0.15, 0.3, 0.45], repeat=2):
        chances, truth = multinomial.pmf(tables, count, [win, loss, 1 - win - loss]), win - loss
        coverages.append(chances[(low <= 100 * truth) & (100 * truth <= high)].sum())
    assert min(coverages) > 0.92
    assert 0.95 < np.mean(coverages) < 0.99


def test_on_many_images_the_interval_is_that_of_mcnemars_variance():
    reach = 1.96 * np.sqrt(500 + 300 - 200**2 / 10_000) / 100
    assert interval_of(500, 300, 10_000) == pytest.approx([2 - reach, 2 + reach], abs=0.01)


@pytest.mark.parametrize(("seeds", "spread"), [((3, 3), 0), ((3, 3), 0.3), ((2, 5), 0.3)])
def test_with_several_seeds_it_covers_the_difference_of_the_methods(seeds, spread):
    random, skills, covered = np.random.default_rng(0), (0.4, 0.1), []
    truth = -100 * np.diff(norm.cdf(np.array(skills) / np.sqrt(1 + 0.3**2 + spread**2)))[0]
    for _ in range(300):
        hardness = random.normal(size=500)
        ours, theirs = (
            random.normal(skill, spread, (count, 1)) + random.normal(0, 0.3, (count, 500))
            > hardness
            for skill, count in zip(skills, seeds, strict=True)
        )
        low, high = difference_interval(ours, theirs)
        covered.append(low <= truth <= high)
    assert np.mean(covered) > 0.92


def test_the_ratio_of_medians_is_paired_and_is_left_out_where_it_says_nothing():
    radii = np.random.default_rng(0).lognormal(size=60)
    radii[:10] = 0
    assert median_ratio(3 * radii, radii) == pytest.approx((3, 3, 3))
    _, low, high = median_ratio(3 * radii[::-1], radii)
    assert low < 2.5 < 3.5 < high
    assert median_ratio(radii[:15], radii[:15]) is None
    assert median_ratio(np.where(radii > 1.2, np.inf, radii), radii) is None
