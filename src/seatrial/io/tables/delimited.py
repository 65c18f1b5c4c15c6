"""CSV and its relatives, a block at a time: Arrow parses well-formed blocks, and the csv module all others."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain, islice, pairwise
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError
from seatrial.core.wording import count
from seatrial.io.tables.cells import SPACE, text_table, trimmed
from seatrial.io.tables.layout import Layout, find_layout, is_number, is_rule
from seatrial.io.tables.rows import is_among, is_footer, row_text, skip_flag
from seatrial.io.tables.source import MAX_CELLS, MAX_COLUMNS, MAX_LINE, Block, TableFormat, read_lines

# On a tie the earlier one wins: a comma is the likeliest to be part of a cell.
_SEPARATORS = "\t;|,"
_SAMPLE_RECORDS, _SAMPLE_CELLS = 200, 5_000
_LEAST_FOR_A_THREAD = 1 << 20
_MAX_ROW_LINES = 1_000_000
_CLOSE = 'Close any quote that is left open, and write a quote inside a cell as "" within quotes.'
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_QUOTED_NAMES = re.compile(r'"[^"\n]*"( "[^"\n]*")+\n')


def delimited_blocks(text: IO[str], name: str, options: TableFormat, whole: bool) -> Iterator[Block]:
    # The module's limit is global; it is only ever raised, so that long prompts fit in a cell.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    content, line = read_lines(text, name), 1
    separator = _given_separator(options.separator)
    if hint := re.match(r'"?sep=(.)"?\n', content):
        separator, content, line = separator or hint[1], content[hint.end() :], 2
    _require_few_columns(next(_lines(content), ""), separator, name)
    separator = separator or _sniff_separator(content)
    if options.header_line != 0 and _has_row_names(content, separator):
        content = f'""{separator}{content}'
    sample = [(start, cells) for start, _, cells in _sample(content, separator, line, options.header_line or 0)]
    if '"' in content and not sample:
        raise _unclosed(name, line)
    layout = find_layout(sample, name, options, separator)
    content, line = content[sum(map(len, islice(_lines(content), layout.first_line - line))) :], layout.first_line
    # Each block has a cost for each column, so a wide table that is read whole takes longer blocks.
    block_size = min(len(layout.names) << 15, 64 << 20) if whole and len(layout.names) > 128 else None
    if block_size and block_size > len(content):
        content += read_lines(text, name, block_size - len(content))

    while content or (content := read_lines(text, name, block_size)):
        if parsed := _parse_with_arrow(content, line, layout):
            block, line, content = parsed
        else:
            block, line = _parse_with_csv_module(content, text, line, layout, name, options)
            content = ""
        yield block
        if content:  # The start of a row whose quoted cell goes on.
            content += read_lines(text, name, block_size)


def _lines(content: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", content))


def _given_separator(written: str | None) -> str | None:
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(written or "", written)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError(f'--separator must be one character, "tab" or "space", found "{written}".')
    return separator


def _require_few_columns(first: str, separator: str | None, name: str) -> None:
    """Sniffing splits a row several ways, which an array that was written on one line would not survive."""
    if '"' not in first:
        cuts = max(map(first.count, separator or _SEPARATORS))
        require_within(cuts + 1, MAX_COLUMNS, where=name, unit="columns", remedy="Save it as NPY.")


def _sample(content: str, separator: str, first_line: int = 1, at_least: int = 0) -> list[tuple[int, int, list[str]]]:
    """The first records, as far as they can be read. Of a wide table with full rows, only a few."""
    records, widths, cells = [], Counter[int](), 0
    with suppress(csv.Error):
        for record in islice(split_records(_lines(content), separator, first_line), at_least + _SAMPLE_RECORDS):
            records.append(record)
            widths[width := len(record[2])] += any(record[2])
            cells += width * all(record[2][1:])
            if cells > _SAMPLE_CELLS and 2 * widths[width] >= widths.total() + at_least + 8:
                break
    return records


def _has_row_names(content: str, separator: str) -> bool:
    """R's write.table starts each row with its name, and gives the header no cell for it."""
    # Among bare commas or spaces, a cell too many is more likely a separator inside a cell.
    if separator != "\t" and not re.match(r'"[^\n]*\n"', content):
        return False
    header, *rows = [cells for _, _, cells in _sample(content[: 1 << 20], separator) if cells] or [[]]
    return (
        len(header) > 1
        and all(header)
        and all(len(cells) == len(header) + 1 for cells in rows[:-1] or rows)
        and any(cells[-1] for cells in rows)
        and len({cells[0] for cells in rows if cells[0].isdigit() or not is_number(cells[0])}) == len(rows)
    )


def _sniff_separator(content: str) -> str:
    """The separator that cuts the largest share of the lines into rows of one width."""
    if _QUOTED_NAMES.match(content):
        return " "
    content = content[: 1 << 20] if 0 <= content.find("\n") < 1 << 18 else content

    @cache
    def spans(separator: str) -> list[tuple[int, list[str]]]:
        return [
            (end - start + 1, cells)
            for start, end, cells in _sample(content, separator)
            if any(cells) and not (cells[0].startswith("#") and start == end) and not is_rule(cells)
        ]

    def rows(separator: str) -> list[list[str]]:
        return [cells for _, cells in spans(separator)]

    def agreeing(separator: str) -> tuple[bool, float]:
        # By lines, since the wrong separator cuts one long quoted cell into many rows.
        widths: Counter[int] = Counter()
        for lines, cells in spans(separator) if separator in content else []:
            widths[len(cells)] += lines
        share = max((lines / widths.total() for width, lines in widths.items() if width > 1), default=0)
        return share >= 0.5, share

    best = max(_SEPARATORS, key=agreeing)
    if best != "," and _is_one_column_of_prose(rows(best)) and all(len(cells) == 1 for cells in rows(",")):
        return ","
    if best == "," and rows(",") and len(rows(",")[0]) == 1:
        header, *values = [cells[0] for cells in rows("\x1f")] or [""]
        is_name = "," not in header and not is_number(header)
        if is_name and any(map(_DECIMAL_COMMA.fullmatch, values)) and all(map(is_number, values)):
            return ";"  # One named column of numbers with decimal commas.
    if not agreeing(best)[0]:
        spaced = rows(" ")[-_SAMPLE_RECORDS // 2 :][1:] or rows(" ")
        mostly_numbers = 2 * sum(map(is_number, chain(*spaced))) > sum(map(len, spaced))
        even = all(len(above) == len(below) > 1 for above, below in pairwise(spaced))
        return " " if mostly_numbers and even and agreeing(" ")[0] else ","
    return best


def _is_one_column_of_prose(rows: list[list[str]]) -> bool:
    """A lone name over rows that the separator, a mere punctuation mark there, cuts unevenly or into sentences."""
    if len(rows) < 2 or len(rows[0]) > 1 or " " in rows[0][0] or any(map(is_number, chain(*rows))):
        return False
    return len(set(map(len, rows[1:]))) > 1 or any(cell.count(" ") > 2 for cell in rows[1])


def _row_ends(content: bytes, separators: str) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
    """The offset and the line at which each row ends. `None` if a quote stands where RFC 4180 allows none."""
    codes = np.frombuffer(content, np.uint8)
    line_ends = np.flatnonzero(codes == ord("\n"))
    if b'"' not in content:
        return line_ends, np.arange(len(line_ends))
    quotes, may_adjoin = np.flatnonzero(codes == ord('"')), np.isin(np.arange(256), list(f'{separators}"\n'.encode()))
    # The content ends with a newline, which thus also stands before a quote at its very start.
    neighbours = quotes + 1
    neighbours[::2] -= 2
    if not may_adjoin.take(codes.take(neighbours)).all():
        return None
    last_lines = np.flatnonzero(np.searchsorted(quotes, line_ends) & 1 == 0)
    return line_ends[last_lines], last_lines


def _parse_with_arrow(content: str, line: int, layout: Layout) -> tuple[Block, int, str] | None:
    """The whole rows of `content`, and the line and text of the rest. `None` for ragged rows or loose quotes."""
    separator = layout.separator
    if separator == " " or not separator.isascii() or content.startswith("\ufeff"):
        return None
    data = content.encode() + b"\n" * (not content.endswith("\n"))
    # Most blocks have a row on each line, which only needs counting.
    end, line_count = len(data), int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    lines = np.arange(line, line + line_count)
    if b'"' in data or data.endswith(b"\n\n"):
        if (ends := _row_ends(data, separator)) is None or not len(ends[0]):
            return None
        offsets, last_lines = ends
        end, line_count = int(offsets[-1]) + 1, int(last_lines[-1]) + 1
        lines = np.concatenate([[line], line + 1 + last_lines[:-1]])
        if layout.needed > 1:  # Arrow passes over blank lines, which in a lone column are rows.
            lines = lines[np.diff(offsets, prepend=-1) > 1]
    if layout.needed == 1 and not data[: end - 1].rpartition(b"\n")[2].decode().strip(SPACE):
        return None
    keys = [str(index) for index in range(len(layout.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data).slice(0, end),
            pyarrow.csv.ReadOptions(column_names=keys, block_size=max(end // pa.cpu_count() + 1, _LEAST_FOR_A_THREAD)),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=line_count > len(lines)),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if not 0 < len(table) == len(lines):
        return None
    if not content.isascii() or any(mark in content for mark in ' \t"' if mark != separator):
        table = trimmed(table)
    return layout.block(table, lines), line + line_count, data[end:].decode()


def _parse_with_csv_module(
    content: str, text: IO[str], line: int, layout: Layout, name: str, options: TableFormat
) -> tuple[Block, int]:
    """Parse `content`, and as much more `text` as its last quoted cell needs. Also returns the next line's number."""
    lines = io.StringIO(content).readlines()

    def feed() -> Iterator[str]:
        yield from lines
        size, where = 0, f"{name}, line {start}"
        for taken, more in enumerate(iter(lambda: read_lines(text, name, 0), ""), 1):
            require_within(size := size + len(more), MAX_LINE, where=where, unit="characters in a row", remedy=_CLOSE)
            require_within(taken, _MAX_ROW_LINES, where=where, unit="lines in a row", remedy=_CLOSE)
            yield more
        raise _unclosed(name, start)

    width, needed = len(layout.names), layout.needed
    if len(content) < width * len(lines):  # Short rows are filled up to the header's width.
        filled = width * sum(not line.isspace() for line in lines)
        require_within(filled, MAX_CELLS, where=name, unit="cells", remedy="Remove the header's empty cells.")
    rows, starts, blanks, start, end = [], [], [], line, line - 1
    try:
        for start, end, cells in split_records(feed(), layout.separator, line):
            is_blank = len(cells) < 2 and not lines[start - line].strip(SPACE)
            if not ((is_blank and needed > 1) or (len(cells) < needed and is_rule(cells))):
                if (len(cells) < needed and any(cells)) or any(cells[width:]):
                    if not (is_footer(" ".join(cells)) or is_among(cells, options.skip_rows)):
                        raise _ragged(f"{name}, line {start}", cells, needed, layout.separator)
                    cells = [" ".join(cells) if is_footer(" ".join(cells)) else row_text(cells)]
                rows.append(cells[:width] + [""] * (width - len(cells)))
                starts.append(start)
                if is_blank:
                    blanks.append(start)
            if end >= line + len(lines) - 1:
                break
            start = end + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{name}, line {start}: a cell is over the limit of {MAX_LINE:,} characters.\n{_CLOSE}"
            ) from None
        raise _unclosed(name, start) from None
    block = layout.block(text_table(rows, width), np.array(starts, dtype=np.int64))
    return replace(block, blank_lines=tuple(blanks)), end + 1


def _unclosed(name: str, line: int) -> InputError:
    return InputError(f"{name}, line {line}: a quote opens a cell and is never closed.\n{_CLOSE}")


def _ragged(place: str, cells: list[str], width: int, separator: str) -> InputError:
    advice = (
        f"Put quotes around a cell that holds {separator!r}, or name every column."
        if len(cells) > width
        else "Give the row a cell, even an empty one, for every column."
    )
    return InputError(
        f"{place}: found {count(len(cells), 'cell')} where the table has {count(width, 'column')}.\n"
        f"{advice} If it is no data, give {skip_flag(cells)}; if {separator!r} is not the separator, --separator."
    )


def split_records(lines: Iterable[str], separator: str, first_line: int) -> Iterator[tuple[int, int, list[str]]]:
    """Each record's first line, last line and trimmed cells. A quote that swallows rows raises `csv.Error`."""
    if separator == " ":
        lines = (line.strip(" \t\n").replace("\t", " ") + "\n" for line in lines)
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    rest = feed()
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = _loosely_quoted(taken, rest, separator)
        yield first_line, first_line + len(taken) - 1, [cell.strip(SPACE) for cell in cells]
        first_line += len(taken)
        taken.clear()


def _loosely_quoted(taken: list[str], rest: Iterator[str], separator: str) -> list[str]:
    """A record in which text follows a closing quote. Reading `rest` adds to `taken`."""

    def parse(lines: Iterable[str], strict: bool, escape: str | None = None) -> list[str]:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict, escapechar=escape))

    again = chain(list(taken), rest)
    if '\\"' in taken[-1] and separator != "\\":
        return parse(again, strict=True, escape="\\")  # As Spark and MySQL write a quote.
    cells = parse(again, strict=False)
    try:
        parse((re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line) for line in taken), strict=True)
    except csv.Error:
        if len(taken) > 1:
            raise
        # The writer quotes nothing, and this cell merely begins with a quotation.
        written = [cell.strip(SPACE) for cell in taken[0].split(separator)]
        if len(written) == len(cells):
            return [
                cell if re.fullmatch(r'"([^"]|"")*"', raw) else raw for cell, raw in zip(cells, written, strict=True)
            ]
    return cells


def count_cells(text: IO[str], name: str, first: Block) -> tuple[int, int]:
    """Without parsing: the cells, and the bytes in memory, of a file that goes on as its `first` block starts."""
    assert first.lines is not None
    may_span_lines = first.is_grid and bool((np.diff(first.lines) > 1).any())
    rows, size, first_size, rest = 1 - int(first.lines[0]), 0, 0, b""
    while len(rest) <= MAX_LINE and (content := read_lines(text, name)):
        first_size, size = first_size or len(content), size + len(content)
        data = rest + content.encode(errors="surrogatepass") + b"\n" * (not content.endswith("\n"))
        if (ends := _row_ends(data if may_span_lines else data.replace(b'"', b"'"), f"{_SEPARATORS} ")) is None:
            break  # Only the parser can tell where the rows end from here on.
        sizes = np.diff(ends[0], prepend=-1)
        rows += len(sizes) if first.is_grid and first.cells.num_columns == 1 else int((sizes > 1).sum())
        rest = data[sizes.sum() :]
    return rows * first.cells.num_columns, int(first.cells.nbytes * min(rows / len(first.lines), size / first_size))
