"""Refinement toward full LipSDP: BFGS over every neuron's multiplier at once. It only proposes; a sweep proves.

With E_k = exp(u_k) tr(G_k) / n_k and A_k = I - E_k^-1/2 G_k E_k^-1/2, the objective is

    (1 / p) log tr(G_L^p) - (mu / n) sum_k log det A_k,

which tends to the log of the squared bound as p rises and mu falls.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from itertools import accumulate, pairwise

import numpy as np
from scipy.linalg import blas, lapack

from seatrial.core.arrays import FloatArray
from seatrial.core.progress import report_progress
from seatrial.models.lipschitz.sweep import Chain, Chooser, Sweep

MOST_EVALUATIONS = 600
_FLOP_BUDGET = 4e11
_FLOPS_OF_OVERHEAD = 5e6
_FEWEST_WORTH_A_SWEEP = 4
# mu, p, the share of the remaining evaluations that the stage may use, and the progress at which it stops.
_STAGES = ((1e-2, 100.0, 0.6, 1e-3), (1e-3, 1e3, 0.7, 1e-4), (1e-4, 1e4, 1.0, 2e-5))
_FULL_UP_TO = 256
_PATIENCE, _MEMORY, _LONGEST_MOVE = 20, 20, 2.0


def affordable_evaluations(chain: Chain) -> int:
    """A budget in arithmetic rather than seconds, so that a result repeats on any machine."""
    widths = [len(weight) for weight in chain.weights]
    flops = 6 * widths[-1] ** 3 + sum(n**3 + 4 * n * m * (n + m) + _FLOPS_OF_OVERHEAD for n, m in pairwise(widths))
    evaluations = min(MOST_EVALUATIONS, int(_FLOP_BUDGET / flops))
    return evaluations if evaluations >= _FEWEST_WORTH_A_SWEEP else 0


class Objective(ABC):
    """Evaluates points, and remembers the one with the lowest bound."""

    def __init__(self, chain: Chain):
        self._slopes = [(each.middle**2, each.product) for each in chain.slopes]
        widths = [len(weight) for weight in chain.weights[:-1]]
        self.parts = [slice(*ends) for ends in pairwise([0, *accumulate(widths)])]
        self._mean_width = sum(widths) / len(widths)
        self.evaluations, self.lowest = 0, math.inf
        self.best: FloatArray | None = None

    def __call__(self, point: FloatArray, barrier: float, power: float) -> tuple[float, FloatArray] | None:
        """The value and the gradient, or `None` where some E_k - G_k is not positive definite."""
        self.evaluations += 1
        if (found := self._evaluate(point, barrier / self._mean_width, power)) is None:
            return None
        if found[0] < self.lowest:
            self.lowest, self.best = found[0], point
        return found[1:]

    @abstractmethod
    def _evaluate(self, point: FloatArray, barrier: float, power: float) -> tuple[float, float, FloatArray] | None:
        """The log of the squared bound, the value and the gradient."""


class BlasObjective(Objective):
    def __init__(self, chain: Chain):
        super().__init__(chain)
        self._transposes = [weight.T.astype(np.float64) for weight in chain.weights[1:]]
        self._first = blas.dgemm(1.0, chain.weights[0].T, chain.weights[0].T, trans_a=1)
        self._identities = {width: np.eye(width, order="F") for width in set(map(len, chain.weights[:-1]))}

    def _evaluate(self, point: FloatArray, barrier: float, power: float) -> tuple[float, float, FloatArray] | None:
        roots, gram = np.exp(point / 2), self._first
        log_scale, log_determinant, tape = 0.0, 0.0, []
        for part, transpose, (gain, product) in zip(self.parts, self._transposes, self._slopes, strict=True):
            root, mean = roots[part], gram.trace() / len(gram)
            if not mean > 0:
                return None
            unscale = (1 / (root[:, None] * root * mean)).T
            taken, identity = gram * unscale, self._identities[len(gram)]
            factor, failed = lapack.dpotrf(identity - taken, overwrite_a=1)
            if failed:
                return None
            log_scale += math.log(mean)
            log_determinant += 2 * np.log(factor.diagonal()).sum()
            upper = lapack.dpotri(factor, overwrite_c=1)[0]
            inverse = upper + upper.T - upper * identity
            scaled = transpose * root[:, None]
            solved = blas.dgemm(1.0, inverse, scaled)
            passed = gain * solved - product * scaled if product else gain * solved
            gram = blas.dgemm(1.0, scaled, passed, trans_a=1)
            tape.append((part, mean, unscale, taken, identity, inverse, scaled, solved, gain, product))

        values, vectors, _ = lapack.dsyevd(gram)
        if not 0 < values[-1] < math.inf:
            return None
        log_squared = log_scale + math.log(values[-1])
        shares = np.maximum(values / values[-1], 0)
        powers = shares ** (power - 1)
        total = blas.ddot(powers, shares)
        pull = blas.dgemm(1 / (total * values[-1]), vectors * powers, vectors, trans_b=1)

        gradient = np.empty(len(point))
        for part, mean, unscale, taken, identity, inverse, scaled, solved, gain, product in reversed(tape):
            pulled = blas.dgemm(gain, solved, pull)
            inner = blas.dgemm(1.0, pulled, solved, barrier, inverse, trans_b=1, overwrite_c=1)
            if product:
                pulled -= blas.dgemm(product, scaled, pull)
            slope = np.einsum("ij,ij->i", pulled, scaled) - np.einsum("ij,ij->j", inner, taken)
            gradient[part] = slope
            pull = inner * unscale + identity * (slope.sum() / (mean * len(slope)))
        return log_squared, log_squared + math.log(total) / power - barrier * log_determinant, gradient


def refined_multipliers(objective: Objective, start: Sweep, evaluations: int) -> tuple[Chooser | None, int]:
    """The best multipliers found on the way from those of `start`, and the evaluations that it took."""
    point = np.log(np.concatenate(start.relative))
    with np.errstate(all="ignore"):
        for barrier, power, share, progress in _STAGES:
            until = objective.evaluations + math.ceil(share * (evaluations - objective.evaluations))
            point = _descend(objective, point, barrier, power, until, progress, evaluations)
    best = objective.best
    if best is None:
        return None, objective.evaluations
    return lambda k, negated, _: np.exp(best[objective.parts[k]]) * -negated.diagonal().mean(), objective.evaluations


def _descend(
    objective: Objective, point: FloatArray, barrier: float, power: float, until: int, progress: float, total: int
) -> FloatArray:
    """Quasi-Newton descent with backtracking. SciPy's cannot be told that a trial point lies outside the domain."""
    if objective.evaluations >= until or (here := objective(point, barrier, power)) is None:
        return point
    value, gradient = here
    curvature = _FullCurvature() if len(point) <= _FULL_UP_TO else _RecentCurvature()
    recent = deque([value], maxlen=_PATIENCE + 1)
    while len(recent) <= _PATIENCE or recent[0] - value > progress:
        direction = curvature.direction(gradient)
        descent = blas.ddot(direction, gradient)
        if not descent < -1e-13:
            break
        step = min(1.0, _LONGEST_MOVE / np.abs(direction).max())
        while True:
            if objective.evaluations >= until or step < 1e-9:
                return point
            trial = point + step * direction
            if (there := objective(trial, barrier, power)) and there[0] <= value + 1e-4 * step * descent:
                break
            step *= 0.3
        curvature.learn(trial - point, there[1] - gradient)
        point, (value, gradient) = trial, there
        recent.append(value)
        report_progress("Refining", objective.evaluations, total)
    return point


class _FullCurvature:
    """BFGS. For few neurons, where it is both the cheaper one and the better."""

    def __init__(self) -> None:
        self._inverse: FloatArray | None = None

    def learn(self, move: FloatArray, change: FloatArray) -> None:
        if not (along := blas.ddot(move, change)) > 0:
            return
        if self._inverse is None:
            self._inverse = np.eye(len(move), order="F") * (along / blas.ddot(change, change))
        expected = blas.dsymv(1 / along, self._inverse, change)
        other = move * ((1 + blas.ddot(change, expected)) / (2 * along)) - expected
        self._inverse = blas.dsyr2(1.0, move, other, a=self._inverse, overwrite_a=1)

    def direction(self, gradient: FloatArray) -> FloatArray:
        return _first_direction(gradient) if self._inverse is None else blas.dsymv(-1.0, self._inverse, gradient)


class _RecentCurvature:
    """L-BFGS."""

    def __init__(self) -> None:
        self._pairs: deque[tuple[FloatArray, FloatArray, float]] = deque(maxlen=_MEMORY)

    def learn(self, move: FloatArray, change: FloatArray) -> None:
        if (along := blas.ddot(move, change)) > 0:
            self._pairs.append((move, change, along))

    def direction(self, gradient: FloatArray) -> FloatArray:
        if not self._pairs:
            return _first_direction(gradient)
        direction, shares = -gradient, []
        for move, change, along in reversed(self._pairs):
            shares.append(blas.ddot(move, direction) / along)
            direction = blas.daxpy(change, direction, a=-shares[-1])
        _, change, along = self._pairs[-1]
        direction *= along / blas.ddot(change, change)
        for (move, change, along), share in zip(self._pairs, reversed(shares), strict=True):
            direction = blas.daxpy(move, direction, a=share - blas.ddot(change, direction) / along)
        return direction


def _first_direction(gradient: FloatArray) -> FloatArray:
    return gradient * (-0.1 / (np.abs(gradient).max() or 1.0))
