"""The confidence intervals of accuracies, of their differences, and of medians."""

import statistics
from collections.abc import Sequence

import numpy as np

_Z = statistics.NormalDist().inv_cdf(0.975)
_RESAMPLES = 1000
_FEWEST_CORRECT = 15  # Resampling fewer images says too little about their median.


def wilson_interval(hits: int, count: int) -> list[float]:
    """Returns Wilson's 95% confidence interval, in percent.

    Unlike the normal approximation, it is valid near 0 and 100.
    """
    from scipy.stats import binomtest  # It is slow to import, and only an evaluation needs it.

    return [100 * float(bound) for bound in binomtest(hits, count).proportion_ci(0.95, "wilson")]


def difference_interval(ours: np.ndarray, theirs: np.ndarray) -> list[float]:
    """Returns a 95% confidence interval of our accuracy minus theirs, in percentage points.

    Each is bool[seeds, images], on the same images. With one seed each, this is the interval of
    Bonett and Price (2012), which stays valid if the models seldom or never disagree. Several seeds
    widen it by Welch's interval of their means, since another seed would give another model.
    """
    from scipy.stats import t

    # They add an image that only we get right, and one that only they do.
    gains = np.append(ours.mean(axis=0) - theirs.mean(axis=0), [1, -1])
    reach = _Z * gains.std() / np.sqrt(len(gains))
    means = [side.mean(axis=1) for side in (ours, theirs) if len(side) > 1]
    seeds = np.array([len(each) for each in means])
    variances = np.array([statistics.variance(each.tolist()) for each in means]) / seeds
    if variances.any():
        freedom = variances.sum() ** 2 / np.sum(variances**2 / (seeds - 1))
        reach = np.hypot(reach, t.ppf(0.975, freedom) * np.sqrt(variances.sum()))
    return [100 * float(np.clip(gains.mean() + sign * reach, -1, 1)) for sign in (-1, 1)]


def median_interval(values: np.ndarray) -> list[float]:
    """Returns two of these lengths, or 0 and infinity, as a 95% confidence interval of the median.

    It holds for any distribution, since the number of values below the median is binomial.
    """
    from scipy.stats import binom

    ranked = np.concatenate([[0], np.sort(values), [np.inf]])
    rank = int(binom.ppf(0.025, len(values), 0.5))
    return [float(ranked[rank]), float(ranked[-1 - rank])]


def median_ratio(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, float] | None:
    """Returns the ratio of two models' median radii, and a bootstrap interval over the images.

    It is None if few images are classified correctly, or if a median may well be infinite.
    """
    if min(np.count_nonzero(ours), np.count_nonzero(theirs)) < _FEWEST_CORRECT:
        return None

    def ratio(rows: np.ndarray) -> float:
        top, bottom = (np.median(radii[radii > 0]) for radii in (ours[rows], theirs[rows]))
        return float(top) / float(bottom)

    random, count = np.random.default_rng(0), len(ours)
    ratios = np.array([ratio(random.integers(count, size=count)) for _ in range(_RESAMPLES)])
    # A resample without a ratio counts against each bound.
    low = np.quantile(np.where(np.isnan(ratios), 0, ratios), 0.025, method="lower")
    high = np.quantile(np.where(np.isnan(ratios), np.inf, ratios), 0.975, method="higher")
    found = ratio(np.arange(count)), float(low), float(high)
    return found if all(0 < number < np.inf for number in found) else None


def class_mean_interval(mean: float, counts: Sequence[int]) -> list[float]:
    """Returns a 95% confidence interval of the mean accuracy of classes of those sizes, in percent.

    Like Wilson's, which it equals if the sizes do, it holds each true mean that is within 1.96 of
    its own standard errors. That error is the largest that classes with such a mean could have, so
    a class whose few images all happen to be right is not taken to be certain.
    """
    sizes = np.array(counts)
    # This corrects for continuity, since one image of a small class moves the mean by a long step.
    slack = (1 / sizes.min() - 1 / sizes.max()) / (2 * len(sizes))

    def lowest(observed: float) -> float:
        low, high = -0.5, 0.5
        for _ in range(60):
            tilt = (low + high) / 2
            # Of all accuracies with their mean, these vary most: small classes are nearest ½.
            rates = np.clip(0.5 + tilt * sizes, 0, 1)
            error = np.sqrt(np.sum(rates * (1 - rates) / sizes)) / len(sizes)
            low, high = (low, tilt) if rates.mean() + _Z * error >= observed else (tilt, high)
        return float(rates.mean())

    return [100 * lowest(mean / 100 - slack), 100 - 100 * lowest(1 - mean / 100 - slack)]
