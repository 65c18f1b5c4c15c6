"""A table's columns as a saved model was trained on them, which need not be as we would read them."""

import csv
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError, listing
from seatrial.engines.categories import GAP_WORDS, Column
from seatrial.engines.model_columns import feature_names, model_columns, model_frame
from seatrial.engines.native.base import NativeModel, column_indices, stored_names
from seatrial.io.tables import DataTable, read_table


def feature_columns(table: DataTable, model: Any, left_out: Iterable[str]) -> list[str]:
    """The columns that a fitted `model` names, in its order and spelling, or else all that are not `left_out`."""
    offered = table.without(left_out)
    if (names := feature_names(model)) is None:
        return offered
    if needed := [name for name in names if find_stored(table, name) not in offered]:
        raise InputError(f"the model takes {listing(needed)} as a feature.\nLeave it out of --target and --drop.")
    return names


def read_features(
    file: "TableFile", model: Any, left_out: Iterable[str], *, na: str | None, spaces: str | None, by_position: bool
) -> Any:
    """What to call a fitted `model` on, for the rows of one table."""
    names = feature_columns(file.table, model, left_out)
    reader = ModelReader.of(model, file, names, na, spaces)
    require_order(file.table, model, names, by_position)
    return model_frame(model, reader.frame(file))


def require_order(table: DataTable, model: Any, names: list[str], by_position: bool) -> None:
    if table.named and not by_position and feature_names(model) is None:
        raise InputError(
            f"the model was trained on an array, so it does not know its columns, and {table.name} has "
            f"{listing(names, 8)}.\nIf that is the order of training, say so with --by-position. If not, reorder them."
        )


def training_categories(path: str | PathLike[str], model: NativeModel) -> dict[int, list[Any]]:
    """Each column's categories as pandas codes them: as a Parquet file states them, or else sorted."""
    if path == "codes":
        model.has_plain_codes = True
        return {}
    file = TableFile(read_table(Path(path)), Path(path))
    if (frame := file.by_pandas()).empty:
        raise InputError(f"{file.table.name} is not a table that pandas reads unaided.\nSave it as CSV or Parquet.")
    if (names := feature_names(model)) is not None:
        frame = frame.iloc[:, column_indices(names, frame.columns, file.table.name)]
    elif frame.shape[1] != model.n_features_in_:
        raise InputError(
            f"{file.table.name} has {frame.shape[1]} columns, and the model takes {model.n_features_in_} without names."
            "\nGive --categories a table of just those, in the order of training."
        )
    coded = model.coded_columns() | {at for at, dtype in enumerate(frame.dtypes) if dtype.kind == "O"}
    categories = {at: frame.iloc[:, at].astype("category").cat.categories.tolist() for at in coded}
    for at in coded - model.categories.keys():
        model.require_categories(at, categories[at], frame.columns[at])
    return categories


def find_stored(table: DataTable, name: str) -> str:
    """The table's spelling of a name that a model's file may have changed."""
    renamed = [] if table.lookup(name) else [each for each in table.without([]) if name in stored_names(each)]
    return renamed[0] if len(renamed) == 1 else table.find(name)


@dataclass(frozen=True)
class TableFile:
    table: DataTable
    path: Path

    def frame(self, names: list[str]) -> pd.DataFrame:
        """The columns as we read them, under these names however the file spells them."""
        spelt = {find_stored(self.table, name): name for name in names}
        return self.table.frame(list(spelt)).rename(columns=spelt)

    @cached_property
    def is_parquet(self) -> bool:
        if not self.path.is_file():
            return False
        with self.path.open("rb") as stream:
            return stream.read(4) == b"PAR1"

    @cached_property
    def _typed(self) -> pd.DataFrame:
        return self.by_pandas()

    @cached_property
    def _written(self) -> pd.DataFrame:
        return self.by_pandas(dtype=str, keep_default_na=False)

    def by_pandas(self, **settings: Any) -> pd.DataFrame:
        """The file as pandas reads it, if it finds the same rows unaided."""
        if not self.path.is_file():
            return pd.DataFrame()
        settings["header"] = 0 if self.table.named else None
        try:
            # Only its slow engine finds another separator than the comma.
            has_commas = self.is_parquet or pd.read_csv(self.path, nrows=0).shape[1] > 1
            settings |= {"low_memory": False} if has_commas else {"sep": None, "engine": "python"}
            frame = pd.read_parquet(self.path) if self.is_parquet else pd.read_csv(self.path, **settings)
        except (ValueError, csv.Error):
            return pd.DataFrame()
        frame = frame.reset_index(drop=True).rename(columns=lambda name: " ".join(str(name).split()))
        return frame.loc[:, ~frame.columns.duplicated()] if len(frame) == len(self.table) else pd.DataFrame()

    def typed(self, name: str) -> pd.Series | None:
        """A column with the type that pandas gives it."""
        return self._typed.get(find_stored(self.table, name))

    def written(self, name: str) -> pd.Series | None:
        """A column's text with the spaces around it, which we trim."""
        cells = self._written.get(find_stored(self.table, name))
        return None if cells is None else cells.fillna("")


@dataclass(frozen=True, slots=True)
class ModelReader:
    """Reads the training table, and any other with its columns, for one fitted model."""

    names: list[str]
    columns: list[Column]
    is_text: list[bool]
    na: str | None
    spaces: str | None
    """With `na`, how the user says that text was read for training. Needed where a model lists no categories."""

    @classmethod
    def of(cls, model: Any, training: TableFile, names: list[str], na: str | None, spaces: str | None) -> Self:
        """`names` are the model's columns in its order, of which none holds lists."""
        if getattr(model, "n_features_in_", 0) not in (0, len(names)):
            raise InputError(
                f"the model takes {model.n_features_in_} columns, and {training.table.name} gives {len(names)}.\n"
                "Name the target with --target, and other columns that are not features with --drop."
            )
        is_text = [_holds_text(training.table, find_stored(training.table, name)) for name in names]
        types = pd.DataFrame(columns=names).astype(
            {n: object if t else float for n, t in zip(names, is_text, strict=True)}
        )
        columns = model_columns(model, types)
        for index, (name, column) in enumerate(zip(names, columns, strict=True)):
            theirs = training.typed(name) if column.is_opaque else None
            # "5%", or numbers among which "?" stands, are numbers to us and text to pandas.
            is_text[index] |= column.takes_text or (theirs is not None and theirs.dtype.kind in "OM")
            if column.categories is None and not column.is_opaque:
                if is_text[index]:
                    training.table.is_numeric(
                        find_stored(training.table, name)
                    )  # Points at a stray word among numbers.
                if column.takes_codes or (is_text[index] and isinstance(model, NativeModel)):
                    _require_codes(training.table, find_stored(training.table, name), is_text[index])
        return cls(names, columns, is_text, na, spaces)

    def frame(self, file: TableFile) -> pd.DataFrame:
        readings = zip(self.names, self.columns, self.is_text, strict=True)
        return pd.DataFrame(
            {
                name: self._cells(file, find_stored(file.table, name), column, is_text)
                for name, column, is_text in readings
            }
        )

    def _cells(self, file: TableFile, name: str, column: Column, is_text: bool) -> pd.Series:
        is_opaque = column.is_opaque and column.categories is None
        theirs = file.typed(name) if is_opaque or (is_text and file.is_parquet) else None
        if theirs is not None and file.is_parquet:
            return theirs  # The file itself states the type, and keeps the spaces.
        if not is_text:
            ours = _numbers(file.table, name)
            if column.recognises is not None:
                return _best_spelling(ours, file.written(name), column.recognises)
            is_same = theirs is not None and theirs.dtype.kind in "iufb" and np.allclose(ours, theirs, equal_nan=True)
            return ours.astype(theirs.dtype) if theirs is not None and is_same else ours
        trimmed = pd.Series(file.table.labels(name, allow_missing=True), dtype="str")
        return self._as_stated(file, name, trimmed) if is_opaque else trimmed

    def _as_stated(self, file: TableFile, name: str, trimmed: pd.Series) -> pd.Series:
        def unsettled(differs: pd.Series, what: str, advice: str) -> InputError:
            return InputError(
                f"{file.table.place(int(differs.argmax()), name)}: the model does not say whether {what} in training."
                f"\n{advice} If you replaced such values before training, save that table and give it instead."
            )

        cells, written = trimmed.fillna(""), file.written(name)
        if written is not None and self.spaces != "strip" and (padded := written != written.str.strip()).any():
            if self.spaces is None:
                advice = "Give --spaces keep if they were, as by pandas.read_csv, or else --spaces strip."
                raise unsettled(padded, "the spaces around this cell were kept", advice)
            cells = written
        is_gap = cells.isin(GAP_WORDS)
        if self.na is None and (words := is_gap & (cells != "")).any():
            advice = "Give --na gap if it was, as to pandas.read_csv, or --na text, as with keep_default_na=False."
            raise unsettled(words, f'"{cells[words].iloc[0]}" was a gap', advice)
        return cells if self.na == "text" else cells.mask(is_gap)


def _require_codes(table: DataTable, column: str, is_text: bool) -> None:
    """Only 0, 1, 2 and so on, with none left out, are their own codes however they were coded."""
    if not is_text:
        distinct = np.unique(_numbers(table, column).dropna())
        if np.array_equal(distinct, np.arange(len(distinct))):
            return
    raise InputError(
        f'{table.name}, column "{column}": the model takes codes for these values, and its file does not list them.\n'
        'If they were coded by pandas, as with astype("category"), give the training table with --categories FILE. '
        + ("If not, give a table of the codes." if is_text else "If these are the codes, give --categories codes.")
    )


def _best_spelling(
    numbers: pd.Series, written: pd.Series | None, recognises: Callable[[Sequence[str]], Any]
) -> pd.Series:
    """Categories that look like numbers, as 7, "007" or "7.0": whichever the model knows most of."""
    spellings = [numbers.map(lambda value: str(int(value) if value % 1 == 0 else value), na_action="ignore")]
    if written is not None:
        spellings += [written.mask(numbers.isna()), written.str.title().mask(numbers.isna())]  # As str(True).
    spellings.append(numbers.astype(float).map(str, na_action="ignore"))
    best = max(spellings, key=lambda cells: recognises(list(cells.value_counts().index[:1000])).sum())
    return numbers if best is spellings[0] else best


def _holds_text(table: DataTable, column: str) -> bool:
    parsed = table.parsed(column)
    only_words = np.isnan(parsed.values).all() and any(table.values(column))
    return column in table.stated_text or len(parsed.unreadable) > 0 or bool(only_words)


def _numbers(table: DataTable, name: str) -> pd.Series:
    values = table.numbers([name], allow_missing=True)[:, 0]
    return pd.Series(values) if np.isnan(values).any() else table.frame([name]).iloc[:, 0]
