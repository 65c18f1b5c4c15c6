"""Threads for work that is many small matrix products."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numpy as np

from seatrial.core.parallel import thread_map

Item = TypeVar("Item")
Answer = TypeVar("Answer")


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    # Finding the libraries takes longer than a small search, so it is done once.
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[object]:
    return _blas().limit(limits=1)


def product_map(function: Callable[[Item], Answer], items: Iterable[Item], jobs: int) -> list[Answer]:
    """`thread_map` with BLAS held to one thread a call, so that the steps between products run in parallel too."""

    def quietly(item: Item) -> Answer:
        # A score that overflows float32 is allowed for where it is used.
        with np.errstate(over="ignore", invalid="ignore"):
            return function(item)

    with one_blas_thread():
        return thread_map(quietly, items, jobs=jobs)


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def even_slices(count: int, parts: int) -> list[slice]:
    return slices(count, max(1, -(-count // parts)))
