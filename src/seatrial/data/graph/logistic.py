"""For a two-valued column: logistic regression on its neighbours, and leave-one-out from that one fit."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from seatrial.data.graph.sample import Flags, Floats

# On columns of variance 1. It keeps the slopes finite when a neighbour separates the two values.
_RIDGE = 0.1
_MOST_STEPS = 50
_CLOSE_ENOUGH = 1e-4


@dataclass(frozen=True, slots=True)
class LogisticFit:
    coefficients: Floats
    covariance: Floats
    deviance: float
    optimism: float
    """The leave-one-out deviance, less the deviance."""


def fit_logistic(design: Floats, outcome: Flags, start: Floats) -> LogisticFit:
    """Newton's method on a (1 + k, n) design whose first row is ones."""
    signs, ridge = np.where(outcome, 1.0, -1.0), np.full(len(design), _RIDGE)
    ridge[0] = 1e-8

    def penalised(coefficients: Floats) -> tuple[float, Floats]:
        margins = signs * (coefficients @ design)
        return _deviance(margins) + float(ridge @ coefficients**2), margins

    coefficients = start
    loss, margins = penalised(coefficients)
    for _ in range(_MOST_STEPS):
        missed = expit(-margins)
        weights = missed * (1 - missed)
        covariance = np.linalg.inv((design * weights) @ design.T + np.diag(ridge))
        gradient = design @ (signs * missed) - ridge * coefficients
        step = covariance @ gradient
        if step @ gradient < _CLOSE_ENOUGH:
            break
        while (trial := penalised(coefficients + step))[0] > loss + _CLOSE_ENOUGH:
            step /= 2
        coefficients, (loss, margins) = coefficients + step, trial
    # One Newton step away from each row gives the logit that a fit without the row would have.
    reach = np.einsum("ij,ij->j", covariance @ design, design)
    left_out = margins - reach * missed / np.maximum(1 - weights * reach, 1e-12)
    deviance = _deviance(margins)
    return LogisticFit(coefficients, covariance, deviance, _deviance(left_out) - deviance)


def _deviance(margins: Floats) -> float:
    return 2 * float((np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)).sum())


def weigh_neighbours(target: Floats, neighbours: Floats) -> tuple[Floats, Floats]:
    """Each neighbour's slope, on its column of length 1, and the evidence for it. `neighbours` is (k, n)."""
    count, outcome = len(target), target > 0
    design = np.vstack([np.ones(count), neighbours * np.sqrt(count)])
    start = np.zeros(len(design))
    start[0] = np.log(outcome.sum() / (~outcome).sum())
    whole = fit_logistic(design, outcome, start)
    evidence = np.empty(len(neighbours))
    for index in range(1, len(design)):
        rest = np.arange(len(design)) != index
        guess = (
            whole.coefficients - whole.covariance[index] * whole.coefficients[index] / whole.covariance[index, index]
        )
        without = fit_logistic(design[rest], outcome, guess[rest])
        cost = max(1.0, (whole.optimism - without.optimism) / 2)
        evidence[index - 1] = max(0.0, without.deviance - whole.deviance) / cost
    return whole.coefficients[1:] * np.sqrt(count), evidence
