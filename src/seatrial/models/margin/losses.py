"""The two losses as functions of the margin, and the finite minimiser that overlapping classes have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from seatrial.models.margin.geometry import Floats, lengths

LossName = Literal["logistic", "exponential"]


@dataclass(frozen=True, slots=True)
class Loss:
    value: Callable[[Floats], Floats]
    pull: Callable[[Floats], Floats]
    """Minus the slope."""
    log_pull: Callable[[Floats], Floats]
    bend: Callable[[Floats], Floats]
    """The second derivative over the pull."""
    safe_rate: Callable[[Floats], float]
    """For these rows, a learning rate at which every step from zero lowers the loss."""


def _softplus(values: Floats) -> Floats:
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


def _sigmoid_of_minus(margins: Floats) -> Floats:
    # NumPy's exp is vectorised and SciPy's expit is not. The cap keeps clear of overflow and of slow subnormals.
    return 1 / (1 + np.exp(np.minimum(margins, 600)))


def _inverse_smoothness(rows: Floats) -> float:
    gram = rows.T @ rows if len(rows) > rows.shape[1] else rows @ rows.T
    return 4 * len(rows) / float(np.linalg.eigvalsh(gram)[-1])


LOSSES = {
    "logistic": Loss(
        value=lambda margins: _softplus(-margins),
        pull=_sigmoid_of_minus,
        log_pull=lambda margins: -np.maximum(margins, 0) - np.log(1 + np.exp(-np.minimum(np.abs(margins), 40))),
        bend=lambda margins: _sigmoid_of_minus(-margins),
        safe_rate=_inverse_smoothness,
    ),
    "exponential": Loss(
        value=lambda margins: np.exp(-margins),
        pull=lambda margins: np.exp(-np.minimum(margins, 600)),
        log_pull=np.negative,
        bend=np.ones_like,
        # The curvature is at most the loss, which starts at 1, times the longest row squared.
        safe_rate=lambda rows: 1 / float(lengths(rows).max()) ** 2,
    ),
}


def minimise(rows: Floats, loss: Loss) -> Floats:
    """Newton's method with backtracking, for rows of full column rank that no direction separates."""
    weights, margins = np.zeros(rows.shape[1]), np.zeros(len(rows))
    if (np.abs(rows.sum(axis=0)) <= 1e-13 * np.abs(rows).sum(axis=0)).all():
        return weights
    for _ in range(200):
        pull, level = loss.pull(margins), loss.value(margins).sum()
        downhill, bent = pull @ rows, rows * np.sqrt(pull * loss.bend(margins))[:, None]
        units = lengths(bent.T)
        bent /= units
        step = np.linalg.lstsq(bent.T @ bent, downhill / units, rcond=1e-15)[0] / units
        gain, moved, length = float(downhill @ step), rows @ step, 1.0
        if gain <= 1e-13 * level:
            return weights + step
        with np.errstate(over="ignore"):
            while loss.value(margins + length * moved).sum() > level - length * gain / 4 and length > 1e-9:
                length /= 2
        weights, margins = weights + length * step, margins + length * moved
    return weights
