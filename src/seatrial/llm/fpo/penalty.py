"""The first-order penalty on a Bradley-Terry reward model with a linear head, and the score that each arm follows."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from seatrial.core.errors import InputError, suggestion

Floats = NDArray[np.float64]
Arm = Literal["standard", "practical", "relaxed", "labels-only"]
ARMS: tuple[Arm, ...] = get_args(Arm)
NEEDS_LABELS = ("relaxed", "labels-only")
"""The arms that need the oracle's score of every candidate."""


def require_arm(name: str) -> None:
    if name not in ARMS:
        raise InputError(f'unknown arm "{name}".\n{suggestion(str(name), ARMS)}')


def require_gamma(gamma: float) -> None:
    if not 0 <= gamma < np.inf:
        raise InputError(f"gamma must be a finite number of at least 0, found {gamma}.")


def self_influence(features: Floats, reference: Floats) -> Floats:
    """k = h · (h - h'): how far a step towards preferring an answer to its reference moves that answer's own reward."""
    return np.sum(features * (features - reference), axis=-1)


def overconfidence(reward_margin: Any, true_margin: Any) -> Floats:
    """c = sigmoid(r - r') - sigmoid(U - U'): the slope of the Bradley-Terry loss on a soft label."""
    return np.asarray(expit(reward_margin) - expit(true_margin))


def penalty(arm: Arm, influence: Floats, error: Floats | None) -> Floats:
    """What gamma multiplies: error times influence if relaxed, the influence alone if practical, and else nothing."""
    if arm == "relaxed":
        assert error is not None
        return error * influence
    return influence if arm == "practical" else np.zeros_like(influence)
