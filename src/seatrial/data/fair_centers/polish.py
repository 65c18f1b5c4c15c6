"""Shrinking the radius: cover the hard clients within a target, measure everyone, and take in those left out."""

import numpy as np

from seatrial.data.fair_centers.problem import TIE, Problem, Solution, greatest, worst_of_each
from seatrial.data.fair_centers.scans import Floats, Rows, by_column, neighbours
from seatrial.data.fair_centers.swaps import mark, search

_POOL = 8_000
_MOST_MEMBERS = 8_000
_STEPS_PER_CENTER = 1_000
_STRIDES = (0.04, 0.01, 0.0025, TIE)
"""How far below the best radius the target lies. Each serves until it fails."""


def polish(
    problem: Problem, start: Solution, members: Rows, scores: Floats, effort: float, rng: np.random.Generator
) -> Solution:
    """A fair solution no worse than `start`. `members` are clients known to be hard; `scores` rank the suppliers."""
    cover = _Cover(problem, start, members, _pool(problem, start.centers, members, scores, rng), rng)
    size = min(problem.quotas.k, 60) * min(1, len(problem.suppliers) / 2_000)
    patience = int(effort * _STEPS_PER_CENTER * size) + 200
    for stage, stride in enumerate(_STRIDES, 1):
        left = patience * stage // 2
        while left > 0 and not cover.best.optimal:
            target = cover.best.radius * (1 - stride)
            if target < cover.best.lower_bound * (1 + stride / 2):
                break
            left -= cover.attempt(target, left) + patience // 50
    return cover.best


def _pool(problem: Problem, centers: Rows, members: Rows, scores: Floats, rng: np.random.Generator) -> Rows:
    """The suppliers worth trying: the centers, those nearest to the hard clients, and the best scored."""
    if len(scores) <= 2_000:
        return np.arange(len(scores))
    ranked = greatest(scores, 8 * _POOL)
    # Copies of a row add nothing to a cover.
    prints = (problem.suppliers[ranked] * rng.random(problem.suppliers.shape[1])).sum(axis=1) + problem.types[ranked]
    ranked = ranked[np.unique(prints, return_index=True)[1]]
    distances, closest = problem.nearest_suppliers(problem.clients[members])
    nearby = closest.ravel()[greatest(-distances.ravel(), _POOL)]
    return np.unique(np.concatenate([centers, ranked[greatest(scores[ranked], _POOL)], nearby]))


class _Cover:
    """Which suppliers of the pool are within the target of which members."""

    def __init__(self, problem: Problem, start: Solution, members: Rows, pool: Rows, rng: np.random.Generator):
        self.best = start
        self._problem, self._pool = problem, pool
        self._columns, self._types = by_column(problem.suppliers[pool]), problem.types[pool]
        self._members, self._weights = members, np.ones(len(members), dtype=np.int64)
        self._owners = np.zeros(len(problem.clients), dtype=np.int64)
        self._state = rng.integers(1 << 63, size=1, dtype=np.uint64)

    def attempt(self, target: float, steps: int) -> int:
        """Look for centers within `target` of every client, and return the steps used."""
        problem, quotas, space = self._problem, self._problem.quotas, self._problem.space
        limit = space.key(target)
        self._starts, self._near = np.zeros(1, dtype=np.int64), np.zeros(0, dtype=np.int32)
        self._covers = np.zeros((len(self._pool), 0), dtype=np.uint64)
        self._weights = self._weights // 4 + 1
        centers = np.searchsorted(self._pool, self.best.centers)
        rules = self._types, quotas.groups_of, np.array([quotas.low, quotas.high]), np.ones_like(quotas.low)
        new, used = self._members, 0
        while len(self._members) <= _MOST_MEMBERS and self._link(new, limit):
            links = self._covers, self._starts, self._near, self._weights
            used += search(*links, *rules, centers, self._state, steps - used)
            if used >= steps:
                break
            # Measuring everyone counts as the steps that would take as long.
            used += 1 + problem.clients.size // 20_000
            points = problem.suppliers[self._pool[centers]]
            keys = problem.passes.assign(problem.clients, points, limit, self._owners)
            outside = np.flatnonzero(keys > limit)
            if not len(outside):
                _, keys = problem.passes.nearest(problem.clients, points)
            self.best = self.best.with_best_of(Solution(self._pool[centers], float(space.distance(keys.max())), 0))
            if not len(outside) or used >= steps:
                return used
            new = outside[worst_of_each(self._owners[outside], keys[outside])]
            self._members = np.concatenate([self._members, new])
            self._weights = np.concatenate([self._weights, np.ones_like(new)])
        return steps

    def _link(self, members: Rows, limit: float) -> bool:
        """Add these members' neighbours. Says whether each has one."""
        starts, near = neighbours(self._problem.clients[members], self._columns, self._problem.space.squared, limit)
        first = len(self._starts) - 1
        if (short := (first + len(members) + 63) // 64 - self._covers.shape[1]) > 0:
            self._covers = np.hstack([self._covers, np.zeros((len(self._pool), short), dtype=np.uint64)])
        mark(self._covers, starts, near, first)
        self._starts = np.concatenate([self._starts, starts[1:] + len(self._near)])
        self._near = np.concatenate([self._near, near])
        return bool(np.diff(starts).all())
