"""95% confidence intervals for shares, means and paired differences. See docs/intervals.md."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, betaincinv, stdtrit

from seatrial.core.estimate import PERCENTAGE, SHARE, Estimate, Range

Floats = NDArray[np.float64]
Z_95 = 1.959963984540054
TAIL = 0.025
UNBOUNDED: Range = (-math.inf, math.inf)
# The weight of the unseen draw in a paired difference, and its weight once a few items have moved the other way from
# end to end. They are the least that keep false passes under 3.5% on 0/1 scores; 1 would add a tenth to the width.
_UNSEEN_PAIR, _UNSEEN_PAIR_AMID_GAINS = 0.85, 0.7
# A sample that missed the long tail understates both the mean and the skew, so the first-order term alone is too small.
_SKEW_FACTOR = 4


def share_interval(successes: float, trials: int) -> Estimate:
    """The share `successes / trials` with Clopper and Pearson's exact interval.

    >>> round(share_interval(3, 3).low, 3)
    0.292
    """
    failures = trials - successes
    low = float(betaincinv(successes, failures + 1, TAIL)) if successes > 0 else 0.0
    high = float(betaincinv(successes + 1, failures, 1 - TAIL)) if failures > 0 else 1.0
    return Estimate(successes / trials, low, high, n=trials, range=SHARE)


def mean_interval(
    scores: ArrayLike, *, score_range: Range | None = None, clusters: ArrayLike | None = None
) -> Estimate:
    """The mean of `scores`, each within `score_range`. Scores with one label in `clusters` are one draw."""
    return Sample.of(scores, score_range, clusters).interval()


def paired_difference(
    first: ArrayLike, second: ArrayLike, *, score_range: Range | None = None, clusters: ArrayLike | None = None
) -> Estimate:
    """The mean of `first - second` over the same items. `score_range` is that of one score."""
    return Sample.of_differences(first, second, score_range, clusters).interval()


def median_interval(scores: ArrayLike, score_range: Range = UNBOUNDED) -> Estimate:
    """The middle score, or the upper of two, between the order statistics that hold the median of any distribution."""
    ordered = np.concatenate([[score_range[0]], np.sort(scores), [score_range[1]]])
    count = len(ordered) - 2
    rank = int((bdtr(np.arange(count), count, 0.5) <= TAIL).sum())
    value, low, high = ordered[[count // 2 + 1, rank, -1 - rank]].tolist()
    return Estimate(value, low, high, n=count, range=score_range)


def percentile_interval(scores: ArrayLike, percentile: float, score_range: Range = UNBOUNDED) -> Estimate:
    """NumPy's percentile, between the order statistics that hold that of any distribution. Scores may be infinite.

    >>> percentile_interval(range(101), 90)
    Estimate(value=90.0, low=84.0, high=96.0, interval='confidence', n=101)
    """
    ordered = np.concatenate([[score_range[0]], np.sort(np.asarray(scores, dtype=np.float64)), [score_range[1]]])
    count, share = len(ordered) - 2, percentile / 100
    below, above = (int((bdtr(np.arange(count), count, each) <= TAIL).sum()) for each in (share, 1 - share))
    place = (count - 1) * share
    first, second = ordered[[math.floor(place) + 1, math.ceil(place) + 1]].tolist()
    value = first if first == second else first + (second - first) * (place % 1)
    low, high = ordered[[below, -1 - above]].tolist()
    return Estimate(value, min(low, value), max(high, value), n=count, range=score_range)


def pass_fail_range(scores: ArrayLike) -> Range | None:
    """The range of scores that are all 0 or 1, or all 0 or 100."""
    return next((ends for ends in (SHARE, PERCENTAGE) if np.isin(scores, ends).all()), None)


@dataclass(frozen=True, slots=True)
class Sample:
    """Independent draws, each the mean of `sizes` scores."""

    draws: Floats
    sizes: Floats
    range: Range | None
    seen_range: Range
    """What the scores at hand show of their range."""
    is_paired: bool = False

    @classmethod
    def of(cls, scores: ArrayLike, score_range: Range | None = None, clusters: ArrayLike | None = None) -> "Sample":
        values = np.asarray(scores, dtype=np.float64).ravel()
        seen = float(values.min()), float(values.max())
        return cls(*_pooled(values, clusters), score_range or pass_fail_range(values), seen)

    @classmethod
    def of_differences(
        cls, first: ArrayLike, second: ArrayLike, score_range: Range | None = None, clusters: ArrayLike | None = None
    ) -> "Sample":
        both = np.array([first, second], dtype=np.float64).reshape(2, -1)
        low, high = score_range or pass_fail_range(both) or UNBOUNDED
        known, spread = (low - high, high - low) if high - low < math.inf else None, float(np.ptp(both))
        return cls(*_pooled(both[0] - both[1], clusters), known, (-spread, spread), is_paired=True)

    def interval(self, times: float = 1) -> Estimate:
        """With `times`, the interval of a sample like this one but that many times as large."""
        mean, count = float(np.average(self.draws, weights=self.sizes)), round(self.draws.size * times)
        if not math.isfinite(mean):
            return Estimate(mean, *UNBOUNDED, n=count)
        (least, most), (seen_least, seen_most) = self.range or UNBOUNDED, self.seen_range
        low = self._lower_end(self.draws, least, seen_least, times)
        high = -self._lower_end(-self.draws, -most, -seen_most, times)
        return Estimate(mean, min(low, mean) + 0.0, max(high, mean) + 0.0, n=count, range=self.range)

    def _lower_end(self, draws: Floats, least: float, seen_least: float, times: float) -> float:
        unseen = 1.0
        if self.is_paired:
            unseen = _UNSEEN_PAIR_AMID_GAINS if 0 < np.mean(draws == -least) < 0.5 else _UNSEEN_PAIR
        if least > -math.inf:
            return _gaffke_bound(draws, self.sizes, min(least, seen_least), unseen, times)
        spread = self.seen_range[1] - self.seen_range[0]
        if draws.size < 2 or not 0 < spread < math.inf:
            return -math.inf
        end = _skewed_student_bound(draws, self.sizes, times)
        # Where most draws are equal, their variance says little about the rare ones that differ.
        if np.mean(np.abs(draws - np.median(draws)) <= 1e-9 * spread) > 0.5:
            end = min(end, _gaffke_bound(draws, self.sizes, seen_least, unseen, times))
        return end


def _pooled(values: Floats, clusters: ArrayLike | None) -> tuple[Floats, Floats]:
    if clusters is None:
        return values, np.ones(values.size)
    members = np.unique(np.asarray(clusters).ravel(), return_inverse=True)[1]
    sizes = np.bincount(members).astype(np.float64)
    return np.bincount(members, values) / sizes, sizes


def _skewed_student_bound(draws: Floats, sizes: Floats, times: float) -> float:
    """Student's lower end, moved out by a multiple of the Cornish-Fisher term if the long tail is on that side."""
    mean, count = float(np.average(draws, weights=sizes)), draws.size
    residuals = (draws - mean) * sizes / sizes.mean()
    if not (largest := float(np.abs(residuals).max())):
        return mean
    residuals /= largest
    deviation = float(residuals.std(ddof=1))
    skew = float((residuals**3).sum()) * count / ((count - 1) * (count - 2) * deviation**3) if count > 2 else 0.0
    quantile, root = float(stdtrit(count * times - 1, 1 - TAIL)), math.sqrt(count * times)
    quantile += _SKEW_FACTOR * max(0.0, -skew) * (2 * quantile**2 + 1) / (6 * root)
    return mean - quantile * largest * deviation / root


def _gaffke_bound(draws: Floats, sizes: Floats, least: float, unseen: float, times: float) -> float:
    """The 2.5% quantile of the mean under Dirichlet weights, with a draw of weight `unseen` at `least`.

    For scores of 0 and 1 this is Clopper and Pearson's bound.
    """
    top = float(draws.max()) - least
    if top <= 0:
        return least
    heights = np.maximum(draws - least, 0) / top
    if np.ptp(sizes) == 0:
        at_top = int((heights == 1).sum())
        if at_top == np.count_nonzero(heights):
            return least + top * float(betaincinv(at_top * times, (draws.size - at_top) * times + unseen, TAIL))
        heights, counts = np.unique(heights, return_counts=True)
        sizes = np.ones(heights.size)
    else:
        counts = np.ones(draws.size, dtype=np.intp)
    shapes = np.append(counts * times, unseen)
    return least + top * _dirichlet_quantile(np.append(heights, 0), np.append(sizes / sizes.max(), 1), shapes)


def _dirichlet_quantile(heights: Floats, sizes: Floats, shapes: Floats) -> float:
    """The mean is below t when a weighted sum of gamma variables is negative. A saddlepoint gives that probability."""
    from scipy.optimize import brentq

    def excess(point: float) -> float:
        terms = sizes * (heights - point)
        pole = 1 / terms.min()
        tilt = pole * brentq(lambda share: shapes @ (terms / (1 - share * pole * terms)), 0, 1 - 1e-14, xtol=1e-15)
        root = -math.sqrt(2 * (shapes @ np.log1p(-tilt * terms)))
        score = tilt * math.sqrt(shapes @ (terms / (1 - tilt * terms)) ** 2)
        return root + math.log(score / root) / root + Z_95  # Barndorff-Nielsen's r*, from its 2.5% point.

    total = shapes @ sizes
    centre = shapes @ (sizes * heights) / total
    error = math.sqrt(shapes @ (sizes * (heights - centre)) ** 2) / total
    return float(brentq(excess, 1e-6 * centre, centre - 0.1 * min(error, centre), xtol=1e-13 * centre))


def for_unseen(estimate: Estimate, ends: Range, draws: int) -> Estimate:
    """At least wide enough for a kind of item that `draws` draws could all have missed, at either of `ends`.

    A bootstrap cannot see such items, and has no width at all where its resamples agree.

    >>> round(for_unseen(Estimate(1.0, 1.0, 1.0), (0, 1), 20).low, 3)
    0.832
    """
    share, value = share_interval(0, draws).high, estimate.value
    low, high = (value + share * (end - value) for end in ends)
    return replace(estimate, low=min(estimate.low, low), high=max(estimate.high, high), range=ends)


def for_unscored(estimate: Estimate, ends: Range, share: float) -> Estimate:
    """Wide enough for this share of the evidence, which has no score, to lie at either of `ends`.

    >>> for_unscored(Estimate(0.9, 0.8, 1.0), (0, 1), 0.5).low
    0.4
    """
    if not share:
        return replace(estimate, range=ends)
    low, high = estimate.low + share * (ends[0] - estimate.low), estimate.high + share * (ends[1] - estimate.high)
    return replace(estimate, low=low, high=high, range=ends)
