"""Text cells as numbers, however a locale or a spreadsheet spelled them."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seatrial.io.tables.source import Decimal

SPACE = " \t\n\r\u00a0\u202f\u200b\ufeff"
MISSING = {"na", "n/a", "#n/a", "n.a.", "<na>", "nan", "null", "none", "?", "-", "--", "\u2013", "\u2014", ".", "\\n"}
"""Spellings of a gap among numbers. In a column of text they are text: "NA" may be a group's name."""

_BOOLEANS = {"true": 1.0, "false": 0.0}
_SAMPLE = 2000
_UNIT = re.compile(r"^([-+]?)\s*([$€£¥₹])\s*|(?<!\s)\s*([$€£¥₹%])$")
_INTEGER, _BESIDE_A_MARK = re.compile(r"-?\d+"), re.compile(r"\d[.,]|[.,]\d")
_ONLY_POINT = re.compile(r"(?![-+]?[1-9]\d{0,2}\.\d{3}(e|$))[-+]?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_PLAIN, _HUNDREDS = re.compile(r"[-+.\deE]+|NA|NaN|nan"), r"^-?\d{3}$"
_SPACED_GROUPS = re.compile(r"[-+]?\d{1,3}([ \u00a0\u202f'\u2019]\d{3})+([.,]\d+)?")
_NUMBER_FORMATS = {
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


def _without_unit(cell: str) -> tuple[str, str]:
    """The number without its currency or percent sign, and that sign."""
    cell, unit = cell.replace("\u2212", "-"), ""
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1]  # An accountant's negative.
    elif cell.endswith("-") and re.search(r"[.,]\d+-$", cell):
        cell = "-" + cell[:-1]  # As ledgers print one. Without decimals, "65-" may be an open range.
    if found := _UNIT.search(cell):
        cell, unit = _UNIT.sub(found[1] or "", cell, count=1), found[2] or found[3]
    return re.sub(r"[^-+\d.,]", "", cell) if _SPACED_GROUPS.fullmatch(cell) else cell, unit


def _to_float(cell: str, mark: Decimal) -> float | None:
    if not _NUMBER_FORMATS[mark].fullmatch(cell):
        return None
    return float(cell.replace(",", "") if mark == "point" else cell.replace(".", "").replace(",", "."))


def decimal_evidence(cells: Iterable[str]) -> Decimal | None:
    """The mark that most of these cells can only be read with."""
    lead = 0
    for cell in filter(_BESIDE_A_MARK.search, cells):
        bare, _ = _without_unit(cell)
        lead += (_to_float(bare, "point") is not None) - (_to_float(bare, "comma") is not None)
    return None if lead == 0 else "point" if lead > 0 else "comma"


def decimal_of(columns: Sequence[pa.ChunkedArray]) -> Decimal | None:
    """The decimal mark that a table's first cells show, if they do."""
    texts = [column for column in columns if column.type == pa.string()][:200]
    return decimal_evidence(cell for column in texts for cell in set(column.slice(0, 100).to_pylist()) if cell)


def utf8_bytes(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """The buffer of a string array, and where each cell starts in it. A look at bytes spares most columns a regex."""
    _, offsets, data = texts.buffers()
    padded = data if data and len(data) > 1 else bytes(data or b"") + b"00"
    return np.frombuffer(padded, np.uint8), np.frombuffer(offsets or b"", np.int32)[texts.offset :][: len(texts)]


def text_table(rows: list[list[str]], width: int) -> pa.Table:
    """Rows of trimmed cells as columns, in which an empty cell is null."""
    return pa.table({str(index): pa.array([row[index] or None for row in rows], pa.string()) for index in range(width)})


def trimmed(table: pa.Table) -> pa.Table:
    """Without the spaces around each cell. One that held nothing else becomes null."""
    columns = table.columns
    for index, column in enumerate(columns):
        # Spaces are low bytes or lie beyond ASCII, and most columns have neither.
        if any(utf8_bytes(chunk)[0].view(np.int8).min() <= ord(" ") for chunk in column.chunks):
            has_text = pc.binary_length(column := pc.utf8_trim(column, SPACE)).cast(pa.bool_())
            columns[index] = column if pc.all(has_text).as_py() else pc.if_else(has_text, column, None)
    return pa.table(columns, names=table.column_names)


def prefix_table(prefixes: Iterable[str]) -> NDArray[np.bool_]:
    """For `may_start_with`: a flag for each pair of bytes, set for the first two letters of these lower-case words."""
    table = np.zeros(1 << 16, bool)
    table[[int.from_bytes(prefix[:2].encode(), sys.byteorder) for prefix in prefixes]] = True
    return table[np.arange(1 << 16) | 0x2020]


def may_start_with(column: pa.ChunkedArray, prefixes: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Whether each cell has one of these prefixes, in any letter case. A cell of under two bytes gives any answer."""
    found = [np.empty(0, bool)]
    for data, starts in map(utf8_bytes, column.chunks):
        pairs = np.ndarray(len(data) - 1, np.uint16, data, strides=1)
        found.append(prefixes.take(pairs[np.minimum(starts, len(pairs) - 1, dtype=np.intp)]))
    return np.concatenate(found)


_WORD_STARTS = prefix_table(
    {letter + chr(code) for letter in ascii_lowercase for code in range(32, 128)}
    - {word[:2] for word in (*MISSING, *_BOOLEANS, "inf")}
)


def is_mostly_words(column: pa.ChunkedArray) -> bool:
    """A quick test that spares free text the parser: most cells begin as no number, missing value or boolean does."""
    if column.type != pa.string() or (column[0].is_valid and not column[0].as_py()[:1].isalpha()):
        return False
    is_word = may_start_with(column, _WORD_STARTS)
    return 2 * (np.count_nonzero(is_word) - column.null_count - column.num_chunks) > len(column)


def parse_numbers(
    column: pa.ChunkedArray, stated: Decimal | None, in_file: Callable[[], Decimal | None], implied: Decimal | None
) -> Parsed:
    """Read a text column. Its decimal mark is the stated one, else its own evidence, the file's, or the format's."""
    head, no_rows = [cell for cell in column.slice(0, 20).to_pylist() if cell], np.empty(0, np.intp)
    if all(map(_INTEGER.fullmatch, head)) and (whole := _cast(column, pa.int64())) is not None:
        return Parsed(whole, no_rows)
    if stated != "comma" and all(map(_PLAIN.fullmatch, head)) and (real := _floats(column)) is not None:
        mark = stated or ("point" if any(map(_ONLY_POINT.fullmatch, head)) else in_file())
        if mark == "point" or (
            not mark and implied and not pc.any(pc.match_substring_regex(column, _HUNDREDS)).as_py()
        ):
            return Parsed(real, no_rows)

    encoded = pc.dictionary_encode(column.combine_chunks(), null_encoding="encode")
    distinct, codes = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
    is_missing = np.array([cell is None or cell.lower() in MISSING for cell in distinct])
    cells = [("", "") if gap else _without_unit(cell) for cell, gap in zip(distinct, is_missing, strict=True)]
    mark = stated or decimal_evidence(bare for bare, _ in cells[:_SAMPLE]) or in_file()
    ambiguous = None
    if mark is None:
        mark = "point"
        unclear = [index for index, (bare, _) in enumerate(cells) if _reads_both_ways(bare)]
        if unclear and (implied is None or "," in cells[unclear[0]][0] or _looks_grouped(cells, unclear)):
            ambiguous = int(np.isin(codes, unclear).argmax())

    # A percentage is its fraction. Two currencies in one column are not one quantity.
    currency = next((unit for _, unit in cells if unit not in ("", "%")), "")
    is_boolean = all(gap or cell.lower() in _BOOLEANS for cell, gap in zip(distinct, is_missing, strict=True))
    numbers = np.full(len(distinct), np.nan)
    for index, (bare, unit) in enumerate(cells):
        value = _BOOLEANS.get(bare.lower()) if is_boolean else _to_float(bare, mark)
        if value is not None and unit in ("", "%", currency):
            numbers[index] = float(f"{value / 100:.15g}") if unit == "%" else value
    return Parsed(numbers[codes], np.flatnonzero((np.isnan(numbers) & ~is_missing)[codes]), ambiguous)


def _floats(column: pa.ChunkedArray) -> NDArray[np.float64] | None:
    if (real := _cast(column, pa.float64())) is not None:
        return real
    return _cast(pc.if_else(pc.is_in(pc.utf8_lower(column), pa.array(list(MISSING))), None, column), pa.float64())


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> NDArray[np.float64] | None:
    try:
        return column.cast(kind).to_numpy()
    except pa.ArrowInvalid:
        return None


def _reads_both_ways(bare: str) -> bool:
    point, comma = _to_float(bare, "point"), _to_float(bare, "comma")
    return point is not None and comma is not None and point != comma


def _looks_grouped(cells: list[tuple[str, str]], unclear: list[int]) -> bool:
    """Whole numbers in the hundreds beside many like 1.169, and none like 0.5, are thousands with a point."""
    return len(unclear) >= 3 and any(re.match(_HUNDREDS, bare) for bare, _ in cells)
