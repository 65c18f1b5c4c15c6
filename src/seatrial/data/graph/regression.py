"""A column's regression on its neighbours, and leave-one-out from that one fit. It is logistic for two values."""

import math
from dataclasses import dataclass

import numpy as np
from numba import njit
from scipy.special import expit

from seatrial.data.graph.sample import RIDGE, Flags, Floats, Indices

_ROWS_PER_BLOCK = 512
_LEAST_SLACK = 1e-12
# On columns of variance 1. It keeps the slopes finite when a neighbour separates the two values.
LOGISTIC_RIDGE = 0.1
_MOST_STEPS = 50
_CLOSE_ENOUGH = 1e-4


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _members(node: int, starts: Indices, others: Indices, alive: Flags) -> tuple[Indices, Indices]:
    """A node's live ends, and their columns followed by its own."""
    ends = np.empty(starts[node + 1] - starts[node], np.intp)
    members, size = np.empty(len(ends) + 1, np.intp), 0
    for end in range(starts[node], starts[node + 1]):
        if alive[end]:
            ends[size], members[size] = end, others[end]
            size += 1
    members[size] = node
    return ends[:size], members[: size + 1]


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _whitener(correlations: Floats, members: Indices) -> Floats:
    """The inverse Cholesky factor of the members' correlations. Row m regresses member m on those before it."""
    factor, shared = np.empty((len(members), len(members))), np.empty(len(members))
    for last in range(len(members)):
        row, left = factor[last], 1 + RIDGE
        for index in range(last):
            shared[index], row[index] = correlations[members[last], members[index]], 0.0
        row[last] = 1.0
        for step in range(last):
            earlier, overlap = factor[step], 0.0
            for index in range(step + 1):
                overlap += earlier[index] * shared[index]
            for index in range(step + 1):
                row[index] -= overlap * earlier[index]
            left -= overlap**2
        scale = 1 / math.sqrt(max(left, RIDGE))
        for index in range(last + 1):
            row[index] *= scale
    return factor


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def regress(
    nodes: Indices,
    correlations: Floats,
    freedom: int,
    starts: Indices,
    others: Indices,
    alive: Flags,
    noise: Floats,
    slope: Floats,
    spread: Floats,
    fit: Floats,
) -> None:
    """Regress each node on its neighbours, and write the node's `noise` variance and, for each of its ends:

    the neighbour's `slope`; its `spread`, the variance that the other neighbours leave in it; and the `fit` lost
    without it, a log-likelihood ratio with Bartlett's correction. A node with too many neighbours for the rows gets
    no noise, spread or fit, which leaves the say to the edges' other ends.
    """
    for node in nodes:
        ends, members = _members(node, starts, others, alive)
        size = len(ends)
        if 2 * size > freedom:
            noise[node] = 0.0
            for end in ends:
                slope[end] = spread[end] = fit[end] = 0.0
            continue
        factor = _whitener(correlations, members)
        left = 1 / factor[size, size] ** 2
        noise[node] = left * freedom / (freedom - size)
        for index, end in enumerate(ends):
            precision = 0.0
            for step in range(index, size):
                precision += factor[step, index] ** 2
            slope[end] = -factor[size, index] / factor[size, size]
            spread[end] = freedom / (freedom - size + 1) / precision
            fit[end] = (freedom - size - 0.5) * math.log1p(slope[end] ** 2 / precision / left)


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def leave_one_out(
    nodes: Indices,
    correlations: Floats,
    columns: Floats,
    mean_leverage: Floats,
    starts: Indices,
    others: Indices,
    alive: Flags,
    optimism: Floats,
) -> None:
    """Write, for each end of the nodes, how much that neighbour adds to log(PRESS / RSS).

    With P the inverse of the neighbours' correlations and u = (P Z)_a, dropping neighbour a turns the residuals r
    into r + b_a u / P_aa and the leverages h into h - u^2 / P_aa, so nothing is refitted.
    """
    count = columns.shape[1]
    residual, slack = np.empty(_ROWS_PER_BLOCK), np.empty(_ROWS_PER_BLOCK)
    for node in nodes:
        ends, members = _members(node, starts, others, alive)
        size = len(ends)
        factor = _whitener(correlations, members)
        inverse, slopes = np.zeros((size, size)), np.empty(size)
        for step in range(size):
            slopes[step] = -factor[size, step] / factor[size, size]
            for first in range(step + 1):
                for second in range(step + 1):
                    inverse[first, second] += factor[step, first] * factor[step, second]
        # The last entry is for the whole model.
        press, rss = np.zeros(size + 1), np.zeros(size + 1)
        for start in range(0, count, _ROWS_PER_BLOCK):
            rows = min(_ROWS_PER_BLOCK, count - start)
            block, target, base = np.empty((size, rows)), columns[node, start:], mean_leverage[start:]
            for row in range(rows):
                residual[row], slack[row] = target[row], 1 - base[row]
            for index in range(size):
                column, slope = columns[members[index], start:], slopes[index]
                for row in range(rows):
                    block[index, row] = column[row]
                    residual[row] -= slope * column[row]
            unique = np.dot(inverse, block)
            for index in range(size):
                for row in range(rows):
                    slack[row] -= unique[index, row] * block[index, row]
            for index in range(size + 1):
                dropped = min(index, size - 1)
                own, scale = unique[dropped], (index < size) / inverse[dropped, dropped]
                shift, held_out, fitted = slopes[dropped] * scale, 0.0, 0.0
                for row in range(rows):
                    error = residual[row] + shift * own[row]
                    held_out += (error / max(slack[row] + scale * own[row] ** 2, _LEAST_SLACK)) ** 2
                    fitted += error**2
                press[index] += held_out
                rss[index] += fitted
        whole = math.log((press[size] + RIDGE) / (rss[size] + RIDGE))
        for index, end in enumerate(ends):
            optimism[end] = whole - math.log((press[index] + RIDGE) / (rss[index] + RIDGE))


@dataclass(frozen=True, slots=True)
class LogisticFit:
    coefficients: Floats
    covariance: Floats
    deviance: float
    optimism: float
    """The leave-one-out deviance, less the deviance."""


def fit_logistic(design: Floats, outcome: Flags, start: Floats) -> LogisticFit:
    """Newton's method on a (1 + k, n) design whose first row is ones."""
    signs, ridge = np.where(outcome, 1.0, -1.0), np.full(len(design), LOGISTIC_RIDGE)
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
