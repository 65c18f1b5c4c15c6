"""Several processes that run one program in step, as under torchrun. Outside `stepping`, nothing here has any effect.

They wait for each other in every pass of a sharded model, so one that decided otherwise would stall them all. Whatever
may differ between them, such as a judge's verdict or the time, is therefore taken from the first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Processes:
    rank: int = 0
    count: int = 1
    broadcast: Callable[[Any], Any] = lambda value: value
    """Called by all, it returns what the first gave it."""


_ALONE = Processes()
_processes: ContextVar[Processes] = ContextVar("processes", default=_ALONE)


@contextmanager
def stepping(together: Processes) -> Iterator[None]:
    token = _processes.set(together)
    try:
        yield
    finally:
        _processes.reset(token)


def processes() -> Processes:
    return _processes.get()


def in_lockstep() -> bool:
    return processes().count > 1


def is_follower() -> bool:
    """Whether another process writes the files."""
    return processes().rank > 0


def agreed(value: Value) -> Value:
    """The first process's `value`."""
    theirs: Value = processes().broadcast(value)
    return theirs if is_follower() else value


def computed_once(compute: Callable[[], Value]) -> Value:
    """What the first process alone computes, such as replies that cost money. It must not run the model in training."""
    value: Any = None
    if not is_follower():
        with stepping(_ALONE):
            value = compute()
    result: Value = agreed(value)
    return result
