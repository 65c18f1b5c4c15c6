"""Joining a Ray cluster, or starting a private one that listens on loopback and contacts nothing, and joblib on it."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from joblib.parallel import ParallelBackendBase

from seatrial.core.errors import InputError, gathered_warnings, warn
from seatrial.core.parallel import worker_count
from seatrial.suite.isolation import import_path

_REACH_SECONDS = 10
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
ATTEMPTS = 3


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the caller already has is used, and left open."""
    import ray

    if ray.is_initialized():
        if address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise InputError("This process is already connected to another Ray cluster.\nLeave the address out.")
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        if address is None:
            stack.enter_context(private_nodes())
        stack.callback(ray.shutdown)
        # Ray would take over SIGTERM, and put the working folder, with the user's scripts, on every worker's path.
        with _keeping_handlers(), chdir(Path.cwd().anchor):
            if address is None:
                ray.init("local", num_cpus=worker_count(None), **_QUIET)
            else:
                _join(address)
        yield


@contextmanager
def private_nodes() -> Iterator[None]:
    """Nodes started in here bind to loopback, and see the packages that we see."""
    from ray._private import node, ray_constants

    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": import_path()}
    with (
        patch.dict(os.environ, settings),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # With the dashboard and the usage statistics both off, this server would still ask three clouds' metadata
        # services where it is. Ray has no switch for it, and tasks do not need it.
        patch.object(node.Node, "start_api_server"),
    ):
        yield


def _join(address: str) -> None:
    import ray

    if address != "auto":
        _require_reachable(address)
    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"--address: could not join the Ray cluster ({str(error).strip()}).\n"
            "Run seatrial on one of its nodes, with its versions of Python and Ray."
        ) from error


def _require_reachable(address: str) -> None:
    """Ray itself tries a wrong address for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        place = (parts.hostname, parts.port)
    except ValueError:
        place = (None, None)
    if "/" in address or not (place[0] and place[1]):
        raise InputError(
            f'--address: expected HOST:PORT or "auto", found "{address}".\n'
            "Give the address that `ray start --head` printed, and run seatrial on a node of the cluster."
        )
    try:
        socket.create_connection((place[0], place[1]), timeout=_REACH_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"--address: nothing answers at {address} ({error.strerror or error}).\n"
            "Start the cluster with `ray start --head`, or leave the address out to use this machine."
        ) from error


@contextmanager
def _keeping_handlers() -> Iterator[None]:
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


class RayTasks(ParallelBackendBase):
    """A joblib back end. It connects at its first call, since most checks have no runs to spread.

    Ray's own is a pool of actors, which fails the whole map when one dies. A task is simply run again.
    """

    supports_retrieve_callback = True

    def __init__(self, address: str):
        super().__init__(nesting_level=0)
        self._address, self._connection = address, ExitStack()
        self._is_connected = False

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """`n_jobs` counts one machine's cores, and the runs are for the whole cluster's."""
        import ray

        if not self._is_connected:
            self._connection.enter_context(connected(self._address))
            self._is_connected = True
        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None] | None = None) -> "Future[Any]":
        import ray

        # The checks hold the cores while they wait for their runs, so a run that asked for one might never start.
        task = ray.remote(_run).options(num_cpus=0, max_retries=ATTEMPTS - 1, scheduling_strategy="SPREAD")
        future = task.remote(func).future()
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: "Future[Any]") -> Any:
        answer, cautions = out.result()
        if isinstance(answer, InputError):
            raise answer
        for caution in cautions:
            warn(caution)
        return answer

    def close(self) -> None:
        self._connection.close()


def _run(func: Callable[[], Any]) -> tuple[Any, list[str]]:
    with gathered_warnings() as cautions:
        try:
            return func(), cautions
        except InputError as error:  # Raised, it would come back wrapped in a traceback.
            return error, cautions
