"""Delimited text as records, whichever way the program that wrote it treats quotes."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from seatrial.io.tables.layout import SPACE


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
