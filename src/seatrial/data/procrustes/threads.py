"""BLAS threads, which only slow down small matrices and fight our own threads over large ones."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()  # Finding the libraries takes longer than matching a small cloud.


def blas_threads(count: int | None) -> AbstractContextManager[object]:
    return _pools().limit(limits=count, user_api="blas")
