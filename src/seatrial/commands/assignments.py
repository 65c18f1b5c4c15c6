"""Options of the form NAME=VALUE, which pass through to a chat template or an endpoint."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator

from seatrial.core.errors import clipped

# As text, Python's False would be true to a template.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def assigned(texts: Iterable[str]) -> dict[str, Any]:
    """A value is JSON, or else text.

    >>> assigned(["enable_thinking=False", "reasoning_effort=low", 'thinking={"type": "disabled"}'])
    {'enable_thinking': False, 'reasoning_effort': 'low', 'thinking': {'type': 'disabled'}}
    """
    values: dict[str, Any] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            raise ValueError(f'expected NAME=VALUE, such as enable_thinking=false, found "{clipped(text)}".')
        if name in values:
            raise ValueError(f"{name} is given twice.")
        try:
            values[name] = json.loads(_PYTHON_WORDS.get(value, value))
        except (ValueError, RecursionError):
            if value.startswith(("{", "[")):
                raise ValueError(f"the value of {name} is not valid JSON. Put its names in double quotes.") from None
            values[name] = value
    return values


def _canonical(texts: list[str]) -> list[str]:
    """One spelling and one order, so that a baseline with the same settings is comparable."""
    return [f"{name}={json.dumps(value, sort_keys=True)}" for name, value in sorted(assigned(texts).items())]


Assignments = Annotated[list[str], AfterValidator(_canonical)]
