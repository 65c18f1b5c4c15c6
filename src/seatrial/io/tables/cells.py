"""Text cells as numbers, however a locale or a spreadsheet spelled them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seatrial.io.tables.source import Decimal

MISSING = {"na", "n/a", "#n/a", "n.a.", "<na>", "nan", "null", "none", "?", "-", "--", "\u2013", "\u2014", ".", "\\n"}
"""Spellings of a gap among numbers. In a column of text they are text: "NA" may be a group's name."""

_TRUTH = {"true": 1.0, "false": 0.0}
_SAMPLE = 2000
_UNIT = re.compile(r"^([-+]?)\s*([$€£¥₹])\s*|(?<!\s)\s*([$€£¥₹%])$")
_SPACED_GROUPS = re.compile(r"[-+]?\d{1,3}([ \u00a0\u202f'\u2019]\d{3})+([.,]\d+)?")
_SHAPES = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}})({point}\d*)?|{point}\d+)"
        r"([eE][-+]?\d+)?|[-+]?inf(inity)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, point, group in (("point", r"\.", ","), ("comma", ",", r"\."))
}


@dataclass(frozen=True, slots=True)
class Parsed:
    values: NDArray[np.float64] | NDArray[np.int64]
    """NaN for a gap, and for a cell that is no number."""
    unreadable: NDArray[np.intp]
    """The rows whose cell is no number."""
    ambiguous: int | None = None
    """The first row whose cell reads differently with either decimal mark, if nothing says which applies."""


def _bare(cell: str) -> tuple[str, str]:
    """The number without its currency or percent sign, and that sign."""
    cell, unit = cell.replace("\u2212", "-"), ""
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1]  # An accountant's negative.
    elif cell.endswith("-") and re.search(r"[.,]\d+-$", cell):
        cell = "-" + cell[:-1]  # As ledgers print one. Without decimals, "65-" may be an open range.
    if found := _UNIT.search(cell):
        cell, unit = _UNIT.sub(found[1] or "", cell, count=1), found[2] or found[3]
    return re.sub(r"[^-+\d.,]", "", cell) if _SPACED_GROUPS.fullmatch(cell) else cell, unit


def _read(cell: str, mark: Decimal) -> float | None:
    if not _SHAPES[mark].fullmatch(cell):
        return None
    return float(cell.replace(",", "") if mark == "point" else cell.replace(".", "").replace(",", "."))


def decimal_evidence(cells: Iterable[str]) -> Decimal | None:
    """The mark that most of these cells can only be read with."""
    lead = 0
    for cell in cells:
        bare, _ = _bare(cell)
        lead += (_read(bare, "point") is not None) - (_read(bare, "comma") is not None)
    return None if lead == 0 else "point" if lead > 0 else "comma"


def sample_of(column: pa.ChunkedArray, size: int = _SAMPLE) -> list[str]:
    return pc.unique(column.slice(0, size).drop_null()).to_pylist()


def parse_numbers(
    column: pa.ChunkedArray, stated: Decimal | None, in_file: Decimal | None, implied: Decimal | None
) -> Parsed:
    """Read a text column. Its decimal mark is the stated one, else its own evidence, the file's, or the format's."""
    none = np.empty(0, dtype=np.intp)
    head = sample_of(column, 20)
    if not any("x" in cell.lower() for cell in head) and (whole := _cast(column, pa.int64())) is not None:
        return Parsed(whole, none)
    if (stated or decimal_evidence(head)) == "point" and (real := _cast(column, pa.float64())) is not None:
        return Parsed(real, none)

    encoded = pc.dictionary_encode(column.combine_chunks(), null_encoding="encode")
    distinct, places = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
    gaps = np.array([cell is None or cell.lower() in MISSING for cell in distinct])
    cells = [("", "") if gap else _bare(cell) for cell, gap in zip(distinct, gaps, strict=True)]
    mark = stated or decimal_evidence(bare for bare, _ in cells[:_SAMPLE]) or in_file
    ambiguous = None
    if mark is None:
        mark = "point"
        unclear = [at for at, (bare, _) in enumerate(cells) if _reads_both_ways(bare)]
        if unclear and (implied is None or "," in cells[unclear[0]][0] or _looks_grouped(cells, unclear)):
            ambiguous = int(np.isin(places, unclear).argmax())

    # A percentage is its fraction. Two currencies in one column are not one quantity.
    currency = next((unit for _, unit in cells if unit not in ("", "%")), "")
    truths = all(gap or cell.lower() in _TRUTH for cell, gap in zip(distinct, gaps, strict=True))
    numbers = np.full(len(distinct), np.nan)
    for at, (bare, unit) in enumerate(cells):
        value = _TRUTH.get(bare.lower()) if truths else _read(bare, mark)
        if value is not None and unit in ("", "%", currency):
            numbers[at] = float(f"{value / 100:.15g}") if unit == "%" else value
    return Parsed(numbers[places], np.flatnonzero((np.isnan(numbers) & ~gaps)[places]), ambiguous)


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> NDArray[np.float64] | None:
    try:
        column.slice(0, 20).cast(kind)  # A failure over the whole column is slow, and most show at once.
        return column.cast(kind).to_numpy()
    except pa.ArrowInvalid:
        return None


def _reads_both_ways(bare: str) -> bool:
    point, comma = _read(bare, "point"), _read(bare, "comma")
    return point is not None and comma is not None and point != comma


def _looks_grouped(cells: list[tuple[str, str]], unclear: list[int]) -> bool:
    """Whole numbers in the hundreds beside many like 1.169, and none like 0.5, are thousands with a point."""
    return len(unclear) >= 3 and any(re.fullmatch(r"-?\d{3}", bare) for bare, _ in cells)
