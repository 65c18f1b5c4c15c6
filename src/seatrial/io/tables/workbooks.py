"""xlsx, xls and ods workbooks as a block of rows."""

import datetime
import re
import zipfile
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import IO
from xml.parsers import expat

import numpy as np

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError
from seatrial.io.containers import damaged
from seatrial.io.tables.cells import SPACE, text_table
from seatrial.io.tables.layout import find_layout
from seatrial.io.tables.source import MAX_MEMORY, Block, TableFormat, choose_part

MAX_WORKBOOK_CELLS = 20_000_000
_TOO_LARGE = "Delete the cells beyond the table, or save it as CSV."
_CELL = re.compile(rb"""(?:\sr=["']|<dimension ref="\w+:)([A-Za-z]{1,7})(\d{1,10})["'][^<>]*>""")
# Text, even if empty (as pandas writes NaN), or a formula. A cell that only has a style is none of these.
_WRITTEN = re.compile(rb"""<c r="[A-Z]{1,7}(\d{1,10})"[^<>]*(?: t="(?:inlineStr|s|str|e)"|><f)""")
_SHARED = re.compile(rb""" t="s"[^<>]*>\s*<v>(\d{1,10})<""")


def workbook_block(stream: IO[bytes], name: str, options: TableFormat, heights: Mapping[str, int]) -> Block:
    """`heights` has the rows that each sheet's writer filled, of which calamine leaves out the last empty ones."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(stream)
        filled = [sheet for sheet in book.sheet_names if book.get_sheet_by_name(sheet).height]
        sheet = book.get_sheet_by_name(choose_part(filled, options.sheet, name, "sheet"))
        last_row, last_column = sheet.end or (0, 0)
        require_small_grid(last_column + 1, last_row + 1, name)
        grid = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise InputError(f"{name} is not a workbook that can be read ({error}).\nSave it as xlsx or CSV.") from error
    rows = [[cell_text(cell) for cell in row] for row in grid]
    rows += [[""] * (last_column + 1)] * (heights.get(sheet.name, 0) - len(rows))
    layout = find_layout(list(enumerate(rows[: 200 + (options.header_line or 0)], 1)), name, options)
    data = rows[layout.first_line - 1 :]
    return layout.block(text_table(data, len(layout.names)), layout.first_line + np.arange(len(data)))


def cell_text(cell: object) -> str:
    if isinstance(cell, float):
        # A fourth decimal keeps a true number such as 1.234 from ever being taken for a grouped thousand.
        return (
            str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
        )
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell).strip(SPACE)


def measure_sheets(archive: zipfile.ZipFile, name: str) -> dict[str, int]:
    """Hold each sheet to the limits, and give the last written row of those in an xlsx file.

    A far cell or a much repeated text makes a tiny file vast, and calamine ends the process if it does not fit.
    """
    members, heights = archive.namelist(), {}
    lengths = _shared_lengths(archive, name) if "xl/sharedStrings.xml" in members else []
    for member in members:
        if member == "content.xml":
            _measure_ods(archive.open(member), name)
        elif member.startswith("xl/worksheets/"):
            if archive.getinfo(member).file_size > MAX_WORKBOOK_CELLS:  # Counting is far quicker than measuring.
                blocks = iter(partial(archive.open(member).read, 1 << 20), b"")
                require_small_grid(1, sum(block.count(b"<c ") + block.count(b"<c>") for block in blocks), name)
            heights[PurePosixPath(member).name] = _measure_xlsx(archive.open(member), name, lengths)
    sheets, files = {}, {}

    def note(tag: str, attributes: dict[str, str]) -> None:
        files[attributes.get("Id")] = PurePosixPath(attributes.get("Target", "")).name
        if tag == "sheet":
            sheets[attributes["name"]] = attributes.get("r:id")

    for member in {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"}.intersection(members):
        _parse(archive.open(member), name, note)
    return {sheet: heights.get(files.get(key, ""), 0) for sheet, key in sheets.items()}


def _parse(
    xml: IO[bytes], name: str, start: Callable[[str, dict[str, str]], None], text: Callable[[str], None] | None = None
) -> None:
    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.CharacterDataHandler = start, text
    try:
        parser.ParseFile(xml)
    except (expat.ExpatError, LookupError) as error:
        raise damaged(name, error) from error


def _shared_lengths(archive: zipfile.ZipFile, name: str) -> Sequence[int]:
    """The length of each text that cells refer to by its number."""
    lengths = array("q")

    def start(tag: str, _: dict[str, str]) -> None:
        if tag.rpartition(":")[2] == "si":
            lengths.append(0)

    def text(part: str) -> None:
        if lengths:
            lengths[-1] += len(part)

    _parse(archive.open("xl/sharedStrings.xml"), name, start, text)
    return lengths


def _require_little_text(size: int, name: str) -> None:
    require_within(size, MAX_MEMORY, where=name, unit="bytes in memory", remedy="Give a sample of the rows.")


def require_small_grid(width: int, height: int, name: str) -> None:
    require_within(width * height, MAX_WORKBOOK_CELLS, where=name, unit="cells", remedy=_TOO_LARGE)


def _measure_xlsx(sheet: IO[bytes], name: str, lengths: Sequence[int]) -> int:
    """Each cell names its place. Not every writer states the sheet's extent."""
    width, height, written, size, tail = 0, 0, 0, 0, b""
    while block := sheet.read(1 << 20):
        if cells := _CELL.findall(tail + block):
            columns, rows = map(set, zip(*cells, strict=True))
            width, height = max(width, *map(_column_number, columns)), max(height, *map(int, rows))
            require_small_grid(width, height, name)
            written = max([written, *map(int, _WRITTEN.findall(tail + block))])
        size += sum(lengths[index] for index in map(int, _SHARED.findall(block)) if index < len(lengths))
        _require_little_text(size, name)
        tail = block[-256:]
    return written


def _measure_ods(content: IO[bytes], name: str) -> None:
    """Rows and cells say how often they repeat. Empty ones may fill the sheet to its edge, and do not count."""
    row = column = width = size = 0
    rows = columns = 1

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, column, width, size, rows, columns
        if tag == "table:table":
            row = width = size = 0
        elif tag == "table:table-row":
            rows = int(attributes.get("table:number-rows-repeated", 1))
            row, column = row + rows, 0
        elif tag.endswith("table-cell"):
            column += (columns := int(attributes.get("table:number-columns-repeated", 1)))
            if "office:value-type" in attributes:
                require_small_grid(width := max(width, column), row, name)

    def text(part: str) -> None:
        nonlocal size
        _require_little_text(size := size + len(part.strip()) * rows * columns, name)

    _parse(content, name, start, text)


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters.upper())))
