"""A table that was read. Columns get their types when asked for, so a flaw in an unused one stops nothing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped, listing, suggestion, warn
from seatrial.core.parallel import thread_map
from seatrial.io.spelling import folded
from seatrial.io.tables.cells import SPACE, Parsed, decimal_of, is_mostly_words, parse_numbers, utf8_bytes
from seatrial.io.tables.rows import cells_of, empty_rows, skip_flag
from seatrial.io.tables.source import Block, Decimal, TableFormat

if TYPE_CHECKING:
    import pandas as pd

_ROW_LABELS = re.compile(r"(Unnamed: 0(\.\d+)?)?")
_ROWS_FOR_THREADS = 20_000


class DataTable:
    """What `read_table` returns: `frame` gives a data frame, `numbers` an array and `labels` a column of text.

    A `column`, and each of `columns`, is a name in any letter case and spacing. `allow_missing` lets empty cells
    through, as NaN or `None`; without it, one raises an `InputError` that names its line. Only the readers make one,
    from a `block` of the file `name`, its `options`, the block's `first_row` and the `decimal` mark seen so far.
    """

    def __init__(
        self, block: Block, name: str, options: TableFormat, first_row: int = 0, decimal: Decimal | None = None
    ):
        self.name = name
        """The file's name, for messages."""
        self.first_row = first_row
        """The row of the file at which this chunk starts."""
        self.named = block.named
        """Whether the file names its columns. If not, they are "0", "1" and so on."""
        self._block, self._options, self._earlier_decimal = block, options, decimal
        self._cells: dict[str, pa.ChunkedArray] = {}
        for place, (column, cells) in enumerate(zip(block.cells.column_names, block.cells.columns, strict=True)):
            column = column.strip(SPACE)
            if column in self._cells:
                raise InputError(f'{name}: two columns are named "{column}".\nRename or remove one.')
            if not _ROW_LABELS.fullmatch(column) and (block.named or cells.null_count < len(cells) or len(cells) < 2):
                self._cells[column] = _plain_type(cells)
            elif cells.null_count < len(cells) and first_row == 0:
                warn(
                    f"{name}: column {place + 1} has no name, and was left out as the rows' labels. Name it to use it."
                )
        self.stated_text = {found for column in options.text if (found := self.lookup(column))}

    def __len__(self) -> int:
        return len(self._block.cells)

    @property
    def columns(self) -> list[str]:
        """The columns' names, in the file's order."""
        return list(self._cells)

    def lookup(self, column: str) -> str | None:
        """The file's spelling of a column's name, whatever its letter case and spacing, if it has that column."""
        if column in self._cells:
            return column
        matches = self._spellings.get(folded(column), [])
        if len(matches) > 1:
            raise InputError(f'{self.name}: "{column}" could be any of {listing(matches)}.\nSpell it exactly.')
        return matches[0] if matches else None

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for column in self._cells:
            spellings.setdefault(folded(column), []).append(column)
        return spellings

    def find(self, column: str) -> str:
        """As `lookup`, but a missing column is an error that names the nearest one."""
        if (found := self.lookup(column)) is None:
            hint = "" if self.named else " The file has no header; if it should, give --header-line."
            raise InputError(f'{self.name} has no column "{column}".\n{suggestion(column, self._cells)}{hint}')
        return found

    def without(self, columns: Iterable[str]) -> list[str]:
        """The names of all other columns."""
        left_out = {self.find(column) for column in columns}
        return [column for column in self._cells if column not in left_out]

    def place(self, row: int, column: str | None = None) -> str:
        """Where a cell is, for a message. `row` counts from this chunk's start."""
        empty = ", an empty row, which --skip-empty-rows leaves out" if self._is_empty[row] else ""
        line = "" if self._block.lines is None else f" (line {self._block.lines[row]}{empty})"
        return f"{self.name}, row {self.first_row + row}{line}" + (f', column "{column}"' if column else "")

    @cached_property
    def _is_empty(self) -> NDArray[np.bool_]:
        return empty_rows(self._block.cells)

    def _or_skip(self, row: int) -> str:
        """The sentence that ends the advice on a flawed row, which may be a note or a row of units."""
        is_text = self._block.is_grid and not self._is_empty[row]
        return f" If the row is no data, give {skip_flag(cells_of(self._block, row))}." if is_text else ""

    def labels(self, column: str, *, allow_missing: bool = False) -> NDArray[np.object_]:
        """A column as it was written, for groups, classes and ids: "007" and "NA" stay as they are. A gap is `None`."""
        encoded = pc.dictionary_encode(self._text(column, allow_missing).combine_chunks(), null_encoding="encode")
        return encoded.dictionary.to_numpy(zero_copy_only=False)[np.asarray(encoded.indices)]

    def _text(self, column: str, allow_missing: bool) -> pa.ChunkedArray:
        column = self.find(column)
        cells = self._cells[column]
        if pa.types.is_nested(cells.type):
            raise InputError(f'{self.name}, column "{column}": expected one value in each cell, found lists.')
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        if cells.null_count and not allow_missing:
            row = int(np.asarray(cells.is_null()).argmax())
            raise InputError(
                f"{self.place(row, column)}: the cell is empty.\nFill it in, or remove the row.{self._or_skip(row)}"
            )
        cells = cells.cast(pa.string())
        if all(utf8_bytes(chunk)[0].max() < 128 for chunk in cells.chunks):
            return cells
        distinct = cells.unique()
        composed = [cell and unicodedata.normalize("NFC", cell) for cell in distinct.to_pylist()]
        return pa.chunked_array([composed], pa.string()).take(pc.index_in(cells, distinct))

    def values(self, column: str) -> list[Any]:
        """A column's cells as Python holds them: text as written, lists as lists, and `None` for a gap."""
        return [None if cell != cell else cell for cell in self._cells[self.find(column)].to_pylist()]

    def is_list(self, column: str) -> bool:
        """Whether each cell is a list of numbers."""
        kind = self._cells[self.find(column)].type
        return hasattr(kind, "value_type") and (
            pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)
        )

    def is_numeric(self, column: str) -> bool:
        """Whether `frame` gives this column as numbers."""
        column = self.find(column)
        return self.is_list(column) or self._as_numbers_if_it_is(column) is not None

    def numbers(self, columns: Sequence[str] | None = None, *, allow_missing: bool = False) -> NDArray[np.float64]:
        """These columns, or all, as an (n, d) array. A column of equally long lists gives one column an entry."""

        def finite(column: str) -> NDArray[Any]:
            part = self._lists(column) if self.is_list(column) else self._strict_numbers(column)[:, None]
            if not np.isfinite(part).all() and (bad := np.isinf(part) if allow_missing else ~np.isfinite(part)).any():
                raise self._not_a_number(int(bad.any(axis=1).argmax()), column, "Fill it in, or remove the row.")
            return part

        if not (parts := self._map_columns(finite, columns)):
            raise InputError(f"{self.name}: no column of numbers is left to use.\nKeep at least one.")
        return np.concatenate(parts, axis=1, out=np.empty((len(self), sum(part.shape[1] for part in parts))))

    def frame(self, columns: Sequence[str] | None = None) -> "pd.DataFrame":
        """These columns, or all, typed: int64, float64 (NaN for a gap, 0 and 1 for false and true) or str."""
        import pandas as pd

        def typed(column: str) -> tuple[dict[str, Any], list[str]]:
            cautions: list[str] = []
            if self.is_list(column):
                entries = {f"{column}_{index}": entry for index, entry in enumerate(self._lists(column).T)}
                if taken := [name for name in entries if name in self._cells]:
                    raise InputError(f'{self.name}: "{taken[0]}" is a column and an entry of "{column}".\nRename one.')
                return entries, cautions
            if (values := self._as_numbers_if_it_is(column, cautions.append)) is None:
                return {column: pd.array(self._categories(column, cautions.append), dtype="str")}, cautions
            if np.isinf(values).any():
                raise self._not_a_number(int(np.isinf(values).argmax()), column, "Empty the cell, or remove the row.")
            whole = values.dtype.kind == "f" and (values == np.rint(values)).all() and np.abs(values).max() < 2**53
            return {column: values.astype(np.int64) if whole else values}, cautions

        arrays: dict[str, Any] = {}
        for part, cautions in self._map_columns(typed, columns):
            arrays |= part
            for caution in cautions:  # Here, so that they come in the columns' order.
                warn(caution)
        return pd.DataFrame(arrays, index=pd.RangeIndex(self.first_row, self.first_row + len(self)))

    def _map_columns(self, function: Callable[[str], Any], columns: Sequence[str] | None) -> list[Any]:
        names = self.columns if columns is None else map(self.find, columns)
        return thread_map(function, names, jobs=pa.cpu_count() if len(self) >= _ROWS_FOR_THREADS else 1)

    @cached_property
    def decimal(self) -> Decimal | None:
        """The decimal mark that the file's cells show, if they do."""
        return self._earlier_decimal or decimal_of(list(self._cells.values()))

    def _lists(self, column: str) -> NDArray[np.float64]:
        cells = self._cells[column]
        lengths = np.asarray(pc.list_value_length(cells).fill_null(0))
        if (uneven := lengths != lengths[0]).any():
            row = int(uneven.argmax())
            raise InputError(
                f"{self.place(row, column)}: found {lengths[row]} numbers where the first row has {lengths[0]}.\n"
                "Give every row a list of the same length."
            )
        return pc.list_flatten(cells).to_numpy().astype(np.float64).reshape(len(cells), lengths[0])

    def parsed(self, column: str) -> Parsed:
        """A column, by its exact name, as numbers, with the rows whose cells are no numbers."""
        cells, none = self._cells[column], np.empty(0, dtype=np.intp)
        if pa.types.is_string(cells.type):
            parsed = parse_numbers(cells, self._options.decimal, lambda: self.decimal, self._block.decimal)
        elif pa.types.is_nested(cells.type):
            parsed = Parsed(np.full(len(cells), np.nan), np.arange(len(cells)))
        else:
            parsed = Parsed(cells.cast(pa.float64(), safe=False).to_numpy(), none)
        if parsed.ambiguous is not None and 2 * len(parsed.unreadable) < len(cells):
            raise InputError(
                f'{self.place(parsed.ambiguous, column)}: "{cells[parsed.ambiguous]}" could hold a decimal mark or a '
                "thousands separator.\nSay which mark is the decimal one: --decimal point or --decimal comma."
            )
        return parsed

    def _strict_numbers(self, column: str) -> NDArray[Any]:
        parsed = self.parsed(column)
        if len(parsed.unreadable):
            raise self._not_a_number(int(parsed.unreadable[0]), column, "Mend the cell, or leave the column out.")
        return parsed.values

    def _as_numbers_if_it_is(self, column: str, warn: Callable[[str], None] = warn) -> NDArray[Any] | None:
        if column in self.stated_text or is_mostly_words(self._cells[column]):
            return None
        parsed = self.parsed(column)
        if not (words := len(parsed.unreadable)):
            # "None" or "NA" with no number beside it is a category.
            return (
                None if np.isnan(parsed.values).all() and self._cells[column].null_count < len(self) else parsed.values
            )
        numbers = parsed.values[~np.isnan(parsed.values)]
        # A few codes such as 0, 1, 2 and "3+" are categories. A stray word among measurements is a mistake.
        if len(numbers) > words and (len(np.unique(numbers)) > 10 or words == 1 or words < 0.01 * len(numbers)):
            advice = f'Mend or empty the cell, or read the column as text with --text-column "{column}".'
            raise self._not_a_number(int(parsed.unreadable[0]), column, advice)
        if len(numbers) > words:
            warn(
                f"{self.place(int(parsed.unreadable[0]), column)}: text among numbers, so the column was read as text."
            )
        return None

    def _categories(self, column: str, warn: Callable[[str], None]) -> pa.ChunkedArray:
        texts = self._text(column, allow_missing=True)
        # Ids and free text are not categories.
        if len(texts.slice(0, 1000).unique()) < 1000:
            spellings = Counter(label.casefold() for label in texts.unique().to_pylist() if label)
            if twins := sum(times for times in spellings.values() if times > 1):
                warn(f'{self.name}, column "{column}": {twins:,} values differ only in letter case, and count apart.')
        return texts

    def _not_a_number(self, row: int, column: str, advice: str) -> InputError:
        cell = self._cells[column][row].as_py()
        found = "an empty cell" if cell is None else f'"{clipped(str(cell))}"'
        return InputError(
            f"{self.place(row, column)}: expected a finite number, found {found}.\n{advice}{self._or_skip(row)}"
        )


def _plain_type(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Categories, dates and every width of string as plain text; numbers and lists as they are."""
    if cells.type == pa.string():
        return cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_nested)
    if any(test(cells.type) for test in tests):
        return cells
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:
        return pa.chunked_array([[None if cell is None else repr(cell) for cell in cells.to_pylist()]], pa.string())
