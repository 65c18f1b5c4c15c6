"""xlsx, xls and ods workbooks as a block of rows."""

import datetime
import re
import zipfile
from typing import IO
from xml.parsers import expat

import numpy as np
import pyarrow as pa

from seatrial.core.errors import InputError
from seatrial.core.limits import require_within
from seatrial.io.containers import damaged
from seatrial.io.tables.layout import SPACE, find_layout, to_block, without_footer
from seatrial.io.tables.source import Block, TableFormat, choose_part

MAX_WORKBOOK_CELLS = 20_000_000
_TOO_LARGE = "Delete the cells beyond the table, or save it as CSV."
_CELL = re.compile(rb"""(?:\sr=["']|<dimension ref="\w+:)([A-Za-z]{1,7})(\d{1,10})["'][^<>]*>""")


def require_small_sheets(archive: zipfile.ZipFile, name: str) -> None:
    """One stray cell far away makes a tiny file a vast grid, and calamine ends the process if it does not fit."""
    for member in archive.infolist():
        if member.filename.startswith("xl/worksheets/") or member.filename == "content.xml":
            with archive.open(member) as sheet:
                (_survey_ods if member.filename == "content.xml" else _survey_xlsx)(sheet, name)


def _require_small(width: int, height: int, name: str) -> None:
    require_within(width * height, MAX_WORKBOOK_CELLS, where=name, unit="cells", remedy=_TOO_LARGE)


def _survey_xlsx(sheet: IO[bytes], name: str) -> None:
    """Each cell names its place. Not every writer states the sheet's extent."""
    width, height, tail = 0, 0, b""
    while block := sheet.read(1 << 20):
        if cells := _CELL.findall(tail + block):
            columns, rows = map(set, zip(*cells, strict=True))
            width, height = max(width, *map(_column_number, columns)), max(height, *map(int, rows))
            _require_small(width, height, name)
        tail = block[-256:]


def _survey_ods(content: IO[bytes], name: str) -> None:
    """Rows and cells say how often they repeat. Empty ones may fill the sheet to its edge, and do not count."""
    row = column = width = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, column, width
        if tag == "table:table":
            row = width = 0
        elif tag == "table:table-row":
            row, column = row + int(attributes.get("table:number-rows-repeated", 1)), 0
        elif tag.endswith("table-cell"):
            column += int(attributes.get("table:number-columns-repeated", 1))
            if "office:value-type" in attributes:
                _require_small(width := max(width, column), row, name)

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    try:
        parser.ParseFile(content)
    except (expat.ExpatError, LookupError) as error:
        raise damaged(name, error) from error


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters.upper())))


def workbook_block(stream: IO[bytes], name: str, stated: TableFormat) -> Block:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(stream)
        filled = [sheet for sheet in book.sheet_names if book.get_sheet_by_name(sheet).height]
        sheet = book.get_sheet_by_name(choose_part(filled, stated.sheet, name, "sheet"))
        last_row, last_column = sheet.end or (0, 0)
        _require_small(last_column + 1, last_row + 1, name)
        grid = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise InputError(f"{name} is not a workbook that can be read ({error}).\nSave it as xlsx or CSV.") from error
    rows = [[cell_text(cell) for cell in row] for row in grid]
    layout = find_layout(list(enumerate(rows[: 200 + (stated.header_line or 0)], 1)), name, stated.header_line)
    data = rows[layout.first_line - 1 :]
    columns = [pa.array([row[place] for row in data], pa.string()) for place in range(len(layout.names))]
    return without_footer(to_block(columns, layout.first_line + np.arange(len(data)), layout, "point"), name)


def cell_text(cell: object) -> str:
    if isinstance(cell, float):
        # A fourth decimal keeps a true number such as 1.234 from ever being taken for a grouped thousand.
        return (
            str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
        )
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell).strip(SPACE)
