"""Passing one request to one model."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import httpx

from seatrial.core.errors import InputError, clipped
from seatrial.federated.routing.proxy.payloads import ModelFailure, Stream, failure_of, require_completion

_MOST_IDLE = 256


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a model is: its `base_url`, its API `key` if any, and the `model` name there if that is not the log's."""

    base_url: str
    model: str | None = None
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        try:
            url = httpx.URL(self.base_url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65_536:
            raise InputError(f'"{clipped(self.base_url)}" is no base URL.\nGive one such as http://localhost:8000/v1.')


@dataclass(frozen=True, slots=True)
class Answer:
    content_type: str
    content: bytes
    """All of it, or a stream's first events."""
    rest: AsyncIterator[bytes] | None = None


class Forwarder:
    """Keeps one small client for each open connection: httpx's own pool takes quadratic time in those that wait."""

    def __init__(self, timeout: float) -> None:
        self._timeout = httpx.Timeout(timeout, connect=min(timeout, 5))
        self._certificates = httpx.create_ssl_context()
        self._idle: defaultdict[tuple[str, bytes], list[httpx.AsyncClient]] = defaultdict(list)

    async def ask(self, endpoint: Endpoint, path: str, body: dict[str, Any], held: AsyncExitStack) -> Answer:
        """The connection is the caller's until it leaves `held`."""
        try:
            # For the first content, since a model that is stuck may still send blanks to keep the line open.
            async with asyncio.timeout(self._timeout.read):
                response = await self._send(endpoint, path, body, held)
                kind, status = response.headers.get("content-type", "application/json"), response.status_code
                if status == 200 and body.get("stream") and kind.startswith("text/event-stream"):
                    stream = Stream(_chunks(response))
                    return Answer(kind, await stream.opening(), stream.rest())
                content = await response.aread()
        except (httpx.HTTPError, TimeoutError) as error:
            raise ModelFailure(_reason(error)) from error
        if status != 200:
            key = (endpoint.key or "").encode()  # A short one is a placeholder, and could be any word.
            raise failure_of(status, content.replace(key, b"[key]") if len(key) >= 8 else content)
        require_completion(content)
        if body.get("stream"):
            raise ModelFailure("its reply is no stream")
        return Answer(kind, content)

    async def close(self) -> None:
        for clients in self._idle.values():
            while clients:
                await clients.pop().aclose()

    async def _send(self, endpoint: Endpoint, path: str, body: dict[str, Any], held: AsyncExitStack) -> httpx.Response:
        url = _url(endpoint.base_url, path)
        headers = {"content-type": "application/json", "user-agent": "seatrial"}
        headers |= {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        content = json.dumps(body, separators=(",", ":")).encode()
        # Built apart from the client, so that no caller gets the cookies of another's request.
        timeout = {"timeout": self._timeout.as_dict()}
        request = httpx.Request("POST", url, headers=headers, content=content, extensions=timeout)
        idle = self._idle[url.scheme, url.netloc]
        reused, client = bool(idle), idle.pop() if idle else httpx.AsyncClient(verify=self._certificates)
        held.push_async_callback(_put_back, client, idle)
        try:
            response = await client.send(request, stream=True)
        except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
            if not reused:
                raise
            response = await client.send(request, stream=True)  # The model's server had just closed the idle line.
        held.push_async_callback(response.aclose)
        return response


@lru_cache(maxsize=1024)
def _url(base_url: str, path: str) -> httpx.URL:
    base = httpx.URL(base_url)
    return base.copy_with(path=f"{base.path.rstrip('/')}/{path}")


async def _put_back(client: httpx.AsyncClient, idle: list[httpx.AsyncClient]) -> None:
    if len(idle) < _MOST_IDLE:
        idle.append(client)
    else:
        await client.aclose()


async def _chunks(response: httpx.Response) -> AsyncIterator[bytes]:
    try:
        async for chunk in response.aiter_bytes():
            yield chunk
    except httpx.HTTPError as error:
        raise ModelFailure(_reason(error)) from error


def _reason(error: Exception) -> str:
    if isinstance(error, httpx.TimeoutException | TimeoutError):
        return "no answer in time"
    return "no connection" if isinstance(error, httpx.ConnectError) else "the connection broke"
