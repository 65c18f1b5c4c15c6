"""A column of categories regressed on its neighbours by softmax, and leave-one-out from that one fit.

Each neighbour gives a row one nonzero regressor, a number or its category's indicator, so the cost of a Hessian does
not grow with the neighbours' categories.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.linalg import cho_factor, cho_solve

from seatrial.data.graph.regression import LOGISTIC_RIDGE
from seatrial.data.graph.sample import Floats, Indices

_MOST_STEPS = 100
_CLOSE_ENOUGH = 1e-2


class Design(NamedTuple):
    """For each row and term, (n, terms), which regressor is not zero, and its value. Term 0 is the intercept."""

    places: Indices
    values: Floats
    starts: Indices
    """Each term's first regressor, and then their number."""

    @classmethod
    def of(cls, terms: list[Floats | Indices]) -> "Design":
        """A term of integers holds categories."""
        terms = [np.ones(len(terms[0])), *terms]
        starts = np.cumsum([0, *(int(term.max()) + 1 if term.dtype.kind == "i" else 1 for term in terms)])
        places, values = np.tile(starts[:-1], (len(terms[0]), 1)), np.ones((len(terms[0]), len(terms)))
        for at, term in enumerate(terms):
            if term.dtype.kind == "i":
                places[:, at] += term.astype(np.intp)
            else:
                values[:, at] = term
        return cls(places, values, starts)

    def without(self, term: int) -> "Design":
        places, width = np.delete(self.places, term, axis=1), self.starts[term + 1] - self.starts[term]
        places[:, term:] -= width
        starts = np.concatenate([self.starts[:term], self.starts[term + 1 :] - width])
        return Design(places, np.delete(self.values, term, axis=1), starts)


@dataclass(frozen=True, slots=True)
class SoftmaxFit:
    coefficients: Floats
    """(regressors, categories - 1). Category 0 has logits of 0."""
    hessian: Floats
    deviance: float
    optimism: float
    """The leave-one-out deviance, less the deviance."""


def weigh_terms(design: Design, outcome: Indices, tested: list[int]) -> tuple[Floats, Floats]:
    """For each of the `tested` terms, the deviance that it saves, and the optimism that it adds."""
    counts = np.bincount(outcome)
    start = np.zeros((design.starts[-1], len(counts) - 1))
    start[0] = np.log(counts[1:] / counts[0])
    whole = fit_softmax(design, outcome, start)
    saved, added = np.empty((2, len(tested)))
    for at, term in enumerate(tested):
        rest = np.ones(start.shape, bool)
        rest[design.starts[term] : design.starts[term + 1]] = False
        rest, flat = rest.ravel(), whole.coefficients.ravel()
        hessian = whole.hessian[np.ix_(rest, rest)]
        guess = flat[rest] + cho_solve(cho_factor(hessian), whole.hessian[np.ix_(rest, ~rest)] @ flat[~rest])
        without = fit_softmax(design.without(term), outcome, guess.reshape(-1, start.shape[1]), hessian)
        saved[at], added[at] = without.deviance - whole.deviance, whole.optimism - without.optimism
    return saved, added


def fit_softmax(design: Design, outcome: Indices, start: Floats, hessian: Floats | None = None) -> SoftmaxFit:
    """Newton's method, which keeps a Hessian for as long as it makes good progress."""
    ridge = np.full(start.shape, LOGISTIC_RIDGE)
    ridge[0] = 1e-8

    def evaluate(coefficients: Floats) -> tuple[float, Floats, Floats]:
        deviance, gradient, probabilities = _evaluate(design.places, design.values, outcome, coefficients)
        return (
            deviance + float((ridge * coefficients**2).sum()),
            (gradient - ridge * coefficients).ravel(),
            probabilities,
        )

    def curvature() -> Floats:
        return _hessian(design.places, design.values, probabilities, len(start)) + np.diag(ridge.ravel())

    coefficients, promised = start, np.inf
    loss, gradient, probabilities = evaluate(coefficients)
    factor = cho_factor(curvature() if hessian is None else hessian)
    for _ in range(_MOST_STEPS):
        if (step := cho_solve(factor, gradient)) @ gradient > promised / 3:
            step = cho_solve(factor := cho_factor(curvature()), gradient)
        if (promised := step @ gradient) < _CLOSE_ENOUGH:
            break
        step = step.reshape(start.shape)
        while (trial := evaluate(coefficients + step))[0] > loss + _CLOSE_ENOUGH / 100:
            step /= 2
        coefficients, (loss, gradient, probabilities) = coefficients + step, trial
    hessian, deviance = curvature(), loss - float((ridge * coefficients**2).sum())
    covariance = np.ascontiguousarray(np.linalg.inv(hessian))
    return SoftmaxFit(coefficients, hessian, deviance, _optimism(*design[:2], outcome, probabilities, covariance))


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _evaluate(places: Indices, values: Floats, outcome: Indices, coefficients: Floats) -> tuple[float, Floats, Floats]:
    """The deviance, the log-likelihood's gradient, and each row's probabilities of the categories from 1."""
    width, deviance = coefficients.shape[1], 0.0
    gradient, probabilities = np.zeros_like(coefficients), np.zeros((len(outcome), width))
    for row in range(len(outcome)):
        logits, seen = probabilities[row], outcome[row] - 1
        for term in range(places.shape[1]):
            place, value = places[row, term], values[row, term]
            for level in range(width):
                logits[level] += value * coefficients[place, level]
        top = max(0.0, logits.max())
        own, total = logits[seen] if seen >= 0 else 0.0, np.exp(-top)
        for level in range(width):
            logits[level] = np.exp(logits[level] - top)
            total += logits[level]
        for level in range(width):
            logits[level] /= total
        deviance += 2 * (top + np.log(total) - own)
        for term in range(places.shape[1]):
            place, value = places[row, term], values[row, term]
            for level in range(width):
                gradient[place, level] += value * ((level == seen) - logits[level])
    return deviance, gradient, probabilities


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _hessian(places: Indices, values: Floats, probabilities: Floats, size: int) -> Floats:
    width = probabilities.shape[1]
    cells, weights = np.zeros((size, size, width * width)), np.empty(width * width)
    for row in range(len(places)):
        for first in range(width):
            for second in range(width):
                weights[first * width + second] = probabilities[row, first] * (
                    (first == second) - probabilities[row, second]
                )
        for term in range(places.shape[1]):
            for other in range(term + 1):
                place, other_place, product = (
                    places[row, term],
                    places[row, other],
                    values[row, term] * values[row, other],
                )
                for at in range(width * width):
                    cells[place, other_place, at] += product * weights[at]
    hessian = np.empty((size * width, size * width))
    for line in range(size * width):
        for column in range(size * width):
            later, earlier = max(line, column) // width, min(line, column) // width
            hessian[line, column] = cells[later, earlier, line % width * width + column % width]
    return hessian


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _optimism(places: Indices, values: Floats, outcome: Indices, probabilities: Floats, covariance: Floats) -> float:
    """One Newton step away from a row moves its logits by -(I - R W)^-1 R (y - p), where R is their covariance."""
    width, optimism = probabilities.shape[1], 0.0
    size = len(covariance) // width
    cells = covariance.reshape(size, width, size, width).transpose(0, 2, 1, 3).copy().reshape(size, size, -1)
    half, reach, system = np.empty(width * width), np.empty(width), np.empty((width, width + 1))
    for row in range(len(places)):
        half[:], chance, seen = 0.0, probabilities[row], outcome[row] - 1
        for term in range(places.shape[1]):
            for other in range(term + 1):
                place, other_place = places[row, term], places[row, other]
                product = values[row, term] * values[row, other] * (0.5 if term == other else 1.0)
                for at in range(width * width):
                    half[at] += product * cells[place, other_place, at]
        for line in range(width):
            mean = 0.0
            for level in range(width):
                reach[level] = half[line * width + level] + half[level * width + line]
                mean += reach[level] * chance[level]
            for level in range(width):
                system[line, level] = (line == level) - (reach[level] - mean) * chance[level]
            system[line, width] = mean - (reach[seen] if seen >= 0 else 0.0)
        # The eigenvalues of R W lie below 1, and elimination here needs no pivoting.
        for pivot in range(width):
            for line in range(width):
                ratio = (line != pivot) * system[line, pivot] / system[pivot, pivot]
                for level in range(pivot + 1, width + 1):
                    system[line, level] -= ratio * system[pivot, level]
        total, own = 1.0, 0.0
        for level in range(width):
            shift = system[level, width] / system[level, level]
            total += chance[level] * np.expm1(min(shift, 50.0))
            own += shift * (level == seen)
        optimism += 2 * (np.log(max(total, 1e-20)) - own)
    return optimism
