"""A row that is labelled as the total or mean of the others, and equals it, is not an item."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seatrial.core.errors import warn
from seatrial.io.tables.cells import decimal_evidence, parse_numbers, sample_of
from seatrial.io.tables.rows import as_text, cells_of, empty_rows, is_among, place_of, undecided, without_rows
from seatrial.io.tables.source import Block, TableFormat

_SUMS, _MEANS, _OTHERS = "sum|summe", "mean|average|avg|mittelwert", "median|std|stdev"
_LABEL = rf"^(?:grand |sub-?)?(?:{_SUMS}|{_MEANS}|{_OTHERS}|totals?|gesamt|overall)(?: \(.*\))?:?$"
_LABEL_COLUMNS, _MAX_LABELS = 4, 1000


@dataclass(slots=True)
class _Labelled:
    label: str
    column: int
    leads: bool
    """Whether the label is the row's first filled cell. Further in, it may as well be an answer."""
    adds_up: list[bool] = field(default_factory=list)
    """For each number after the label."""
    stands_out: list[bool] = field(default_factory=list)
    """Likewise: whether it lies outside the range of its column."""
    is_usual: bool = True
    """Whether items have each of its numbers too."""


def without_totals(block: Block, name: str, stated: TableFormat, rows_before: int = 0) -> Block:
    """Drop the totals that add up, and refuse those that do not. `block` is the table, or the end of a stream."""
    if not (labelled := _labelled_rows(block, stated)):
        return block
    is_item = ~empty_rows(block.cells)
    is_item[list(labelled)] = False
    if not len(items := np.flatnonzero(is_item)) and not rows_before:
        return block
    _compare(labelled, is_item, block, stated)
    dropped = np.zeros(len(is_item), dtype=bool)
    for row, each in sorted(labelled.items()):
        if not each.adds_up or (each.is_usual and not each.leads):
            continue  # Without a number, it is an item that has no score.
        place = place_of(block, row, name, rows_before)
        is_at_edge = not len(items) or row > items[-1] or (row < items[0] and not rows_before)
        if all(each.adds_up) and not rows_before:
            warn(f'{place}: skipped "{each.label}", which is the total or mean of the other rows.')
            dropped[row] = True
        # Amid the rows and like them, it is an item, such as the word "mean" in a vocabulary.
        elif (is_at_edge and each.leads) or 2 * sum(each.stands_out) >= len(each.stands_out):
            cause = "a stream cannot check that" if rows_before else "its numbers are not their total or mean"
            start = cells_of(block, row)[: each.column + 1]
            raise undecided(place, f'"{each.label}" may sum up the other rows, but {cause}', start)
    return without_rows(block, dropped)


def _labelled_rows(block: Block, stated: TableFormat) -> dict[int, _Labelled]:
    """The rows with a word such as "Total" in one of the first columns, unless that is a category of several rows."""
    labelled = dict[int, _Labelled]()
    for place, column in enumerate(block.cells.columns[:_LABEL_COLUMNS]):
        if not pa.types.is_string(column.type):
            continue
        found = pc.match_substring_regex(column, _LABEL, ignore_case=True).fill_null(False)
        rows = np.flatnonzero(np.asarray(found))[-_MAX_LABELS:].tolist()
        labels = [column[row].as_py() for row in rows]
        for row, label in zip(rows, labels, strict=True):
            if labels.count(label) == 1 or label.lower().startswith("sub"):
                cells = cells_of(block, row)
                if not is_among(cells, stated.keep_rows):
                    labelled.setdefault(row, _Labelled(label, place, leads=not any(cells[:place])))
    return labelled


def _compare(labelled: dict[int, _Labelled], is_item: NDArray[np.bool_], block: Block, stated: TableFormat) -> None:
    texts = [column for column in block.cells.columns if pa.types.is_string(column.type)][:200]
    in_file = decimal_evidence(cell for column in texts for cell in sample_of(column, 100))
    for place, column in enumerate(block.cells.columns):
        rows = [row for row, each in labelled.items() if each.column < place and column[row].is_valid]
        if not rows:
            continue
        values = parse_numbers(as_text(column), stated.decimal, in_file, block.decimal).values.astype(np.float64)
        others = values[is_item & np.isfinite(values)]
        for row in rows:
            if np.isfinite(value := float(values[row])):
                each = labelled[row]
                each.adds_up.append(_is_total(each.label, value, others))
                each.stands_out.append(len(others) > 0 and not others.min() <= value <= others.max())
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
