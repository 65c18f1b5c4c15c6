"""The 3-approximation: spread pivots, find the least radius at which they match, and fill up to k."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from seatrial.data.fair_centers.problem import Problem, Solution
from seatrial.data.fair_centers.quotas import Quotas, type_counts
from seatrial.data.fair_centers.scans import Floats, Rows, nearest_allowed


@dataclass(frozen=True, slots=True)
class Matching:
    types: Rows
    """The type given to each pivot."""
    low: Rows
    """With `high`, limits for each type. Any k suppliers within them meet the quotas."""
    high: Rows


@dataclass(frozen=True, slots=True)
class Pivots:
    rows: Rows
    gaps: Floats
    """Each pivot's distance to the earlier ones, which never rises."""
    distances: Floats
    """(pivots, types): to the nearest supplier of each type."""
    suppliers: Rows
    """(pivots, types): that supplier."""

    def unconstrained(self) -> "Pivots":
        best = self.distances.argmin(axis=1, keepdims=True)
        distances = self.distances.min(axis=1, keepdims=True)
        return Pivots(self.rows, self.gaps, distances, np.take_along_axis(self.suppliers, best, axis=1))


def spread_pivots(problem: Problem, first: int) -> Pivots:
    """Up to k + 1 distinct clients, farthest first."""
    rows, gaps, farthest_from = [first], [np.inf], problem.passes.traversal(problem.clients)
    for _ in range(problem.quotas.k):
        row, key = farthest_from(problem.clients[rows])
        if key == 0:
            break
        rows.append(row)
        gaps.append(float(problem.space.distance(key)))
    return Pivots(np.array(rows), np.array(gaps), *problem.nearest_suppliers(problem.clients[rows]))


def approximate(problem: Problem, pivots: Pivots) -> Solution:
    """Centers within 3 times their lower bound.

    Pivots over 2r apart need centers of their own at radius r, so the optimum passes the test, and the least r that
    passes is at most the optimum. Every client is within 2r of such a pivot, and so within 3r of a center.
    """
    radii = np.unique(np.concatenate([pivots.distances.ravel(), pivots.gaps[1:] / 2]))
    failed, passed, matching = -1, len(radii), None
    while passed - failed > 1:
        middle = (failed + passed) // 2
        active = pivots.gaps > 2 * radii[middle]
        if trial := match(pivots.distances[active] <= radii[middle], problem.quotas, matching):
            passed, matching = middle, trial
        else:
            failed = middle
    assert matching, "quotas that can be met pass at the greatest radius"
    centers, radius = fill(problem, pivots.suppliers, matching)
    return Solution(centers, radius, float(radii[passed]))


def fill(problem: Problem, suppliers: Rows, matching: Matching) -> tuple[Rows, float]:
    """Open the matched `suppliers` (pivots, types), then serve the worst-off client until there are k."""
    k, farthest_from = problem.quotas.k, problem.passes.traversal(problem.clients)
    centers = np.unique(suppliers[np.arange(len(matching.types)), matching.types]).tolist()
    taken = np.zeros(len(problem.suppliers), dtype=bool)
    while True:
        worst, key = farthest_from(problem.suppliers[centers])
        if len(centers) == k:
            return np.array(centers), float(problem.space.distance(key))
        taken[centers] = True
        counts = np.bincount(problem.types[centers], minlength=len(matching.low))
        allowed = counts < (matching.high if np.maximum(counts, matching.low).sum() < k else matching.low)
        if problem.clients is problem.suppliers and allowed[problem.types[worst]] and not taken[worst]:
            centers.append(worst)
        else:
            to = problem.clients[[worst]]
            centers.append(nearest_allowed(problem.suppliers, problem.types, allowed, taken, to, problem.space.squared))


def match(reach: NDArray[np.bool_], quotas: Quotas, earlier: Matching | None = None) -> Matching | None:
    """Give each pivot a type that it can `reach` (pivots, types). `None` proves that no fair set does."""
    if len(reach) > quotas.k or not reach.any(axis=1).all():
        return None
    if not quotas.overlap:
        return _flow(reach, quotas.low, quotas.high, quotas.k)
    # The counts that served another radius often serve this one, and a flow is far cheaper than the search.
    if earlier and (matching := _flow(reach, earlier.low, earlier.high, quotas.k)):
        return matching
    if (counts := type_counts(quotas, reach)) is None:
        return None
    matching = _flow(reach, counts, counts, quotas.k)
    assert matching, "whole counts that admit a fractional matching admit a whole one"
    return matching


def _flow(reach: NDArray[np.bool_], low: Rows, high: Rows, k: int) -> Matching | None:
    """Places beyond a type's lower bound come from one pool, so that pivots leave the places that others need."""
    pivots, types = np.arange(len(reach)), len(reach) + np.arange(len(low))
    source, pool, sink = types[-1] + 1 + np.arange(3)
    pivot, kind = np.nonzero(reach)
    edges: list[tuple[ArrayLike, ArrayLike, ArrayLike]] = [
        (source, pivots, 1),
        (pivot, types[kind], 1),
        (types, sink, low),
        (types, pool, high - low),
        ([pool], sink, k - low.sum()),
    ]
    tails, heads, capacities = np.hstack([np.broadcast_arrays(*edge) for edge in edges]).astype(np.int32)
    answer = maximum_flow(csr_array((capacities, (tails, heads)), shape=(sink + 1, sink + 1)), source, sink)
    if answer.flow_value < len(reach):
        return None
    return Matching(answer.flow[: len(reach), len(reach) : source].toarray().argmax(axis=1), low, high)
