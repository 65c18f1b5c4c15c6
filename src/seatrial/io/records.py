"""Records with text in them: JSON Lines in TRL's or OpenAI's format, one JSON array, any table, or a corpus."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from seatrial.core.checks import EPISODE, PAIRS, refuse_later, require_within
from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.files import is_hub_dataset, shown, write_text
from seatrial.io.containers import binary_format, peek
from seatrial.io.spelling import folded
from seatrial.io.tables import DataTable, TableFormat
from seatrial.io.tables.read import table_in
from seatrial.io.tables.source import open_bytes, open_text, text_blocks

MAX_CHARACTERS, MAX_RECORDS = 250_000_000, 2_000_000
_PART = "Give a part of the file."
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{"])')
_VALUE = re.compile(r"[^\s,\ufeff\x1a]")
_SAVE = 'Save it as plain text, or as JSON Lines with a "text" in each record.'
_DOCUMENTS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip or Office file", b"{\\rtf": "an RTF file", b"PAR1": "Parquet"}


@dataclass(frozen=True, slots=True)
class Record:
    row: int
    place: str
    """The file and the row, for a message."""
    fields: Mapping[str, Any]
    """As the file names them. A cell of a text table is a string, and an empty one is `None`."""

    def get(self, *names: str) -> Any:
        """The first of these fields that has a value, whatever the letter case and spacing of its name."""
        present = {folded(key): value for key, value in self.fields.items() if value is not None and value != ""}
        return next((present[folded(name)] for name in names if folded(name) in present), None)

    def require(self, *names: str) -> Any:
        if (value := self.get(*names)) is not None:
            return value
        if {folded(name) for name in names} & set(map(folded, self.fields)):
            raise InputError(f'{self.place}: "{names[0]}" is empty.\nFill it in, or remove the row.')
        raise InputError(
            f'{self.place}: there is no "{names[0]}", only {listing(self.fields)}.\nAdd it, or rename one.'
        )

    def text(self, *names: str, default: str | None = None) -> str:
        """A field that holds one word or text. Without a `default`, it must be there."""
        value = self.require(*names) if default is None else self.get(*names)
        if isinstance(value, list | dict):
            raise InputError(
                f'{self.place}, "{names[0]}": expected text, found {clipped(json.dumps(value, default=str))}.'
            )
        text = (default or "") if value is None else str(value).lower() if isinstance(value, bool) else str(value)
        return whole_text(text, self.place).strip()

    def label(self, *names: str) -> str:
        """A category or group, or "". An accent typed as a separate character does not make another one."""
        return unicodedata.normalize("NFC", self.text(*names, default=""))


def read_records(
    path: str | PathLike[str], stated: TableFormat | None = None, *, lines_as: str | None = None
) -> list[Record]:
    """Every record of a file. With `lines_as`, a .txt file and bare JSON strings give records of that one field."""
    path = Path(path)
    stated, name = stated or TableFormat(), shown(path)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    with open_bytes(path) as stream:
        text = None
        if not binary_format(stream):
            with open_text(stream, name, stated.encoding) as decoded:
                start = decoded.read(4096)
                is_json = _JSON_START.match(start) is not None or bool({".jsonl", ".ndjson", ".json"} & suffixes)
                if is_json or (lines_as and ".txt" in suffixes):
                    decoded.seek(0)
                    text = "".join(text_blocks(decoded, name, MAX_CHARACTERS, _PART))
        if text is None:
            stream.seek(0)
            return _rows(table_in(stream, path, stated))

    def values() -> Iterator[tuple[str, object]]:
        return json_records(text, name) if is_json else _lines(text)

    if text.count("\n") + text.count("}") + text.count(",") >= MAX_RECORDS:  # Counting them takes no memory.
        counted = sum(1 for _ in islice(values(), MAX_RECORDS + 1))
        require_within(counted, MAX_RECORDS, where=name, unit="records", remedy=_PART)
    records = []
    for row, (place, value) in enumerate(values()):
        fields = {lines_as: value} if lines_as and isinstance(value, str) else value
        if not isinstance(fields, dict):
            raise InputError(f"{name}, {place}: expected a record in braces, found {clipped(json.dumps(value))}.")
        if "format" in fields:
            refuse_later(fields["format"], f"{name}, {place}", PAIRS, EPISODE)
        records.append(Record(row, f"{name}, {place}", fields))
    if not records:
        raise InputError(f"{name} holds no records.\nCheck that it was written in full.")
    return records


def _rows(table: DataTable) -> list[Record]:
    require_within(len(table), MAX_RECORDS, where=table.name, unit="records", remedy=_PART)
    rows = zip(*map(table.values, table.columns), strict=True)
    return [
        Record(row, table.place(row), dict(zip(table.columns, cells, strict=True))) for row, cells in enumerate(rows)
    ]


def _lines(text: str) -> Iterator[tuple[str, str]]:
    line, start = 1, 0
    for found in re.finditer(r"\S[^\n]*", text):
        line, start = line + text.count("\n", start, found.start()), found.start()
        yield f"line {line}", found[0].rstrip()


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """As JSON Lines."""
    write_text(path, json_lines(records))


def json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(each, ensure_ascii=False, allow_nan=False) + "\n" for each in records)


def json_records(text: str, name: str) -> Iterator[tuple[str, object]]:
    """Each value of JSON Lines (indented or not), or of one JSON array, with its place."""
    decoder, start, line = json.JSONDecoder(strict=False), 0, 1
    # Files joined with cat keep their byte-order marks.
    while (found := _VALUE.search(text, start)) is not None:
        line += text.count("\n", start, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line) if start == 0 and found[0] == "[" else line
            raise InputError(
                f"{name}, line {where}: expected one whole JSON record.\nMend it, or save the file again as JSON Lines."
            ) from error
        if start == 0 and isinstance(value, list) and not _VALUE.search(text, end):
            yield from ((f"record {number}", each) for number, each in enumerate(value, 1))
            return
        yield f"line {line}", value
        line, start = line + text.count("\n", found.start(), end), end


def whole_text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: the text holds half of a surrogate pair.\nRemove or mend the record.") from error
    return text


def read_text(path: str | PathLike[str], encoding: str | None = None) -> str:
    """A corpus: plain text with any line ends, or the "text" of JSON records, joined by an empty line."""
    path = Path(path)
    name = shown(path)
    if is_hub_dataset(path):
        filled = (each for each in read_records(path) if each.fields.get("text", True))
        return "\n\n".join(_text_of(each.fields, each.place) for each in filled)
    with open_bytes(path) as stream:
        head = peek(stream, 8)
        if kind := next((kind for mark, kind in _DOCUMENTS.items() if head.startswith(mark)), None):
            raise InputError(f"{name} is {kind}.\n{_SAVE}")
        with open_text(stream, name, encoding) as decoded:
            text = "".join(text_blocks(decoded, name, MAX_CHARACTERS, "Give a part of the text."))
    if {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes}:
        text = "\n\n".join(_text_of(record, f"{name}, {place}") for place, record in json_records(text, name))
    if not text.strip():
        raise InputError(f"{name} holds no text.\nCheck that it was written in full.")
    return text


def _text_of(record: object, place: str) -> str:
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        keys = f" (its keys are {listing(record)})" if isinstance(record, dict) and record else ""
        raise InputError(f'{place}: the record has no string under "text"{keys}.\n{_SAVE}')
    return whole_text(text, place)
