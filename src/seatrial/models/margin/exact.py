"""The shortest w with Zw >= 1, or rows that prove there is none and those that can still be separated.

This is the dual active-set method of Goldfarb and Idnani (1983) with an identity Hessian. Unlike a least-squares
solver on the dual, it tests the margins themselves, whose rounding is far smaller than that of the dual's gradient
when the gap is narrow, and it carries its factorisation from one working set to the next.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr_delete, solve_triangular

from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.models.margin.geometry import Floats, Rows, lengths

RESOLUTION = 1e-13
"""A margin below this share of the longest row is taken as none."""
# Projections add rounding of their own, so what is left after them is judged more coarsely.
_PROJECTED_RESOLUTION = 1e-9
_EPSILON = float(np.finfo(float).eps)


@dataclass(frozen=True, slots=True)
class Solution:
    weights: Floats | None
    """`None` if the rows cannot be separated."""
    support: Rows
    shares: Floats
    """Positive, and summing to 1. The support rows' mean under them is the hull's nearest point to the origin."""


class _ActiveSet:
    """The shortest weights that give the `members` a margin of 1, kept through a QR factorisation of those rows."""

    def __init__(self, rows: Floats, radius: float, resolution: float):
        self._rows, self._radius, self._resolution = rows, radius, resolution
        self._basis = np.zeros((rows.shape[1], min(rows.shape)), order="F")
        self._triangle = np.zeros((min(rows.shape),) * 2, order="F")
        self.members: list[int] = []
        self.multipliers, self.weights = np.zeros(0), np.zeros(rows.shape[1])

    def _factors(self) -> tuple[Floats, Floats]:
        size = len(self.members)
        return self._basis[:, :size], self._triangle[:size, :size]

    def add(self, row: int) -> Solution | None:
        """Raise one row's margin to 1, letting go of the members in the way. Returns the proof if nothing can."""
        point, multiplier = self._rows[row], 0.0
        while True:
            basis, triangle = self._factors()
            inside = point @ basis
            outside = point - basis @ inside
            again = outside @ basis  # One pass of Gram-Schmidt loses orthogonality; two do not.
            inside, outside = inside + again, outside - basis @ again
            blend = solve_triangular(triangle, inside, check_finite=False)
            height, noise = float(np.sqrt(outside @ outside)), self._resolution * (1 + np.abs(blend).sum())
            dependent = height <= noise * self._radius or len(inside) == len(point)
            giving = np.flatnonzero(blend > (noise if dependent else 0))
            if dependent and not len(giving):
                return _solution(None, np.array([*self.members, row]), np.append(-blend, 1), self._resolution)
            room = self.multipliers[giving] / blend[giving]
            needed = np.inf if dependent else max(0.0, 1 - point @ self.weights) / height**2
            step = min(needed, room.min(initial=np.inf))
            self.multipliers, multiplier = np.maximum(0, self.multipliers - step * blend), multiplier + step
            if not dependent:
                self.weights += step * outside
            if step == needed:
                size = len(inside)
                self._basis[:, size], self._triangle[: size + 1, size] = outside / height, np.append(inside, height)
                self.members.append(row)
                self.multipliers = np.append(self.multipliers, multiplier)
                return None
            self._drop(int(giving[room.argmin()]))

    def _drop(self, index: int) -> None:
        size = len(self.members) - 1
        if index < size:
            basis, triangle = qr_delete(*self._factors(), index, which="col", overwrite_qr=True, check_finite=False)
            self._basis[:, :size], self._triangle[:size, :size] = basis[:, :size], triangle[:size, :size]
        del self.members[index]
        self.multipliers = np.delete(self.multipliers, index)

    def polish(self) -> None:
        """Clear the rounding that the steps have gathered."""
        (basis, triangle), held = self._factors(), self._rows[self.members]
        self.weights = np.zeros_like(self.weights)
        for _ in range(2):
            self.weights += basis @ solve_triangular(triangle, 1 - held @ self.weights, trans="T", check_finite=False)
        self.multipliers = np.maximum(0, solve_triangular(triangle, self.weights @ basis, check_finite=False))

    def falls_short(self, margin: float) -> bool:
        return margin < 1 - 1e-13 - 8 * _EPSILON * self._radius * float(np.linalg.norm(self.weights))


def solve(rows: Floats, resolution: float = RESOLUTION, radius: float | None = None) -> Solution:
    """Work on the rows of least margin until they are all met, then look at every row again."""
    count, width = rows.shape
    active = _ActiveSet(rows, radius or float(lengths(rows).max()), resolution)
    margins, pool_size = rows @ rows[:: count // 5000 + 1].sum(axis=0), min(count, max(2 * width, 1000))
    for _ in range(500):
        pool = np.argpartition(margins, pool_size - 1)[:pool_size]
        pooled, pooled_margins = rows[pool], margins[pool] if active.members else np.zeros(pool_size)
        for _ in range(20 * min(count, width)):
            worst = int(pooled_margins.argmin())
            if not active.falls_short(pooled_margins[worst]):
                break
            if proof := active.add(int(pool[worst])):
                return proof
            pooled_margins = pooled @ active.weights
        active.polish()
        margins = rows @ active.weights
        if not active.falls_short(margins.min()):
            return _solution(active.weights, np.array(active.members), active.multipliers, _EPSILON)
    raise unresolved()


def unresolved() -> InputError:
    return InputError(
        "The margin is too small beside the largest values to be found in double precision.\n"
        "Standardise the columns, which is the default, or drop those that nearly repeat others."
    )


def _solution(weights: Floats | None, members: Rows, multipliers: Floats, least_share: float) -> Solution:
    order = np.argsort(-multipliers, kind="stable")
    order = order[multipliers[order] > least_share * multipliers.max()]
    return Solution(weights, members[order], multipliers[order] / multipliers[order].sum())


def certify(rows: Floats, solution: Solution) -> Estimate:
    """min z.u <= margin <= |Z'q| holds for any unit u and shares q. Each end is widened by its worst rounding."""
    assert solution.weights is not None
    norm, held = float(np.linalg.norm(solution.weights)), rows[solution.support]
    rounding = (rows.shape[1] + 4) * _EPSILON * float(lengths(rows).max())
    low = float((rows @ solution.weights).min()) / norm - rounding
    high = float(np.linalg.norm(solution.shares @ held)) + rounding
    return Estimate(min(max(1 / norm, low), high), max(low, 0.0), high, "certified")


def split(rows: Floats) -> tuple[Solution, Rows, Floats]:
    """Peel off conflicts until the rest can be separated.

    Returns the first conflict, the rows that one direction puts on the right side while it leaves all others on the
    boundary, and an orthonormal basis, a column each, of the span of those others.

    Weights that put no row on the wrong side are orthogonal to every row of a conflict. So the conflict's span is
    projected out, rows that vanish with it join it, and the question is asked again in fewer dimensions. This gives
    what one linear program over all rows would, at the cost of a few passes.
    """
    # Which rows can be separated does not depend on the columns' units, but rounding does.
    units = np.maximum(rows.max(axis=0), -rows.min(axis=0))
    units[units == 0] = 1
    left, rest = np.arange(len(rows)), rows / units
    radius, spans = float(lengths(rest).max()), []
    proof = conflict = solve(rest, RESOLUTION, radius)
    if proof.weights is not None:
        raise unresolved()
    while conflict.weights is None:
        _, sizes, axes = np.linalg.svd(rest[conflict.support], full_matrices=False)
        span = axes[: min(len(conflict.support) - 1, int((sizes > RESOLUTION * radius).sum()))]
        spans.append(span)
        rest -= (rest @ span.T) @ span
        remains = lengths(rest) > _PROJECTED_RESOLUTION * radius
        remains[conflict.support] = False
        left, rest = left[remains], rest[remains]
        if not len(left):
            break
        conflict = solve(rest, _PROJECTED_RESOLUTION, radius)
    return proof, left, np.linalg.qr((np.concatenate(spans) * units).T)[0]
