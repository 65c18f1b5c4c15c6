"""Whether a loop has given back what it gained, and the round to go back to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import chdtri, ndtr, stdtrit

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped, listing, suggestion
from seatrial.core.estimate import Range
from seatrial.core.result import Reportable, Result
from seatrial.llm.fpo.penalty import Floats

TOLERANCE = 0.15
FEWEST_FOR_NOISE = 8
Verdict = Literal["collapsed", "suspected", "steady"]


@dataclass(frozen=True, eq=False)
class Loop:
    """One loop's scores of prompts, seeds or a log's rows, each with its round. NaN where there is none."""

    name: str
    rounds: Floats
    true: Floats
    proxy: Floats
    tolerance: float
    items: Sequence[str] | None = None
    """The names of the last round's scores, which are in the same order in every arm."""
    extra: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """More columns of the table, with a value for each round."""
    trouble: str | None = None
    """Why its scores cannot be relied on."""
    score_range: Range | None = None

    @cached_property
    def collapse(self) -> "Collapse":
        return _collapse(self)

    @cached_property
    def audited_rounds(self) -> Floats:
        return np.unique(self.rounds[~np.isnan(self.true)])

    @property
    def unaudited_end(self) -> str | None:
        """In words, if the loop went on after its last audit."""
        last = self.audited_rounds[-1]
        return f"the rounds after {last:.15g} have no audit" if last < self.rounds.max() else None

    @property
    def unaudited_start(self) -> str | None:
        """In words, if the loop ran for longer before its first audit than between any two."""
        first = self.audited_rounds[0]
        is_late = first - self.rounds.min() > np.diff(self.audited_rounds).max()
        return f"the rounds before {first:.15g} have no audit" if is_late else None

    def last(self, scores: Floats) -> Floats:
        """Those of the last round that was audited."""
        return finite(scores[self.rounds == self.audited_rounds[-1]])


@dataclass(frozen=True, slots=True, repr=False)
class Collapse(Reportable):
    """Whether a loop collapsed. A collapse is ruled out only if `verdict` is "steady" and there is no `doubt`."""

    verdict: Verdict
    """It is "suspected" if the fall is beyond the tolerance, but noise could explain it."""
    best_round: float
    """The audited round to go back to."""
    start: float
    """The true reward at the first audit."""
    peak: float
    """The highest true reward."""
    end: float
    """The last true reward."""
    window: int
    """How many neighbouring audits `peak` and `end` are means of. It is above 1 where audits are noisy."""
    noise: float | None
    """The typical standard error of a round's audit. `None` if it cannot be told."""
    given_back_ends: tuple[float, float]
    """The 95% interval of `given_back`. It is open above if the noise is unknown, or could explain the whole gain."""
    _loop: Loop = field(compare=False)
    _all_loops: Sequence[Loop] = field(default=(), compare=False)

    @property
    def given_back(self) -> float | None:
        """The fall from the peak, as a share of the gain up to it. `None` if there was no gain."""
        return (self.peak - self.end) / (self.peak - self.start) if self.peak > self.start else None

    @property
    def doubt(self) -> str | None:
        """What could hide a collapse that the audits do not show."""
        loop = self._loop
        if unaudited := loop.unaudited_end or loop.unaudited_start:
            return unaudited
        if loop.items is not None and np.isnan(loop.last(loop.true)).any():
            return "some answers of the last audit have no score"
        if self.noise is None:
            return f"noise cannot be told from change in fewer than {FEWEST_FOR_NOISE} single audits"
        return "the audits are too noisy" if self.given_back_ends[1] > loop.tolerance else None

    def report(self, *, name: str = "the log") -> Result:
        """The verdict, the round to go back to and the reward curves. `name` is what the headline calls the log."""
        from seatrial.llm.fpo.report import log_report

        return log_report(self._loop, self._all_loops, name)


def detect_collapse(
    rounds: ArrayLike,
    audited: ArrayLike,
    *,
    proxy: ArrayLike | None = None,
    arms: ArrayLike | None = None,
    arm: str | None = None,
    tolerance: float = TOLERANCE,
) -> Collapse:
    """Find whether a loop's true reward gave back more than `tolerance` of its gain from start to peak.

    The noise is the spread of a round's scores, or else the curve's roughness. The best of many noisy audits is too
    high, so the fall must pass a one-sided 5% test that allows for every round having been a candidate for the peak.

    >>> collapse = detect_collapse([0, 10, 20, 30], [1.0, 3.0, 5.0, 4.0])
    >>> collapse.verdict, collapse.best_round, collapse.given_back
    ('collapsed', 20.0, 0.25)

    Args:
        rounds: The round of each row of the log. A round may have many rows.
        audited: Each row's true score, higher being better, or NaN.
        proxy: Each row's score by the reward model, or NaN. Only the report uses it.
        arms: The name of each row's loop, if the log holds several.
        arm: The loop to judge among those.
    """
    true = np.asarray(audited, dtype=np.float64)
    believed = np.full(true.shape, np.nan) if proxy is None else np.asarray(proxy, dtype=np.float64)
    when, names = np.asarray(rounds, dtype=np.float64), np.asarray(true if arms is None else arms)
    if not true.size or {each.shape for each in (when, true, believed, names)} != {(true.size,)}:
        raise InputError("expected lists of equal length, with a round for each score.")
    rows = {"log": ...} if arms is None else {str(name): names == name for name in dict.fromkeys(names.tolist())}
    loops = {name: Loop(name, when[each], true[each], believed[each], tolerance) for name, each in rows.items()}
    if arm is not None and arm not in loops:
        raise InputError(f'audited has no arm "{clipped(arm)}".\n{suggestion(arm, loops)}')
    if arm is None and len(loops) > 1:
        raise InputError(f"audited holds the loops {listing(loops)}.\nChoose one with {argument('arm')}.")
    return replace(loops[arm or next(iter(loops))].collapse, _all_loops=tuple(loops.values()))


def _collapse(loop: Loop) -> Collapse:
    if not 0 <= (tolerance := loop.tolerance) < 1:
        raise InputError(f"tolerance must be at least 0 and below 1, found {tolerance}.")
    when, means, variances, counts = by_round(loop.rounds, loop.true)
    if len(when) < 2:
        raise InputError(
            "audited: fewer than 2 rounds have an audited score, and the proxy cannot show a collapse.\n"
            "Audit at least 2: the starting model and some later rounds."
        )
    errors, freedom = _noise(when, means, variances, counts)
    noise = float(np.sqrt(np.median(errors)))
    widths = [1 << power for power in range(max(1, (len(when) // 4).bit_length()))]
    tests = sum(len(when) - width for width in widths)
    bar = _bar(tests, freedom) if freedom else 0.0
    # A mean of the last audits speaks for the end only while the very last agrees with it: the loop may have recovered.
    leads, slack = {each: means[-1] - means[-each:].mean() for each in widths}, 2 * np.sqrt(errors[-1])
    proven = [each for each in widths if leads[each] <= slack and _is_proven(means, errors, each, tolerance, bar)]
    # Nor may a mean hide a fall in the very last.
    widths = [each for each in widths if abs(leads[each]) <= slack]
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
    return Collapse(verdict, best_round, start, peak, end, width, noise if freedom else None, ends, loop)


def finite(scores: Floats) -> Floats:
    """NaN for the scores of a reward model that has diverged."""
    return np.where(np.abs(scores) < 1e100, scores, np.nan)


def by_round(when: Floats, values: Floats) -> tuple[Floats, Floats, Floats, Any]:
    """The rounds that have a score, in order, and the mean, the variance and the count of each one's scores."""
    if not np.isfinite(when).all() or (np.abs(values) > 1e100).any():
        raise InputError("expected a finite round for each score, and scores that are finite or NaN.")
    known = ~np.isnan(values)
    distinct, indices, counts = np.unique(when[known], return_inverse=True, return_counts=True)
    means = np.bincount(indices, values[known]) / counts
    variances = np.bincount(indices, (values[known] - means[indices]) ** 2) / np.maximum(1, counts - 1)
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
