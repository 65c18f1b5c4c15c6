"""The server's end: admit the parties, carry the rounds, and say goodbye."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import httpx
from flwr.proto.runtime_pb2 import GetNodesRequest, PullAppMessagesRequest
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError

from seatrial._version import __version__
from seatrial.core.arguments import argument
from seatrial.core.errors import clipped, listing, warn
from seatrial.core.progress import report_progress
from seatrial.core.wording import count
from seatrial.engines.federation.address import Address
from seatrial.engines.federation.flower.link import free_address, open_run
from seatrial.engines.federation.flower.party import take_part
from seatrial.engines.federation.flower.wire import HEARTBEAT_SECONDS, Channel, Envelope, backoff
from seatrial.engines.federation.transport import Client, FederationError, Message, Transport, decode, encode

if TYPE_CHECKING:
    from seatrial.engines.federation.connection import Federation

_COURTESY_SECONDS = 2 * HEARTBEAT_SECONDS


class _Flower(Transport):
    def __init__(self, channel: Channel, nodes: Mapping[str, int], seconds: float, allow_lost: bool) -> None:
        super().__init__(nodes, allow_lost=allow_lost)
        self._channel, self._nodes, self._seconds = channel, nodes, seconds

    def _deliver(self, handler: str, requests: Mapping[str, bytes]) -> dict[str, bytes | str]:
        envelopes = {self._nodes[name]: Envelope("round", handler, request) for name, request in requests.items()}
        replies = _exchange(self._channel, envelopes, self._seconds)
        return {name: replies[self._nodes[name]] for name in requests}


@contextmanager
def listen(
    federation: "Federation", method: str, secret: str, on_ready: Callable[[], object] = lambda: None
) -> Iterator[Transport]:
    """A transport to the first parties that join in time, for this `method`, knowing the `secret`."""
    address, chain, key = Address.parse(federation.listen or ""), federation.tls_cert, federation.tls_key
    nodes: dict[str, int] = {}
    try:
        with open_run(address, (Path(chain), Path(key)) if chain and key else None, secret) as channel:
            farewell, lost = "it stopped before the end; see its own output", {}
            try:
                on_ready()
                _admit(channel, nodes, method, federation)
                transport = _Flower(channel, nodes, federation.round_timeout, federation.allow_lost_parties)
                lost = transport.failures
                yield transport
                farewell = ""
            finally:
                with suppress(httpx.HTTPError):
                    for name, reason in lost.items():
                        _send(channel, nodes[name], Envelope("bye", f"it lost this party: {reason}"))
                    byes = {node: Envelope("bye", farewell) for name, node in nodes.items() if name not in lost}
                    _exchange(channel, byes, _COURTESY_SECONDS)
    except httpx.HTTPError as error:
        raise FederationError(f"Flower's SuperLink at {address} stopped answering ({error!r}).\nRun again.") from error


@contextmanager
def rehearse(federation: "Federation", method: str, clients: Sequence[Client]) -> Iterator[Transport]:
    """A transport to clients in this process, each on a thread, through a real SuperLink on loopback."""
    Transport.require_distinct([client.name for client in clients])
    address, secret, turn = free_address(), secrets.token_hex(), threading.Lock()
    faults: list[Exception] = []

    def in_turn(handler: Callable[[Message], Message], message: Message) -> Message:
        with turn:  # Handlers may set process-wide thread limits.
            try:
                return handler(message)
            except Exception as error:
                if not isinstance(error, ConnectionError | TimeoutError):
                    faults.append(error)
                raise

    def start() -> None:
        for client in clients:
            handlers = {name: partial(in_turn, handler) for name, handler in client.handlers.items()}
            pool.submit(take_part, Client(client.name, handlers), method, address, secret=secret, wait=60)

    with ThreadPoolExecutor(len(clients)) as pool:
        try:
            server = replace(federation, flower=False, listen=str(address), parties=len(clients))
            with listen(server, method, secret, start) as transport:
                yield transport
        finally:
            if faults:
                raise faults[0]  # As in one process, the user's own bad input is an error and no lost party.


def _admit(channel: Channel, nodes: dict[str, int], method: str, federation: "Federation") -> None:
    parties, wait = federation.parties or 0, federation.wait
    deadline = time.monotonic() + wait
    hello = Envelope("hello", body=encode({"patience": wait + federation.round_timeout}))
    greeted: set[int] = set()
    refusals = []
    for _ in backoff():
        online = _online(channel)
        for name in [name for name, node in nodes.items() if node not in online]:
            del nodes[name]  # It may start again and take its place back.
        for node, reply in _exchange(channel, dict.fromkeys(online - greeted, hello), _COURTESY_SECONDS).items():
            greeted.add(node)
            name, refusal = _examine(reply, method)
            if not refusal and (name in nodes or len(nodes) == parties):
                refusal = f'another party is called "{name}"' if name in nodes else "every place is taken"
            if refusal:
                refusals.append(f"A party was turned away: {refusal}.")
                _send(channel, node, Envelope("bye", f"it turned this party away: {refusal}"))
            else:
                nodes[name] = node
        report_progress("Waiting for the parties", len(nodes), parties)
        if len(nodes) == parties or time.monotonic() > deadline:
            break
    refusals = list(dict.fromkeys(refusals))
    if len(nodes) < parties:
        joined = f" ({listing(nodes)})" if nodes else ""
        raise FederationError(
            " ".join([f"{len(nodes)} of {count(parties, 'party', 'parties')} joined in {wait:g} s{joined}.", *refusals])
            + f"\nStart each with `seatrial {method} join` and the server's secret, raise {argument('wait')}, "
            f"or lower {argument('parties')}."
        )
    for refusal in refusals:
        warn(refusal)


def _examine(reply: bytes | str, method: str) -> tuple[str, str]:
    """A party's name, and why it may not join, if it may not."""
    if isinstance(reply, str):
        return "", reply
    try:
        identity = decode(reply)
        name, its_method, version = (str(identity[key]) for key in ("name", "method", "version"))
    except (ValueError, KeyError):
        return "", "it is not a seatrial party"
    if (its_method, version) != (method, __version__):
        return name, f"it runs {clipped(f'{its_method} {version}')}, and the server {method} {__version__}"
    return name, ""


def _online(channel: Channel) -> set[int]:
    return {node.node_id for node in channel.client.GetNodes(GetNodesRequest()).nodes}


def _is_online(channel: Channel, node: int) -> bool:
    return node in _online(channel)


def _send(channel: Channel, node: int, envelope: Envelope) -> str | None:
    """The message's id, unless the node has gone."""
    with suppress(ObjectPushError):
        return channel.send(envelope, node) if _is_online(channel, node) else None
    return None


def _exchange(channel: Channel, envelopes: Mapping[int, Envelope], seconds: float) -> dict[int, bytes | str]:
    """Each node's reply, or as text the reason why there is none."""
    gone = "its process ended or lost the connection"
    outcomes: dict[int, bytes | str] = dict.fromkeys(envelopes, gone)
    waiting = {sent: node for node, envelope in envelopes.items() if (sent := _send(channel, node, envelope))}
    deadline = time.monotonic() + seconds
    for _ in backoff():
        if not waiting:
            break
        # Both are read before the replies, so that a node that answers and then leaves is still heard.
        online, late = _online(channel), time.monotonic() > deadline
        pulled = channel.client.PullMessages(PullAppMessagesRequest(message_ids=list(waiting)))
        for head, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            node = waiting.pop(head.metadata.reply_to_message_id, None)
            if node is not None and not head.HasField("error"):
                with suppress(ObjectPullError, KeyError, ValueError):
                    reply = channel.fetch(tree, max(deadline - time.monotonic(), 5), partial(_is_online, channel, node))
                    outcomes[node] = clipped(reply.subject, 200) or reply.body
        waiting = {sent: node for sent, node in waiting.items() if node in online}
        if late:
            return outcomes | dict.fromkeys(waiting.values(), f"it gave no answer in {seconds:g} s")
    return outcomes
