"""TOML that a person wrote: a suite, the proxy's models, or a value on the command line."""

import re
import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError
from seatrial.core.files import require_exists, shown

MAX_BYTES = 1 << 20
# tomllib takes quadratic time and memory over the parts of a key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]{0,99}"|'[^'\n]{0,99}')[ \t]*+){100}""")


def read_toml(path: str | PathLike[str], noun: str) -> dict[str, Any]:
    path = Path(path)
    require_exists(path)
    name = shown(path)
    require_within(path.stat().st_size, MAX_BYTES, where=name, unit="bytes", remedy=f"Is this {noun}?")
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
