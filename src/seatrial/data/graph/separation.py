"""How well each column, alone, predicts one other: the sign of a leaked label.

A partial correlation misses a leak that is not monotone, and one that is recorded twice, since each record explains
the other away.
"""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.stats import rankdata

from seatrial.core.checks import require_within
from seatrial.data.graph.sample import Floats, Indices

_FOLDS, _MOST_CLASSES = 5, 100
_GAP = -1
_WORD = r"[^\W\d]+|\d+"


def separations(frame: pd.DataFrame, focus: Hashable, *, seed: int = 0) -> dict[Hashable, float]:
    """How well each other column of `frame` sorts the rows by `focus`, from 0 to 1. Empty if the focus is constant.

    The score is 2 AUC - 1 for two values, the mean of that of each row's class for more text values, and Spearman's
    rho for a measurement. Rows are sorted by the column itself or, if that is better, by a prediction from the other
    folds. Text counts too, whole and by its words, and a gap is a value like any other. `seed` draws the folds.

    >>> codes = pd.DataFrame({"status": [10, 20, 30] * 20, "label": [0, 1, 0] * 20})
    >>> separations(codes, "label")
    {'status': 1.0}
    """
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
        predictors = [partial(_by_value, codes[rows])]
        if not _has_order(column) and codes.max() >= _FOLDS:
            predictors.append(partial(_by_words, _words(column.iloc[rows])))
        scores = [max(_monotone(codes, each), *(_held_out(by, each[rows]) for by in predictors)) for each in targets]
        return float(np.average(scores, weights=[each.sum() for each in targets]))

    return {name: min(1.0, separation(column)) for name, column in frame.items() if name != focus}


def _has_order(column: pd.Series) -> bool:
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    return bool(column.cat.ordered) if is_categorical else not pd.api.types.is_string_dtype(column)


def _codes(column: pd.Series) -> Indices:
    """The index of each value among the sorted ones. Text sorts too, which shows a leak in a date or an id's prefix."""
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


def _held_out(predict: Callable[[np.ndarray, Floats], Floats], target: Indices) -> float:
    """The same slope for the best of some predictions, within each fold. The rows come in random order."""
    folds = np.empty(len(target), np.intp)
    folds[np.argsort(target, kind="stable")] = np.arange(len(target)) % _FOLDS  # Each gets its share of a rare class.
    ranks, agreement, most = _centred_ranks(target), np.zeros(1), 0.0
    for fold in range(min(_FOLDS, len(target))):
        held = folds == fold
        wanted = _centred_ranks(target[held])
        if wanted.any():
            agreement = agreement + _centred_ranks(predict(held, ranks[~held])) @ wanted
            most += float(wanted @ wanted)
    return float(agreement.max() / most) if most else 0.0


def _words(column: pd.Series) -> csr_array:
    """(rows, words): 1 where a row's text has the word."""
    words = column.reset_index(drop=True).dropna().astype(str).str.findall(_WORD).explode().dropna()
    codes, distinct = pd.factorize(words)
    counts = csr_array((np.ones(len(codes)), (words.index.to_numpy(), codes)), shape=(len(column), len(distinct)))
    return counts.sign()


def _by_words(words: csr_array, held: np.ndarray, ranks: Floats) -> Floats:
    """(1, held rows). Each word votes by the cube of its z-score, so a telling one outweighs any number of others."""
    known = words[~held]
    scores = known.T @ (ranks - ranks.mean()) / np.sqrt(np.maximum(known.sum(axis=0), 1))
    votes: Floats = words[held] @ scores**3
    return votes[None]


def _by_value(codes: Indices, held: np.ndarray, ranks: Floats) -> Floats:
    """(3, held rows): the mean rank of the rows of the same value, then with 1, and sqrt(n) / 2, more on either side.

    The first finds a code whose order means nothing, and the others bands and U shapes in a measurement.
    """
    size, codes, queries = codes.max() + 2, codes[~held], codes[held]
    counts, sums = np.bincount(codes + 1, minlength=size), np.bincount(codes + 1, ranks, size)
    rows_before, sum_before = np.r_[0, counts.cumsum()], np.r_[0, sums.cumsum()]
    # A value that many rows share needs no neighbours, and a gap has none.
    extra = np.maximum(np.array([[0], [1], [np.sqrt(len(codes)) / 2]]) - counts / 2, 0)
    low, high = np.maximum(rows_before[:-1] - extra, counts[0]), np.minimum(rows_before[1:] + extra, len(codes))
    low[:, 0], high[:, 0] = 0, counts[0]
    totals = np.interp(high, rows_before, sum_before) - np.interp(low, rows_before, sum_before)
    means: Floats = np.divide(totals, high - low, out=np.full(low.shape, ranks.mean()), where=high > low)
    return means.round(6)[:, queries + 1]  # Or rounding would break the ties.
