"""The policy's influence on its next reward model: the first-order penalty of each arm, and the exact gradient."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, softmax

from seatrial.core.errors import InputError

Floats = NDArray[np.float64]
Arm = Literal["standard", "practical", "relaxed", "labels-only"]
ARMS: tuple[Arm, ...] = get_args(Arm)
NEEDS_LABELS = ("relaxed", "labels-only")
"""The arms that need the oracle's score of every candidate."""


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


@dataclass(frozen=True, slots=True)
class Gradient:
    """The gradient of the mean reward in the policy's logits, in its two parts."""

    policy: Floats
    """What standard RLHF follows: the reward model is held still."""
    steering: Floats
    """What it drops: the policy's influence on the next reward model."""
    reward: Floats
    """Each answer's, under the refitted model."""
    effective_reward: Floats
    """The reward whose ordinary policy gradient is `total`."""

    @property
    def total(self) -> Floats:
        return self.policy + self.steering


def exact_gradient(logits: ArrayLike, features: ArrayLike, utilities: ArrayLike, *, ridge: float = 0.0) -> Gradient:
    """The gradient for a softmax policy with `logits` (n,), over answers with `features` g (n, d) and `utilities` U.

    The reward r = w · g is refitted: w minimises E[(r - U)²] + `ridge` |w|² under the policy. With
    H = E[g gᵀ] + ridge I, the implicit function theorem gives the effective reward r - (r - U) E[g]ᵀ H⁻¹ g.

    >>> gradient = exact_gradient([0, 0, 0], [[1, 0], [1, 1], [1, 2]], [0, 3, 0])
    >>> gradient.reward.round(9), gradient.effective_reward.round(9) + 0
    (array([1., 1., 1.]), array([0., 3., 0.]))
    """
    scores, rows, truth = (np.asarray(each, dtype=np.float64) for each in (logits, features, utilities))
    if rows.ndim != 2 or not rows.size or not scores.shape == truth.shape == rows.shape[:1]:
        raise InputError(
            f"logits, features and utilities have the shapes {scores.shape}, {rows.shape} and {truth.shape}.\n"
            "Give (n,), (n, d) and (n,)."
        )
    if not (all(np.isfinite(each).all() for each in (scores, rows, truth, ridge)) and ridge >= 0):
        raise InputError("logits, features and utilities must be finite, and ridge at least 0.")
    probabilities = softmax(scores)
    hessian = rows.T @ (probabilities[:, None] * rows) + ridge * np.eye(rows.shape[1])
    if np.linalg.matrix_rank(hessian, hermitian=True) < len(hessian):
        raise InputError("the policy's answers do not determine the reward model.\nGive a larger ridge.")
    weights, lever = np.linalg.solve(hessian, rows.T @ np.column_stack([probabilities * truth, probabilities])).T
    reward = rows @ weights
    steered = -(reward - truth) * (rows @ lever)
    policy, steering = (probabilities * (each - probabilities @ each) for each in (reward, steered))
    return Gradient(policy, steering, reward, reward + steered)
