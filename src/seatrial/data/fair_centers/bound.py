"""A tighter lower bound, from the linear relaxation of "cover every client within r".

A fair set x of radius r has Ax >= 1 (A: which supplier is within r of which client), Bx >= 0 (the quotas, as shares of
k) and sum x = k. So for any weights w, u >= 0, sum w <= k max(A'w + B'u). Weights that break this refute r. They are
sought on a few clients and suppliers, and checked in whole numbers against every supplier.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from seatrial.data.fair_centers.problem import TIE, Problem, Solution, greatest, worst_of_each
from seatrial.data.fair_centers.scans import Floats, Rows, by_column, neighbours

_PRECISION = 0.001
_ROUNDS, _ITERATIONS = 12, 250
_WATCHED, _MOST_MEMBERS, _MOST_COLUMNS = 40_000, 4_000, 6_000
_WORK = 2e11
"""Coordinates compared, at an effort of 1, after which no more is proved. Not a time, so that results repeat."""


class Relaxation:
    """The clients (`members`) and suppliers (`columns`) that have mattered so far, and their values."""

    def __init__(
        self, problem: Problem, centers: Rows, members: Rows, columns: Rows, effort: float, rng: np.random.Generator
    ):
        self._problem, self._effort, self._work = problem, effort, effort * _WORK
        self.members, self._weights = members, np.zeros(len(members))
        self.columns = np.union1d(columns, centers)
        self._amounts = np.isin(self.columns, centers).astype(np.float64)
        self.scores = np.zeros(len(problem.suppliers))
        """What each supplier was worth when it was last priced."""
        quotas = problem.quotas
        scaled = quotas.k * quotas.membership()
        rules = (scaled - quotas.low[:, None])[quotas.low > 0], (quotas.high[:, None] - scaled)[quotas.high < quotas.k]
        self._rules = np.vstack(rules)
        """k times B, by type."""
        self._prices = np.zeros(len(self._rules))
        # In a large table, most rounds look at a part: clients far out or drawn at random, and the best suppliers.
        _, keys = problem.passes.nearest(problem.clients, problem.suppliers[centers])
        keys[rng.integers(len(keys), size=_WATCHED // 4)] = np.inf
        self._clients = greatest(keys, _WATCHED)
        self._suppliers = np.union1d(greatest(rng.random(len(self.scores)), _WATCHED), self.columns)

    def tighten(self, solution: Solution) -> Solution:
        """Bisect between the solution's bound and its radius."""
        low, high = solution.lower_bound, solution.radius
        while high - low > _PRECISION * high:
            middle = (low + high) / 2
            low, high = (middle, high) if self.refutes(middle) else (low, middle)
        return Solution(solution.centers, solution.radius, low)

    def refutes(self, radius: float) -> bool:
        """Whether it can be proved that no fair set has this radius."""
        # A borderline pair counts as near, which can only weaken the proof.
        limit = self._problem.space.key(radius * (1 + TIE / 4))
        for turn in range(max(3, round(_ROUNDS * self._effort))):
            if self._work < 0:
                break
            self._solve(limit)
            if self._price(self._suppliers, limit):
                if len(self._suppliers) == len(self.scores) or self._price(np.arange(len(self.scores)), limit):
                    return True
                self._suppliers = np.union1d(greatest(self.scores, _WATCHED), self.columns)
            coverage = self._coverage(self._clients, limit)
            # Near enough to a fractional cover by k suppliers, which rules out any proof.
            if turn and self._amounts.sum() < self._problem.quotas.k * min(1, coverage.min() + 0.05):
                break
            self._renew(coverage, limit)
        return False

    def _solve(self, limit: float) -> None:
        problem = self._problem
        starts, near = self._links(limit)
        # The weight of a member that no column covers would grow without end, and drown the others.
        if (bare := np.bincount(near, minlength=len(self.members)) == 0).any():
            distances, rows = problem.nearest_suppliers(problem.clients[self.members[bare]])
            new = np.setdiff1d(rows[distances <= problem.space.distance(limit)], self.columns)
            self.columns, self._amounts = np.append(self.columns, new), np.append(self._amounts, np.zeros(len(new)))
            self._suppliers = np.union1d(self._suppliers, new)
            self._work -= problem.suppliers.size * bare.sum()
            starts, near = self._links(limit)
        rules, types = self._rules / problem.quotas.k, problem.types[self.columns]
        # Pock and Chambolle's step sizes: one over the absolute sum of each column and of each row.
        column_sums = np.diff(starts) + np.abs(rules).sum(axis=0)[types]
        rule_sums = np.abs(rules) @ np.bincount(types, minlength=rules.shape[1])
        row_sums = np.concatenate([np.bincount(near, minlength=len(self.members)), rule_sums])
        steps = 1 / np.maximum(column_sums, 1.0), 1 / np.maximum(row_sums, 1.0)
        duals = np.concatenate([self._weights, self._prices])
        _primal_dual(starts, near, types, rules, *steps, self._amounts, duals, _ITERATIONS)
        self._weights, self._prices = np.split(duals, [len(self.members)])
        self._work -= 8 * _ITERATIONS * (len(near) + rules.size)

    def _links(self, limit: float) -> tuple[Rows, NDArray[np.int32]]:
        members = by_column(self._problem.clients[self.members])
        return neighbours(self._problem.suppliers[self.columns], members, self._problem.space.squared, limit)

    def _price(self, rows: Rows, limit: float) -> bool:
        """Score these suppliers, and say whether none of them stands in the way of a proof."""
        problem, k = self._problem, self._problem.quotas.k
        unit = 2.0**50 / (1 + self._weights.sum() + self._prices.sum())
        weights, prices = (self._weights * unit).astype(np.int64), (self._prices * unit / k).astype(np.int64)
        scores = self._weigh(problem.suppliers[rows], problem.clients[self.members], weights, limit)
        scores += (prices @ self._rules)[problem.types[rows]]
        self.scores[rows] = scores / unit
        return k * int(scores.max()) < int(weights.sum())

    def _coverage(self, rows: Rows, limit: float) -> Floats:
        problem, unit = self._problem, 2.0**30
        amounts = (self._amounts * unit).astype(np.int64)
        return self._weigh(problem.clients[rows], problem.suppliers[self.columns], amounts, limit) / unit

    def _weigh(self, points: Floats, others: Floats, weights: Rows, limit: float) -> Rows:
        used = weights > 0
        self._work -= points.size * used.sum()
        return self._problem.passes.weight_within(points, others[used], weights[used], limit)

    def _renew(self, coverage: Floats, limit: float) -> None:
        """Take in the least covered clients and the best suppliers, some from everywhere, and drop what is idle."""
        clients, suppliers = self._problem.clients, self._problem.suppliers
        needs, worths = 0.98 - coverage, self.scores[self._suppliers] - 1
        members = self._spread(clients, self._clients, needs, self.members, suppliers[self.columns])
        columns = self._spread(suppliers, self._suppliers, worths, self.columns, clients[self.members])
        tight = self._coverage(self.members, limit) < 1.5
        self.members, self._weights = _renewed(self.members, self._weights, tight, members, _MOST_MEMBERS)
        promising = self.scores[self.columns] > 0.8
        self.columns, self._amounts = _renewed(self.columns, self._amounts, promising, columns, _MOST_COLUMNS)

    def _spread(self, points: Floats, rows: Rows, merits: Floats, present: Rows, anchors: Floats) -> Rows:
        """Around each anchor, the new row of most merit, if it has any."""
        indices = np.flatnonzero((merits > 0) & ~np.isin(rows, present))
        indices = indices[greatest(merits[indices], 5_000)]
        owners, _ = self._problem.passes.nearest(points[rows[indices]], anchors)
        indices = indices[worst_of_each(owners, merits[indices])]
        return rows[indices[greatest(merits[indices], 1_000)]]


def _renewed(rows: Rows, values: Floats, wanted: NDArray[np.bool_], new: Rows, most: int) -> tuple[Rows, Floats]:
    kept = greatest(values + 1e-12 * wanted, int(np.clip((wanted | (values > 0)).sum(), 1, most - len(new))))
    return np.concatenate([rows[kept], new]), np.concatenate([values[kept], np.zeros(len(new))])


@njit(cache=True, nogil=True)
def _primal_dual(
    starts: Rows,
    near: NDArray[np.int32],
    types: Rows,
    rules: Floats,
    primal_steps: Floats,
    dual_steps: Floats,
    amounts: Floats,
    duals: Floats,
    iterations: int,
) -> None:
    """Approach min sum x over Ax >= 1, Bx >= 0, x >= 0 in place: reflected primal-dual steps with Halpern's anchor."""
    members, kinds = len(duals) - len(rules), rules.shape[1]
    first_amounts, first_duals = amounts.copy(), duals.copy()
    loads, bonuses, totals = np.empty(len(duals)), np.empty(kinds), np.empty(kinds)
    for step in range(iterations):
        pull, last = 1 / (step + 2), step == iterations - 1
        for row in range(len(duals)):
            loads[row] = -1.0 if row < members else 0.0
        for kind in range(kinds):
            bonuses[kind] = totals[kind] = 0.0
            for rule in range(len(rules)):
                bonuses[kind] += rules[rule, kind] * duals[members + rule]
        for column in range(len(amounts)):
            score = bonuses[types[column]]
            for link in range(starts[column], starts[column + 1]):
                score += duals[np.uint32(near[link])]
            moved = max(0.0, amounts[column] + primal_steps[column] * (score - 1))
            reflected = 2 * moved - amounts[column]
            amounts[column] = moved if last else reflected + pull * (first_amounts[column] - reflected)
            if reflected != 0:
                totals[types[column]] += reflected
                for link in range(starts[column], starts[column + 1]):
                    loads[np.uint32(near[link])] += reflected
        for rule in range(len(rules)):
            for kind in range(kinds):
                loads[members + rule] += rules[rule, kind] * totals[kind]
        for row in range(len(duals)):
            moved = max(0.0, duals[row] - dual_steps[row] * loads[row])
            reflected = 2 * moved - duals[row]
            duals[row] = moved if last else reflected + pull * (first_duals[row] - reflected)
