"""Inspect's .eval log: a zip archive whose header, summaries and reductions hold all that we need."""

import zipfile
from pathlib import Path
from typing import Any

from seatrial.core.errors import InputError
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.io.containers import ZIP_ERRORS
from seatrial.io.scores.layout import EXPORT, MAX_LOG_BYTES
from seatrial.io.tables.json_rows import parse_json

_PARTS = {"samples": "summaries.json", "reductions": "reductions.json"}


def read_archive(path: Path) -> dict[str, Any]:
    """The log, laid out as in Inspect's JSON format."""
    name = shown(path)
    try:
        with zipfile.ZipFile(path) as archive:
            held = {member.filename: member for member in archive.infolist()}
            if "header.json" not in held:
                return {"eval": {}, "status": "unfinished"}
            header = _unzipped(archive, held["header.json"], name)
            parts = {key: _unzipped(archive, held[part], name) for key, part in _PARTS.items() if part in held}
        return {"eval": {}, "status": None, **header, **parts}
    except InputError:
        raise
    except (*ZIP_ERRORS, TypeError, UnicodeError) as error:
        raise InputError(f"{name} is not an Inspect log that can be read ({error}).\nCopy it again.") from error


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Any:
    require_within(member.file_size, MAX_LOG_BYTES, where=name, unit="bytes", remedy=EXPORT)
    if member.compress_type != 93:
        return parse_json(archive.read(member).decode(), name)
    # Inspect compresses with Zstandard, which zipfile reads only from Python 3.14; Arrow can unpack the raw member.
    import pyarrow as pa

    assert archive.fp is not None
    archive.fp.seek(member.header_offset + 26)
    archive.fp.seek(sum(int.from_bytes(archive.fp.read(2), "little") for _ in ("name", "extra")), 1)
    packed = pa.CompressedInputStream(pa.BufferReader(archive.fp.read(member.compress_size)), "zstd")
    return parse_json(packed.read(member.file_size).decode(), name)
