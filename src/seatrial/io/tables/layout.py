"""Where the table is in a grid of text: under which title rows, with which header, above which footer."""

import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.limits import require_within
from seatrial.core.wording import count
from seatrial.io.tables.cells import MISSING
from seatrial.io.tables.source import MAX_COLUMNS, Block, Decimal

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells without surrounding space."""

SPACE = " \t\n\r\u00a0\u202f\u200b\ufeff"
_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|NaN|inf|Inf)")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)
_RULE = re.compile(r"[-+=: ]*")
_ROW_COUNT = re.compile(r"\(\d+ rows?( affected)?\)|\d+ rows? (in set.*|selected\.?)")
# What a note looks like, and what in the cells above it would make that look ordinary: a mark, or a sentence.
_NOTE_LOOKS = ((r"^(#|---)", r"^(#|---)"), (r" \S+ |: ", " "))
_ASK = "Give the header's line with --header-line N, or --header-line 0 if there is none."


@dataclass(frozen=True, slots=True)
class Layout:
    names: list[str]
    """One for each cell of a row. A column that the header leaves blank has the name ""."""
    first_line: int
    """The rows from this line on are data."""
    named: bool


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_rule(cells: list[str]) -> bool:
    """A line that an SQL shell or a Markdown table draws between rows."""
    return all(map(_RULE.fullmatch, cells)) and any("---" in cell for cell in cells)


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in MISSING


def find_layout(records: list[Record], name: str, header_line: int | None) -> Layout:
    """Find the header among a file's first records."""
    starts = [line for line, cells in records if not is_rule(cells)]
    last_line = records[-1][0] + sum(cell.count("\n") for cell in records[-1][1]) if records else 0

    def after(line: int) -> int:
        return next((start for start in starts if start > line), last_line + 1)

    records = [(line, cells) for line, cells in records if any(cells) and not is_rule(cells)]
    if not records:
        raise InputError(f"{name} is empty.\nGive a table with at least one row.")
    require_within(
        max(len(cells) for _, cells in records), MAX_COLUMNS, where=name, unit="columns", remedy="Save it as NPY."
    )
    if header_line:
        stated = [cells for line, cells in records if line == header_line]
        if not stated:
            raise InputError(f"{name}, line {header_line}: there is no header here.\n{_ASK}")
        return Layout(_names(stated[0]), after(header_line), named=True)
    start = _first_table_row(records)
    while header_line == 0 and start and _is_sparse_row(records[start - 1][1], len(records[start][1])):
        start -= 1
    (line, first), below = records[start], [cells for _, cells in records[start + 1 :]]
    if start:
        warn(f'{name}: skipped {count(start, "line")} above the table, from "{clipped("".join(records[0][1]))}".')
    if first[0].startswith("#") and below and is_number(below[0][0]):
        # NumPy's savetxt writes its header as a comment.
        first = [first[0].lstrip("# ") or "#", *first[1:]]
    if header_line == 0 or not _is_header(first, below, f"{name}, line {line}"):
        return Layout([str(place) for place in range(len(first))], line, named=False)
    for place, cell in enumerate(first[1:], 1):
        if not cell and any(first[:place]) and any(place < len(cells) and cells[place] for cells in below):
            raise InputError(f"{name}, line {line}: column {place + 1} has values but no name.\nName it. {_ASK}")
    if _is_units_row(below):
        line = records[start + 1][0]
        warn(f"{name}, line {line}: skipped a row of units below the header.")
    return Layout(_names(first), after(line), named=True)


def _is_sparse_row(cells: list[str], width: int) -> bool:
    return len(cells) == width > 1 and not cells[0].startswith("#")


def _is_units_row(below: list[list[str]]) -> bool:
    """A first row that has only words such as "kg" or "-" over the columns of numbers, and nothing over the others."""
    if len(below) < 3:
        return False
    first, rest = below[0], below[1:]
    filled = [place for place, cell in enumerate(first) if cell]
    columns = [[cells[place] for cells in rest if place < len(cells) and cells[place]] for place in filled]
    is_unit = [not is_number(first[place]) and first[place].lower() not in MISSING - {"-"} for place in filled]
    return len(filled) > 1 and all(is_unit) and all(column and all(map(is_number, column)) for column in columns)


def _first_table_row(records: list[Record]) -> int:
    """Pass over titles: rows that are narrower than the table, or that fill at most half of its columns."""
    widths = Counter(len(cells) for _, cells in records if not cells[0].startswith("#"))
    width = max(widths, key=lambda each: (widths[each], each), default=1)
    filled = [{place for place, cell in enumerate(cells) if cell} for _, cells in records]
    used = set().union(*(places for places, (_, cells) in zip(filled, records, strict=True) if len(cells) == width))
    if len(used) == 1:
        # A lone column has no width to tell a title by, but over numbers only the last text can be its name.
        texts = [place for place, (_, cells) in enumerate(records[:10]) if not _is_value("".join(cells))]
        numeric = all(_is_value("".join(cells)) for _, cells in records[len(texts) :])
        return len(texts) - 1 if texts and numeric and len(texts) < len(records) / 2 else 0
    for place, ((_, cells), places) in enumerate(zip(records, filled, strict=True)):
        if not used:
            break
        numbers = all(is_number(cells[each]) for each in places) and len(cells) >= width
        under_an_index = places == used - {min(used)}
        is_comment = cells[0].startswith("#") and len(cells) != width
        if not is_comment and (2 * len(places) > len(used) or under_an_index or (numbers and len(places) > 1)):
            return place
    return 0


def _is_header(first: list[str], below: list[list[str]], where: str) -> bool:
    numbers = [place for place, cell in enumerate(first) if is_number(cell)]
    # Beside numbers, NA is a gap in the first row and not a name.
    texts = [place for place, cell in enumerate(first) if cell and not (numbers and _is_value(cell))]
    columns = [[cells[place] for cells in below if place < len(cells) and cells[place]] for place in range(len(first))]
    if texts:
        if len(texts) == sum(map(bool, first)) or any(all(map(is_number, columns[place])) for place in texts):
            return True
        # Text over text and numbers over numbers: a first row of data, unless its numbers could be names.
        if any(first[place] in columns[place] for place in texts):
            return False
        return _are_names([first[place] for place in numbers], [columns[place] for place in numbers], first, where)
    counted = first[1:] if not first[0] else first
    if len(counted) > 1 and all(map(_YEAR.fullmatch, counted)) and not any(map(_YEAR.fullmatch, chain(*below[:1]))):
        return True
    if counted != [str(place) for place in range(len(counted))]:
        return False
    # pandas names a bare array's columns 0, 1, 2, which a row of small whole numbers could equally be.
    if len(counted) > 3 or not first[0] or not any(cell.lstrip("-").isdigit() for cells in below for cell in cells):
        return True
    if len(counted) == 1:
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
    with suppress(ValueError):
        if any(float(left) >= float(right) for left, right in pairwise(cell.replace(",", ".") for cell in numbers)):
            return False
    raise _unclear_header(first, where)


def _unclear_header(first: list[str], where: str) -> InputError:
    # The flag holds for all of a command's tables, so the file itself may be the only place to settle it.
    return InputError(
        f"{where}: {clipped(','.join(first))} could be the columns' names or the first row.\n"
        f"{_ASK} Or start the file with a line of names, such as name,weight."
    )


def _names(cells: list[str]) -> list[str]:
    return [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells]


def to_block(columns: list[pa.Array], lines: NDArray[np.int64], layout: Layout, decimal: Decimal | None) -> Block:
    """Trim the cells, and drop the rows that are empty or that repeat the header (as joined files do)."""
    trimmed = [pc.utf8_trim(column, SPACE) for column in columns]
    filled = [pc.not_equal(column, "") for column in trimmed]
    keep = np.zeros(len(lines), dtype=bool)
    repeats = np.full(len(lines), layout.named and len(columns) > 1)
    for column, has_text, name in zip(trimmed, filled, layout.names, strict=True):
        if not keep.all():
            keep |= np.asarray(has_text)
        if repeats.any():
            repeats &= np.asarray(pc.equal(column, name))
    cells = [
        column if pc.all(has_text).as_py() else pc.if_else(has_text, column, None)
        for column, has_text in zip(trimmed, filled, strict=True)
    ]
    table, hollow, keep = pa.table(cells, names=layout.names), tuple(lines[~keep].tolist()), keep & ~repeats
    return Block(table if keep.all() else table.filter(keep), lines[keep], decimal, layout.named, hollow)


def without_footer(block: Block, name: str) -> Block:
    """Drop the totals and the notes that spreadsheets and SQL shells put below their last row."""
    assert block.lines is not None
    cells, end = block.cells, len(block.cells)
    while end > max(1, len(cells) - 10):
        line = int(block.lines[end - 1])
        set_apart = line - 1 in block.blank_lines or line - 1 in block.hollow_lines
        if (footer := _footer(cells.slice(0, end), set_apart)) is None:
            break
        warn(f'{name}, line {line}: skipped the footer "{clipped(footer)}".')
        end -= 1
    return replace(block, cells=cells.slice(0, end), lines=block.lines[:end])


def _footer(cells: pa.Table, set_apart: bool) -> str | None:
    """The text of the last row, if it is no row of data."""
    row, above = [column[-1].as_py() for column in cells.columns], cells.slice(0, len(cells) - 1)
    place, first = next((place, cell) for place, cell in enumerate(row) if cell is not None)
    rest = list(filter(None, row[place + 1 :]))
    if is_number(first) or pc.any(pc.equal(above.column(place), first)).as_py():
        return None
    if rest:
        return first if _TOTAL.fullmatch(first) and any(map(str.isdigit, "".join(rest))) else None
    if _ROW_COUNT.fullmatch(first):
        return first
    if any(column.null_count < len(above) for column in above.columns[:place]):
        return None
    has_more = np.zeros(len(above), dtype=bool)
    for column in above.columns[place + 1 :]:
        has_more |= np.asarray(column.is_valid())
    if not has_more.any():
        return None
    if set_apart or _TOTAL.fullmatch(first):
        return first
    # In a table of text alone, or where other rows fill only their first cell or look alike, it is one more row.
    last = int(np.flatnonzero(has_more)[-1])
    is_dense = has_more[:last].all() and any(is_number(column[last].as_py() or "") for column in above.columns)
    firsts = above.column(place).filter(has_more)
    stands_out = any(
        re.search(look, first) and not pc.any(pc.match_substring_regex(firsts, alike)).as_py()
        for look, alike in _NOTE_LOOKS
    )
    return first if first == "```" or (stands_out and is_dense) else None
