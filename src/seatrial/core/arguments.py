"""How a method's advice names an argument: as a Python caller writes it, or as the flag of the running command."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from seatrial.core.errors import InputError

_options: ContextVar[Mapping[str, str] | None] = ContextVar("options", default=None)


def argument(name: str, value: object = None) -> str:
    """An argument, with the value to give it if there is one. Call it as the message is made, never at import.

    >>> argument("top_blocks"), argument("scale", True), argument("task", "regression")
    ('`top_blocks`', 'scale=True', "task='regression'")
    >>> with spelled_as_flags({"k": "top"}):
    ...     argument("top_blocks"), argument("scale", False), argument("k", 3)
    ('--top-blocks', '--no-scale', '--top 3')
    """
    if (options := _options.get()) is None:
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = options.get(name, name).replace("_", "-")
    if isinstance(value, bool | None):
        return f"--no-{flag}" if value is False else f"--{flag}"
    return f"--{flag} {value}"


@contextmanager
def spelled_as_flags(options: Mapping[str, str]) -> Iterator[None]:
    """`options` gives a command's name for each argument that it calls otherwise."""
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)


def as_code(name: str, value: object = None) -> str:
    """`argument` between backticks, as a remedy shows it."""
    return f"`{argument(name, value).strip('`')}`"


def with_flag(name: str, value: object = None) -> str:
    """Under a command, " with --drop id". In Python nothing, since the caller has no such argument and acts by hand."""
    return "" if _options.get() is None else f" with {argument(name, value)}"


class Source(Protocol):
    """A file that was read into an argument."""

    @property
    def name(self) -> str: ...

    def place(self, row: int, /) -> str:
        """The file's name, and where in it this row of the argument stands."""


@contextmanager
def named_as_files(**sources: Source | str | None) -> Iterator[None]:
    """Where a method's error starts with one of these arguments, as in "X, row 3: ...", name its file instead."""
    try:
        yield
    except InputError as error:
        start = re.match(r"(\w+)(?:, row (\d+))?(?=[,:]| (?:is|has|had|holds) )", str(error))
        if not start or (source := sources.get(start[1])) is None:
            raise
        if isinstance(source, str):
            raise InputError(source + str(error)[start.end(1) :]) from error
        where = source.place(int(start[2])) if start[2] else source.name
        raise InputError(where + str(error)[start.end() :]) from error
