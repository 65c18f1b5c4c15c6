"""Refinement of a graph's multipliers by L-BFGS, all at once. It only proposes; a sweep proves.

Each gate's E is exp(u) times the mean size of what reaches it, and with G = E^-1/2 Gamma E^-1/2 the objective is

    (1 / p) log mean_w tr(S_out^p) - mu sum_gates mean_w log det(I - G) / channels.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from seatrial.core.progress import report_progress
from seatrial.models.lipschitz.graph.frequencies import Transfer, adjoint, diagonals, in_blocks
from seatrial.models.lipschitz.graph.plan import Gate, Plan
from seatrial.models.lipschitz.network.steps import Array

# mu, p, the share of the remaining evaluations that the stage may use, and the progress at which it stops.
_STAGES = (
    (1.0, 10.0, 0.2, 1e-2),
    (1e-1, 30.0, 0.3, 3e-3),
    (1e-2, 100.0, 0.5, 1e-3),
    (1e-3, 1e3, 0.7, 2e-4),
    (1e-4, 1e4, 1.0, 1e-4),
)
_PATIENCE, _MEMORY, _LONGEST_MOVE = 10, 20, 1.5
_INVERTED_WHOLE = 16


@dataclass(frozen=True, slots=True, eq=False)
class Evaluation:
    value: float
    gradient: Array
    curvature: Array
    """A guess at the Hessian's diagonal: the sum of the two opposed terms of the gradient."""


class Objective:
    """Evaluates points, and remembers the one with the lowest bound. At the point 0, E is that of `start`."""

    def __init__(self, plan: Plan, start: list[Array], variances: list[Array], precision: Any, *, remember: bool):
        self._transfers = [Transfer(plan, work, precision, remember=remember) for work in plan.rounds]
        self._channels, self._real = [shape[0] for shape in plan.graph.shapes], precision
        self._start = start
        self._meters = [1 / each / (seen / each).sum() for each, seen in zip(start, variances, strict=True)]
        self._parts = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, start))])]
        self.size = self._parts[-1].stop
        self._first = self._transfers[0].forward(None)
        self.evaluations, self.lowest = 0, math.inf
        self.best: Array | None = None

    def multipliers(self, point: Array, index: int, variances: Array) -> Array:
        return np.exp(point[self._parts[index]]) * self._start[index] * (self._meters[index] @ variances)

    def __call__(self, point: Array, barrier: float, power: float) -> Evaluation | None:
        """`None` where some E - Gamma is not positive definite."""
        self.evaluations += 1
        state, log_scale, penalty, tape = self._first.copy(), 0.0, 0.0, []
        for number, transfer in enumerate(self._transfers):
            state = transfer.forward(state) if number else state
            if gate := transfer.work.gate:
                shares = transfer.coarse.shares
                variances = shares @ diagonals(state)[:, : len(gate.low)].real
                multipliers = self.multipliers(point, len(tape), variances)
                # All that follows is of degree 1 in the state, which is kept near 1 for single precision.
                unit = float((multipliers * np.maximum(gate.high, -gate.low) ** 2).max())
                if not (0 < unit < math.inf and multipliers.min() > 0):
                    return None
                try:
                    columns, log_determinants = self._pass(state, gate, multipliers, unit)
                except np.linalg.LinAlgError:
                    return None
                log_scale += math.log(unit)
                penalty -= shares @ log_determinants / len(variances)
                tape.append((columns, multipliers, unit, variances))
        if not np.isfinite(state).all():
            return None
        values, vectors = np.linalg.eigh(state)
        if not (top := float(values.max())) > 0:
            return None
        if log_scale + math.log(top) < self.lowest:
            self.lowest, self.best = log_scale + math.log(top), point
        powers = np.maximum(values / top, 0).astype(np.float64) ** (power - 1)
        total = self._transfers[-1].coarse.shares @ (powers * values / top).sum(axis=1)
        powers[powers < 1e-12] = 0
        pull = (vectors * (powers / (total * top)).astype(self._real)[:, None]) @ adjoint(vectors)
        value = log_scale + math.log(top) + math.log(total) / power + barrier * penalty
        gradient, curvature = self._backward(pull, tape, barrier)
        return Evaluation(value, gradient, curvature) if np.isfinite([value, gradient.sum()]).all() else None

    def _pass(self, state: Array, gate: Gate, multipliers: Array, unit: float) -> tuple[Array, Array]:
        """Take the gate in place. Gives [B; S_xz B] for B = (I - G)^-1, and log det(I - G), at each frequency."""
        count, width, _ = state.shape
        z, x = slice(len(multipliers)), slice(len(multipliers), None)
        shrink = (multipliers**-0.5).astype(self._real)
        passed = (gate.middle * np.sqrt(multipliers / unit)).astype(self._real)
        columns = np.empty((count, width, z.stop), state.dtype)

        def update(block: slice) -> Array:
            part = state[block]
            room = part[:, z, z] * np.outer(-shrink, shrink)
            diagonals(room)[:] += 1
            inverse, log_determinants = _inverse(room)
            columns[block, z] = inverse
            if width > z.stop:
                across = part[:, x, z] * shrink
                columns[block, x] = solved = across @ inverse
                part[:, x, x] += solved @ adjoint(across)
                part[:, x, x] *= 1 / unit
                part[:, x, z] = solved * (passed / math.sqrt(unit))
                part[:, z, x] = adjoint(part[:, x, z])
            np.multiply(inverse, np.outer(passed, passed), out=part[:, z, z])
            diagonals(part)[:, z] += (gate.reach**2 - gate.middle**2) * (multipliers / unit)
            return log_determinants

        return columns, np.concatenate(list(in_blocks(update, count, width)))

    def _backward(self, pull: Array, tape: list[Any], barrier: float) -> tuple[Array, Array]:
        gradient, curvature = np.empty(self.size), np.empty(self.size)
        for transfer in reversed(self._transfers):
            if gate := transfer.work.gate:
                columns, multipliers, unit, variances = tape.pop()
                z, shares, meter = slice(len(multipliers)), transfer.coarse.shares, self._meters[len(tape)]
                raises = gate.reach**2 * multipliers / unit * (shares @ diagonals(pull)[:, z].real)
                lowers = shares @ self._pull_back(pull, gate, columns, multipliers, unit, barrier / z.stop)
                part = self._parts[len(tape)]
                gradient[part], curvature[part] = raises - lowers, np.abs(raises) + np.abs(lowers)
                diagonals(pull)[:, z] += gradient[part].sum() * meter / (meter @ variances)
                if not tape:
                    break
            pull = transfer.backward(pull, self._channels)
        return gradient, curvature

    def _pull_back(
        self, pull: Array, gate: Gate, columns: Array, multipliers: Array, unit: float, barrier: float
    ) -> Array:
        """Through the gate in place. Gives how much a larger E lowers the objective, by frequency and channel."""
        count, width, _ = pull.shape
        z, x = slice(len(multipliers)), slice(len(multipliers), None)
        shrink = (multipliers**-0.5).astype(self._real)
        scale = np.concatenate([gate.middle * np.sqrt(multipliers), np.ones(width - z.stop)]) / math.sqrt(unit)
        scales = np.outer(scale, scale).astype(self._real)

        def update(block: slice) -> Array:
            part, solved = pull[block], columns[block]
            inner = barrier * solved[:, z]
            lowers = diagonals(inner).real - barrier
            if scale.any():
                part *= scales
                pulled = part @ solved
                squared = adjoint(solved) @ pulled
                lowers += (diagonals(squared) - 2 * diagonals(pulled[:, z]) + diagonals(part)[:, z]).real
                inner += squared
                part[:, x, z] = pulled[:, x] * shrink
                part[:, z, x] = adjoint(part[:, x, z])
            np.multiply(inner, np.outer(shrink, shrink), out=part[:, z, z])
            return lowers

        return np.concatenate(list(in_blocks(update, count, width)))


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """Of positive definite matrices, with their log determinants. By halves, since products are the fastest calls."""
    half = matrices.shape[1] // 2
    if matrices.shape[1] <= _INVERTED_WHOLE:
        return np.linalg.inv(matrices), 2 * np.log(diagonals(np.linalg.cholesky(matrices)).real).sum(
            axis=1, dtype=float
        )
    first, log_first = _inverse(matrices[:, :half, :half])
    solved = matrices[:, half:, :half] @ first
    second, log_second = _inverse(matrices[:, half:, half:] - solved @ matrices[:, :half, half:])
    inverse = np.empty(matrices.shape, matrices.dtype)
    inverse[:, half:, half:] = second
    inverse[:, half:, :half] = below = -(second @ solved)
    inverse[:, :half, half:] = above = adjoint(below)
    inverse[:, :half, :half] = first - above @ solved
    return inverse, log_first + log_second


def refine(objective: Objective, evaluations: int) -> None:
    """Descend from the point 0. The objective keeps the best point."""
    point = np.zeros(objective.size)
    with np.errstate(all="ignore"):
        for barrier, power, share, progress in _STAGES:
            until = objective.evaluations + math.ceil(share * (evaluations - objective.evaluations))
            point = _descend(objective, point, (barrier, power), until, progress, evaluations)


def _descend(
    objective: Objective, point: Array, softness: tuple[float, float], until: int, progress: float, total: int
) -> Array:
    if objective.evaluations >= until or (here := objective(point, *softness)) is None:
        return point
    pairs: deque[tuple[Array, Array]] = deque(maxlen=_MEMORY)
    recent = deque([here.value], maxlen=_PATIENCE + 1)
    while len(recent) <= _PATIENCE or recent[0] - here.value > progress:
        direction = _direction(here, pairs)
        if not (descent := direction @ here.gradient) < -1e-13:
            break
        step = min(1.0, _LONGEST_MOVE / np.abs(direction).max())
        while True:
            if objective.evaluations >= until or step < 1e-6:
                return point
            trial = point + step * direction
            if (there := objective(trial, *softness)) and there.value <= here.value + 1e-4 * step * descent:
                break
            step *= 0.3
        if (trial - point) @ (there.gradient - here.gradient) > 0:
            pairs.append((trial - point, there.gradient - here.gradient))
        point, here = trial, there
        recent.append(here.value)
        report_progress("Refining", objective.evaluations, total)
    return point


def _direction(here: Evaluation, pairs: deque[tuple[Array, Array]]) -> Array:
    """L-BFGS, starting from the guessed diagonal: channels differ in weight by many orders."""
    inverse = 1 / (here.curvature + 1e-4 * here.curvature.mean() + 1e-300)
    direction, shares = -here.gradient, []
    for move, change in reversed(pairs):
        shares.append(move @ direction / (move @ change))
        direction = direction - shares[-1] * change
    direction *= inverse * (pairs[-1][0] @ pairs[-1][1] / (pairs[-1][1] ** 2 @ inverse) if pairs else 0.3)
    for (move, change), share in zip(pairs, reversed(shares), strict=True):
        direction += move * (share - change @ direction / (move @ change))
    return direction
