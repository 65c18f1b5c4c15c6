"""For rows that cannot all be separated: which of them can, and along which directions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seatrial.models.margin.exact import RESOLUTION, Solution, solve, unresolved
from seatrial.models.margin.geometry import Floats, lengths

# Projections add rounding of their own, so what is left after them is judged more coarsely.
_PROJECTED_RESOLUTION = 1e-9


@dataclass(frozen=True, slots=True)
class Split:
    proof: Solution
    separable: NDArray[np.bool_]
    """The rows that one direction puts on the right side while it leaves all others on the boundary."""
    tangled: Floats
    """An orthonormal basis, a column each, of the span of all other rows."""


def split(rows: Floats) -> Split:
    """Peel off conflicts until the rest can be separated.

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
    separable = np.zeros(len(rows), dtype=bool)
    separable[left] = True
    return Split(proof, separable, np.linalg.qr((np.concatenate(spans) * units).T)[0])
