"""A JSON file that seatrial wrote, opened by the format that it names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from seatrial.core.checks import refuse_later, require_within
from seatrial.core.errors import InputError
from seatrial.core.files import require_exists, shown
from seatrial.core.record import Record

Stored = TypeVar("Stored", bound=Record)
MAX_BYTES = 256 << 20


def read_document(
    path: Path, formats: Mapping[str, type[Stored]], noun: str, advice: str, most_bytes: int | None = MAX_BYTES
) -> Stored:
    require_exists(path)
    name = shown(path)
    if most_bytes is not None:
        require_within(path.stat().st_size, most_bytes, where=name, unit="bytes", remedy=advice)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be read as JSON ({error}).\n{advice}") from error
    version = str(content.get("format")) if isinstance(content, dict) else ""
    if version not in formats:
        refuse_later(version, name, *formats)
        raise InputError(f"{name} is not {noun}.\n{advice}")
    try:
        return formats[version].model_validate(content)
    except ValidationError as error:
        mistake = error.errors()[0]
        place = ".".join(map(str, mistake["loc"]))
        raise InputError(f"{name} is damaged at {place}: {mistake['msg']}.\n{advice}") from error
