"""Refinement of a graph's multipliers by L-BFGS, all at once. It only proposes; a sweep proves.

A gate's E is (1 + exp(t)) rho D, where D = diag(exp(u)) and rho is the Schatten p-norm of D^-1/2 Gamma D^-1/2 over all
frequencies. That is smooth and above the top eigenvalue, so every point is feasible. The objective is the logarithm of
the same norm of the last S, and p rises in stages.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from seatrial.core.progress import report_progress
from seatrial.models.lipschitz.graph.frequencies import Transfer, adjoint, diagonals, in_blocks
from seatrial.models.lipschitz.graph.plan import Gate, Plan
from seatrial.models.lipschitz.network.steps import Array

# log2(p - 1), the share of the remaining evaluations that the stage may use, and the progress at which it stops.
_STAGES = ((5, 0.5, 5e-3), (8, 0.7, 5e-4), (11, 1.0, 1e-4))
_PATIENCE, _MEMORY, _LONGEST_MOVE = 10, 20, 1.5
_INVERTED_WHOLE = 16
_LEAST_HEADROOM, _NEGLIGIBLE_LOG = 1e-4, -12.0


class SchattenNorm(NamedTuple):
    value: float
    frequencies: Array
    """Those that count in it."""
    gradient: Array
    """That of its logarithm, at those, over each one's share."""

    @classmethod
    def of(cls, matrices: Array, shares: Array, squarings: int) -> "SchattenNorm":
        """With p = 2^squarings + 1. A frequency is dropped as soon as it is seen to be far below the top one."""
        p, kept = 2**squarings + 1, np.arange(len(matrices))
        peak = float(diagonals(matrices).real.max()) or 1.0
        power, logs = matrices / peak, np.zeros(len(matrices))
        for done in range(squarings):
            sizes = np.sqrt(_traces(power, power)) + 1e-15
            logs += np.log(sizes)
            # The top eigenvalue of G^2m is at most |G^2m|, and at least (|G^2m| / |G^m|)^2.
            if done and np.isfinite(logs).all():
                counts = p * (logs - (logs + np.log(sizes)).max()) / 2**done > _NEGLIGIBLE_LOG
                kept, power, logs, sizes = kept[counts], power[counts], logs[counts], sizes[counts]
            power *= (1 / sizes).astype(power.real.dtype)[:, None, None]
            # Without this the products reach subnormal numbers, which are slow.
            power += np.array(1e-15 * (1 + 1j if power.dtype.kind == "c" else 1), power.dtype)
            power, logs = power @ power, 2 * logs
        traces = np.maximum(_traces(power, matrices[kept]) / peak, 1e-300)
        log_mean = logsumexp(logs + np.log(traces * shares[kept]))
        power *= (np.exp(logs - log_mean) / peak).astype(power.real.dtype)[:, None, None]
        return cls(peak * float(np.exp((log_mean - math.log(shares.min())) / p)), kept, power)


@dataclass(frozen=True, slots=True, eq=False)
class Evaluation:
    value: float
    gradient: Array
    curvature: Array
    """A guess at the Hessian's diagonal: the sum of the opposed terms of the gradient."""


class Objective:
    """Evaluates points, and remembers the one with the lowest bound."""

    def __init__(self, plan: Plan, start: list[tuple[Array, float]], precision: Any, *, remember: bool):
        """`start` holds each gate's D and exp(t)."""
        self._transfers = [Transfer(plan, work, precision, remember=remember) for work in plan.rounds]
        self._shares = [each.coarse.shares for each in self._transfers if each.work.gate]
        self._channels, self._real = [shape[0] for shape in plan.graph.shapes], precision
        self.start = np.log(np.concatenate([[*balance, headroom] for balance, headroom in start]))
        self._parts = [slice(*ends) for ends in pairwise([0, *accumulate(len(each) + 1 for each, _ in start)])]
        self._first = self._transfers[0].forward(None)
        self.evaluations, self.lowest = 0, math.inf
        self.best: tuple[Array, int] | None = None

    def with_headroom(self, point: Array, more: float) -> Array:
        """A low p gives headroom of its own, and leaves t where it has no gradient when p rises."""
        point, places = point.copy(), [part.stop - 1 for part in self._parts]
        point[places] = np.logaddexp(point[places], math.log(more))
        return point

    def multipliers(self, point: Array, squarings: int, index: int, gram: Array) -> tuple[Array, SchattenNorm, Array]:
        """E, rho with its gradient by Gamma, and how much each u lowers log rho."""
        part = point[self._parts[index]]
        balance = np.exp(part[:-1] - part[:-1].max())
        scales = np.outer(balance**-0.5, balance**-0.5).astype(gram.real.dtype)
        norm = SchattenNorm.of(gram * scales, self._shares[index], squarings)
        norm.gradient[:] *= scales
        parts = np.einsum("fij,fji->fi", norm.gradient, gram[norm.frequencies]).real
        size = (1 + _LEAST_HEADROOM + np.exp(part[-1])) * norm.value
        return size * balance, norm, self._shares[index][norm.frequencies] @ parts

    def __call__(self, point: Array, squarings: int) -> Evaluation | None:
        """`None` where the numbers leave the range or the precision of their type."""
        self.evaluations += 1
        tape: list[tuple[Any, Array, float, SchattenNorm, Array]] = []
        state, log_scale = self._first.copy(), 0.0
        for number, transfer in enumerate(self._transfers):
            state = transfer.forward(state) if number else state
            if gate := transfer.work.gate:
                z = slice(len(gate.low))
                multipliers, norm, weights = self.multipliers(point, squarings, len(tape), state[:, z, z])
                # All that follows is of degree 1 in the state, which is kept near 1 for single precision.
                unit = float((multipliers * np.maximum(gate.high, -gate.low) ** 2).max())
                if not (0 < unit < math.inf and multipliers.min() > 0):
                    return None
                try:
                    columns = self._pass(state, gate, multipliers, unit)
                except np.linalg.LinAlgError:
                    return None
                log_scale += math.log(unit)
                tape.append((columns, multipliers, unit, norm, weights))
        if not np.isfinite(state).all():
            return None
        last = SchattenNorm.of(state, self._transfers[-1].coarse.shares, squarings + 1)
        if not 0 < last.value < math.inf:
            return None
        if (value := log_scale + math.log(last.value)) < self.lowest:
            self.lowest, self.best = value, (point, squarings)
        pull = np.zeros_like(state)
        pull[last.frequencies] = last.gradient
        gradient, curvature = self._backward(point, pull, tape)
        return Evaluation(value, gradient, curvature) if np.isfinite(gradient).all() else None

    def _pass(self, state: Array, gate: Gate, multipliers: Array, unit: float) -> Array:
        """Take the gate in place. Gives [B; S_xz B] at each frequency, for B = (I - E^-1/2 Gamma E^-1/2)^-1."""
        count, width, _ = state.shape
        z, x = slice(len(multipliers)), slice(len(multipliers), None)
        shrink = (multipliers**-0.5).astype(self._real)
        passed = (gate.middle * np.sqrt(multipliers / unit)).astype(self._real)
        columns = np.zeros((count, width, z.stop), state.dtype)

        def update(block: slice) -> None:
            part = state[block]
            if width > z.stop or passed.any():
                room = part[:, z, z] * np.outer(-shrink, shrink)
                diagonals(room)[:] += 1
                columns[block, z] = _inverse(room)
            if width > z.stop:
                across = part[:, x, z] * shrink
                columns[block, x] = solved = across @ columns[block, z]
                part[:, x, x] += solved @ adjoint(across)
                part[:, x, x] *= 1 / unit
                part[:, x, z] = solved * (passed / math.sqrt(unit))
                part[:, z, x] = adjoint(part[:, x, z])
            np.multiply(columns[block, z], np.outer(passed, passed), out=part[:, z, z])
            diagonals(part)[:, z] += (gate.reach**2 - gate.middle**2) * (multipliers / unit)

        list(in_blocks(update, count, width))
        return columns

    def _backward(self, point: Array, pull: Array, tape: list[Any]) -> tuple[Array, Array]:
        gradient, curvature = np.empty(len(point)), np.empty(len(point))
        for transfer in reversed(self._transfers):
            if gate := transfer.work.gate:
                columns, multipliers, unit, norm, weights = tape.pop()
                z, shares, part = slice(len(multipliers)), transfer.coarse.shares, self._parts[len(tape)]
                raises = gate.reach**2 * multipliers / unit * (shares @ diagonals(pull)[:, z].real)
                lowers = shares @ self._pull_back(pull, gate, columns, multipliers, unit)
                by_size, both = float((raises - lowers).sum()), np.abs(raises) + np.abs(lowers)
                free = expit(point[part][-1] - math.log1p(_LEAST_HEADROOM))
                gradient[part] = np.append(raises - lowers - by_size * weights, by_size * free)
                curvature[part] = np.append(both + abs(by_size) * weights, (both.sum() * free + abs(by_size)) * free)
                if not tape:
                    break
                pull[norm.frequencies, z, z] += by_size * norm.gradient
            pull = transfer.backward(pull, self._channels)
        return gradient, curvature

    def _pull_back(self, pull: Array, gate: Gate, columns: Array, multipliers: Array, unit: float) -> Array:
        """Through the gate in place. Gives how much a larger E lowers the objective, by frequency and channel."""
        count, width, _ = pull.shape
        z, x = slice(len(multipliers)), slice(len(multipliers), None)
        shrink = (multipliers**-0.5).astype(self._real)
        scale = np.concatenate([gate.middle * np.sqrt(multipliers), np.ones(width - z.stop)]) / math.sqrt(unit)
        scales = np.outer(scale, scale).astype(self._real)

        def update(block: slice) -> Array:
            part, solved = pull[block], columns[block]
            part *= scales
            pulled = part @ solved
            squared = adjoint(solved) @ pulled
            lowers = (diagonals(squared) - 2 * diagonals(pulled[:, z]) + diagonals(part)[:, z]).real
            part[:, x, z] = pulled[:, x] * shrink
            part[:, z, x] = adjoint(part[:, x, z])
            np.multiply(squared, np.outer(shrink, shrink), out=part[:, z, z])
            return lowers

        return np.concatenate(list(in_blocks(update, count, width)))


def _traces(left: Array, right: Array) -> Array:
    """That of each product of two Hermitian matrices."""
    flat = (np.ascontiguousarray(each).view(each.real.dtype).reshape(len(each), -1) for each in (left, right))
    return np.einsum("fi,fi->f", *flat).astype(np.float64)


def _inverse(matrices: Array) -> Array:
    """Of positive definite matrices; others raise. By halves, since products are the fastest calls."""
    half = matrices.shape[1] // 2
    if matrices.shape[1] <= _INVERTED_WHOLE:
        np.linalg.cholesky(matrices)
        return np.linalg.inv(matrices)
    first = _inverse(matrices[:, :half, :half])
    solved = matrices[:, half:, :half] @ first
    inverse = np.empty(matrices.shape, matrices.dtype)
    inverse[:, half:, half:] = second = _inverse(matrices[:, half:, half:] - solved @ matrices[:, :half, half:])
    inverse[:, half:, :half] = below = -(second @ solved)
    inverse[:, :half, half:] = above = adjoint(below)
    inverse[:, :half, :half] = first - above @ solved
    return inverse


def refine(objective: Objective, evaluations: int) -> None:
    """Descend from the objective's start. It keeps the best point."""
    point = objective.start
    with np.errstate(all="ignore"):
        for squarings, share, progress in _STAGES:
            until = objective.evaluations + math.ceil(share * (evaluations - objective.evaluations))
            point = objective.with_headroom(point, 4 / 2**squarings)
            point = _descend(objective, point, squarings, until, progress, evaluations)


def _descend(objective: Objective, point: Array, squarings: int, until: int, progress: float, total: int) -> Array:
    if objective.evaluations >= until or (here := objective(point, squarings)) is None:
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
            if (there := objective(trial, squarings)) and there.value <= here.value + 1e-4 * step * descent:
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
