"""Which rows are not data: those that the user names, final blank lines, an SQL shell's footer, a total that adds up.

Any other row is kept, with its missing values, or refused with the flag that settles it.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.wording import count
from seatrial.io.tables.cells import decimal_of, may_start_with, parse_numbers, prefix_table, utf8_bytes
from seatrial.io.tables.source import Block, TableFormat

_MAX_FINAL_BLANKS = 5
"""More blank lines than this below a lone column are unscored rows, and not an editor's leavings."""
_FOOTER = re.compile(r"\((\d{1,15}) rows?(?: affected)?\)|(\d{1,15}) rows? (?:in set.*|selected\.?)|```")
_SUMS, _MEANS, _OTHERS = "sum|summe", "mean|average|avg|mittelwert", "median|std|stdev"
_TOTALS = "totals?|gesamt|overall"
_LABEL = rf"^(?:grand |sub-?)?(?:{_SUMS}|{_MEANS}|{_OTHERS}|{_TOTALS})(?: \(.*\))?:?$"
_LABEL_STARTS = prefix_table(f"grand|{_SUMS}|{_MEANS}|{_OTHERS}|{_TOTALS}".split("|"))
_LABEL_COLUMNS, _MAX_LABELS = 4, 1000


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
    return [as_text(column)[0].as_py() for column in block.cells.slice(row, 1).columns]


def empty_rows(cells: pa.Table) -> NDArray[np.bool_]:
    empty = np.ones(len(cells), dtype=bool)
    for column in cells.itercolumns():
        empty &= np.asarray(column.is_null()) if column.null_count else False
        if not empty.any():
            break
    return empty


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column if column.type == pa.string() else column.cast(pa.string())
    except pa.ArrowException:  # Lists, and bytes that are no text.
        return pa.chunked_array([pa.nulls(len(column), pa.string())])


def without_rows(block: Block, dropped: NDArray[np.bool_]) -> Block:
    if not dropped.any():
        return block
    return replace(
        block, cells=block.cells.filter(~dropped), lines=None if block.lines is None else block.lines[~dropped]
    )


def _location(block: Block, row: int, name: str, first_row: int = 0) -> str:
    return f"{name}, row {first_row + row}" if block.lines is None else f"{name}, line {block.lines[row]}"


def without_skipped(block: Block, name: str, options: TableFormat) -> Block:
    """Drop what the user said to skip, and refuse a row that repeats the header."""
    if options.skip_empty_rows:
        block = without_rows(block, empty_rows(block.cells))
    if options.skip_rows:
        # Arrow's own skipping of nulls loses the rows that have nothing else.
        cells = (pc.binary_join_element_wise(as_text(column), "", ",").fill_null("") for column in block.cells.columns)
        skipped = np.asarray(
            pc.match_substring_regex(pc.binary_join_element_wise(*cells, ""), row_pattern(options.skip_rows))
        )
        block = without_rows(block, skipped)
    if block.is_grid and block.named and sum(map(bool, names := block.cells.column_names)) > 1:
        repeats = pa.scalar(True)
        for column, heading in zip(block.cells.itercolumns(), names, strict=True):
            if heading and not pc.any(repeats := pc.and_(repeats, pc.equal(column, heading))).as_py():
                return block
        if not is_among(names, options.keep_rows):
            raise _ambiguous_row(
                _location(block, pc.index(repeats, True).as_py(), name), "this row repeats the header", names
            )
    return block


def _ambiguous_row(place: str, doubt: str, cells: Sequence[object]) -> InputError:
    return InputError(
        f"{place}: {doubt}.\nLeave it out with {skip_flag(cells)}, or, if it is data, give "
        f"{skip_flag(cells, '--keep-row')}."
    )


def without_footer(block: Block, name: str, options: TableFormat, rows_before: int) -> Block:
    """Drop the final blank lines of a file's last block, and an SQL shell's count if it is that of the rows."""
    if not block.is_grid or block.lines is None:
        return block
    if not block.blank_lines and not is_footer(row_text(cells_of(block, len(block.cells) - 1))):
        return block
    is_blank = np.isin(block.lines, block.blank_lines)

    def above_blanks(end: int) -> int:
        filled = np.flatnonzero(~is_blank[:end])
        return int(filled[-1]) + 1 if len(filled) else 0

    end = above_blanks(len(is_blank))
    last = cells_of(block, end - 1) if end else []
    if (footer := _FOOTER.fullmatch(row_text(last))) and not is_among(last, (*options.keep_rows, *options.skip_rows)):
        place, end = _location(block, end - 1, name), end - 1
        counted = int(footer[1] or footer[2] or rows_before + end) - rows_before
        if not above_blanks(end) <= counted <= end:
            doubt = f'the footer says "{clipped(footer[0])}", and the table has {count(rows_before + end, "row")}'
            raise InputError(f"{place}: {doubt}.\nExport it again, or pass over the footer with {skip_flag(last)}.")
        warn(f'{place}: skipped the footer "{clipped(footer[0])}".')
        end = counted
    elif len(is_blank) - end > _MAX_FINAL_BLANKS:
        return block
    elif end < len(is_blank) and not options.skip_empty_rows:
        skipped = count(len(is_blank) - end, "blank line")
        warn(f"{name}: skipped {skipped} at the end of its only column. Write NaN for a missing value.")
    return replace(block, cells=block.cells.slice(0, end), lines=block.lines[:end])


@dataclass(slots=True)
class _SummaryRow:
    label: str
    column: int
    leads: bool
    """Whether the label is the row's first filled cell. Further in, it may as well be an answer."""
    adds_up: list[bool] = field(default_factory=list)
    """For each number after the label."""
    out_of_range: list[bool] = field(default_factory=list)
    """Likewise: whether it lies outside the range of its column."""
    is_usual: bool = True
    """Whether items have each of its numbers too."""


def without_totals(block: Block, name: str, options: TableFormat, rows_before: int = 0, is_last: bool = True) -> Block:
    """Drop the totals that add up, and refuse those that do not. `block` is the table, or a part of a stream."""
    if not (labelled := _summary_rows(block, options)):
        return block
    is_item = ~empty_rows(block.cells)
    is_item[list(labelled)] = False
    items, is_whole = np.flatnonzero(is_item), is_last and not rows_before
    if not len(items) and is_whole:
        return block
    _compare(labelled, is_item, block, options)
    dropped = np.zeros(len(is_item), dtype=bool)
    for row, each in sorted(labelled.items()):
        if not each.adds_up or (each.is_usual and not each.leads):
            continue  # Without a number, it is an item that has no score.
        place = _location(block, row, name, rows_before)
        is_at_edge = not len(items) or (row > items[-1] and is_last) or (row < items[0] and not rows_before)
        if all(each.adds_up) and is_whole:
            warn(f'{place}: skipped "{each.label}", which is the total or mean of the other rows.')
            dropped[row] = True
        # Amid the rows and like them, it is an item, such as the word "mean" in a vocabulary.
        elif (is_at_edge and each.leads) or 2 * sum(each.out_of_range) >= len(each.out_of_range):
            cause = "its numbers are not their total or mean" if is_whole else "a stream cannot check that"
            start = cells_of(block, row)[: each.column + 1]
            raise _ambiguous_row(place, f'"{each.label}" may sum up the other rows, but {cause}', start)
    return without_rows(block, dropped)


def _summary_rows(block: Block, options: TableFormat) -> dict[int, _SummaryRow]:
    """The rows with a word such as "Total" in one of the first columns, unless that is a category of several rows."""
    labelled = dict[int, _SummaryRow]()
    for place, column in enumerate(block.cells.columns[:_LABEL_COLUMNS]):
        # Each label has a letter past "e", and numbers have none.
        if column.type != pa.string() or all((utf8_bytes(chunk)[0] | 32).max() <= ord("e") for chunk in column.chunks):
            continue
        if not (is_candidate := may_start_with(column, _LABEL_STARTS)).any():
            continue
        is_label = pc.match_substring_regex(column.filter(is_candidate), _LABEL, ignore_case=True).fill_null(False)
        rows = np.flatnonzero(is_candidate)[np.asarray(is_label)][-_MAX_LABELS:].tolist()
        labels = [column[row].as_py() for row in rows]
        for row, label in zip(rows, labels, strict=True):
            if labels.count(label) == 1 or label.lower().startswith("sub"):
                cells = cells_of(block, row)
                if not is_among(cells, options.keep_rows):
                    labelled.setdefault(row, _SummaryRow(label, place, leads=not any(cells[:place])))
    return labelled


def _compare(labelled: dict[int, _SummaryRow], is_item: NDArray[np.bool_], block: Block, options: TableFormat) -> None:
    in_file = cache(lambda: decimal_of(block.cells.columns))
    for place, column in enumerate(block.cells.columns):
        rows = [row for row, each in labelled.items() if each.column < place and column[row].is_valid]
        if not rows:
            continue
        values = parse_numbers(as_text(column), options.decimal, in_file, block.decimal).values.astype(np.float64)
        others = values[is_item & np.isfinite(values)]
        for row in rows:
            if np.isfinite(value := float(values[row])):
                each = labelled[row]
                each.adds_up.append(_is_total(each.label, value, others))
                each.out_of_range.append(len(others) > 0 and not others.min() <= value <= others.max())
                each.is_usual &= value in others


def _is_total(label: str, value: float, others: NDArray[np.float64]) -> bool:
    """Equal but for rounding. A whole number gets little slack: a score of 0 is not a mean of 0.4."""
    if not len(others) or re.search(_OTHERS, label, re.IGNORECASE):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        total = float(others.sum())
    decimals = len(np.format_float_positional(value).partition(".")[2])
    rounding = min(0.5 * 10.0**-decimals, max(0.005, 0.005 * abs(value))) + 1e-9 * abs(value)
    is_sum = abs(value - total) <= rounding and not re.search(_MEANS, label, re.IGNORECASE)
    return is_sum or (abs(value - total / len(others)) <= rounding and not re.search(_SUMS, label, re.IGNORECASE))
