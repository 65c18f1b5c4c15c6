"""A SuperLink process of our own, and one run on it whose server is this process."""

import hashlib
import json
import os
import secrets
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from seatrial.core.files import shown
from seatrial.engines.federation.address import Address
from seatrial.engines.federation.flower.access import AsOwner
from seatrial.engines.federation.flower.wire import Channel, backoff, connect, heartbeats
from seatrial.engines.federation.transport import FederationError

_START_SECONDS = 180
_SUPERLINK = "from seatrial.engines.federation.flower.access import run_superlink; run_superlink()"
# Flower opens a run only for an app. Nothing loads this one.
_APP = b"""
[project]
name = "seatrial"
version = "1.0.0"
[tool.flwr.app]
publisher = "seatrial"
[tool.flwr.app.components]
serverapp = "unused:server"
clientapp = "unused:client"
"""


def free_address() -> Address:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return Address("127.0.0.1", probe.getsockname()[1])


@contextmanager
def open_run(address: Address, certificate: tuple[Path, Path] | None, secret: str) -> Iterator[Channel]:
    """`certificate` is the server's PEM chain and its key. Only nodes that know the `secret` can connect."""
    tls = _trust_own(*certificate) if certificate else None
    _require_free(address)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seatrial-flower-")))
        owner_key = secrets.token_hex()
        process = stack.enter_context(_superlink(address, certificate, home, secret, owner_key))

        def client(kind: Any, *interceptors: Any) -> Any:
            signed = [*interceptors, AsOwner(owner_key)]
            return stack.enter_context(connect(kind, address.from_inside(), tls, signed, own=True))

        run = _start(client(ControlHttpClient), process, home / "log")
        task = client(RuntimeHttpClient).AcquireTask(
            runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        )
        grid = client(RuntimeHttpClient, RuntimeTokenHttpInterceptor(task.token))
        grid.PullTaskInput(runtime.PullTaskInputRequest())
        stack.enter_context(heartbeats(lambda: grid.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())))

        def push(message: Any, tree: Any) -> Any:
            return grid.PushMessages(
                runtime.PushAppMessagesRequest(messages_list=[message], message_object_trees=[tree])
            )

        yield Channel(grid, SUPERLINK_NODE_ID, push, run, task.task.task_id)


@contextmanager
def _superlink(
    address: Address, certificate: tuple[Path, Path] | None, home: Path, secret: str, owner_key: str
) -> Iterator["subprocess.Popen[bytes]"]:
    settings = {"host": address.host, "port": address.port, "secret": secret, "owner_key": owner_key}
    if certificate:
        settings |= {"ssl_certfile": str(certificate[0]), "ssl_keyfile": str(certificate[1])}
    with (
        (home / "log").open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-c", _SUPERLINK],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=_environment(home),
            start_new_session=True,  # Ctrl-C must leave it up long enough to tell the parties.
        ) as process,
    ):
        try:
            assert process.stdin
            process.stdin.write(json.dumps(settings).encode() + b"\n")
            process.stdin.flush()
            yield process
        finally:
            process.kill()


def _environment(home: Path) -> dict[str, str]:
    """Without the user's settings for another Flower, which could open more ports or store the messages."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    return others | {"FLWR_HOME": str(home), "FLWR_LOG_LEVEL": "ERROR"}


def _start(control: Any, process: "subprocess.Popen[bytes]", log: Path) -> int:
    app, _ = build_fab_from_files({"pyproject.toml": _APP})
    request = StartRunRequest(fab=Fab(hash_str=hashlib.sha256(app).hexdigest(), content=app))
    deadline = time.monotonic() + _START_SECONDS
    for _ in backoff():
        try:
            return control.StartRun(request).run_id
        except httpx.ConnectError as error:
            if process.poll() is not None or time.monotonic() > deadline or "CERTIFICATE" in str(error):
                said = log.read_text(errors="replace").strip()[-600:]
                raise FederationError(f"Flower's SuperLink could not be started ({error}).\n{said}".strip()) from error
    raise AssertionError("backoff never ends")


def _require_free(address: Address) -> None:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        socket.create_server((address.host, address.port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise FederationError(f"Cannot listen at {address}: {reason}.\nChoose another address or port.") from error


def _trust_own(chain: Path, key: Path) -> ssl.SSLContext:
    """Trust our own certificate and no other, by whatever name we reach it."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except ssl.SSLError as error:
        raise FederationError(
            f"{shown(chain)} and {shown(key)} are not a certificate and its key.\n"
            "Give PEM files that belong together, the key without a passphrase."
        ) from error
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(chain)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
