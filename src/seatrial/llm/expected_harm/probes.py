"""Linear probes: does a layer hold one label, beyond what the other label gives away?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve

from seatrial.core.errors import InputError
from seatrial.core.intervals import Floats
from seatrial.core.progress import track

FOLDS, CONTROLS, LEAST_PROMPTS = 5, 199, 20
Levels = NDArray[np.intp]


@dataclass(frozen=True, slots=True, eq=False)
class Probe:
    """How well each layer's state predicts one label."""

    r2: Floats
    """Out of fold, for each layer."""
    selectivity: Floats
    """The same, less the mean of the controls."""
    p_value: float
    """For the best layer, allowing for the search among layers."""


def probe(states: Floats, target: Levels, *, given: Levels, groups: Any = None, seed: int = 0) -> Probe | None:
    """Fit ridge regressions from `states` (prompts, layers, width) to the levels in `target`.

    The controls shuffle `target` among prompts of equal `given`. Each of the `groups`, such as a topic, stays within
    one fold, or a probe could succeed by recognising it. `None` if `target` never varies at equal `given`.
    """
    if not np.isfinite(states).all():
        raise InputError("the model's hidden states are not finite.\nCompute in float32.")
    draws = np.random.default_rng(seed)
    labels = np.repeat(target[:, None].astype(np.float64), 1 + CONTROLS, axis=1)
    strata = [np.flatnonzero(given == level) for level in np.unique(given)]
    if not any(np.ptp(target[rows]) for rows in strata):
        return None
    for rows in strata:
        labels[rows, 1:] = draws.permuted(labels[rows, 1:], axis=0)
    names, group = np.unique(np.arange(len(target)) if groups is None else groups, return_inverse=True)
    folds, layers = (draws.permutation(len(names)) % FOLDS)[group], track(range(states.shape[1]), "Probing")
    r2 = np.array([out_of_fold_r2(states[:, layer].astype(np.float64), labels, folds) for layer in layers])
    best = (r2 - r2.mean(1, keepdims=True)).max(0)
    p_value = float((best >= best[0] - 1e-12).mean())
    return Probe(r2[:, 0], r2[:, 0] - r2[:, 1:].mean(1), p_value)


def out_of_fold_r2(features: Floats, labels: Floats, folds: NDArray[np.intp]) -> Any:
    """For each column of `labels`. Ridge is linear in them, so one solve a fold serves all."""
    errors, width = np.zeros(labels.shape[1]), features.shape[1]
    for fold in np.unique(folds):
        known, means = features[folds != fold], labels[folds != fold].mean(0)
        centre, scale = known.mean(0), known.std(0)
        scale[scale < 1e-12] = 1
        known, unseen, wanted = (
            (known - centre) / scale,
            (features[folds == fold] - centre) / scale,
            labels[folds != fold] - means,
        )
        if len(known) < width:
            guessed = unseen @ known.T @ solve(known @ known.T + width * np.eye(len(known)), wanted, assume_a="pos")
        else:
            guessed = unseen @ solve(known.T @ known + width * np.eye(width), known.T @ wanted, assume_a="pos")
        errors += ((guessed + means - labels[folds == fold]) ** 2).sum(0)
    return 1 - errors / ((labels - labels.mean(0)) ** 2).sum(0)
