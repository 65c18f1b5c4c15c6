"""One instance, and an answer to it."""

from dataclasses import dataclass, replace

import numpy as np

from seatrial.data.fair_centers.passes import Passes
from seatrial.data.fair_centers.quotas import Quotas
from seatrial.data.fair_centers.scans import Floats, Rows
from seatrial.data.fair_centers.space import Space

TIE = 1e-9
"""Radii nearer than this, relatively, count as equal."""


@dataclass(frozen=True, slots=True)
class Problem:
    clients: Floats
    """Embedded in `space`. The very array `suppliers`, if one table is both."""
    suppliers: Floats
    types: Rows
    quotas: Quotas
    space: Space
    passes: Passes

    def unconstrained(self) -> "Problem":
        return replace(self, types=np.zeros(len(self.types), dtype=np.int64), quotas=self.quotas.lifted())

    def nearest_suppliers(self, points: Floats) -> tuple[Floats, Rows]:
        """(points, types): the distance to the nearest supplier of each type, and its row."""
        keys, rows = self.passes.nearest_of_types(self.suppliers, self.types, len(self.quotas.sizes), points)
        return self.space.distance(keys), rows


@dataclass(frozen=True, slots=True)
class Solution:
    centers: Rows
    radius: float
    lower_bound: float

    @property
    def optimal(self) -> bool:
        return self.radius <= self.lower_bound * (1 + 4 * TIE)

    def with_best_of(self, other: "Solution") -> "Solution":
        best = other if other.radius < self.radius else self
        return Solution(best.centers, best.radius, max(self.lower_bound, other.lower_bound))


def reconciled(fair: Solution, free: Solution, free_is_fair: bool) -> tuple[Solution, Solution]:
    """Let the fair and the unconstrained solution gain from each other."""
    radius = min(fair.radius, free.radius)
    if free_is_fair:
        fair = fair.with_best_of(free)
    # Only rounding may put a bound above a radius. Cutting off more would pass a false proof as "the best possible".
    for bound, reached in ((fair.lower_bound, fair.radius), (free.lower_bound, radius)):
        assert bound <= reached * (1 + 1e-6) + 1e-150, "no bound is above a radius that was reached"
    return (
        replace(fair, lower_bound=min(max(fair.lower_bound, free.lower_bound), fair.radius)),
        replace(free, radius=radius, lower_bound=min(free.lower_bound, radius)),
    )


def worst_of_each(owners: Rows, badness: Floats) -> Rows:
    """The index of the greatest `badness` of each owner, the first of equals."""
    order = np.lexsort((-badness, owners))
    return order[np.diff(owners[order], prepend=-1) != 0]


def greatest(values: Floats, count: int) -> Rows:
    """The indices of the `count` greatest values, in their own order."""
    return np.arange(len(values)) if len(values) <= count else np.sort(np.argpartition(values, -count)[-count:])
