"""Names and values as people and other programs spell them."""

import ast
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

_MAX_LITERAL = 1_000_000


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """What the spellings of one column's or field's name have in common.

    >>> folded(" Annual-Income"), folded("annual_income")
    ('annual income', 'annual income')
    """
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def natural_key(name: str) -> list[str | tuple[int, str]]:
    """
    >>> sorted(["fc10", "fc9"], key=natural_key)
    ['fc9', 'fc10']
    """
    parts = enumerate(re.split(r"([0-9]+)", name))
    return [(len(part.lstrip("0")), part.lstrip("0")) if place % 2 else part for place, part in parts]


def literal(cell: str, gaps: str) -> Any:
    """A list or record in one cell, as JSON or as Python prints it; else `None`. NumPy leaves `gaps` for commas."""
    if len(cell) < _MAX_LITERAL:
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        mistakes = (ValueError, SyntaxError, RecursionError, MemoryError, TypeError)
        with suppress(*mistakes), warnings.catch_warnings(action="ignore"):
            # By way of JSON, so that a set or a key that is no text goes no further.
            return json.loads(json.dumps(ast.literal_eval(re.sub(gaps, ", ", cell))))
    return None
