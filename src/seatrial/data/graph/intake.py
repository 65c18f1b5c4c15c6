"""A caller's table as numbers, without the rows and columns that cannot be used. Nothing goes in silence."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError, listing, warn
from seatrial.core.wording import count
from seatrial.data.graph.sample import Flags, Floats, Indices

MIN_ROWS = 5
MAX_COLUMNS = 10_000


class TextError(InputError):
    """Columns of text with more than two values. A command says the same in terms of its file and flags."""

    def __init__(self, columns: Sequence[Hashable]) -> None:
        super().__init__(columns)
        self.columns = columns

    def __str__(self) -> str:
        return (
            f"X: expected numbers or two values in each column, found other text or dates in {listing(self.columns)}.\n"
            "Leave such a column out, make it an ordered categorical, or pass it as `batch`."
        )


class GapError(InputError):
    """The first missing value, and how many rows have one."""

    def __init__(self, row: int, column: Hashable, rows: int) -> None:
        super().__init__(row, column, rows)
        self.row, self.column, self.rows = row, column, rows

    def __str__(self) -> str:
        return (
            f'X, row {self.row}, column "{self.column}": expected a value, found NaN ({count(self.rows, "row")} with '
            'a gap in all).\nLeave the column out, or use only the complete rows with missing="drop".'
        )


def encoded(frame: pd.DataFrame) -> pd.DataFrame:
    """Ordered categories as their ranks, and two-valued text as 0 and 1 in sorted order."""
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise InputError(f"X: more than one column is named {listing(repeated)}.\nRename or remove one.")
    places = [place for place, kind in enumerate(frame.dtypes) if not pd.api.types.is_numeric_dtype(kind)]
    if not places:
        return frame
    frame, refused = frame.copy(deep=False), []
    for place in places:
        column = frame.iloc[:, place]
        if column.dtype == object and pd.api.types.is_numeric_dtype(numbers := column.convert_dtypes()):
            frame.isetitem(place, numbers)
            continue
        ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
        codes, values = pd.factorize(column if ordered else column.astype("str"), sort=True)
        if len(values) > 2 and not ordered:
            refused.append(frame.columns[place])
        frame.isetitem(place, np.where(codes < 0, np.nan, codes))
    if refused:
        raise TextError(refused)
    return frame


def complete_rows(columns: Floats, names: Sequence[Hashable], *, drop: bool) -> Flags | None:
    """Which rows of (p, n) columns have no gap, or `None` if all. A column that is all gaps becomes a constant."""
    if np.isfinite(columns).all():
        return None
    if (infinite := np.isinf(columns)).any():
        row, column = np.argwhere(infinite.T)[0]
        raise InputError(
            f'X, row {row}, column "{names[column]}": expected a finite number, found {columns[column, row]}.\n'
            "Remove the row or fill in the value."
        )
    gaps = np.isnan(columns)
    empty = gaps.all(axis=1)
    columns[empty], gaps[empty] = 0.0, False
    complete: Flags = gaps.sum(axis=0) == 0
    if complete.all():
        return None
    lost, worst = int((~complete).sum()), [names[place] for place in np.argsort(-gaps.sum(axis=1), kind="stable")]
    if not drop:
        row = int(complete.argmin())
        raise GapError(row, names[int(gaps[:, row].argmax())], lost)
    where = listing(worst[: int(gaps.any(axis=1).sum())], 4)
    if complete.sum() < MIN_ROWS:
        raise InputError(
            f"Only {complete.sum()} of the {len(complete):,} rows are complete, and a graph needs {MIN_ROWS}.\n"
            f"Leave out the columns with the most gaps: {where}."
        )
    warn(f"Left out {lost:,} of the {len(complete):,} rows, for a gap in {where} (the most gaps first).")
    return complete


def batch_rows(batch: Any, rows: int, complete: Flags | None) -> list[Indices]:
    """The rows of each batch, counted among the complete ones."""
    labels = np.asarray(batch, dtype=object)
    if labels.shape != (rows,):
        raise InputError(f"batch: expected one label for each of the {rows:,} rows, found shape {labels.shape}.")
    codes = pd.factorize(labels)[0]
    if (codes < 0).any():
        raise InputError(f"batch, row {codes.argmin()}: the label is missing.\nFill it in, or remove the row.")
    codes = codes if complete is None else codes[complete]
    order = codes.argsort(kind="stable")
    batches = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    if len(codes) - len(batches) < MIN_ROWS - 1:
        raise InputError(
            f"{len(codes):,} rows in {count(len(batches), 'batch', 'batches')} leave too few to compare within one.\n"
            "Name the batches by a column whose values many rows share."
        )
    return batches


def two_valued(columns: Floats) -> Flags:
    """Which columns hold at most two values."""
    # Three different values at the top settle it for nearly every measured column.
    first, second, third = columns[:, :3].T
    found = (first == second) | (second == third) | (first == third)
    for place in np.flatnonzero(found):
        column = columns[place]
        found[place] = ((column == column.min()) | (column == column.max())).all()
    return found
