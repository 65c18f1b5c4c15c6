"""Small documents: JSON that seatrial wrote, opened by the format that it names, and TOML that a person wrote."""

import json
import re
import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from seatrial.core.checks import refuse_later, require_within
from seatrial.core.errors import InputError
from seatrial.core.files import require_exists, shown
from seatrial.core.record import Record

Stored = TypeVar("Stored", bound=Record)
MAX_BYTES, MAX_TOML_BYTES = 256 << 20, 1 << 20
# tomllib takes quadratic time and memory over the parts of a key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]{0,99}"|'[^'\n]{0,99}')[ \t]*+){100}""")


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


def read_toml(path: str | PathLike[str], noun: str) -> dict[str, Any]:
    path = Path(path)
    require_exists(path)
    name = shown(path)
    require_within(path.stat().st_size, MAX_TOML_BYTES, where=name, unit="bytes", remedy=f"Is this {noun}?")
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}.\nGive {noun}.") from error
    except UnicodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error}).\nSave it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text (it holds NUL characters).\nSave it as UTF-8.")
    return parse_toml(text, name, "Text needs straight quotes, and a Windows path single quotes or forward slashes.")


def parse_toml(text: str, name: str, advice: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise InputError(f"{name} has a key of over 100 parts.\nShorten it.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}.\n{advice}") from error
