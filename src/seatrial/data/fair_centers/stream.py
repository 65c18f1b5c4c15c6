"""The (3 + eps)-approximation in a few passes, holding a number of points that does not grow with the input."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import pdist

from seatrial.core.arrays import FloatArray
from seatrial.core.progress import track
from seatrial.data.fair_centers.groups import Labels
from seatrial.data.fair_centers.passes import Passes
from seatrial.data.fair_centers.pivots import approximate, fill, match, spread_pivots
from seatrial.data.fair_centers.polish import polish
from seatrial.data.fair_centers.problem import Problem, Solution, reconciled, worst_of_each
from seatrial.data.fair_centers.quotas import Quotas
from seatrial.data.fair_centers.scans import Floats, Rows, assign, by_column, nearest, nearest_of_types
from seatrial.data.fair_centers.space import Space

_REFINING_PASSES = 4


@dataclass(frozen=True, slots=True)
class Chunk:
    first_row: int
    raw: FloatArray
    points: Floats
    types: Rows | None
    """`None` for clients that are not suppliers."""
    labels: Labels


@dataclass(frozen=True, slots=True)
class Held:
    """One row kept from the stream."""

    row: int
    raw: FloatArray
    point: Floats
    type: int | None

    @classmethod
    def of(cls, chunk: Chunk, index: int) -> "Held":
        kind = None if chunk.types is None else int(chunk.types[index])
        return cls(chunk.first_row + int(index), chunk.raw[index].copy(), chunk.points[index].copy(), kind)


Pass = Callable[[], Iterator[Chunk]]


class Guesses:
    """For each guess r of the radius, pivots over 2r apart among the clients.

    Each guess is 1 + eps/3 times the last. The ladder starts and grows by itself, so no range need be known.
    """

    def __init__(self, space: Space, k: int, eps: float):
        self._space, self._k, self._ratio = space, k, 1 + eps / 3
        self._base = 0.0
        self._rungs: dict[int, list[int]] = {}
        self.points: dict[int, Floats] = {}
        """Every pivot by its row, the first client first."""
        self.floor = 0.0
        """No k centers, fair or not, have a smaller radius."""
        self.most_held = 0

    def live(self) -> list[tuple[float, list[int]]]:
        """Each guess that has at most k pivots, with their rows, the greatest first."""
        return [(self._radius(rung), rows) for rung, rows in reversed(self._rungs.items())]

    def add(self, points: Floats, first_row: int) -> None:
        if not self._rungs:
            self._take_spread(points, first_row, list(self.points), 0.0)
            self.most_held = len(self.points)
            if len(self.points) <= self._k:
                return
            # Two of these k + 1 clients share a center. Those skipped on the way were copies.
            rows, held = list(self.points), np.array(list(self.points.values()))
            least = pdist(held, "sqeuclidean" if self._space.squared else "cityblock").min()
            self._base = self.floor = float(self._space.distance(least)) / 2
            self._rungs[0] = rows[:1]
            self._climb(held)
            replayed = dict(self.points)
            for row in rows[1:]:
                self._offer(replayed[row][None], row)
            points, first_row = points[rows[-1] + 1 - first_row :], rows[-1] + 1
        if len(points):
            self._climb(points)
            self._offer(points, first_row)
        self.most_held = max(self.most_held, len(self.points))
        needed = set().union(*self._rungs.values())
        self.points = {row: self.points[row] for row in sorted(needed)}

    def _radius(self, rung: int) -> float:
        return math.exp(math.log(self._base) + rung * math.log(self._ratio))

    def _climb(self, points: Floats) -> None:
        """Add guesses until one reaches all these from the first client. Such a guess has missed no pivot so far."""
        farthest, top = nearest(points, self.points[0][None], self._space.squared)[1].max(), max(self._rungs)
        while self._space.key(2 * self._radius(top)) < farthest:
            top += 1
            self._rungs[top] = [0]

    def _offer(self, points: Floats, first_row: int) -> None:
        for rung, rows in reversed(self._rungs.items()):
            self._take_spread(points, first_row, rows, self._space.key(2 * self._radius(rung)))
            if len(rows) > self._k:
                self.floor = max(self.floor, self._radius(rung))
                self._rungs = {higher: pivots for higher, pivots in self._rungs.items() if higher > rung}
                return

    def _take_spread(self, points: Floats, first_row: int, rows: list[int], limit: float) -> None:
        """Append to `rows`, in order, each point beyond `limit` of them all, until there are k + 1."""
        indices, squared = np.arange(len(points)), self._space.squared
        if rows:
            pivots = np.array([self.points[row] for row in rows])
            indices = indices[assign(points, pivots, by_column(pivots), squared, limit, np.zeros_like(indices)) > limit]
        while len(indices) and len(rows) <= self._k:
            rows.append(first_row + int(indices[0]))
            self.points[rows[-1]] = points[indices[0]].copy()
            indices = indices[nearest(points[indices], points[indices[:1]], squared)[1] > limit]


def solve_stream(
    suppliers: Pass, clients: Pass, quotas: Quotas, space: Space, eps: float, effort: float, rng: np.random.Generator
) -> tuple[Solution, Solution, list[Held], int]:
    """The fair solution, the unconstrained one, the suppliers that their centers index, and the most rows held."""
    guesses = Guesses(space, quotas.k, eps)
    for chunk in track(clients(), "Choosing pivots"):
        guesses.add(chunk.points, chunk.first_row)
    pivots = np.array(list(guesses.points.values()))
    held = _keep_suppliers(suppliers, pivots, quotas, space)
    witnesses = dict(guesses.points)

    def sketches() -> list[Problem]:
        """The problem as far as the held points show it, with the quotas and without."""
        points, types = np.array([each.point for each in held]), np.array([each.type for each in held])
        problem = Problem(np.array(list(witnesses.values())), points, types, quotas, space, Passes(space.squared))
        return [problem, problem.unconstrained()][: 1 + quotas.binding]

    candidates = [_guaranteed(problem, guesses) for problem in sketches()]
    best = [Solution(each[0].centers, np.inf, 0) for each in candidates]
    if suppliers is clients:
        witnesses |= {each.row: each.point for each in held}
    for left in track(range(round(_REFINING_PASSES * effort), -1, -1), "Measuring and refining"):
        measured = [(task, solution) for task, solutions in enumerate(candidates) for solution in solutions]
        points = np.array([each.point for each in held])
        radii, worst = _measure(clients, [points[solution.centers] for _, solution in measured], space)
        for (task, solution), radius in zip(measured, radii, strict=True):
            best[task] = best[task].with_best_of(replace(solution, radius=radius))
        witnesses |= {each.row: each.point for each in worst}
        known = {each.row for each in held}
        held += [each for each in worst if each.type is not None and each.row not in known]
        if not left or all(solution.optimal for solution in best):
            break
        candidates = [[_polished(problem, start, rng)] for problem, start in zip(sketches(), best, strict=True)]
    is_fair = quotas.met_by(np.array([held[center].type for center in best[-1].centers]))
    count = len(witnesses) + (0 if suppliers is clients else len(held))
    return *reconciled(best[0], best[-1], is_fair), held, max(count, guesses.most_held)


def _keep_suppliers(suppliers: Pass, pivots: Floats, quotas: Quotas, space: Space) -> list[Held]:
    """Each pivot's nearest supplier of each type, and as many of each type as a fair set could need."""
    keys = np.full((len(pivots), len(quotas.sizes)), np.inf)
    rows, wanted = np.full(keys.shape, -1), quotas.high[quotas.groups_of].min(axis=1)
    near: dict[int, Held] = {}
    spare: dict[int, Held] = {}
    for chunk in track(suppliers(), "Finding suppliers"):
        assert chunk.types is not None
        indices = np.full(keys.shape, -1)
        nearest_of_types(chunk.points, chunk.types, pivots, space.squared, keys, indices)
        rows = np.where(indices < 0, rows, indices + chunk.first_row)
        near = {
            row: near[row] if row in near else Held.of(chunk, row - chunk.first_row)
            for row in np.unique(rows[rows >= 0]).tolist()
        }
        for kind in np.flatnonzero(wanted):
            for index in np.flatnonzero(chunk.types == kind)[: wanted[kind]]:
                spare[chunk.first_row + int(index)] = Held.of(chunk, index)
                wanted[kind] -= 1
    return [each for _, each in sorted((near | spare).items())]


def _guaranteed(sketch: Problem, guesses: Guesses) -> list[Solution]:
    """Solutions, one of which is within 3 + eps of the greatest of their bounds. Their radii are not yet measured.

    That is the guess just above the greatest that dies or fails. If the top guess fails, or the clients were too few
    for any guess, it is the offline answer for the pivots. Its bound holds because their nearest suppliers are held.
    """
    solutions = [approximate(sketch, spread_pivots(sketch, 0))]
    distances, suppliers = sketch.nearest_suppliers(sketch.clients)
    floor, passed = guesses.floor, None
    # Guesses have different pivots, so the test is not monotone and cannot be bisected.
    for radius, rows in guesses.live():
        indices = np.searchsorted(list(guesses.points), rows)
        if not (matching := match(distances[indices] <= radius, sketch.quotas, passed[1] if passed else None)):
            floor = radius
            break
        passed = suppliers[indices], matching
    if passed:
        solutions.append(Solution(*fill(sketch, *passed), floor))
    return [replace(solution, lower_bound=max(solution.lower_bound, floor)) for solution in solutions]


def _measure(clients: Pass, center_sets: list[Floats], space: Space) -> tuple[list[float], list[Held]]:
    """The true radius of each set, and the farthest client of every center."""
    keys = [np.zeros(len(centers)) for centers in center_sets]
    worst: dict[tuple[int, int], Held] = {}
    for chunk in clients():
        for which, centers in enumerate(center_sets):
            owners, nearest_keys = nearest(chunk.points, centers, space.squared)
            farther = np.flatnonzero(nearest_keys > keys[which][owners])
            for index in farther[worst_of_each(owners[farther], nearest_keys[farther])]:
                keys[which][owners[index]], worst[which, owners[index]] = nearest_keys[index], Held.of(chunk, index)
    by_row = {each.row: each for each in worst.values()}
    return [float(space.distance(each.max())) for each in keys], [by_row[row] for row in sorted(by_row)]


def _polished(sketch: Problem, start: Solution, rng: np.random.Generator) -> Solution:
    # The sketch holds each center's farthest client, so `start` has its true radius there too.
    return polish(sketch, start, np.arange(len(sketch.clients)), rng.random(len(sketch.suppliers)), 0.1, rng)
