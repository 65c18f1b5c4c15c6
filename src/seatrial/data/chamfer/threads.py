"""Threads for work that is many small matrix products."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from seatrial.core.parallel import blas_threads, thread_map

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def product_map(function: Callable[[Item], Answer], items: Iterable[Item], jobs: int) -> list[Answer]:
    """`thread_map` with BLAS held to one thread a call, so that the steps between products run in parallel too."""

    def quietly(item: Item) -> Answer:
        # A score that overflows float32 is allowed for where it is used.
        with np.errstate(over="ignore", invalid="ignore"):
            return function(item)

    with blas_threads(1):
        return thread_map(quietly, items, jobs=jobs)


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def even_slices(count: int, parts: int) -> list[slice]:
    return slices(count, max(1, -(-count // parts)))
