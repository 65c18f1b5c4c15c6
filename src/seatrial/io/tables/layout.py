"""Where the table is in a grid of text: under which title rows, and with which header."""

import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise, takewhile

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.wording import count
from seatrial.io.tables.cells import MISSING
from seatrial.io.tables.rows import is_among, row_text
from seatrial.io.tables.source import MAX_COLUMNS, Block, Decimal, TableFormat

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells without surrounding space."""

_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|NaN|inf|Inf)")
_YEAR = re.compile(r"(19|20)\d\d")
_RULE = re.compile(r"[-+=: ]*")
_FAILURE = re.compile(
    r"^(error|fail(ed|ure)?|skip(ped)?|missing|unscored|crash(ed)?|timeout)$|timed out|: ", re.IGNORECASE
)
_NO_NAME = re.compile(r"^(ERROR|FAIL(ED)?|(?i:timeout|crashed|unscored))$|(?i:timed out|error: )")
_ASK = "Give the header's line with --header-line N, or --header-line 0 if there is none."


@dataclass(frozen=True, slots=True)
class Layout:
    names: list[str]
    """One for each cell of a row. A column that the header leaves blank has the name ""."""
    first_line: int
    """The rows from this line on are data."""
    named: bool
    separator: str
    """Between the cells of a text file. A sheet has none."""

    @property
    def needed(self) -> int:
        """The cells that a row must have: those up to the last named column."""
        return max(index for index, column in enumerate(self.names) if column or not index) + 1

    def block(self, cells: pa.Table, lines: NDArray[np.int64]) -> Block:
        decimal: Decimal | None = None if self.separator == ";" else "point"
        return Block(cells.rename_columns(self.names), lines, decimal, self.named, is_grid=True)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_rule(cells: list[str]) -> bool:
    """A line that an SQL shell or a Markdown table draws between rows."""
    return all(map(_RULE.fullmatch, cells)) and any("---" in cell for cell in cells)


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in MISSING


def find_layout(records: list[Record], name: str, options: TableFormat, separator: str = "") -> Layout:
    """Find the header among a file's first records."""
    ruled = separator == "|"  # As in Markdown, where any dashes may underline the header.
    header_line, every = options.header_line, records
    records = [(line, cells) for line, cells in every if any(cells) and not is_rule(cells)]
    if not records:
        raise InputError(f"{name} is empty.\nGive a table with at least one row.")
    require_within(
        max(len(cells) for _, cells in records), MAX_COLUMNS, where=name, unit="columns", remedy="Save it as NPY."
    )

    def under(line: int, header: list[str]) -> Layout:
        below = line + 1 + sum(cell.count("\n") for cell in header)
        below, rule = next(((start, cells) for start, cells in every if start > line), (below, []))
        # Fewer dashes than a column's name has letters are a gap.
        pairs, least = zip(rule, header, strict=False), 3 if ruled else 80
        is_underlined = is_rule(rule) and all(len(dashes) >= min(len(cell), least) for dashes, cell in pairs)
        if is_underlined and not ruled:
            warn(f"{name}, line {below}: skipped the dashes that underline the header.")
        return Layout(_names(header), below + is_underlined, named=True, separator=separator)

    if header_line:
        if not (headers := [cells for line, cells in records if line == header_line]):
            raise InputError(f"{name}, line {header_line}: there is no header here.\n{_ASK}")
        return under(header_line, headers[0])
    records = _without_skipped(records, options) if options.skip_rows else records
    start = _first_table_row(records)
    (line, first), below = records[start], [cells for _, cells in records[start + 1 :]]
    if first[0].startswith("#") and below and is_number(below[0][0]):
        # NumPy's savetxt writes its header as a comment.
        first = [first[0].lstrip("# ") or "#", *first[1:]]
    named = header_line != 0 and _is_header(first, below, f"{name}, line {line}")
    # Without a header there is nothing for a title to stand above: all but a narrow comment may be a row.
    above = (
        records[:start] if named else list(takewhile(lambda each: _is_comment(each[1], len(first)), records[:start]))
    )
    if above:
        warn(f"{name}: skipped {count(len(above), 'line')} above the table, from line {above[0][0]}.")
    if not named:
        names = [str(index) for index in range(len(first))]
        return Layout(names, above[-1][0] + 1 if above else every[0][0], named=False, separator=separator)
    _require_titles(above, records[start], name)
    for index, cell in enumerate(first[1:], 1):
        if not cell and any(first[:index]) and any(index < len(cells) and cells[index] for cells in below):
            raise InputError(f"{name}, line {line}: column {index + 1} has values but no name.\nName it. {_ASK}")
    return under(line, first)


def _without_skipped(records: list[Record], options: TableFormat) -> list[Record]:
    """A full row that could be the header stays, since --skip-row may mean its repeats."""
    header = records[_first_table_row(records)]
    could_name = len(header[1]) > 1 and all(header[1][1:])
    kept = [each for each in records if (each is header and could_name) or not is_among(each[1], options.skip_rows)]
    return kept or records


def _is_comment(cells: list[str], width: int) -> bool:
    return cells[0].startswith("```") or (cells[0].startswith("#") and (len(cells) != width or width == 1))


def _require_titles(above: list[Record], record: Record, name: str) -> None:
    """Refuse where what was taken for a title could be a row, or the header of a column that starts with a word."""
    line, header = record
    for at, cells in above:
        if len(cells) == len(header) and all(_is_value(cell) for cell in cells if cell):
            raise InputError(f"{name}, line {at}: {clipped(row_text(cells))} could be a title or a row.\n{_ASK}")
    if above and sum(map(bool, header)) == 1:
        words = [row_text(cells) for _, cells in above]
        is_name_above = any(word.isidentifier() and word.islower() for word in words)
        is_note = header[0].startswith("#") and not words[-1].startswith("#")
        if is_name_above or is_note or _FAILURE.search(row_text(header)):
            raise _unclear_header(header, f"{name}, line {line}")


def _first_table_row(records: list[Record]) -> int:
    """Pass over titles: rows that are narrower than the table, or that fill at most half of its columns."""
    widths = Counter(len(cells) for _, cells in records if not cells[0].startswith("#"))
    width = max(widths, key=lambda each: (widths[each], each), default=1)
    filled = [{index for index, cell in enumerate(cells) if cell} for _, cells in records]
    used = set().union(*(indices for indices, (_, cells) in zip(filled, records, strict=True) if len(cells) == width))
    if len(used) == 1:
        # A lone column has no width to tell a title by, but over numbers only the last text can be its name.
        texts = [index for index, (_, cells) in enumerate(records[:10]) if not _is_value("".join(cells))]
        numeric = all(_is_value("".join(cells)) for _, cells in records[len(texts) :])
        return len(texts) - 1 if texts and numeric and len(texts) < len(records) / 2 else 0
    for index, ((_, cells), indices) in enumerate(zip(records, filled, strict=True)):
        if not used:
            break
        numbers = all(is_number(cells[each]) for each in indices) and len(cells) >= width
        under_an_index = indices == used - {min(used)}
        is_comment = cells[0].startswith("#") and len(cells) != width
        if not is_comment and (2 * len(indices) > len(used) or under_an_index or (numbers and len(indices) > 1)):
            return index
    return 0


def _is_header(first: list[str], below: list[list[str]], where: str) -> bool:
    numbers = [index for index, cell in enumerate(first) if is_number(cell)]
    # Beside numbers, NA is a gap in the first row and not a name.
    texts = [index for index, cell in enumerate(first) if cell and not (numbers and _is_value(cell))]
    columns = [[cells[index] for cells in below if index < len(cells) and cells[index]] for index in range(len(first))]
    # So it is over numbers.
    gaps = [index for index in texts if _is_value(first[index]) and any(map(is_number, columns[index]))]
    texts = [index for index in texts if index not in gaps]
    if texts:
        over_numbers = [first[index] for index in texts if any(map(is_number, set(columns[index])))]
        if over_numbers and not numbers and all(map(_NO_NAME.search, over_numbers)):
            raise _unclear_header(first, where)
        if len(texts) == sum(map(bool, first)) or any(all(map(is_number, columns[index])) for index in texts):
            return True
        # Text over text and numbers over numbers: a first row of data, unless its numbers could be names.
        if any(first[index] in columns[index] for index in texts):
            return False
        if not numbers:
            raise _unclear_header(first, where)
        return _are_names([first[index] for index in numbers], [columns[index] for index in numbers], first, where)
    counted = first[1:] if not first[0] else first
    if len(counted) > 1 and all(map(_YEAR.fullmatch, counted)) and not any(map(_YEAR.fullmatch, chain(*below[:1]))):
        return True
    if not counted or counted != [str(index) for index in range(len(counted))]:
        if _stands_apart([first[index] for index in numbers], [columns[index] for index in numbers]):
            raise _unclear_header(first, where)
        return False
    # pandas names a bare array's columns 0, 1, 2, which a row of small whole numbers could equally be.
    has_index = not first[0] and len(set(columns[0])) == len(below)
    if len(counted) > 3 or has_index or not any(cell.lstrip("-").isdigit() for cells in below for cell in cells):
        return True
    if len(first) == 1:
        return False
    raise _unclear_header(first, where)


def _are_names(numbers: list[str], columns: list[list[str]], first: list[str], where: str) -> bool:
    """Numbers that name columns are years, count up or stand over text; others that rise may be names or data."""
    if not any(map(is_number, chain(*columns))):
        return True
    are_years = all(map(_YEAR.fullmatch, numbers)) and not any(map(_YEAR.fullmatch, columns[0][:1]))
    counts = any(numbers == [str(start + step) for step in range(len(numbers))] for start in (0, 1))
    if are_years or (counts and (len(numbers) > 2 or not any(cell in ("0", "1") for cell in chain(*columns)))):
        return True
    if (np.diff(_floats(numbers)) <= 0).any() and not _stands_apart(numbers, columns):
        return False
    raise _unclear_header(first, where)


def _stands_apart(numbers: list[str], columns: list[list[str]]) -> bool:
    """Whether distinct numbers may be names, such as wavelengths: each is far from its column, or they step evenly."""
    if not 1 < len(set(numbers)) == len(numbers):
        return False

    def is_far(value: float, below: list[float]) -> bool:
        return len(below) > 4 and max(min(below) - value, value - max(below)) > max(below) - min(below) > 0

    def steps_evenly(row: list[float]) -> bool:
        return len(row) > 3 and all(math.isclose(b - a, row[1] - row[0]) for a, b in pairwise(row))

    first, second = _floats(numbers), _floats([column[0] for column in columns if column])
    return all(map(is_far, first, map(_floats, columns))) or (
        len(second) == len(first)
        and steps_evenly(first)
        and not steps_evenly(second)
        and any(value % 1 for value in second)
    )


def _floats(cells: list[str]) -> list[float]:
    """The cells that are plain numbers, with either decimal mark."""
    numbers = []
    for cell in cells:
        with suppress(ValueError):
            numbers.append(float(cell.replace(",", ".")))
    return list(filter(math.isfinite, numbers))


def _unclear_header(first: list[str], where: str) -> InputError:
    # The flag holds for all of a command's tables, so the file itself may be the only place to settle it.
    return InputError(
        f"{where}: {clipped(','.join(first))} could be the columns' names or the first row.\n"
        f"{_ASK} Or start the file with a line of names, such as name,weight."
    )


def _names(cells: list[str]) -> list[str]:
    return [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells]
