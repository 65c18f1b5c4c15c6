"""Where the table is in a grid of text: under which title rows, with which header, above which footer."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import chain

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
"""The line on which a row ends, and its cells without surrounding space."""

SPACE = " \t\n\r\u00a0\u202f\u200b\ufeff"
_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|NaN|inf)")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)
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


def find_layout(records: list[Record], name: str, header_line: int | None) -> Layout:
    """Find the header among a file's first records."""
    records = [(line, cells) for line, cells in records if any(cells)]
    if not records:
        raise InputError(f"{name} is empty.\nGive a table with at least one row.")
    require_within(
        max(len(cells) for _, cells in records), MAX_COLUMNS, where=name, unit="columns", remedy="Save it as NPY."
    )
    if header_line:
        stated = [cells for line, cells in records if line == header_line]
        if not stated:
            raise InputError(f"{name}, line {header_line}: there is no header here.\n{_ASK}")
        return Layout(_names(stated[0]), header_line + 1, named=True)
    start = _first_table_row(records)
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
    return Layout(_names(first), line + 1, named=True)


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
        texts = [place for place, (_, cells) in enumerate(records[:10]) if not is_number("".join(cells))]
        numeric = all(is_number("".join(cells)) for _, cells in records[len(texts) :])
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
    texts = [place for place, cell in enumerate(first) if cell and not is_number(cell)]
    columns = [[cells[place] for cells in below if place < len(cells) and cells[place]] for place in range(len(first))]
    if texts:
        if len(texts) == sum(map(bool, first)) or any(all(map(is_number, columns[place])) for place in texts):
            return True
        # Text over text and numbers over numbers: years as names, or a first row of data whose words recur.
        return not any(first[place] in columns[place] for place in texts)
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
    raise InputError(f"{where}: {','.join(first)} could be the columns' names or the first row.\n{_ASK}")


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
    table, keep = pa.table(cells, names=layout.names), keep & ~repeats
    return Block(table if keep.all() else table.filter(keep), lines[keep], decimal, layout.named)


def without_footer(block: Block, name: str) -> Block:
    """Drop the totals and the notes that spreadsheets carry below their last row."""
    assert block.lines is not None
    cells, end = block.cells, len(block.cells)
    while end > max(1, len(cells) - 10):
        row = [column[end - 1].as_py() for column in cells.columns]
        place, first = next((place, cell) for place, cell in enumerate(row) if cell is not None)
        above = cells.column(place).slice(0, end - 1)
        if is_number(first) or pc.any(pc.equal(above, first)).as_py():
            break
        set_apart = block.lines[end - 1] > block.lines[end - 2] + 1
        reads_as_prose = " " in first and not pc.any(pc.match_substring(above.slice(0, max(1, end - 10)), " ")).as_py()
        alone = len(row) > 1 and place == 0 and not any(row[1:])
        if not (
            _TOTAL.fullmatch(first)
            or (alone and (set_apart or reads_as_prose or first.startswith(("#", "```", "---"))))
        ):
            break
        warn(f'{name}, line {block.lines[end - 1]}: skipped the footer "{clipped(first)}".')
        end -= 1
    return Block(cells.slice(0, end), block.lines[:end], block.decimal, block.named)
