"""The exact gradient of a policy's reward when the reward model is refitted to the policy's own answers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from seatrial.core.errors import InputError
from seatrial.llm.fpo.penalty import Floats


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
    """For a softmax policy over n answers with `features` g (n, d) and true `utilities` U (n,).

    The reward r = w · g is refitted: w minimises E[(r - U)²] + ridge |w|² under the policy. With H = E[g gᵀ] + ridge I,
    the implicit function theorem gives the effective reward r - (r - U) E[g]ᵀ H⁻¹ g.

    >>> found = exact_gradient([0, 0, 0], [[1, 0], [1, 1], [1, 2]], [0, 3, 0])
    >>> found.reward.round(9), found.effective_reward.round(9) + 0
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
    chances = softmax(scores)
    hessian = rows.T @ (chances[:, None] * rows) + ridge * np.eye(rows.shape[1])
    if np.linalg.matrix_rank(hessian, hermitian=True) < len(hessian):
        raise InputError("the policy's answers do not determine the reward model.\nGive a larger ridge.")
    weights, lever = np.linalg.solve(hessian, rows.T @ np.column_stack([chances * truth, chances])).T
    reward = rows @ weights
    steered = -(reward - truth) * (rows @ lever)
    policy, steering = (chances * (each - chances @ each) for each in (reward, steered))
    return Gradient(policy, steering, reward, reward + steered)
