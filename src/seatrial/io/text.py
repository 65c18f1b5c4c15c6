"""A corpus: plain text, or JSON records that have a "text"; either may be gzipped."""

from os import PathLike
from pathlib import Path

from seatrial.core.errors import InputError, listing
from seatrial.core.files import shown
from seatrial.io.containers import peek
from seatrial.io.records import json_records, whole_text
from seatrial.io.tables.source import open_bytes, open_text, text_blocks

MAX_CHARACTERS = 250_000_000
_SAVE = 'Save it as plain text, or as JSON Lines with a "text" in each record.'
_DOCUMENTS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip or Office file", b"{\\rtf": "an RTF file", b"PAR1": "Parquet"}


def read_text(path: str | PathLike[str], encoding: str | None = None) -> str:
    """The file's text, with every kind of line end as a newline. Records are joined by an empty line."""
    path = Path(path)
    name = shown(path)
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
