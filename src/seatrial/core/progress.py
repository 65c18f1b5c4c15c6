"""Progress that a method reports without printing. The command line listens; in Python a bar shows long work."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int | None], None]
"""Called with a step's label, the items done and their total, if known."""

_QUIET_SECONDS = 2.0
_bars: dict[str, Any] = {}


def _show_bar(label: str, done: int, total: int | None) -> None:
    """In a terminal or a notebook only, once a step has run for a while. TQDM_DISABLE=1 switches it off."""
    if not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        return
    from tqdm import tqdm

    if (bar := _bars.pop(label, None)) is None or done < bar.n:
        bar = tqdm(desc=label, total=total, delay=_QUIET_SECONDS, leave=False)
    bar.update(done - bar.n)
    if total is not None and done >= total:
        bar.close()
    elif total or done:
        _bars[label] = bar


_listener: ContextVar[Listener] = ContextVar("listener", default=_show_bar)


def report_progress(label: str, done: int, total: int | None = None) -> None:
    _listener.get()(label, done, total)


def track(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, reporting each one as it is done."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    report_progress(label, 0, total)
    try:
        for done, item in enumerate(items, 1):
            yield item
            report_progress(label, done, total)
    finally:
        _bars.pop(label, None)  # A loop that ends early takes its bar with it.


@contextmanager
def listening(listener: Listener, *, every: float = 0) -> Iterator[None]:
    """Send progress to `listener`, at most once in `every` seconds."""
    last = time.monotonic()

    def throttled(label: str, done: int, total: int | None) -> None:
        nonlocal last
        if time.monotonic() - last >= every:
            last = time.monotonic()
            listener(label, done, total)

    token = _listener.set(throttled)
    try:
        yield
    finally:
        _listener.reset(token)
