"""From crude bounds to an estimate: solve the heaviest rows, and draw the others in proportion to their bounds.

With K the sum over the solved rows and W the sum of the others' bounds, the distance is K + W E[r], where r is a
drawn row's exact term over its bound. Since r lies in [0, 1], no row can hide a share of the sum from the draws.
"""

import math

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.core.progress import report_progress
from seatrial.data.chamfer.metric import Lengths, Norm, Rows
from seatrial.data.chamfer.result import Direction
from seatrial.data.chamfer.scan import even_slices, slices
from seatrial.data.chamfer.search import Search

_PILOT = 48
_ALWAYS_SOLVED = 24
_HEAVY_SHARE = 1 / 256
_MOST_ROUNDS = 8
_FARTHEST = 10
_NS_A_PROGRESS_STEP = 2e9
_WEIGHTS_AT_ONCE = 1 << 16
Draws = NDArray[np.float64]
_MOST_AT_RISK = 0.9


def solve_all(search: Search, norm: Norm) -> Direction:
    terms, neighbours = np.empty(search.count), np.empty(search.count, np.intp)
    step = max(_NS_A_PROGRESS_STEP, 20 * search.batch_cost)
    rows = np.arange(search.count)
    for part in even_slices(search.count, math.ceil(search.count * search.query_cost / step)):
        report_progress("Finding neighbours", part.start, search.count)
        nearest, mine = search.solve(part), search.original(rows[part])
        terms[mine], neighbours[mine] = norm.terms(nearest.lengths), nearest.neighbours
    report_progress("Finding neighbours", search.count, search.count)
    return Direction(Estimate.exact(_total(terms), search.count), search.count, rows, neighbours, terms, terms, 0.0)


def _total(terms: Lengths) -> float:
    if not math.isfinite(total := float(terms.sum())):
        raise InputError(
            "The distances are too large for float64.\nScale both sets down, or remove placeholder values."
        )
    return total


class Sampler:
    def __init__(self, search: Search, norm: Norm, eps: float, alpha: float, rng: np.random.Generator):
        self._search, self._norm, self._eps, self._rng = search, norm, eps, rng
        self._bets = Bets(alpha)
        self._rows: Rows = np.empty(0, np.intp)
        self._neighbours: Rows = np.empty(0, np.intp)
        self._terms: Lengths = np.empty(0)
        self._bounds = search.bounds()
        self._weights = self._bounds

    def run(self) -> Direction:
        search, before = self._search, math.inf
        for round_number in range(1, _MOST_ROUNDS + 1):
            pilot, need = self._pilot()
            cost = min(need, search.count) * search.query_cost
            if round_number == _MOST_ROUNDS or cost < 2 * search.tighten_cost or 0.8 * before < need < search.count:
                break
            before = need
            search.tighten(self._bounds)
        return self._sample(pilot)

    def _pilot(self) -> tuple[Draws, float]:
        """Solve the heaviest rows and a few drawn ones: their ratios, and how many draws these say are needed."""
        plain = not (self._norm.angular or self._norm.squared)
        weights = self._weights = self._bounds if plain else self._norm.terms(self._bounds.copy())
        weights[self._rows] = 0
        top = heaviest(weights, 512)
        tops = weights[top]
        weights[top] = 0
        unsolved = _total(weights) + tops[::-1].cumsum()[::-1]
        light = np.flatnonzero(tops <= _HEAVY_SHARE * unsolved)
        always = max(_ALWAYS_SOLVED, int(min(self._search.count / 100, 5e5 / self._search.query_cost)))
        heavy = max(always, light[0] if len(light) else len(top))
        weights[top[heavy:]] = tops[heavy:]

        urn = Urn(weights)
        drawn = urn.draw(_PILOT if urn.total else 0, self._rng)
        self._solve(np.concatenate([top[:heavy], drawn]))
        ratios = self._ratios(drawn)
        weights[drawn] = 0
        return ratios, self._need(ratios, _total(self._terms), urn.total) if urn.total else 0.0

    def _need(self, ratios: Draws, known: float, weight: float) -> float:
        return self._bets.needed(ratios, 2 * self._eps * (known / weight + float(ratios.mean())) / (1 + self._eps))

    def _sample(self, pilot: Draws) -> Direction:
        """The known sum and the weights stay frozen here. The pilot sets stakes, and is no part of the interval."""
        search, bets, eps = self._search, self._bets, self._eps
        urn, known, settled = Urn(self._weights), _total(self._terms), self._rows
        open_rows, draws = int(np.count_nonzero(self._weights)), np.empty(0, np.intp)
        low, high = known, known + urn.total
        while open_rows:
            earlier = np.concatenate([pilot, bets.draws])
            need = self._need(earlier, known, urn.total)
            if len(draws):
                need = max(need, len(draws) * min(2, (high - low) / (2 * eps * low) if low else 2))
            # Where a batch has a high price of its own, too many draws cost less than another batch.
            spare = min(search.batch_cost / search.query_cost, need / 2)
            if max(need, len(draws)) + spare > 0.75 * open_rows:
                break
            stake = bets.stake(need, _variance(earlier))
            drawn = urn.draw(math.ceil(max(need - len(draws), need / 10) + spare / 2), self._rng)
            self._solve(drawn)
            bets.record(self._ratios(drawn), stake)
            draws = np.concatenate([draws, drawn])
            low, high = (known + urn.total * end for end in bets.interval())
            if high - low <= 2 * eps * low:
                # Clipped so that it is within eps of every point of the interval.
                value = min(max(known + urn.total * float(bets.draws.mean()), high * (1 - eps)), low * (1 + eps))
                ceiling = self._confirm_farthest(len(draws))
                carried = np.zeros(len(self._rows))
                carried[self._rows.searchsorted(settled)] = self._terms[self._rows.searchsorted(settled)]
                np.add.at(carried, self._rows.searchsorted(draws), urn.total * bets.draws / len(draws))
                return self._direction(Estimate(value, low, high, n=len(draws)), carried, ceiling)
        if 2 * open_rows > search.count and search.count > 4 * len(self._rows):
            return solve_all(search, self._norm)
        self._solve(np.flatnonzero(self._weights))
        return self._direction(Estimate.exact(_total(self._terms), search.count), self._terms, 0.0)

    def _confirm_farthest(self, draws: int) -> float:
        """Solve the rows that could still be among the farthest, if they are few. Returns the largest bound left."""
        search, weights = self._search, self._weights
        weights[self._rows] = 0
        rivals = weights > np.sort(self._terms)[-_FARTHEST:][0]
        if np.count_nonzero(rivals) <= max(draws / 4, min(search.count / 100, 5e6 / search.query_cost), 32):
            self._solve(np.flatnonzero(rivals))
            weights[rivals] = 0
        return float(weights.max())

    def _solve(self, rows: Rows) -> None:
        rows = np.sort(rows)
        rows = rows[np.diff(rows, prepend=-1) > 0]
        if len(self._rows):
            rows = rows[self._rows.take(self._rows.searchsorted(rows), mode="clip") != rows]
        if not len(rows):
            return
        nearest, indices = self._search.solve(rows), self._rows.searchsorted(rows)
        self._rows = np.insert(self._rows, indices, rows)
        self._terms = np.insert(self._terms, indices, self._norm.terms(nearest.lengths))
        self._neighbours = np.insert(self._neighbours, indices, nearest.neighbours)

    def _ratios(self, drawn: Rows) -> Draws:
        # The same distance, summed in another order, can pass its bound by a last digit.
        return np.minimum(self._terms[self._rows.searchsorted(drawn)] / self._weights[drawn], 1.0)

    def _direction(self, distance: Estimate, carried: Lengths, ceiling: float) -> Direction:
        rows = self._search.original(self._rows)
        order = rows.argsort()
        solved = rows[order], self._neighbours[order], self._terms[order], carried[order]
        return Direction(distance, self._search.count, *solved, ceiling)


def heaviest(weights: Lengths, count: int) -> Rows:
    """The rows of the `count` largest weights, largest first."""
    # The largest weights lie in the groups with the largest maxima.
    group = max(1, min(256, len(weights) // (8 * count)))
    starts = np.arange(0, len(weights), group)
    if len(starts) > count:
        starts = np.sort(starts[np.argpartition(np.maximum.reduceat(weights, starts), -count)[-count:]])
    rows = (starts[:, None] + np.arange(group)).ravel()
    rows = rows[rows < len(weights)]
    if len(rows) > count:
        rows = rows[np.argpartition(weights[rows], -count)[-count:]]
    return rows[np.argsort(-weights[rows], kind="stable")]


class Urn:
    """Independent draws of rows, each with a probability in proportion to its weight. It makes no copy of those."""

    def __init__(self, weights: Lengths):
        self._weights = weights
        self._group = 16 if len(weights) <= 1 << 24 else 512
        self._ends = np.add.reduceat(weights, np.arange(0, len(weights), self._group)).cumsum()
        self.total = float(self._ends[-1])

    def draw(self, count: int, rng: np.random.Generator) -> Rows:
        """The draws, in rising order."""
        groups = self._ends.searchsorted((1 - np.sort(rng.random(count))[::-1]) * self.total)
        drawn = np.empty(count, np.intp)
        for part in slices(count, _WEIGHTS_AT_ONCE // self._group):
            rows = groups[part, None] * self._group + np.arange(self._group)
            ends = (self._weights.take(rows, mode="clip") * (rows < len(self._weights))).cumsum(axis=1)
            marks = (1 - rng.random(len(rows))) * ends[:, -1]
            drawn[part] = rows[:, 0] + (ends >= marks[:, None]).argmax(axis=1)
        return np.sort(drawn)


class Bets:
    """A confidence interval for the mean of draws in [0, 1], by betting (Waudby-Smith and Ramdas).

    Against each candidate mean, one gambler bets that the draws come out higher and another that they come out lower.
    If the candidate is the truth both games are fair, so a fortune rarely grows large: the candidates against which
    one did are ruled out. This holds for any distribution and any rule for stopping, provided that each stake was
    fixed before its draws were seen.
    """

    def __init__(self, alpha: float):
        self._goal = math.log(2 / alpha)
        self.draws: Draws = np.empty(0)
        self._stakes: Draws = np.empty(0)

    def needed(self, earlier: Draws, width: float) -> float:
        """About how many draws like `earlier` it takes for an interval of this width."""
        if width <= 0:
            return math.inf
        mean, variance = float(earlier.mean()), _variance(earlier)

        def reach(count: float, room: float) -> float:
            stake = min(self.stake(count, variance), _MOST_AT_RISK / max(room, 1e-9))
            return self._goal / (count * stake) + stake * variance / 2

        few, count = 16.0, 1e12
        while count > 1.02 * few:
            middle = math.sqrt(few * count)
            few, count = (middle, count) if reach(middle, mean) + reach(middle, 1 - mean) > width else (few, middle)
        return count

    def stake(self, count: float, variance: float) -> float:
        """The stake that gives the narrowest interval after `count` draws of this variance."""
        return math.sqrt(2 * self._goal / (count * variance))

    def record(self, draws: Draws, stake: float) -> None:
        self.draws = np.concatenate([self.draws, draws])
        self._stakes = np.concatenate([self._stakes, np.full(len(draws), stake)])

    def interval(self) -> tuple[float, float]:
        return self._lowest_mean(self.draws), 1 - self._lowest_mean(1 - self.draws)

    def _lowest_mean(self, draws: Draws) -> float:
        sample_mean = float(draws.mean())
        ruled_out, standing = 0.0, sample_mean
        # The fortune falls as the candidate rises. Bisection ends on the side that is ruled out.
        for _ in range(40 if standing > 0 else 0):
            if standing - ruled_out < (sample_mean - standing) / 100:
                break
            mean = (ruled_out + standing) / 2
            stakes = np.minimum(self._stakes, _MOST_AT_RISK / mean)
            if np.log(1 + stakes * (draws - mean)).sum() >= self._goal:
                ruled_out = mean
            else:
                standing = mean
        return ruled_out


def _variance(draws: Draws) -> float:
    # A few draws that happen to agree must not pass for certainty.
    return float(draws.var()) + 0.02 / len(draws)
