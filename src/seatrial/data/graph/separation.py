"""How well each column, alone, predicts one other: the sign of a leaked label.

A partial correlation misses a leak that is not monotone, and one that is recorded twice, since each record explains
the other away.
"""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from seatrial.core.errors import InputError, suggestion
from seatrial.core.limits import require_within
from seatrial.data.graph.sample import Floats, Indices

_FOLDS, _MOST_CLASSES = 5, 100
_GAP = -1


def separations(frame: pd.DataFrame, focus: Hashable, *, seed: int = 0) -> dict[Hashable, float]:
    """How well each other column of `frame` sorts the rows by `focus`, from 0 to 1. Empty if the focus is constant.

    The score is 2 AUC - 1 for two values, the mean of that of each row's class for more text values, and Spearman's
    rho for a measurement. Rows are sorted by the column itself or, if that is better, by a prediction from the other
    folds. Text columns count too, and a gap is a value like any other. `seed` draws the folds.

    >>> codes = pd.DataFrame({"status": [10, 20, 30] * 20, "label": [0, 1, 0] * 20})
    >>> separations(codes, "label")
    {'status': 1.0}
    """
    if focus not in frame:
        raise InputError(f'focus: there is no column "{focus}".\n{suggestion(str(focus), map(str, frame.columns))}')
    frame = frame[frame[focus].notna()]
    classes = _codes(frame[focus])
    if not classes.any():
        return {}
    targets = [classes]
    if classes.max() > 1 and not _has_order(frame[focus]):
        remedy = "Merge the rare ones, or name a column of numbers."
        require_within(int(classes.max()) + 1, _MOST_CLASSES, where=f'"{focus}"', unit="classes", remedy=remedy)
        targets = [(classes == each).astype(np.intp) for each in range(classes.max() + 1)]
    shuffled = np.random.default_rng(seed).permutation(len(frame))
    # Rows that agree in this many columns are copies, as oversampling makes them. A copy is not held out.
    originals = shuffled[~frame.iloc[shuffled].duplicated().to_numpy()] if frame.shape[1] > 4 else shuffled

    def separation(column: pd.Series) -> float:
        codes = _codes(column)
        rows = originals if 2 * codes.max() > len(originals) else shuffled
        scores = [max(_monotone(codes, each), _held_out(codes[rows], each[rows])) for each in targets]
        return float(np.average(scores, weights=[each.sum() for each in targets]))

    return {name: min(1.0, separation(column)) for name, column in frame.items() if name != focus}


def _has_order(column: pd.Series) -> bool:
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    return bool(column.cat.ordered) if is_categorical else not pd.api.types.is_string_dtype(column)


def _codes(column: pd.Series) -> Indices:
    """The place of each value among the sorted ones. Text sorts too, which shows a leak in a date or an id's prefix."""
    codes: Indices = pd.factorize(column, sort=True)[0]
    return codes


def _centred_ranks(values: np.ndarray) -> Floats:
    ranks: Floats = rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2
    return ranks


def _monotone(codes: Indices, target: Indices) -> float:
    """The slope of the column's ranks on the target's. Nothing is fitted, so no row need be held out."""
    ranks, wanted = np.zeros(len(codes)), _centred_ranks(target)
    ranks[codes != _GAP] = _centred_ranks(codes[codes != _GAP])
    return abs(float(ranks @ wanted / (wanted @ wanted)))


def _held_out(codes: Indices, target: Indices) -> float:
    """The same slope for the best of three predictions, within each fold. The rows come in random order."""
    folds = np.empty(len(codes), np.intp)
    folds[np.argsort(target, kind="stable")] = np.arange(len(codes)) % _FOLDS  # Each gets its share of a rare class.
    ranks, agreement, most = _centred_ranks(target), np.zeros(3), 0.0
    for fold in range(min(_FOLDS, len(codes))):
        held = folds == fold
        wanted = _centred_ranks(target[held])
        if wanted.any():
            agreement += _centred_ranks(_predictions(codes[~held], ranks[~held], codes[held])) @ wanted
            most += float(wanted @ wanted)
    return float(agreement.max() / most) if most else 0.0


def _predictions(codes: Indices, ranks: Floats, queries: Indices) -> Floats:
    """(3, queries): the mean rank of the rows of the same value, then with 1, and sqrt(n) / 2, more on either side.

    The first finds a code whose order means nothing, and the others bands and U shapes in a measurement.
    """
    size = max(codes.max(), queries.max()) + 2
    counts, sums = np.bincount(codes + 1, minlength=size), np.bincount(codes + 1, ranks, size)
    rows_before, sum_before = np.r_[0, counts.cumsum()], np.r_[0, sums.cumsum()]
    # A value that many rows share needs no neighbours, and a gap has none.
    extra = np.maximum(np.array([[0], [1], [np.sqrt(len(codes)) / 2]]) - counts / 2, 0)
    low, high = np.maximum(rows_before[:-1] - extra, counts[0]), np.minimum(rows_before[1:] + extra, len(codes))
    low[:, 0], high[:, 0] = 0, counts[0]
    totals = np.interp(high, rows_before, sum_before) - np.interp(low, rows_before, sum_before)
    means: Floats = np.divide(totals, high - low, out=np.full(low.shape, ranks.mean()), where=high > low)
    return means.round(6)[:, queries + 1]  # Or rounding would break the ties.
