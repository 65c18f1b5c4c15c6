"""Running the proxy until it is told to stop."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError
from seatrial.core.result import Result
from seatrial.federated.routing.proxy.app import Proxy

_DRAIN_SECONDS = 30


def serve(
    proxy: Proxy, host: str = "127.0.0.1", port: int = 8400, *, on_ready: Callable[[str], object] = lambda _: None
) -> Result:
    """Run the `proxy` at this `host` and `port` (0 takes a free one) until interrupted, and return its report.

    `on_ready` is called with the base URL, once the port is bound.
    """
    server = server_for(proxy)
    with listening_socket(host, port) as listener, _stopped_by_signals(server):
        host, port = listener.getsockname()[:2]
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])
    return proxy.report()


def server_for(proxy: Proxy) -> uvicorn.Server:
    # Idle lines stay open longer than clients keep theirs, so that no request is sent into one that is closing.
    limits = {"timeout_keep_alive": 75, "timeout_graceful_shutdown": _DRAIN_SECONDS}
    quiet = {"log_config": None, "access_log": False, "server_header": False, "proxy_headers": False}
    return uvicorn.Server(uvicorn.Config(proxy.app(), ws="none", **limits, **quiet))  # type: ignore[arg-type]


def listening_socket(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        advice = f"Choose another {argument('host')} or {argument('port')}."
        raise InputError(f"cannot listen on {host}, port {port}: {error}.\n{advice}") from error
    # Accepted sockets inherit this. Without it, a reply's body can wait 40 ms for its header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _stopped_by_signals(server: uvicorn.Server) -> Iterator[None]:
    """Uvicorn raises the signal again once it has stopped, which would end the process before its result."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: setattr(server, "should_exit", True)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
