"""Who may call the SuperLink, and how a party knows that it has reached the right one.

Flower checks that a node holds the private key of the public one that it shows. It admits any key, though, and serves
its control interface on the same port with no login. So the secret vouches for a node's key, and nothing else gets in.
"""

import hashlib
import hmac
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import httpx
import uvicorn
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER as NODE_KEY
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.importer import import_from_string

PROOF = "x-seatrial-proof"
_FOR_NODES = "/v1/fleet/"


class WrongSecretError(httpx.HTTPError):
    """The other end refused our proof of the secret, or gave none of its own."""


class Guard:
    """Before the SuperLink: the run's owner may call anything, and a party with the secret only what a node needs."""

    def __init__(self, superlink: ASGIApp, secret: str, owner_key: str) -> None:
        self._superlink, self._secret, self._owner_key = superlink, secret, owner_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope) if scope["type"] == "http" else Headers()
        given, node = headers.get(PROOF, ""), headers.get(NODE_KEY, "")

        async def send_proven(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message["headers"],
                    (PROOF.encode(), proof(self._secret, "server", node).encode()),
                ]
            await send(message)

        if scope["type"] == "lifespan" or _same(given, self._owner_key):
            await self._superlink(scope, receive, send)
        elif scope["path"].startswith(_FOR_NODES) and _same(given, proof(self._secret, "party", node)):
            await self._superlink(scope, receive, send_proven)
        else:
            await Response(status_code=401)(scope, receive, send)


class AsOwner:
    """An interceptor for the server's own clients."""

    def __init__(self, owner_key: str) -> None:
        self._owner_key = owner_key

    def intercept(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        context.request.headers[PROOF] = self._owner_key
        return call_next(context)


class AsParty:
    """An interceptor that follows Flower's signing one. A party's key is new each time, so no old proof fits it."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def intercept(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        node = context.request.headers[NODE_KEY]
        context.request.headers[PROOF] = proof(self._secret, "party", node)
        response = call_next(context)
        proven = _same(response.headers.get(PROOF, ""), proof(self._secret, "server", node))
        if not proven and (response.is_success or response.status_code == 401):
            raise WrongSecretError("its secret is not this party's")
        return response


def proof(secret: str, role: str, node_key: str) -> str:
    """Shows that one end knows the secret, without sending it."""
    key, text = (part.encode(errors="backslashreplace") for part in (secret, f"{role}\n{node_key}"))
    return hmac.new(key, text, hashlib.sha256).hexdigest()


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(), wanted.encode())


def run_superlink() -> None:
    """Be the SuperLink's process: Flower's ASGI application behind the guard. Its settings come on standard input."""
    settings = json.loads(sys.stdin.readline())
    # Standard input closes when the server ends, however it ends, so this cannot outlive it.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    # Unlike the `flower-superlink` command, the bare application starts no runner of apps.
    guarded = Guard(import_from_string("flwr.superlink.main:app"), settings.pop("secret"), settings.pop("owner_key"))
    uvicorn.run(guarded, ws="none", log_level="error", access_log=False, **settings)
