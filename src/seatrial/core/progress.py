"""Progress that a method reports without printing. It goes nowhere until the command line listens."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int | None], None]
"""Called with a step's label, the items done and their total, if known."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def report_progress(label: str, done: int, total: int | None = None) -> None:
    if listener := _listener.get():
        listener(label, done, total)


def track(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, reporting each one as it is done."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    report_progress(label, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        report_progress(label, done, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
