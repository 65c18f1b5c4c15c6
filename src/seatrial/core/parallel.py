"""Independent pieces of work on several cores, with results that do not depend on how many."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

from seatrial.core.errors import InputError
from seatrial.core.progress import track

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_cluster: ContextVar[Any] = ContextVar("cluster", default=None)


def worker_count(jobs: int | None) -> int:
    """How many workers `jobs` asks for: `None` or -1 is every core that this process may use."""
    if jobs is None or jobs == -1:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if jobs < 1:
        raise InputError(f"jobs must be at least 1, found {jobs}.\nLeave it out to use every core.")
    return jobs


def parallel_map(
    function: Callable[[Item], Answer], items: Iterable[Item], *, jobs: int | None = None, label: str | None = None
) -> list[Answer]:
    """Map over independent runs, in order, through joblib: threads, unless the caller chose another back end.

    Give each item its own seed. `label` shows progress.
    """
    from joblib import Parallel, delayed
    from joblib.parallel import get_active_backend

    work = list(items)
    workers = max(1, min(worker_count(jobs), len(work)))
    backend = _cluster.get() if len(work) > 1 else None
    streams = (backend or get_active_backend(prefer="threads")[0]).supports_return_generator
    pool = Parallel(workers, backend, prefer="threads", return_as="generator" if streams else "list")
    answers = pool(delayed(function)(item) for item in work)
    return list(track(answers, label, total=len(work)) if label else answers)


@contextmanager
def spreading(backend: Any) -> Iterator[None]:
    """Send our own independent runs to this joblib back end. A library's, such as a forest's trees, stay here."""
    token = _cluster.set(backend)
    try:
        yield
    finally:
        _cluster.reset(token)


def thread_map(function: Callable[[Item], Answer], items: Iterable[Item], *, jobs: int | None = None) -> list[Answer]:
    """Map a kernel that releases the GIL over shared memory, in order. Far cheaper to start than `parallel_map`."""
    work = list(items)
    workers = min(worker_count(jobs), len(work))
    if workers <= 1:
        return [function(item) for item in work]
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, work))


@lru_cache(maxsize=1)
def _pools(modules_loaded: int) -> Any:
    """Finding the libraries takes longer than a small job, so it is done again only after an import."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def blas_threads(count: int | None) -> AbstractContextManager[object]:
    """Hold BLAS to `count` threads: its own only slow down small matrices, and fight ours over large ones."""
    return _pools(len(sys.modules)).limit(limits=count, user_api="blas")


@contextmanager
def limit_threads(jobs: int | None) -> Iterator[None]:
    """Hold the BLAS, OpenMP, Arrow and numba pools that are already loaded to `jobs` threads. `None`: leave them."""
    with ExitStack() as stack:
        if jobs is not None:
            stack.enter_context(_pools(len(sys.modules)).limit(limits=worker_count(jobs)))
            if arrow := sys.modules.get("pyarrow"):
                stack.callback(arrow.set_cpu_count, arrow.cpu_count())
                arrow.set_cpu_count(worker_count(jobs))
            if numba := sys.modules.get("numba"):
                stack.callback(numba.set_num_threads, numba.get_num_threads())
                numba.set_num_threads(min(worker_count(jobs), numba.config.NUMBA_NUM_THREADS))
        yield
