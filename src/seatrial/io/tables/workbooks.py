"""xlsx, xls and ods workbooks as a block of rows."""

import datetime
import re
from collections.abc import Mapping
from typing import IO

import numpy as np
import pyarrow as pa

from seatrial.core.errors import InputError
from seatrial.io.tables.layout import SPACE, find_layout, to_block
from seatrial.io.tables.source import Block, TableFormat, choose_part
from seatrial.io.tables.workbook_survey import require_small_grid


def workbook_block(stream: IO[bytes], name: str, stated: TableFormat, heights: Mapping[str, int]) -> Block:
    """`heights` has the rows that each sheet's writer filled, of which calamine leaves out the last empty ones."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(stream)
        filled = [sheet for sheet in book.sheet_names if book.get_sheet_by_name(sheet).height]
        sheet = book.get_sheet_by_name(choose_part(filled, stated.sheet, name, "sheet"))
        last_row, last_column = sheet.end or (0, 0)
        require_small_grid(last_column + 1, last_row + 1, name)
        grid = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise InputError(f"{name} is not a workbook that can be read ({error}).\nSave it as xlsx or CSV.") from error
    rows = [[cell_text(cell) for cell in row] for row in grid]
    rows += [[""] * (last_column + 1)] * (heights.get(sheet.name, 0) - len(rows))
    layout = find_layout(list(enumerate(rows[: 200 + (stated.header_line or 0)], 1)), name, stated)
    data = rows[layout.first_line - 1 :]
    columns = [pa.array([row[place] for row in data], pa.string()) for place in range(len(layout.names))]
    return to_block(columns, layout.first_line + np.arange(len(data)), layout, "point")


def cell_text(cell: object) -> str:
    if isinstance(cell, float):
        # A fourth decimal keeps a true number such as 1.234 from ever being taken for a grouped thousand.
        return (
            str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
        )
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell).strip(SPACE)
