"""Which rows are no items: those that the user names, final blank lines and an SQL shell's footer.

Any other row, but a total that adds up, is kept, with its gaps, or refused with the flag that settles it.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.wording import count
from seatrial.io.tables.source import Block, TableFormat

_MAX_FINAL_BLANKS = 5
"""More blank lines than this below a lone column are unscored rows, and not an editor's leavings."""
_FOOTER = re.compile(r"\((\d{1,15}) rows?(?: affected)?\)|(\d{1,15}) rows? (?:in set.*|selected\.?)|```")


def row_text(cells: Iterable[object]) -> str:
    """A row as `--skip-row` sees it: its filled cells, joined by commas."""
    return ",".join(str(cell) for cell in cells if cell is not None and cell != "")


def row_pattern(patterns: Sequence[str]) -> str:
    """The regular expression for the text of a row that begins with one of these cells."""
    choices = (".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns)
    return f"(?s)^(?:{'|'.join(choices)})(?:,|$)"


def is_among(cells: Iterable[object], patterns: Sequence[str]) -> bool:
    return bool(patterns) and re.match(row_pattern(patterns), row_text(cells)) is not None


def skip_flag(cells: Iterable[object], flag: str = "--skip-row") -> str:
    """The words to type, to name this row."""
    text = row_text(cells)
    start = text[:60].partition("\n")[0]
    pattern = (text if start == text else f"{start}*").replace("'", "*")
    return f"{flag}{'=' if text.startswith('-') else ' '}'{pattern}'"


def is_footer(cell: str) -> bool:
    """What an SQL shell prints below its rows, or the end of a Markdown fence."""
    return _FOOTER.fullmatch(cell) is not None


def cells_of(block: Block, row: int) -> list[str | None]:
    return [as_text(column.slice(row, 1))[0].as_py() for column in block.cells.columns]


def empty_rows(cells: pa.Table) -> NDArray[np.bool_]:
    empty = np.ones(len(cells), dtype=bool)
    for column in cells.columns:
        empty &= np.asarray(column.is_null())
        if not empty.any():
            break
    return empty


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(pa.string())
    except pa.ArrowException:  # Lists, and bytes that are no text.
        return pa.chunked_array([pa.nulls(len(column), pa.string())])


def without_rows(block: Block, dropped: NDArray[np.bool_]) -> Block:
    if not dropped.any():
        return block
    return replace(
        block, cells=block.cells.filter(~dropped), lines=None if block.lines is None else block.lines[~dropped]
    )


def place_of(block: Block, row: int, name: str, first_row: int = 0) -> str:
    return f"{name}, row {first_row + row}" if block.lines is None else f"{name}, line {block.lines[row]}"


def without_skipped(block: Block, name: str, stated: TableFormat) -> Block:
    """Drop what the user said to skip, and refuse a row that repeats the header."""
    if stated.skip_empty_rows:
        block = without_rows(block, empty_rows(block.cells))
    if stated.skip_rows:
        # Arrow's own skipping of nulls loses the rows that have nothing else.
        cells = (pc.binary_join_element_wise(as_text(column), "", ",").fill_null("") for column in block.cells.columns)
        skipped = np.asarray(
            pc.match_substring_regex(pc.binary_join_element_wise(*cells, ""), row_pattern(stated.skip_rows))
        )
        block = without_rows(block, skipped)
    if block.is_grid and block.named and sum(map(bool, names := block.cells.column_names)) > 1:
        repeats = np.ones(len(block.cells), dtype=bool)
        for column, heading in zip(block.cells.columns, names, strict=True):
            if heading and repeats.any():
                repeats &= np.asarray(pc.equal(column, heading).fill_null(False))
        if repeats.any() and not is_among(names, stated.keep_rows):
            raise undecided(place_of(block, int(repeats.argmax()), name), "this row repeats the header", names)
    return block


def undecided(place: str, doubt: str, cells: Sequence[object]) -> InputError:
    return InputError(
        f"{place}: {doubt}.\nLeave it out with {skip_flag(cells)}, or, if it is data, give "
        f"{skip_flag(cells, '--keep-row')}."
    )


def without_footer(block: Block, name: str, stated: TableFormat, rows_before: int) -> Block:
    """Drop the final blank lines of a file's last block, and an SQL shell's count if it is that of the rows."""
    if not block.is_grid or block.lines is None:
        return block
    is_blank = np.isin(block.lines, block.blank_lines)

    def above_blanks(end: int) -> int:
        filled = np.flatnonzero(~is_blank[:end])
        return int(filled[-1]) + 1 if len(filled) else 0

    end = above_blanks(len(is_blank))
    last = cells_of(block, end - 1) if end else []
    if (footer := _FOOTER.fullmatch(row_text(last))) and not is_among(last, (*stated.keep_rows, *stated.skip_rows)):
        place, end = place_of(block, end - 1, name), end - 1
        counted = int(footer[1] or footer[2] or rows_before + end) - rows_before
        if not above_blanks(end) <= counted <= end:
            doubt = f'the footer says "{clipped(footer[0])}", and the table has {count(rows_before + end, "row")}'
            raise InputError(f"{place}: {doubt}.\nExport it again, or pass over the footer with {skip_flag(last)}.")
        warn(f'{place}: skipped the footer "{clipped(footer[0])}".')
        end = counted
    elif len(is_blank) - end > _MAX_FINAL_BLANKS:
        return block
    elif end < len(is_blank) and not stated.skip_empty_rows:
        skipped = count(len(is_blank) - end, "blank line")
        warn(f"{name}: skipped {skipped} at the end of its only column. Write NaN for a missing value.")
    return replace(block, cells=block.cells.slice(0, end), lines=block.lines[:end])
