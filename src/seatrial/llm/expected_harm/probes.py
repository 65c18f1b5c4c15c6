"""Linear probes: does a layer hold one label, beyond what the other label gives away?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    # Late, since scoring labelled records needs none of it.
    from sklearn.linear_model import Ridge
    from sklearn.metrics import r2_score
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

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
    folds = PredefinedSplit((draws.permutation(len(names)) % FOLDS)[group])
    ridge, r2 = make_pipeline(StandardScaler(), Ridge(states.shape[2])), np.empty((states.shape[1], 1 + CONTROLS))
    for layer in track(range(len(r2)), "Probing"):
        predicted = cross_val_predict(ridge, states[:, layer].astype(np.float64), labels, cv=folds)
        r2[layer] = r2_score(labels, predicted, multioutput="raw_values")
    best = (r2 - r2.mean(1, keepdims=True)).max(0)
    p_value = float((best >= best[0] - 1e-12).mean())
    return Probe(r2[:, 0], r2[:, 0] - r2[:, 1:].mean(1), p_value)
