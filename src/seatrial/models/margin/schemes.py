"""How the weights move: three update rules, and plain descent's flow, integrated in the logarithm of time.

Each rule yields, for ever, the weights, their least margin and the step they take next.
"""

import math
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
from scipy.integrate import solve_ivp

from seatrial.models.margin.geometry import Floats, Rows, lengths
from seatrial.models.margin.losses import Loss

Iterates = Iterator[tuple[Floats, float, Floats]]
_FEWEST_CELLS = 100_000
HORIZON = 1e100
# Within the span of rows that overlap, the weights settle and their gradient becomes rounding error, which the clock
# would magnify without end. So the clock of those coordinates stops once it has covered this many of their slowest
# time constants.
_SETTLED = 1e9
Curve = Callable[[float], Floats]
"""A vector as a function of the log of the step."""


def plain(rows: Floats, weights: Floats, rate: float, loss: Loss) -> Iterates:
    """Gradient descent on the mean loss."""
    nearby = Nearby(rows)
    while True:
        near, margins = nearby.at(weights)
        step = (loss.pull(margins) @ near) * (rate / len(rows))
        yield weights, margins.min(), step
        weights = weights + step


def normalised(rows: Floats, weights: Floats, rate: float, *, momentum: bool) -> Iterates:
    """Descent on the log of the exponential loss, alone or with the momentum of Ji, Srebro and Telgarsky (2021)."""
    nearby, carried = Nearby(rows), np.zeros_like(weights)
    for done in count():
        near, margins = nearby.at(weights)
        least = margins.min()
        pulls = np.exp(np.maximum(least - margins, -600))
        step = (pulls @ near) * (rate / pulls.sum())
        if momentum:
            carried = done / (done + 1) * (carried + step)
            step += carried
        yield weights, least, step
        weights = weights + step


class Nearby:
    """The rows near the boundary: once the weights have grown, the others pull by less than rounding."""

    def __init__(self, rows: Floats):
        self._all = self._near = rows
        self._radius = float(lengths(rows).max())
        self._reach = math.log(len(rows)) + 28
        """Rows this far beyond the nearest add up to less than 1e-12 of its pull."""
        self._anchor, self._cut = np.zeros(rows.shape[1]), 0.0

    def at(self, weights: Floats) -> tuple[Floats, Floats]:
        """Those rows and their margins. All rows are read again only when one that was left out might matter."""
        margins = self._near @ weights
        if self._all.size < _FEWEST_CELLS or self._still_serves(weights, margins):
            return self._near, margins
        margins = self._all @ weights
        # Rows to spare cost little, and let the weights turn further before the next look.
        spare = len(margins) // 25
        self._cut = max(2 * (max(margins.min(), 0) + self._reach), np.partition(margins, spare)[spare])
        self._anchor = weights.copy()
        near = margins < self._cut
        if not 0 < 2 * near.sum() < len(near):
            self._near = self._all
            return self._all, margins
        self._near = self._all[near]
        return self._near, margins[near]

    def _still_serves(self, weights: Floats, margins: Floats) -> bool:
        size = self._anchor @ self._anchor
        if not size / 2 <= weights @ weights <= 2 * size:
            return False  # Larger weights may need fewer rows.
        if self._near is self._all:
            return True
        # A row that was left out had a margin of at least `cut` at the anchor.
        along = weights @ self._anchor / size
        least = along * self._cut - self._radius * np.linalg.norm(weights - along * self._anchor)
        return bool(least >= max(margins.min(), 0) + self._reach)


def flow(
    rows: Floats, separable: Rows, tangled: Floats, start: Floats, step: int, rate: float, loss: Loss
) -> tuple[float, Curve, Curve]:
    """Solve dw/ds = rate * mean_i exp(s) pull(z_i . w) z_i, for s = ln t, from the weights `start` at `step`.

    Returns the last s that is covered, the weights, and their change in one step.
    """
    radius, settling = float(lengths(rows).max()), tangled.shape[1]
    basis = _basis(rows[separable] if settling else rows, tangled)
    points = rows @ (basis / radius)
    overlaps = np.ones(len(rows), dtype=bool)
    overlaps[separable] = False
    points[overlaps, settling:] = 0
    log_rate, nearby = math.log(rate / len(rows)) + 2 * math.log(radius), Nearby(points)
    stop = math.inf
    if settling:
        flattest = np.linalg.svd(points[overlaps, :settling], compute_uv=False)[-1]
        stop = math.log(_SETTLED) - log_rate - 2 * math.log(max(flattest, 1e-12))

    def pulls(time: float, state: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        near, margins = nearby.at(state)
        clocks = np.ones(len(state))
        clocks[:settling] = math.exp(min(0.0, stop - time))
        exponents = np.clip(time + log_rate + loss.log_pull(margins), -300, 300)
        return near, margins, np.exp(exponents), clocks

    def change(time: float, state: Floats) -> Floats:
        near, _, pull, clocks = pulls(time, state)
        return clocks * (pull @ near)

    def jacobian(time: float, state: Floats) -> Floats:
        near, margins, pull, clocks = pulls(time, state)
        bent = near * np.sqrt(pull * loss.bend(margins))[:, None]
        return -clocks[:, None] * (bent.T @ bent)

    first = radius * (start @ basis)
    # With nothing to separate there is no motion after the clock stops.
    end = math.log(HORIZON) if len(separable) else min(max(stop, math.log(step) + 1), math.log(HORIZON))
    span = math.log(step), end
    solved = solve_ivp(change, span, first, "BDF", dense_output=True, jac=jacobian, rtol=1e-7, atol=1e-7, max_step=8)
    untouched = start - basis @ first / radius
    return (
        float(solved.t[-1]),
        lambda time: untouched + basis @ solved.sol(time) / radius,
        lambda time: basis @ change(time, solved.sol(time)) / (radius * math.exp(time)),
    )


def _basis(separable_rows: Floats, tangled: Floats) -> Floats:
    """Orthonormal columns that start with `tangled` and span every row, and no more of them than is needed."""
    width = len(tangled)
    if not len(separable_rows):
        return tangled
    if len(separable_rows) + tangled.shape[1] < width:
        return np.linalg.qr(np.column_stack([tangled, separable_rows.T]))[0]
    return np.linalg.qr(tangled, mode="complete")[0]
