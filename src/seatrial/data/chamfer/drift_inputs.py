"""The two samples of a drift test as one shuffled pool. Nothing in the pool tells which row came from which."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.arguments import with_flag
from seatrial.core.arrays import FloatArray, as_numpy
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.points import Rows, unit_rows
from seatrial.core.wording import count

_NAMES = ("batch", "reference")
_FEWEST_ROWS = 4
_FEWEST_IDS = 100


@dataclass(frozen=True, slots=True)
class Pool:
    numbers: FloatArray
    """(columns, rows), with NaN for a gap."""
    categories: list[Rows]
    """For each text column, each row's code. A gap has a code of its own."""
    names: list[str]
    """Those of the numbers, then those of the categories."""
    gaps: NDArray[np.bool_]
    """(columns, rows), in the order of `names`."""
    in_batch: NDArray[np.bool_]
    source_rows: Rows
    """Each row's number in its own sample."""


def pooled(batch: Any, reference: Any, *, angular: bool, max_rows: int, rng: np.random.Generator) -> Pool:
    samples = _paired(_frame(batch, "batch"), _frame(reference, "reference"))
    names = [str(name) for name in samples[0].columns]
    is_text = _text_columns(samples, names)
    if angular and is_text.any():
        raise InputError(
            f'batch, column "{names[is_text.argmax()]}": text has no angle.\nLeave it out, or use the metric l2.'
        )
    drawn = [_drawn(len(sample), max_rows, name, rng) for sample, name in zip(samples, _NAMES, strict=True)]
    order = rng.permutation(len(drawn[0]) + len(drawn[1]))
    parts = [
        _numbers(sample.loc[:, ~is_text], name, angular)[rows]
        for sample, name, rows in zip(samples, _NAMES, drawn, strict=True)
    ]
    numbers = np.ascontiguousarray(np.concatenate(parts)[order].T)
    categories, gaps = [], [np.isnan(numbers)]
    for index in np.flatnonzero(is_text):
        cells = np.concatenate(
            [each.iloc[rows, index].to_numpy(object) for each, rows in zip(samples, drawn, strict=True)]
        )
        codes = _codes(cells[order], names[index])
        categories.append(codes + 1)
        gaps.append(codes[None] < 0)
    names = [names[index] for index in np.argsort(is_text, kind="stable")]
    return Pool(numbers, categories, names, np.concatenate(gaps), order < len(drawn[0]), np.concatenate(drawn)[order])


def _frame(values: Any, name: str) -> pd.DataFrame:
    try:
        if isinstance(values, pd.DataFrame | pd.Series):
            frame = pd.DataFrame(values)
        elif hasattr(values, "to_pandas"):
            frame = pd.DataFrame(values.to_pandas())
        else:
            frame = pd.DataFrame(values if isinstance(values, list) else as_numpy(values), copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name}: expected one row an item ({error}).\nGive a data frame or an (n, d) array."
        ) from None
    if len(frame) < _FEWEST_ROWS or not frame.shape[1]:
        raise InputError(
            f"{name} has {count(len(frame), 'row')} and {count(frame.shape[1], 'column')}.\n"
            f"A drift test needs a column and at least {_FEWEST_ROWS} rows, and about 100 to pass a gate."
        )
    return frame.infer_objects()


def _paired(batch: pd.DataFrame, reference: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """By name if both samples name their columns, and else by position."""
    ours, theirs = list(batch.columns), list(reference.columns)
    is_named = [not isinstance(each.columns, pd.RangeIndex) for each in (batch, reference)]
    if all(is_named) and ours != theirs:
        if set(ours) != set(theirs) or len(set(ours)) < max(len(ours), len(theirs)):
            lone = [name for name in ours + theirs if (ours + theirs).count(name) != 2]
            raise InputError(
                f"The columns differ: {listing(dict.fromkeys(lone), 6)} must be in the batch and in the reference, "
                "once each.\nRename them, or pass arrays to pair the columns by position."
            )
        return batch, reference[ours]
    if len(ours) != len(theirs):
        raise InputError(
            f"batch has {count(len(ours), 'column')}, and the reference has {len(theirs):,}.\nGive both the same."
        )
    return (batch if is_named[0] else batch.set_axis(reference.columns, axis=1)), reference


def _text_columns(samples: tuple[pd.DataFrame, pd.DataFrame], names: list[str]) -> NDArray[np.bool_]:
    ours, theirs = (np.array([kind.kind not in "biuf" for kind in sample.dtypes]) for sample in samples)
    for index in np.flatnonzero(ours != theirs):
        text, numbers = (sample.iloc[:, index] for sample in (samples if ours[index] else samples[::-1]))
        # Booleans with gaps, and categories that are numbers, are objects that equal the other sample's values.
        if numbers.notna().any() and any(isinstance(cell, str) for cell in text):
            holder, other = _NAMES if ours[index] else _NAMES[::-1]
            raise InputError(
                f'{holder}, column "{names[index]}": found text, where the {other} has numbers.\nGive both one type.'
            )
        if text.isna().all():
            ours[index] = theirs[index] = False
    return ours | theirs


def _drawn(rows: int, max_rows: int, name: str, rng: np.random.Generator) -> Rows:
    if rows <= max_rows:
        return np.arange(rows)
    warn(f"The test drew {max_rows:,} of the {name}'s {rows:,} rows at random. Use more{with_flag('max_rows')}.")
    return np.sort(rng.choice(rows, max_rows, replace=False))


def _numbers(sample: pd.DataFrame, name: str, angular: bool) -> FloatArray:
    kind = np.float32 if all(each == np.float32 for each in sample.dtypes) else np.float64
    values = sample.to_numpy(kind, na_value=np.nan)
    if (wrong := ~np.isfinite(values) if angular else np.isinf(values)).any():
        row, index = np.argwhere(wrong)[0]
        raise InputError(
            f'{name}, row {row}, column "{sample.columns[index]}": expected a finite number, found '
            f"{values[row, index]}.\nMend the value, or remove the row."
        )
    return unit_rows(values, name) if angular else values


def _codes(cells: NDArray[np.object_], name: str) -> Rows:
    """In the order of first appearance, and -1 for a gap."""
    try:
        codes = pd.factorize(cells)[0]
    except TypeError:
        raise InputError(
            f'batch, column "{name}": expected one value in each cell, found lists.\nGive each entry a column.'
        ) from None
    singles = int((np.bincount(codes[codes >= 0]) == 1).sum())
    if singles >= _FEWEST_IDS and singles > (codes >= 0).sum() / 2:
        raise InputError(
            f'batch, column "{name}": most values occur only once, as ids, times and free text do, so no drift in it '
            f"could be seen.\nLeave it out{with_flag('drop', name)}, or turn it into numbers, such as embeddings."
        )
    return codes
