"""The proxy's HTTP server: admit a request, rank the models, and try them in turn."""

import asyncio
import hmac
import json
import logging
import secrets
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from urllib.parse import quote

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, listing
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count
from seatrial.federated.routing.embedding import HASHING, OWN_VECTORS
from seatrial.federated.routing.meanings import PROXY_METRICS, PROXY_TABLES
from seatrial.federated.routing.policy import step_for
from seatrial.federated.routing.proxy.forwarding import Answer, Endpoint, Forwarder
from seatrial.federated.routing.proxy.payloads import TOO_LONG, ModelFailure, Query, Refusal, read_query
from seatrial.federated.routing.router import Router

Routes = tuple[Router, Mapping[str, Endpoint]]
KEY_VARIABLE = "SEATRIAL_PROXY_KEY"
WATCH_SECONDS = 1.0
_LOGGER = logging.getLogger(__name__)
_STRIKES, _REST_SECONDS = 3, 10.0
_DRAIN_SECONDS = 30


class Proxy:
    """Sends each request to the model that a router ranks first, and to the next if that one fails.

    Args:
        router: A fitted router.
        endpoints: Where each of its models is, by name.
        key: The API key that callers must send. By default a new one, which is then in the attribute `key`.
        budget: The most that 1,000 queries may cost on average. By default, the best quality at any cost.
        attempts: How many models to try for one request.
        model_timeout: The seconds that a model has for its first content, and may be silent after that.
        max_request_bytes: Larger requests are refused.
        reload: Called every second. It returns a new router and endpoints to take up, or `None`.
        notify: Told of events, such as a model that keeps failing. By default they are logged as warnings.
    """

    def __init__(
        self,
        router: Router,
        endpoints: Mapping[str, Endpoint],
        *,
        key: str | None = None,
        budget: float | None = None,
        attempts: int = 3,
        model_timeout: float = 300,
        max_request_bytes: int = 4_000_000,
        reload: Callable[[], Routes | None] = lambda: None,
        notify: Callable[[str], None] = _LOGGER.warning,
    ) -> None:
        self.key = key or f"seatrial-{secrets.token_urlsafe(24)}"
        self._budget, self._attempts, self._max_bytes = budget, attempts, max_request_bytes
        self._reload, self._say = reload, notify
        self._take_up(router, endpoints)
        self._forwarder, self._encoding = Forwarder(model_timeout), asyncio.Lock()
        self.counts: Counter[str] = Counter()
        self.answered: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        self._strikes: Counter[str] = Counter()
        self._rests_until: dict[str, float] = {}

    def app(self) -> Starlette:
        """The ASGI application, for a server of your own."""
        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/route", self._route, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((Refusal, HTTPException, ClientDisconnect), _refused)
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    def report(self) -> Result:
        """The requests so far, and how often each model answered or failed."""
        counts, names = self.counts, sorted({*self._endpoints, *self.answered, *self.failed})
        answered, failed = ([each[name] for name in names] for each in (self.answered, self.failed))
        return Result(
            headline=f"The proxy routed {count(counts['requests'], 'request')}, and {counts['unanswered']:,} failed.",
            metrics={"requests": Metric.of(counts["requests"])}
            | {name: Metric.of(counts[name], better="lower") for name in ("fallbacks", "unanswered")},
            tables={"models": Table.of(model=names, answered=answered, failed=failed).shared()},
        ).described(PROXY_METRICS, PROXY_TABLES)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        model = {"id": "auto", "object": "model", "created": 0, "owned_by": "seatrial"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _route(self, request: Request) -> Response:
        self._admit(request)
        ranking = await self._ranking(self._router, await read_query(request, self._max_bytes))
        return JSONResponse({"model": ranking[0], "ranking": ranking})

    async def _complete(self, request: Request) -> Response:
        self._admit(request)
        query, router, endpoints = await read_query(request, self._max_bytes), self._router, self._endpoints
        ranking, failures, now = await self._ranking(router, query), {}, time.monotonic()
        self.counts["requests"] += 1
        # A model that keeps failing goes last for a while, so that not every caller waits for it.
        for name in sorted(ranking, key=lambda name: self._rests_until.get(name, 0) > now)[: self._attempts]:
            async with AsyncExitStack() as held:
                path = request.scope["path"].removeprefix("/v1/")
                body = query.body | {"model": endpoints[name].model or name}
                try:
                    answer = await _while_wanted(request, self._forwarder.ask(endpoints[name], path, body, held))
                except ModelFailure as failure:
                    failures[name] = failure
                    self._note_failure(name, failure)
                    continue
                except Refusal:
                    self.counts["unanswered"] += 1
                    raise
                self._strikes[name] = 0
                self._rests_until.pop(name, None)
                self.answered[name] += 1
                self.counts["fallbacks"] += name != ranking[0]
                headers = {
                    "content-type": answer.content_type,
                    "x-seatrial-model": quote(name, "/:@+", errors="replace"),
                }
                if answer.rest is None:
                    return Response(answer.content, headers=headers)
                return _Stream(self._relay(name, answer), headers, held.pop_all())
        self.counts["unanswered"] += 1
        if rejected := next((each for each in failures.values() if each.rejection), None):
            return Response(rejected.rejection, rejected.status or 400, media_type="application/json")
        raise _no_answer(failures)

    async def _relay(self, name: str, answer: Answer) -> AsyncIterator[bytes]:
        assert answer.rest is not None
        yield answer.content
        try:
            async for events in answer.rest:
                yield events
            return
        except ModelFailure as failure:
            # Part of this answer is with the caller, so no other model can finish it.
            self._note_failure(name, failure)
            ending = Refusal(502, "model_failed", f"{name} broke off: {failure}.")
        except Refusal as refusal:
            ending = refusal
        self.answered[name] -= 1
        self.counts["unanswered"] += 1
        yield b"data: " + ending.body + b"\n\n"

    def _admit(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self.key.encode())):
            advice = f"Send this proxy's key as the API key: its {KEY_VARIABLE}, or the one shown at its start."
            raise Refusal(401, "invalid_api_key", advice)

    async def _ranking(self, router: Router, query: Query) -> list[str]:
        budgets = [each for each in (self._budget, query.budget) if each is not None]
        if (router.embedding == OWN_VECTORS) != (query.vector is not None):
            wanted = "needs" if query.vector is None else "takes no"
            raise Refusal(400, "invalid_request", f'This router {wanted} "routing": {{"vector": [...]}}.')

        def rank() -> list[str]:
            return list(router.rank([query.vector or query.text], budget=min(budgets, default=None))[0])

        try:
            if router.embedding in (HASHING, OWN_VECTORS):
                return rank()
            async with self._encoding:  # An encoder is too slow for the event loop, and its tokenizer not thread-safe.
                return await asyncio.to_thread(rank)
        except InputError as error:
            raise Refusal(400, "invalid_request", str(error).replace("\n", " ")) from None

    def _note_failure(self, name: str, failure: ModelFailure) -> None:
        self.failed[name] += 1
        self._strikes[name] += failure.lasting
        if failure.lasting and self._strikes[name] >= _STRIKES:
            if self._rests_until.get(name, 0) <= time.monotonic():
                self._say(f"{json.dumps(name)} keeps failing ({failure}), and goes last for {_REST_SECONDS:g} s.")
            self._rests_until[name] = time.monotonic() + _REST_SECONDS

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._watch())
        yield
        watcher.cancel()
        await self._forwarder.close()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                async with self._encoding:
                    routes = await asyncio.to_thread(self._reload)
                if routes:
                    self._take_up(*routes)
                    self._say(f"Now routing between {len(self._endpoints)} models.")
            except (InputError, OSError) as error:
                self._say(f"The router stays as it was: {error}")

    def _take_up(self, router: Router, endpoints: Mapping[str, Endpoint]) -> None:
        step_for(router._checked().points, self._budget)
        if missing := [name for name in router.models_ if name not in endpoints]:
            raise InputError(
                f"endpoints has no entry for {listing(missing)}.\nBudgets assume every model, so add each."
            )
        self._router, self._endpoints = router, {name: endpoints[name] for name in router.models_}


class _Stream(StreamingResponse):
    """Lets go of the model's connection however the stream ends, so that a caller who leaves stops the spending."""

    def __init__(self, events: AsyncIterator[bytes], headers: dict[str, str], held: AsyncExitStack) -> None:
        super().__init__(events, headers=headers | {"cache-control": "no-cache"})
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


async def _while_wanted(request: Request, asking: Awaitable[Answer]) -> Answer:
    """The model's answer, unless the caller hangs up first. With the body read, that is all a caller can still do."""
    answer, hung_up = asyncio.ensure_future(asking), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((answer, hung_up), return_when=asyncio.FIRST_COMPLETED)
    finally:
        hung_up.cancel()
        if answer.cancel():
            await asyncio.wait((answer,))
    if answer.cancelled():
        raise ClientDisconnect
    return answer.result()


def _no_answer(failures: dict[str, ModelFailure]) -> Refusal:
    reasons = "; ".join(f"{name}: {failure}" for name, failure in failures.items())
    if all(str(failure) == TOO_LONG for failure in failures.values()):
        return Refusal(400, "context_length_exceeded", f"The request is too long for every model tried ({reasons}).")
    if all(failure.status == 429 for failure in failures.values()):
        return Refusal(429, "rate_limit_exceeded", f"Every model tried is at its rate limit ({reasons}).")
    return Refusal(502, "models_failed", f"No model answered ({reasons}).")


async def _refused(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        known = "POST /v1/chat/completions, /v1/completions or /v1/route, or GET /v1/models"
        error = Refusal(error.status_code, "unknown_route", f"{error.detail}. This proxy takes {known}.")
    if not isinstance(error, Refusal):
        return Response(status_code=499)  # Nobody is left to read it.
    return Response(error.body, error.status, media_type="application/json")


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
