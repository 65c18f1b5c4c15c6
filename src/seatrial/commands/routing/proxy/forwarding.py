"""Passing one request to one model, and telling a model's failure from the caller's mistake."""

import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import httpx

from seatrial.commands.routing.proxy.routes import Upstream

_CALLERS_MISTAKES = (400, 422)
_TOO_LONG = re.compile(rb"context.(length|window|size)|too (long|many tokens)", re.IGNORECASE)
_UNSUPPORTED = re.compile(rb'"code":\s*"unsupported_(parameter|value)"')
"""OpenAI's reasoning models take no temperature, for one, and the caller cannot know which model will answer."""
NOT_TAKEN = "it does not take one of the settings"
_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_FIRST_DATA = re.compile(rb"^data:(.*)$", re.MULTILINE)
_MOST_IDLE = 256


class ModelFailure(Exception):
    """Another model may do better. The text names no address and quotes no reply, since callers see it."""

    def __init__(self, reason: str, *, status: int | None = None, lasting: bool = True) -> None:
        super().__init__(reason)
        self.status, self.lasting = status, lasting


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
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

    async def ask(self, upstream: Upstream, path: str, body: dict[str, Any], held: AsyncExitStack) -> Answer:
        """The connection is the caller's until it leaves `held`."""
        try:
            response = await self._send(upstream, path, body, held)
            kind, status = response.headers.get("content-type", "application/json"), response.status_code
            if status == 200 and kind.startswith("text/event-stream"):
                events = _events(response)
                return Answer(status, kind, await _opening(events), events)
            content = await response.aread()
        except httpx.HTTPError as error:
            raise ModelFailure(_reason(error)) from error
        if status in _CALLERS_MISTAKES and _UNSUPPORTED.search(content):
            raise ModelFailure(NOT_TAKEN, status=status, lasting=False)
        if status in _CALLERS_MISTAKES and not _TOO_LONG.search(content):
            return Answer(status, kind, content)
        if status != 200:
            raise ModelFailure(f"status {status}", status=status, lasting=status not in (*_CALLERS_MISTAKES, 413))
        if body.get("stream") or not _is_completion(content):
            raise ModelFailure("its reply is no stream" if body.get("stream") else "its reply is no completion")
        return Answer(status, kind, content)

    async def close(self) -> None:
        for clients in self._idle.values():
            while clients:
                await clients.pop().aclose()

    async def _send(self, upstream: Upstream, path: str, body: dict[str, Any], held: AsyncExitStack) -> httpx.Response:
        url = upstream.base_url.copy_with(path=f"{upstream.base_url.path.rstrip('/')}/{path}")
        headers = {"content-type": "application/json", "user-agent": "seatrial"}
        headers |= {"authorization": f"Bearer {upstream.key}"} if upstream.key else {}
        content = json.dumps(body | {"model": upstream.model}, separators=(",", ":")).encode()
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


async def _put_back(client: httpx.AsyncClient, idle: list[httpx.AsyncClient]) -> None:
    if len(idle) < _MOST_IDLE:
        idle.append(client)
    else:
        await client.aclose()


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
    """Whole events only, so that an error of ours can follow any of them."""
    waiting = b""
    try:
        async for chunk in response.aiter_bytes():
            waiting += chunk
            if end := max((found.end() for found in _END_OF_EVENT.finditer(waiting)), default=0):
                yield waiting[:end]
                waiting = waiting[end:]
    except httpx.HTTPError as error:
        raise ModelFailure(_reason(error)) from error
    if waiting:
        yield waiting


async def _opening(events: AsyncIterator[bytes]) -> bytes:
    """Up to the first data. Until then nothing has reached the caller, and another model can still step in."""
    async for chunk in events:
        if first := _FIRST_DATA.search(chunk):
            if _is_completion(first[1]):
                return chunk
            break
    raise ModelFailure("its stream holds no completion")


def _is_completion(content: bytes) -> bool:
    try:
        reply = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(reply, dict) and "choices" in reply and not reply.get("error")


def _reason(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "no answer in time"
    return "no connection" if isinstance(error, httpx.ConnectError) else "the connection broke"
