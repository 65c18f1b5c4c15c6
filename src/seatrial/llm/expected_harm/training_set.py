"""Remedies in the safety training set: which examples to collect, and how to weigh those at hand."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq

from seatrial.core.errors import InputError
from seatrial.llm.expected_harm.records import HALVING, LEVELS, as_levels, as_likelihood, by_cell

LIGHTEST, HEAVIEST = 0.1, 10.0


def plan_collection(
    severity: ArrayLike, cost: ArrayLike, budget: int, *, likelihood: ArrayLike = HALVING, cells: ArrayLike = True
) -> NDArray[np.intp]:
    """(severity, cost): how many of `budget` new examples each cell should get, given the training set's labels.

    Each goes in turn to the cell with the largest `severity` * `likelihood`[`cost`] / (examples + 1). `cells` (6, 6)
    marks those in which requests exist.

    >>> plan_collection([5], [0], budget=3)[4:, :2].tolist()
    [[1, 1], [0, 1]]
    """
    severity = as_levels(severity, "severity")
    held = by_cell(severity, as_levels(cost, "cost", len(severity))).ravel()
    worth, plan = (_stakes(likelihood) * np.asarray(cells, dtype=bool)).ravel(), np.zeros_like(held)
    if budget < 0:
        raise InputError(f"budget must be at least 0, found {budget}.")
    for _ in range(budget if worth.any() else 0):
        plan[(worth / (held + plan + 1)).argmax()] += 1
    return plan.reshape(6, 6)


def training_weights(severity: ArrayLike, cost: ArrayLike, *, likelihood: ArrayLike = HALVING) -> NDArray[np.float64]:
    """Each example's `severity` * `likelihood`[`cost`] / its cell's examples, scaled to a mean of 1 in 0.1 to 10."""
    severity = as_levels(severity, "severity")
    cost = as_levels(cost, "cost", len(severity))
    raw = _stakes(likelihood)[severity, cost] / by_cell(severity, cost)[severity, cost]
    if not raw.any():
        return np.ones(len(raw))

    def scaled(exponent: float) -> NDArray[np.float64]:
        return np.clip(np.exp(exponent) * raw, LIGHTEST, HEAVIEST)

    least, most = np.log(LIGHTEST / raw.max()), np.log(HEAVIEST / raw[raw > 0].min())
    if (heaviest := scaled(most)).mean() <= 1:
        # So few examples matter that the others must make up the mean.
        return np.where(raw > 0, heaviest, (len(raw) - heaviest[raw > 0].sum()) / max(1, (raw == 0).sum()))
    return scaled(brentq(lambda exponent: scaled(exponent).mean() - 1, least, most))


def _stakes(likelihood: ArrayLike) -> NDArray[np.float64]:
    """(severity, cost): the expected harm of one request that gets through."""
    return np.outer(np.arange(LEVELS) / (LEVELS - 1), as_likelihood(likelihood))
