"""What both ends need of Flower: its clients, its message format, its object store and its heartbeats."""

import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import httpx
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectUnavailableError,
    pull_and_inflate_object_from_tree,
    push_objects,
)

from seatrial.engines.federation.address import Address

HEARTBEAT_SECONDS = 10
"""Flower's shortest. It takes a node for dead after two."""
_REQUEST_SECONDS = 30
_MESSAGE_LIFETIME = 7 * 24 * 3600


@dataclass(frozen=True, slots=True)
class Envelope:
    kind: Literal["hello", "round", "bye"]
    subject: str = ""
    """A round's handler; in a reply or a goodbye, what went wrong."""
    body: bytes = b""


def connect(kind: Any, address: Address, tls: ssl.SSLContext | None, interceptors: Sequence[Any], *, own: bool) -> Any:
    """One of Flower's clients, without its retries, which never give up. `own` addresses bypass any web proxy."""
    client = kind(f"{'https' if tls else 'http'}://{address}", interceptors=interceptors, verify=tls or False)
    client.close()
    # The SuperLink closes a connection after 5 idle seconds, and httpx would reuse one until that same moment.
    limits = httpx.Limits(keepalive_expiry=2)
    client._client = httpx.Client(verify=tls or False, timeout=_REQUEST_SECONDS, trust_env=not own, limits=limits)
    return client


@dataclass(frozen=True, slots=True)
class Channel:
    """Sends and fetches envelopes as one node. `push` is the one call in which the server and a party differ."""

    client: Any
    node: int
    push: Callable[[Any, Any], Any]
    run: int = 0
    task: int | None = None

    def send(self, envelope: Envelope, to: int, reply_to: Any = None) -> str:
        """Returns the message's id. `reply_to` is the metadata of the message that it answers."""
        body = Array(dtype="uint8", shape=(len(envelope.body),), stype="bytes", data=envelope.body)
        content = RecordDict({"head": ConfigRecord({"subject": envelope.subject}), "body": ArrayRecord({"body": body})})
        # A reply is dated by its request, so the machines' clocks need not agree.
        metadata = Metadata(
            run_id=self.run,
            message_id="",
            src_node_id=self.node,
            dst_node_id=to,
            reply_to_message_id=reply_to.message_id if reply_to else "",
            group_id="",
            created_at=reply_to.created_at if reply_to else time.time(),
            ttl=_MESSAGE_LIFETIME,
            message_type=f"query.{envelope.kind}",
            src_task_id=self.task,
        )
        message = make_message(metadata=metadata, content=content)
        with no_object_id_recompute():
            message.metadata.__dict__["_message_id"] = message.object_id
            receipt = self.push(message_to_proto(remove_content_from_message(message)), get_object_tree(message))
            upload = calls.make_push_object_fn_protobuf(
                self.client.PushObject, Node(node_id=self.node), self.run, receipt.session_id
            )
            push_objects(get_all_nested_objects(message), upload, object_ids_to_push=set(receipt.objects_to_push))
        return message.metadata.message_id

    def fetch(self, tree: Any, seconds: float, sender_lives: Callable[[], bool] = lambda: True) -> Envelope:
        """Flower announces a message before its body is uploaded, and would wait on for a sender that has died."""
        node = Node(node_id=self.node)
        download = calls.make_pull_object_fn_protobuf(self.client.PullObject, node, self.run)

        def pull(part: str) -> bytes:
            try:
                return download(part)
            except ObjectUnavailableError:
                if sender_lives():
                    raise
                raise ObjectPullError(part, "its sender is gone") from None

        message = pull_and_inflate_object_from_tree(
            tree,
            pull,
            calls.make_confirm_message_received_fn_protobuf(self.client.ConfirmMessageReceived, node, self.run),
            return_type=Message,
            max_time=seconds,
            max_tries_per_object=None,
            initial_backoff=0.05,
            backoff_cap=1,
        )
        content = message.content
        kind = message.metadata.message_type.removeprefix("query.")
        return Envelope(kind, str(content["head"]["subject"]), content["body"]["body"].data)


@contextmanager
def heartbeats(beat: Callable[[], object]) -> Iterator[None]:
    """Tell the SuperLink that this process lives, however long its work takes."""
    done = threading.Event()

    def keep_on() -> None:
        while not done.wait(HEARTBEAT_SECONDS / 4):
            with suppress(httpx.HTTPError, RuntimeError):  # The main thread meets the same fault, and explains it.
                beat()

    threading.Thread(target=keep_on, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def backoff() -> Iterator[None]:
    """For polling: quick at first, then easy on the SuperLink."""
    seconds = 0.02
    while True:
        yield
        time.sleep(seconds)
        seconds = min(1.3 * seconds, 0.5)
