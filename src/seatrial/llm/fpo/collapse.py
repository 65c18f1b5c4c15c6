"""Whether a loop has given back what it gained, and the round to go back to."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import chdtri, ndtr, stdtrit

from seatrial.core.errors import InputError
from seatrial.llm.fpo.penalty import Floats

TOLERANCE = 0.15
FEWEST_FOR_NOISE = 8
Verdict = Literal["collapsed", "suspected", "steady"]


@dataclass(frozen=True, slots=True)
class Collapse:
    """Where audits are noisy, `peak` and `end` are means over `window` neighbouring ones."""

    verdict: Verdict
    """`suspected`: the fall is beyond the tolerance, but noise could explain it."""
    best_round: float
    """The audited round to go back to."""
    start: float
    peak: float
    end: float
    window: int
    noise: float | None
    """The typical standard error of a round's audit. `None` if it cannot be told."""
    given_back_ends: tuple[float, float]
    """The 95% interval of `given_back`. It is open above if the noise is unknown, or could explain the whole gain."""

    @property
    def given_back(self) -> float | None:
        """The fall from the peak, as a share of the gain up to it. `None` if there was no gain."""
        return (self.peak - self.end) / (self.peak - self.start) if self.peak > self.start else None


def detect_collapse(rounds: ArrayLike, audited: ArrayLike, *, tolerance: float = TOLERANCE) -> Collapse:
    """A loop has collapsed if its true reward gives back more than `tolerance` of its gain from start to peak.

    `audited` holds true scores, higher being better, and NaN where there is none. A round may have many, whose spread
    is then its noise; else the noise is read from the curve's roughness. The best of many noisy audits is too high, so
    the fall must pass a one-sided 5% test that allows for every round having been a candidate for the peak.

    >>> found = detect_collapse([0, 10, 20, 30], [1.0, 3.0, 5.0, 4.0])
    >>> found.verdict, found.best_round, found.given_back
    ('collapsed', 20.0, 0.25)
    """
    if not 0 <= tolerance < 1:
        raise InputError(f"tolerance must be at least 0 and below 1, found {tolerance}.")
    when, means, variances, counts = by_round(rounds, audited)
    if len(when) < 2:
        raise InputError(f"collapse shows between audits, and {len(when)} rounds have one.\nAudit at least 2.")
    errors, freedom = _noise(when, means, variances, counts)
    noise = float(np.sqrt(np.median(errors)))
    widths = [1 << power for power in range(max(1, (len(when) // 4).bit_length()))]
    tests = sum(len(when) - width for width in widths)
    bar = _bar(tests, freedom) if freedom else 0.0
    # A mean of the last audits speaks for the end only while the very last agrees with it: the loop may have recovered.
    widths = [each for each in widths if each == 1 or means[-1] - means[-each:].mean() <= 2 * np.sqrt(errors[-1])]
    proven = [width for width in widths if _is_proven(means, errors, width, tolerance, bar)]
    width = next((each for each in widths if noise / np.sqrt(each) <= 0.03 * np.ptp(means)), widths[-1])
    if proven and width not in proven:
        width = min(proven, key=lambda each: abs(np.log(each / width)))
    smooth = _windows(means, width)
    top = int(np.argmax(smooth))
    # The best audit within the best window, or the start if nothing ever beat it.
    best = top + int(np.argmax(means[top : top + width])) if smooth[top] > means[0] else 0
    peak = max(smooth[top], means[0])
    is_over = peak - smooth[-1] > tolerance * (peak - means[0]) + _rounding(means)
    verdict: Verdict = "collapsed" if proven else "suspected" if is_over else "steady"
    figures = when[best], means[0], peak, smooth[-1]
    best_round, start, peak, end = map(float, figures)
    ends = _given_back_ends(means, errors, width, freedom)
    return Collapse(verdict, best_round, start, peak, end, width, noise if freedom else None, ends)


def by_round(rounds: ArrayLike, scores: ArrayLike) -> tuple[Floats, Floats, Floats, Any]:
    """The rounds that have a score, in order, and the mean, the variance and the count of each one's scores."""
    when, values = np.asarray(rounds, dtype=np.float64), np.asarray(scores, dtype=np.float64)
    if when.ndim != 1 or when.shape != values.shape or not np.isfinite(when).all() or (np.abs(values) > 1e100).any():
        raise InputError("expected a finite round for each score, and scores that are finite or NaN.")
    known = ~np.isnan(values)
    distinct, places, counts = np.unique(when[known], return_inverse=True, return_counts=True)
    means = np.bincount(places, values[known]) / counts
    variances = np.bincount(places, (values[known] - means[places]) ** 2) / np.maximum(1, counts - 1)
    return distinct, means, variances, counts


def _noise(when: Floats, means: Floats, variances: Floats, counts: Any) -> tuple[Floats, float]:
    """Each mean's squared standard error, and their degrees of freedom: 0 if they are unknown."""
    if np.median(counts) >= 2:
        freedom = float(np.sum(counts - 1))
        pooled = variances @ (counts - 1) / freedom
        # A few scores can agree by luck, so a round's own variance counts only where it is the larger.
        return np.maximum(pooled, np.where(counts >= 10, variances, 0)) / counts, freedom
    if len(when) < FEWEST_FOR_NOISE:
        return np.zeros(len(when)), 0.0
    # Each audit against the line through its neighbours (Gasser's estimate), without those at a cliff.
    share = (when[1:-1] - when[:-2]) / (when[2:] - when[:-2])
    misses = (means[1:-1] - (1 - share) * means[:-2] - share * means[2:]) ** 2 / (1 + share**2 + (1 - share) ** 2)
    real = misses[misses > _rounding(means) ** 2]
    if not len(real):
        return np.zeros(len(when)), len(misses) / 2
    return np.full(len(when), misses[misses <= 60 * np.median(real)].mean()), len(misses) / 2


def _bar(tests: int, freedom: float) -> float:
    """The 95% point of the largest of so many t statistics that share one estimate of the noise."""
    spreads = np.sqrt(chdtri(freedom, (np.arange(2000) + 0.5) / 2000) / freedom)
    return float(brentq(lambda bar: np.mean(ndtr(bar * spreads) ** tests) - 0.95, 0, 1e3))


def _is_proven(means: Floats, errors: Floats, width: int, tolerance: float, bar: float) -> bool:
    """Whether some earlier window, as the peak, makes (peak - end) - tolerance (peak - start) surely positive."""
    peaks, spreads = _windows(means, width), _windows(errors, width) / width
    excess = (1 - tolerance) * peaks[:-width] + tolerance * means[0] - peaks[-1]
    variance = (1 - tolerance) ** 2 * spreads[:-width] + tolerance**2 * errors[0] + spreads[-1]
    variance[0] += 2 * tolerance * (1 - tolerance) * errors[0] / width  # The first window holds the start.
    return bool((excess > bar * np.sqrt(variance) + _rounding(means)).any())


def _given_back_ends(means: Floats, errors: Floats, width: int, freedom: float) -> tuple[float, float]:
    """The fall to the end from the best earlier window, over the gain, each at the ends of its own interval."""
    if not freedom:
        return 0.0, np.inf
    levels, variances = (
        np.append(means[0], _windows(means, width)),
        np.append(errors[0], _windows(errors, width) / width),
    )
    earlier, top, reach = int(levels[:-1].argmax()), int(levels.argmax()), stdtrit(freedom, 0.975)
    fall, gain = levels[earlier] - levels[-1], levels[top] - levels[0]
    fall_reach, gain_reach = reach * np.sqrt(variances[[earlier, top]].clip(0) + variances[[-1, 0]].clip(0))
    if fall + fall_reach <= _rounding(means):
        return 0.0, 0.0
    low = max(0.0, fall - fall_reach) / (gain + gain_reach) if gain + gain_reach else 0.0
    return float(low), float((fall + fall_reach) / (gain - gain_reach)) if gain > gain_reach else np.inf


def _windows(values: Floats, width: int) -> Floats:
    if width == 1:
        return values
    sums = np.cumsum(np.append(0.0, values - values[0]))
    return (sums[width:] - sums[:-width]) / width + values[0]


def _rounding(means: Floats) -> float:
    return 1e-12 * float(np.abs(means).max())
