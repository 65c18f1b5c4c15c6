"""A party's end: a Flower node that answers the server's rounds with its own handlers, and runs nothing else."""

import ssl
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from seatrial._version import __version__
from seatrial.core.arguments import argument
from seatrial.core.files import shown
from seatrial.core.progress import report_progress
from seatrial.engines.federation.address import SECRET_VARIABLE, Address
from seatrial.engines.federation.flower.access import AsParty, WrongSecretError
from seatrial.engines.federation.flower.wire import HEARTBEAT_SECONDS, Channel, Envelope, backoff, connect, heartbeats
from seatrial.engines.federation.transport import Client, FederationError, Traffic, decode, encode

Answer = TypeVar("Answer")
_LINK_ERRORS = (httpx.HTTPError, ObjectPullError, ObjectPushError)


def take_part(
    client: Client, method: str, server: Address, *, secret: str, authority: Path | None = None, wait: float = 600
) -> Traffic:
    """Answer the server until it says goodbye. The connection is TLS unless it is to loopback with no `authority`."""
    tls = _trust(authority) if authority or not server.is_loopback else None
    private_key, public_key = generate_key_pairs()
    signer = NodeAuthHttpInterceptor(private_key, public_key)
    with connect(FleetHttpClient, server, tls, [signer, AsParty(secret)], own=server.is_loopback) as link:
        node = Node(node_id=_register(link, public_key_to_bytes(public_key), server, wait))
        beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_SECONDS)

        def push(message: Any, tree: Any) -> Any:
            return link.PushMessages(
                fleet.PushMessagesRequest(
                    node=node, messages_list=[message], message_object_trees=[tree], clientapp_runtime_list=[0.0]
                )
            )

        try:
            with heartbeats(lambda: link.SendNodeHeartbeat(beat)):
                return _answer(Channel(link, node.node_id, push), client, method, wait)
        except _LINK_ERRORS as error:
            raise FederationError(
                f"The server at {server} went away before the end.\nSee its own output, and join again."
            ) from error
        finally:
            # Flower discards the reply of a node that has signed off, and after an error that reply says why.
            if not isinstance(sys.exception(), Exception):
                with suppress(httpx.HTTPError):
                    link.DeactivateNode(fleet.DeactivateNodeRequest(node_id=node.node_id))


def _answer(channel: Channel, client: Client, method: str, wait: float) -> Traffic:
    rounds = uploaded = downloaded = 0
    patience = wait
    while True:
        report_progress("Rounds answered", rounds)
        about, tree = _next_message(channel, patience)
        channel = replace(channel, run=about.run_id)
        envelope, reply = channel.fetch(tree, patience), partial(channel.send, to=about.src_node_id, reply_to=about)
        if envelope.kind == "hello":
            greeting = decode(envelope.body)
            patience = wait + greeting["patience"]
            reply(Envelope("hello", body=encode({"name": client.name, "method": method, "version": __version__})))
        elif envelope.kind == "bye":
            with suppress(*_LINK_ERRORS):
                reply(Envelope("bye"))
            if envelope.subject:
                raise FederationError(f"The server ended this party's run: {envelope.subject}.")
            return Traffic({client.name: uploaded}, {client.name: downloaded})
        else:
            try:
                answer = client.answer(envelope.subject, envelope.body)
            except Exception:
                # The error's text may quote the party's data, so it stays here.
                with suppress(*_LINK_ERRORS):
                    reply(Envelope("round", "it met an error, which its own output shows"))
                raise
            reply(Envelope("round", body=answer))
            rounds, uploaded, downloaded = rounds + 1, uploaded + len(answer), downloaded + len(envelope.body)


def _next_message(channel: Channel, seconds: float) -> tuple[Any, Any]:
    request, deadline = fleet.PullMessagesRequest(node=Node(node_id=channel.node)), time.monotonic() + seconds
    for _ in backoff():
        pulled = _persist(lambda: channel.client.PullMessages(request), HEARTBEAT_SECONDS)
        if pulled.messages_list:
            return pulled.messages_list[0].metadata, pulled.message_object_trees[0]
        if time.monotonic() > deadline:
            break
    raise FederationError(
        f"The server sent nothing for {seconds:g} s.\nSee its own output, or raise {argument('wait')}."
    )


def _persist(call: Callable[[], Answer], seconds: float) -> Answer:
    """Try again while the server cannot be reached. A failed TLS handshake will not mend by waiting."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            if "SSL" in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.25)


def _register(link: Any, key: bytes, server: Address, wait: float) -> int:
    report_progress(f"Waiting for the server at {server}", 0)
    try:
        _persist(lambda: link.RegisterNode(fleet.RegisterNodeFleetRequest(public_key=key)), wait)
        return link.ActivateNode(
            fleet.ActivateNodeRequest(public_key=key, heartbeat_interval=HEARTBEAT_SECONDS)
        ).node_id
    except (httpx.HTTPError, ValueError) as error:
        if isinstance(error, WrongSecretError):
            advice = f"Set {SECRET_VARIABLE} to the same secret at both ends."
        elif "CERTIFICATE" in str(error):
            advice = f"Give {argument('tls_ca')} the certificate that signed the server's, and use the host name in it."
        elif isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and "SSL" not in str(error):
            advice = f"Start the server with {argument('listen')}, check the address, or raise {argument('wait')}."
        else:
            advice = "Check that a seatrial server is there, that both ends use TLS or neither, and both clocks."
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise FederationError(f"Cannot join the server at {server} ({reason}).\n{advice}") from error


def _trust(authority: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authority)
    except ssl.SSLError as error:
        raise FederationError(f"{shown(authority or Path())}: not a certificate.\nGive a PEM file.") from error
