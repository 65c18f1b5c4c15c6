"""Gradient descent beyond any budget: its flow, integrated in the logarithm of time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.integrate import solve_ivp

from seatrial.models.margin.geometry import Floats, Rows, lengths
from seatrial.models.margin.losses import Loss
from seatrial.models.margin.schemes import Nearby

HORIZON = 1e100
# Within the span of rows that overlap, the weights settle and their gradient becomes rounding error, which the clock
# would magnify without end. So the clock of those coordinates stops once it has covered this many of their slowest
# time constants.
_SETTLED = 1e9


@dataclass(frozen=True, slots=True)
class Flow:
    end: float
    """The log of the last step that it covers."""
    at: Callable[[float], Floats]
    """The weights at the log of a step."""
    velocity: Callable[[float], Floats]
    """Their change in one step."""


def flow(rows: Floats, separable: Rows, tangled: Floats, start: Floats, step: int, rate: float, loss: Loss) -> Flow:
    """Solve dw/ds = rate * mean_i exp(s) pull(z_i . w) z_i, for s = ln t, from the weights `start` at `step`."""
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
    span = (
        math.log(step),
        math.log(HORIZON) if len(separable) else min(max(stop, math.log(step) + 1), math.log(HORIZON)),
    )
    solved = solve_ivp(change, span, first, "BDF", dense_output=True, jac=jacobian, rtol=1e-7, atol=1e-7, max_step=8)
    untouched = start - basis @ first / radius
    return Flow(
        end=float(solved.t[-1]),
        at=lambda time: untouched + basis @ solved.sol(time) / radius,
        velocity=lambda time: basis @ change(time, solved.sol(time)) / (radius * math.exp(time)),
    )


def _basis(separable_rows: Floats, tangled: Floats) -> Floats:
    """Orthonormal columns that start with `tangled` and span every row, and no more of them than is needed."""
    width = len(tangled)
    if not len(separable_rows):
        return tangled
    if len(separable_rows) + tangled.shape[1] < width:
        return np.linalg.qr(np.column_stack([tangled, separable_rows.T]))[0]
    return np.linalg.qr(tangled, mode="complete")[0]
