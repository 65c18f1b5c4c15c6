"""How a method's advice names an argument: as a Python caller writes it, or as the flag of the running command."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_options: ContextVar[Mapping[str, str] | None] = ContextVar("options", default=None)


def argument(name: str, value: object = None) -> str:
    """An argument, with the value to give it if there is one. Call it as the message is made, never at import.

    >>> argument("max_rows"), argument("scale", True), argument("task", "regression")
    ('`max_rows`', 'scale=True', "task='regression'")
    >>> with spelled_as_flags({"k": "top"}):
    ...     argument("max_rows"), argument("scale", False), argument("k", 3)
    ('--max-rows', '--no-scale', '--top 3')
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
