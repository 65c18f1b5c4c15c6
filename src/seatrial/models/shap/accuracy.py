"""How near runs come to the Shapley values against the whole training set. A steady answer can be a wrong one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.estimate import Estimate
from seatrial.models.shap.coding import Flags, Floats
from seatrial.models.shap.ranking import ranks
from seatrial.models.shap.resampling import Bootstrap, around, resample, with_width
from seatrial.models.shap.stability import compare


def estimand_gap(runs: Floats, reference: Floats, generator: np.random.Generator) -> Estimate:
    """The root mean square error of `runs` (seeds, rows, features), relative to `reference`."""
    errors, sizes, resampled = _errors(runs, reference), (reference**2).sum(axis=1), _bootstrap(runs, generator)
    draws = _relative(resampled.draws(errors[None]), resampled.row_weights @ sizes)
    gap = around(float(_relative(errors.mean(), sizes.mean())), draws, len(reference))
    return with_width(gap, 1.0, len(reference))


def right_top_k(runs: Floats, reference: Floats, k: int, generator: np.random.Generator) -> Estimate:
    return _bootstrap(runs, generator).share(_right(runs, reference, k)[None])


def table(key: str, settings: Mapping[Any, Floats], reference: Floats, k: int) -> pd.DataFrame:
    """The stability and accuracy of each setting's runs, in the order of their keys."""
    rows = []
    for name, runs in sorted(settings.items()):
        distance = compare(runs[None], ranks(runs[None]), k, partners=2).jaccard
        gap = float(_relative(_errors(runs, reference).mean(), (reference**2).sum(axis=1).mean()))
        rows.append((name, 1 - distance.mean(), (distance > 0).mean(), gap, _right(runs, reference, k).mean()))
    return pd.DataFrame(rows, columns=[key, "top_k_jaccard", "top_k_changed", "estimand_gap", "right_top_k"])


def _errors(runs: Floats, reference: Floats) -> Floats:
    return ((runs - reference) ** 2).sum(axis=2)


def _relative(error: Any, size: Any) -> Floats:
    return np.sqrt(error / np.where(size > 0, size, 1))


def _right(runs: Floats, reference: Floats, k: int) -> Flags:
    return np.asarray(((ranks(runs) < k) == (ranks(reference) < k)).all(axis=2))


def _bootstrap(runs: Floats, generator: np.random.Generator) -> Bootstrap:
    seeds, rows = runs.shape[:2]
    return Bootstrap(resample(seeds, generator), resample(rows, generator))
