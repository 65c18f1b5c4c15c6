"""Tables as matrices of codes, so that rows can be mixed column by column and given back with their types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.arrays import as_numpy
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
MAX_FEATURES = 500


def as_frame(table: Any, name: str) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        try:
            table = pd.DataFrame(np.atleast_2d(as_numpy(table))).infer_objects()
        except ValueError as error:
            raise InputError(f"{name}: expected rows of one length ({error}).\nGive a data frame.") from error
    if table.empty:
        raise InputError(f"{name} is empty (shape {table.shape}).\nGive at least one row and two columns.")
    if not table.columns.is_unique:
        raise InputError(f"{name}: {listing(table.columns[table.columns.duplicated()])} is there twice.\nRename one.")
    return table


@dataclass(frozen=True, slots=True)
class Coding:
    """A number stands for itself, with NaN for a gap. Anything else, gaps too, stands as its index in `levels`."""

    columns: list[Any]
    dtypes: list[Any]
    levels: dict[int, Any]
    named: bool
    """Whether the caller gave a data frame, and so has a model that takes one."""

    @classmethod
    def of(cls, data: Any, others: Mapping[str, Any]) -> tuple[Self, list[Floats]]:
        """One coding for `data` and the tables that share its columns, and the codes of each."""
        first = as_frame(data, "data")
        if first.shape[1] < 2:
            raise InputError("data has one feature, so there is nothing to rank.\nGive at least two.")
        require_within(first.shape[1], MAX_FEATURES, where="data", unit="features", remedy="Drop or merge some.")
        frames = [first, *(_aligned(table, first, name) for name, table in others.items())]
        whole = pd.concat(frames, ignore_index=True)
        # Joining a category column with new values gives plain objects. A model may rely on the categories' order.
        for column, cells in first.select_dtypes("category").items():
            known = cells.cat.categories
            new = [value for value in whole[column].dropna().unique() if value not in known]
            whole[column] = whole[column].astype(cells.cat.add_categories(new).dtype)
        codes, levels = np.empty(whole.shape), {}
        for index, (column, cells) in enumerate(whole.items()):
            if _is_number(cells):
                codes[:, index] = cells.to_numpy(np.float64, na_value=np.nan)
                if np.isinf(codes[:, index]).any():
                    raise InputError(f'column "{column}" holds an infinity.\nReplace it, or leave the cell empty.')
            else:
                codes[:, index], _ = pd.factorize(cells, use_na_sentinel=False)
                # The cells themselves, since factorize turns None into NaN.
                levels[index] = cells.take(np.unique(codes[:, index], return_index=True)[1]).reset_index(drop=True)
        coding = cls(list(first.columns), list(whole.dtypes), levels, isinstance(data, pd.DataFrame))
        return coding, np.split(codes, np.cumsum([len(frame) for frame in frames])[:-1])

    def select(self, indices: Sequence[int]) -> Self:
        columns, dtypes = ([each[index] for index in indices] for each in (self.columns, self.dtypes))
        levels = {at: self.levels[index] for at, index in enumerate(indices) if index in self.levels}
        return replace(self, columns=columns, dtypes=dtypes, levels=levels)

    def frame(self, codes: Floats) -> pd.DataFrame:
        typed = {
            column: self.levels[index].take(codes[:, index].astype(np.intp)).reset_index(drop=True)
            if index in self.levels
            else pd.Series(codes[:, index]).astype(self.dtypes[index])
            for index, column in enumerate(self.columns)
        }
        return pd.DataFrame(typed, copy=False)

    def array(self, codes: Floats) -> NDArray[Any]:
        if self.levels:
            return self.frame(codes).to_numpy()
        return codes.astype(np.float32) if all(dtype == np.float32 for dtype in self.dtypes) else codes


def differ(first: Floats, second: Floats) -> Flags:
    """Where two arrays of codes differ. Two gaps are the same."""
    return (first != second) & ~(np.isnan(first) & np.isnan(second))


def _is_number(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf"


def _aligned(table: Any, data: pd.DataFrame, name: str) -> pd.DataFrame:
    frame = as_frame(table, name)
    if not isinstance(table, pd.DataFrame) and frame.shape[1] == data.shape[1]:
        frame = frame.set_axis(data.columns, axis=1)
    if missing := [column for column in data.columns if column not in frame.columns]:
        raise InputError(f"{name} has no column {listing(missing)}.\nGive it the columns of the data.")
    frame = frame[list(data.columns)]
    for column, ours in data.items():
        theirs = frame[column]
        if isinstance(ours.dtype, pd.CategoricalDtype):
            known = theirs.dropna().isin(ours.cat.categories).all()
            frame[column] = theirs.astype(ours.dtype if known else object)
        elif theirs.isna().all():
            frame[column] = ours.iloc[:0].reindex(range(len(frame))).array  # Gaps of our type, if it can hold any.
        elif _is_number(ours) != _is_number(theirs):
            raise InputError(
                f'{name}, column "{column}": found {theirs.dtype} where the data has {ours.dtype}.\nUse one type.'
            )
    return frame
