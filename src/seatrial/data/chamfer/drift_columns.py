"""The pool's columns: on one scale for measuring distances, and each tested alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array
from scipy.special import ndtri, rel_entr

from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import TAIL, Z_95
from seatrial.core.points import Rows
from seatrial.data.chamfer.drift_inputs import Pool

Singles = NDArray[np.float32]
_WIDE = 100
_DEAD = 1e-5
_OWN_AXES = 32
_MOST_SPELLINGS = 3
_BIN_EDGES = ndtri([0.005, 0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.98, 0.995])


@dataclass(frozen=True, slots=True)
class ColumnDrift:
    """How one column differs between the batch and the reference."""

    name: str
    """Its name, or its number from 0."""
    shift: Estimate
    """The largest difference in the share of rows: below some number, with a gap, or in some set of categories."""
    p_value: float
    """Adjusted for the number of columns."""
    missing: tuple[float, float]
    """The share of gaps in the batch, and in the reference."""


class Columns:
    """All but `drifts` is computed without looking at `pool.in_batch`, which is what keeps the test exact."""

    def __init__(self, pool: Pool):
        self._pool, numbers = pool, pool.numbers
        self._is_wide = len(numbers) > _WIDE
        if self._is_wide:
            # Encoders have dead dimensions, whose rounding noise changes with the hardware. Ranks would magnify it.
            peaks = np.nan_to_num(np.fmax.reduce(np.abs(numbers), axis=1))
            numbers = numbers * (peaks >= _DEAD * min(1, np.median(peaks)))[:, None]
        self._order = numbers.argsort(axis=1)
        ordered = np.take_along_axis(numbers, self._order, axis=1)
        self._ends_run = _ends_of_ties(ordered)
        self._scores = np.empty(numbers.shape, np.float32)
        np.put_along_axis(self._scores, self._order, _normal_scores(ordered, self._ends_run), axis=1)

    def points(self) -> Singles:
        """(rows, axes): two typical values of any column lie about as far apart as two different categories."""
        gaps = self._pool.gaps[: len(self._scores)]
        axes = [self._scores, np.sqrt(2) * gaps[gaps.any(axis=1)], *map(_one_hot, self._pool.categories)]
        points = np.concatenate(axes, dtype=np.float32).T
        return np.subtract(points, points.mean(axis=0), order="C")

    def evidence(self, contrasts: Singles) -> NDArray[np.float64]:
        """(columns, splits), in standard deviations over the splits. `contrasts` is (rows, splits), with sums of 0."""
        numeric = len(self._scores)
        evidence = np.zeros((len(self._pool.names), contrasts.shape[1]))
        moments = (_over_spread(power @ contrasts) ** 2 for power in (self._scores, self._scores**2))
        evidence[:numeric] = _standardised(sum(moments, evidence[:numeric]))
        for index, gaps in enumerate(self._pool.gaps):
            if index >= numeric:
                evidence[index] = _by_category(self._pool.categories[index - numeric], contrasts)
            elif gaps.any() or not self._is_wide:
                bins = np.where(gaps, 0, 1 + np.searchsorted(_BIN_EDGES, self._scores[index]))
                evidence[index] = np.maximum(evidence[index], _by_category(bins, contrasts))
        return evidence

    def drifts(self, p_values: NDArray[np.float64]) -> list[ColumnDrift]:
        """Kolmogorov's distance for numbers, and total variation for categories. The clearest drift comes first."""
        pool = self._pool
        n, m = int(pool.in_batch.sum()), int((~pool.in_batch).sum())
        weights, error = np.where(pool.in_batch, 1 / n, -1 / m), float(np.sqrt(1 / n + 1 / m))
        missing = np.column_stack([pool.gaps[:, rows].mean(axis=1) for rows in (pool.in_batch, ~pool.in_batch)])
        # With the gaps below all numbers, and above them.
        below, extra = weights[self._order].cumsum(axis=1), (missing[:, :1] - missing[:, 1:])[: len(self._scores)]
        largest = np.maximum(np.abs(below), np.abs(below + extra)).max(axis=1, where=self._ends_run, initial=0)
        shifts = [(float(shift), 0.0) for shift in np.maximum(largest, np.abs(extra[:, 0]))]
        for codes in pool.categories:
            # Chance alone gives each category a difference, and these add up.
            bias = error * np.sqrt(np.bincount(codes) / len(codes)).sum() / 2
            shifts.append((float(np.abs(np.bincount(codes, weights)).sum() / 2), float(bias)))
        # The lower ends hold for all columns at once (Dvoretzky, Kiefer and Wolfowitz). The largest shift's upper end
        # need only hold for the one share that truly differs most.
        down, up = error * float(np.sqrt(np.log(2 * len(shifts) / TAIL) / 2)), error * Z_95 / 2
        drifts = [
            ColumnDrift(
                name,
                Estimate(min(shift, 1), max(shift - bias - down, 0), min(shift + up, 1), n=n, range=SHARE),
                p_value,
                (gaps[0], gaps[1]),
            )
            for name, (shift, bias), p_value, gaps in zip(
                pool.names, shifts, p_values.tolist(), missing.tolist(), strict=True
            )
        ]
        return sorted(drifts, key=lambda each: (each.p_value, -each.shift.value))


def _ends_of_ties(ordered: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Where each run of equal numbers ends. One file may hold 0.1 in single precision, and the other in double."""
    with np.errstate(over="ignore"):
        exact, rounded = ends = np.ones((2, *ordered.shape), bool)
        for each, values in zip(ends, (ordered, ordered.astype(np.float32)), strict=True):
            each[:, :-1] = values[:, 1:] != values[:, :-1]
    rounded |= exact & (np.abs(ordered) >= 2**24)  # From here on, whole numbers would merge.
    ends &= ~np.isnan(ordered)
    # A column whose values truly differ only in their last digits keeps those.
    return np.where((exact.sum(axis=1) <= _MOST_SPELLINGS * rounded.sum(axis=1))[:, None], rounded, exact)


def _normal_scores(ordered: NDArray[np.floating], ends_run: NDArray[np.bool_]) -> Singles:
    """The normal quantile of each sorted value's middle rank, and 0 for a gap."""
    rows = ordered.shape[1]
    scores = np.tile(ndtri((np.arange(rows) + 0.5) / rows).astype(np.float32), (len(ordered), 1))
    for index in np.flatnonzero(~ends_run.all(axis=1)):
        ends, scores[index] = np.flatnonzero(ends_run[index]) + 1, 0
        if len(ends):
            lengths = np.diff(ends, prepend=0)
            scores[index, : ends[-1]] = np.repeat(ndtri((ends - lengths / 2) / ends[-1]), lengths)
    return scores


def _one_hot(codes: Rows) -> NDArray[np.bool_]:
    """The commonest categories get an axis each, and the others share as many again."""
    ranks = np.argsort(-np.bincount(codes), kind="stable").argsort()[codes]
    axes = np.where(ranks < _OWN_AXES, ranks, _OWN_AXES + ranks % _OWN_AXES)
    return np.unique(axes)[:, None] == axes


def _by_category(codes: Rows, contrasts: Singles) -> NDArray[np.float64]:
    sizes, rows = np.bincount(codes), len(codes)
    members = csc_array((np.ones(rows, np.float32), codes, np.arange(rows + 1)), shape=(len(sizes), rows))
    excess, expected = members @ contrasts, sizes[:, None] * -float(contrasts[:, 0].min())
    # One new category drowns in a chi-square over all of them, so the largest likelihood ratio stands beside it.
    counts = np.rint(expected + excess)
    ratios = rel_entr(counts, expected) + rel_entr(sizes[:, None] - counts, sizes[:, None] - expected)
    return np.maximum(_standardised((1 / np.maximum(sizes, 1)) @ excess**2), _standardised(ratios.max(axis=0)))


def _over_spread(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """A spread that is only rounding, as of a constant column, counts as none."""
    spread = values.std(axis=-1, keepdims=True)
    return values / np.where(spread > 1e-3, spread, np.inf)


def _standardised(values: NDArray[np.floating]) -> NDArray[np.float64]:
    return _over_spread(values - values.mean(axis=-1, keepdims=True))
