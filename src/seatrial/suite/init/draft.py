"""A suite that is being written, with the comments that explain it."""

import math
import os
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from seatrial.report.text import printable
from seatrial.suite.file import VERSION

_WIDTH = 110


@dataclass(frozen=True, slots=True)
class DraftCheck:
    id: str
    name: str
    command: str
    keys: Mapping[str, Any]
    """Its options and its rules."""
    note: str = ""
    """The comment above it."""


@dataclass(frozen=True, slots=True)
class Draft:
    name: str
    note: str
    """The comment that opens the file."""
    defaults: Mapping[str, Any]
    checks: list[DraftCheck]
    files: Mapping[Path, str] = field(default_factory=dict)
    """The text of the inputs that are to be written beside the suite."""
    closing_note: str = ""

    def toml(self, folder: Path) -> str:
        """The suite as it is stored in `folder`, to which its paths are relative."""
        parts = [_comment(self.note), _keys({"version": VERSION, "name": self.name}, folder)]
        parts.append(f"[defaults]\n{_keys(self.defaults, folder)}")
        for check in self.checks:
            keys = {"id": check.id, "name": check.name, "command": check.command, **check.keys}
            parts.append(f"{_comment(check.note)}[[check]]\n{_keys(keys, folder)}")
        return "\n".join(filter(None, [*parts, _comment(self.closing_note)]))


def rounded_up(amount: float) -> float:
    """To two significant figures.

    >>> rounded_up(0.01234), rounded_up(0.07), rounded_up(1234.0)
    (0.013, 0.07, 1300.0)
    """
    digits = 1 - math.floor(math.log10(amount))
    return round(math.ceil(amount * 10**digits - 1e-9) / 10**digits, digits)


def _comment(text: str) -> str:
    lines = (line for part in printable(text).splitlines() for line in textwrap.wrap(part, _WIDTH) or [""])
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def _keys(keys: Mapping[str, Any], folder: Path) -> str:
    lines = []
    for key, value in keys.items():
        line = tomlkit.dumps({key: _value(value, folder)})
        is_long_table = isinstance(value, Mapping) and len(line) > _WIDTH
        lines += [f"{key}.{tomlkit.dumps({name: value[name]})}" for name in value] if is_long_table else [line]
    return "".join(lines)


def _value(value: Any, folder: Path) -> Any:
    if isinstance(value, Path):
        # The folders are resolved, and not the file, which may be a link to whichever version is current.
        relative = Path(os.path.relpath(value.absolute().parent.resolve() / value.name, folder.resolve())).as_posix()
        return f"./{relative}" if relative[0] in "@~" else relative
    if isinstance(value, Mapping):
        (table := tomlkit.inline_table()).update(value)
        return table
    return value if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
