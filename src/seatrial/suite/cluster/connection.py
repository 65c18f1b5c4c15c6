"""Joining a Ray cluster, or starting a private one that listens on loopback and contacts nothing."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from seatrial.core.errors import InputError
from seatrial.core.parallel import worker_count
from seatrial.suite.isolation import import_path

_REACH_SECONDS = 10
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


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
