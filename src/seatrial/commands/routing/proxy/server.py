"""Running the proxy until it is told to stop, and what it did meanwhile."""

import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from seatrial.commands.routing.options import ServeOptions
from seatrial.commands.routing.proxy.app import KEY_VARIABLE, Proxy
from seatrial.core.errors import InputError
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count

_DRAIN_SECONDS = 30


def run(options: ServeOptions) -> Result:
    proxy = Proxy(options, _say)
    server = server_for(proxy)
    with listening_socket(options.host, options.port) as listener, _stopped_by_signals(server):
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        _say(f"Routing between {count(len(proxy.routes.upstreams), 'model')} at {address} (Ctrl+C stops it)")
        if proxy.key_is_new:
            _say(f"Callers must send this API key (set {KEY_VARIABLE} to choose one that lasts): {proxy.key}")
        server.run([listener])
    counts, names = proxy.counts, sorted({*proxy.routes.upstreams, *proxy.answered, *proxy.failed})
    answered, failed = ([each[name] for name in names] for each in (proxy.answered, proxy.failed))
    return Result(
        headline=f"The proxy routed {count(counts['requests'], 'request')}, and {counts['unanswered']:,} failed.",
        metrics={"requests": Metric.of(counts["requests"])}
        | {name: Metric.of(counts[name], better="lower") for name in ("fallbacks", "unanswered")},
        tables={"models": Table.of(model=names, answered=answered, failed=failed).shared()},
    )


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
        raise InputError(f"cannot listen on {host}, port {port}: {error}.\nChoose another --host or --port.") from error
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


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
