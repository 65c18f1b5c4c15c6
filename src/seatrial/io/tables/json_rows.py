"""JSON Lines, a JSON array of records, or a data frame, as blocks of rows."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError
from seatrial.io.tables.cells import SPACE
from seatrial.io.tables.source import BLOCK_CHARACTERS, MAX_CELLS, MAX_COLUMNS, Block, read_lines, require_text
from seatrial.io.tables.workbooks import cell_text

MAX_DOCUMENT = 1 << 28
_NEXT_OBJECT = re.compile(r"\}[ \t]*\n\s*\{")
_NEXT_LIST = re.compile(r"\s*\[[^\n]*\][ \t]*\n\s*\[")
_ARRAY = re.compile(r"\s*\[")

MANY_ROWS = 20
"""Fewer numbered entries may be figures, such as recall at 1, 5 and 10."""


def json_blocks(text: IO[str], name: str) -> Iterator[Block]:
    """Nested objects become columns such as `scores.f1`."""
    if (rows := _document_rows(text, name)) is not None:
        yield records_block(rows, name)
        return
    text.seek(0)
    line = 1
    while content := read_lines(text, name):
        numbered = [(at, row) for at, row in enumerate(content.split("\n"), line) if row.strip(SPACE)]
        if numbered:
            records = [parse_json(row.strip(SPACE), name, at) for at, row in numbered]
            yield records_block(records, name, np.array([at for at, _ in numbered]))
        line += content.count("\n")


def whole_document(text: IO[str], name: str, most: int, remedy: str) -> str | None:
    """All of the text, which may be one long line. `None` for JSON Lines, of which only the start is read."""
    blocks, size = [], 0
    while block := text.read(BLOCK_CHARACTERS):
        blocks.append(require_text(block, name))
        is_array = _ARRAY.match(blocks[0])
        if _NEXT_LIST.match(blocks[0]) if is_array else _NEXT_OBJECT.search("".join(blocks[-2:])):
            return None
        size += len(block)
        require_within(size, most, where=name, unit="characters", remedy=remedy)
    return "".join(blocks)


def _document_rows(text: IO[str], name: str) -> list[Any] | None:
    """The records of a file that is one array or one data frame."""
    if (content := whole_document(text, name, MAX_DOCUMENT, "Save it as JSON Lines.")) is None:
        return None
    if _ARRAY.match(content):
        if '"' not in content:  # Bare numbers are the only cells small enough to pass their limit first.
            require_within(content.count(","), MAX_CELLS // 4, where=name, unit="cells", remedy="Save it as NPY.")
        return parse_json(content, name)
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(content), dict):
            return frame_rows(document)
    return None


def frame_rows(document: dict[str, Any]) -> list[Any] | None:
    """A data frame's records as `to_json` writes them: by columns (its default), "index", "split" or "table"."""
    names, rows = document.get("columns"), document.get("data")
    if isinstance(rows, list) and document.keys() == {"schema", "data"}:
        return rows
    if isinstance(rows, list) and isinstance(names, list) and len(set(map(str, names))) == len(names):
        is_whole = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if is_whole else None
    if len(document) >= MANY_ROWS and all(key.isdigit() and isinstance(row, dict) for key, row in document.items()):
        return list(document.values())
    index = next(iter(document.values()), None)
    if not (isinstance(index, dict) and len(index) > 1 and all(map(str.isdigit, index))):
        return None
    if not all(isinstance(column, dict) and column.keys() == index.keys() for column in document.values()):
        return None
    return [{name: column[row] for name, column in document.items()} for row in index]


def parse_json(content: str, name: str, line: int | None = None) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        at, cause = line or getattr(error, "lineno", 1), getattr(error, "msg", error)
        advice = "Each line must hold one whole JSON object." if line else "Mend it, or save it again."
        raise InputError(f"{name}, line {at}: not valid JSON ({cause}).\n{advice}") from None


def records_block(records: list[Any], name: str, lines: NDArray[np.int64] | None = None) -> Block:
    """Scalars become text, as in a CSV file, so that columns of mixed types are judged by the same rules."""
    rows = []
    for row, record in enumerate(records):
        if not isinstance(record, dict | list):
            place = f"row {row}" if lines is None else f"line {lines[row]}"
            raise InputError(
                f"{name}, {place}: expected an object, found {type(record).__name__}.\nWrite a row as {{…}}."
            )
        rows.append(dict(flatten(record if isinstance(record, dict) else dict(enumerate(record)))))
    # Records without any key are rows all the same, and a column without a name is never shown.
    keys, remedy = dict.fromkeys(chain.from_iterable(rows)) or {"": None}, "Give every record the same keys."
    require_within(len(keys), MAX_COLUMNS, where=name, unit="columns", remedy=remedy)
    require_within(len(keys) * len(rows), MAX_CELLS // 4, where=name, unit="cells", remedy=remedy)
    named = not records or isinstance(records[0], dict)
    return Block(pa.table({key: _json_column([row.get(key) for row in rows]) for key in keys}), lines, named=named)


def flatten(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield _valid(f"{prefix}{key}".strip(SPACE)), value


def _json_column(values: list[Any]) -> pa.Array:
    if any(isinstance(value, list) for value in values):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values, pa.list_(pa.float64()))

    def text(value: Any) -> str | None:
        if value is None or value != value:
            return None
        if isinstance(value, float):
            return cell_text(value)
        return _valid(value.strip(SPACE)) or None if isinstance(value, str) else json.dumps(value)

    return pa.array(map(text, values), pa.string(), size=len(values))


def _valid(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot hold. It stays as it was spelt."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
