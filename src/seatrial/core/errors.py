"""The user's mistakes, the things a user should know about a result, and the exit statuses."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# Exit statuses. Where several apply, the highest wins.
PASSED = 0
FAILED = 1
BAD_INPUT = 2
OUR_FAULT = 3
INTERRUPTED = 130


class InputError(ValueError):
    """Bad input or usage. The message says where, what was found, and what to do."""


class SeatrialWarning(UserWarning):
    """A reason to read a result with care. Commands list these in the result's `warnings`."""


def warn(message: str) -> None:
    """Tell the caller something about their input or their result."""
    warnings.warn(message, SeatrialWarning, stacklevel=3)


@contextmanager
def gathered_warnings() -> Iterator[list[str]]:
    """Collect our own warnings; those of other libraries take their usual course."""
    gathered: list[str] = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", SeatrialWarning)
        show = warnings.showwarning

        def gather(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
            if issubclass(category, SeatrialWarning):
                gathered.append(str(message).encode(errors="replace").decode())
            else:
                show(message, category, *where, **more)

        warnings.showwarning = gather
        yield gathered


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote the first few names.

    >>> listing("abc", most=2)
    '"a", "b" and 1 more'
    """
    quoted = [f'"{clipped(str(name))}"' for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def clipped(text: str, most: int = 60) -> str:
    """Shorten a user's text to fit in a message or a label."""
    short = text if len(text) <= most else text[: most - 1] + "…"
    return short.encode(errors="replace").decode()  # An argument that is not UTF-8 reaches us as lone surrogates.


def suggestion(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest known one, or else the choices.

    >>> suggestion("incme", ["age", "Income"])
    'Did you mean "Income"?'
    """
    by_folded = {choice.casefold(): choice for choice in known}
    if near := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f'Did you mean "{by_folded[near[0]]}"?'
    return f"Choose from {listing(by_folded.values())}." if by_folded else "There are none to choose from."
