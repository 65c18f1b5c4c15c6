"""A column's values as a fitted model knows them. Readers differ on spaces, on "NA", and on what is a number."""

import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.wording import count, number

GAP_WORDS = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"}
    | {"NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
"""What `pandas.read_csv` takes for a gap."""
# A value this common would have been in any random part of the table that the model was trained on.
_COMMON_ROWS, _COMMON_SHARE = 10, 0.01
_FEWEST_VALUES = 10


class Span(NamedTuple):
    """An interval that a column's training values reached into."""

    low: float
    high: float
    is_whole: bool = False
    """Whether it held them all."""

    def contradicts(self, values: np.ndarray) -> bool:
        """Whether these values cannot be a random part of the training column."""
        if self.is_whole:
            rounding = 1e-4 * max(abs(self.low), abs(self.high))  # Training may have been in single precision.
            return bool(((values < self.low - rounding) | (values > self.high + rounding)).mean() > 0.5)
        least, most = values.min(), values.max()
        # The margin is for a small part, which can lack the tail in which the model splits.
        return bool(max(self.low - most, least - self.high) > min(self.high - self.low, most - least) / 2 > 0)


@dataclass(slots=True)
class Column:
    """How a model takes one column."""

    categories: list[Any] | None = None
    """The values that it knows, if it lists them."""
    is_complete: bool = True
    """Whether those are all that it met in training, and not a choice of the user's."""
    gap_marker: tuple[Any, ...] = ()
    """What stands for a gap, if the model takes gaps."""
    needs_dtype: bool = False
    """Whether it must come with pandas' type `category`."""
    is_opaque: bool = False
    """Whether it goes to a step that may take text, and does not say which."""
    recognises: Callable[[Sequence[str]], Any] | None = None
    """For a model that keeps hashes of its categories: which of some texts it shows that it knows."""
    takes_codes: bool = False
    """Whether the model takes the codes of categories, and does not say which category has which."""
    spans: list[Span] = field(default_factory=list)
    """Intervals that its numbers reached into in training."""
    _spellings: dict[Hashable, list[Any]] = field(default_factory=dict, repr=False)

    def learn(self, categories: Iterable[Any], *, complete: bool = True) -> None:
        listed = np.asarray(list(categories), dtype=object).tolist()
        self.gap_marker = self.gap_marker or tuple(each for each in listed if pd.isna(each))[-1:]
        self.categories = list(dict.fromkeys([*(self.categories or ()), *(v for v in listed if not pd.isna(v))]))
        self.is_complete &= complete
        self._spellings = {}
        for known in dict.fromkeys([*self.categories, *(each for each in self.gap_marker if not pd.isna(each))]):
            self._spellings.setdefault(_spelling(known), []).append(known)

    def merge(self, other: "Column") -> None:
        """Add what a model at the end of a pipeline knows of this column."""
        if other.categories is not None:
            self.learn_dtype(other.categories)
        self.is_opaque |= other.is_opaque
        self.takes_codes |= other.takes_codes
        self.recognises = self.recognises or other.recognises
        self.spans += other.spans

    def learn_dtype(self, categories: Iterable[Any]) -> None:
        self.needs_dtype, self.gap_marker = True, self.gap_marker or (np.nan,)
        self.learn(categories)

    @property
    def takes_text(self) -> bool:
        return any(isinstance(each, str) for each in self.categories or ())

    def conform(self, cells: pd.Series) -> pd.Series:
        """The cells in the model's own spelling and type. One that it never saw stays as it is."""
        if self.categories is None or (cells.dtype.kind in "iufb" and not self.takes_text and not self.needs_dtype):
            return cells
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        values = [self._known_as(value, cells.name)[0] for value in distinct]
        if self.needs_dtype:
            categories = dict.fromkeys([*self.categories, *(value for value in values if not pd.isna(value))])
            spelt = pd.Series(pd.Categorical(values, categories=list(categories)))
        else:
            # An encoder of text cannot even compare its categories with an unseen number.
            kept = [value if not self.takes_text or pd.isna(value) else self._as_text(value) for value in values]
            spelt = pd.Series(kept, dtype=object if self.takes_text else None)
        return spelt.take(codes).set_axis(cells.index).rename(cells.name)

    def unseen(self, cells: pd.Series) -> dict[Any, int]:
        """The values that the model never saw, each with its number of rows."""
        counts = cells.value_counts(dropna=False)
        return {value: rows for value, rows in counts.items() if rows and not self._known_as(value, cells.name)[1]}

    def _as_text(self, value: Any) -> Any:
        return value if value in self._spellings.get(_spelling(value), ()) else str(value)

    def _known_as(self, value: Any, column: Any) -> tuple[Any, bool]:
        is_gap = bool(pd.isna(value))
        matches = self._spellings.get("" if is_gap else _spelling(value), [])
        if is_gap and self.gap_marker:
            return self.gap_marker[0], True
        if not is_gap and value in matches:
            return matches[matches.index(value)], True
        if len(matches) > 1:
            raise InputError(
                f'column "{column}": the model knows "{clipped(str(value))}" in {len(matches)} spellings, which differ '
                "only in spaces or zeros.\nGive the table from Python, as it was read for training."
            )
        if matches:
            return matches[0], True
        if self.gap_marker and _spelling(value) in GAP_WORDS:
            return self.gap_marker[0], True
        return value, False


def _spelling(value: Any) -> Hashable:
    """What " 7", "007", 7 and 7.0 have in common, and "TRUE" and True."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float | np.number | np.bool_) else str(value)
    text = unicodedata.normalize("NFC", value).strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with suppress(ValueError):
            if text not in GAP_WORDS and "_" not in text and (parsed := kind(text)) == parsed:
                return parsed
    return text


def unseen_values(columns: list[Column], training: pd.DataFrame, others: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Each value that the model never saw, by table and column. Refuses a `training` table that cannot be its own."""
    lines = []
    for index, column in enumerate(columns):
        cells = training.iloc[:, index]
        if column.categories is not None:
            _require_trained_on(column, cells)
        elif column.is_opaque and cells.dtype.kind == "O":
            column = Column()
            column.learn(cells.drop_duplicates())
        else:
            _require_same_range(column, cells)
            continue
        for name, table in {"data": training, **others}.items():
            if unseen := column.unseen(table.iloc[:, index]):
                warn(
                    f'{name}, column "{cells.name}": the model never saw {count(len(unseen), "value")}, in '
                    f"{count(sum(unseen.values()), 'row')}. The table `unseen` lists them."
                )
                lines += [(name, cells.name, value, rows) for value, rows in unseen.items()]
    return pd.DataFrame(lines, columns=["table", "column", "value", "rows"])


def _require_same_range(column: Column, cells: pd.Series) -> None:
    if cells.dtype.kind not in "iuf" or cells.nunique() < _FEWEST_VALUES:
        return
    values = cells.dropna().to_numpy(np.float64)
    # An imputer replaces its marker, such as 0 or -999, before the later steps see it.
    values = values[~np.isin(values, [each for each in column.gap_marker if isinstance(each, int | float)])]
    for span in column.spans:
        if span.contradicts(values):
            raise InputError(
                f'data, column "{cells.name}": found values from {number(values.min())} to {number(values.max())}, '
                f"where the model met values around {number(span.low)} to {number(span.high)}.\n"
                "Give the table as the model was trained on it: "
                "with its columns in that order, and scaled or changed in the same way."
            )


def _require_trained_on(column: Column, cells: pd.Series) -> None:
    # Where the model takes no gaps, an empty cell can only be its empty text.
    words = GAP_WORDS.intersection(column.categories or ()) - set(() if column.gap_marker else [""])
    if words and cells.isna().any() and (words := words - {_spelling(each) for each in cells.dropna().unique()}):
        raise InputError(
            f'data, column "{cells.name}": found gaps, and nowhere the value "{min(words)}" that the model knows.\n'
            "Give the table as the model was trained on it. pandas keeps such text with keep_default_na=False."
        )
    unseen = column.unseen(cells)
    value, rows = max(unseen.items(), key=lambda entry: entry[1], default=(None, 0))
    is_common = rows >= max(_COMMON_ROWS, _COMMON_SHARE * len(cells)) or sum(unseen.values()) == len(cells)
    if is_common and column.is_complete:
        shown = "a gap" if pd.isna(value) else f'"{clipped(str(value))}"'
        raise InputError(
            f'data, column "{cells.name}": found {shown} in {count(rows, "row")}, which the model never saw.\n'
            "Give the table as the model was trained on it, with the same rows left out and the same values replaced."
        )
