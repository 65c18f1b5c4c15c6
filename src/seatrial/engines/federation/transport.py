"""A federation's rounds: messages as bytes that hold no code, their size, and the clients that are lost."""

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.result import Metric

Message = dict[str, Any]
"""Arrays of numbers or booleans, numbers, text and `None`, in lists and in dicts with text keys, to any depth."""
Reader = Callable[[str, Message], Any]
"""Takes a client's name and its reply. If it raises, the reply makes no sense and the client is lost."""

_MAGIC = b"seatrial.message/1\n"
_LENGTH_BYTES = 8
_NUMERIC = "biuf"


def encode(message: Mapping[str, Any]) -> bytes:
    """A JSON header, then the arrays' memory. Tuples become lists, and NumPy scalars Python's.

    >>> decode(encode({"sums": np.arange(2), "of": ("a", None)}))
    {'sums': array([0, 1]), 'of': ['a', None]}
    """
    layout: list[Any] = []
    buffers: list[bytes] = []

    def strip(value: Any, path: list[str | int]) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC:
            layout.append([path, value.dtype.str, value.shape])
            buffers.append(value.tobytes())
            return None
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: strip(each, [*path, key]) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [strip(each, [*path, index]) for index, each in enumerate(value)]
        plain = value.item() if isinstance(value, np.generic) else value
        if plain is None or isinstance(plain, str | int | float):
            return plain
        raise TypeError(f"a message holds arrays of numbers and plain values, found {type(value).__name__} at {path}")

    header = json.dumps([strip(dict(message), []), layout], separators=(",", ":")).encode()
    return b"".join([_MAGIC, len(header).to_bytes(_LENGTH_BYTES, "big"), header, *buffers])


def decode(packed: bytes) -> Message:
    """The message, with arrays of its own. Raises `ValueError` for bytes that `encode` did not write."""
    start = len(_MAGIC) + _LENGTH_BYTES
    offset = start + int.from_bytes(packed[len(_MAGIC) : start], "big")
    try:
        if not packed.startswith(_MAGIC):
            raise ValueError("unknown format")
        message, layout = json.loads(packed[start:offset])
        for path, code, shape in layout:
            if (dtype := np.dtype(code)).kind not in _NUMERIC:
                raise ValueError(f"an array of {dtype}")
            array = np.frombuffer(packed, dtype, math.prod(shape), offset).reshape(shape)
            offset += array.nbytes
            holder = message
            for step in path[:-1]:
                holder = holder[step]
            holder[path[-1]] = array.copy()
        if not isinstance(message, dict) or offset != len(packed):
            raise ValueError("wrong length")
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"not a seatrial message ({error})") from error
    return message


class FederationError(InputError):
    """The parties could not be reached, or too few are left."""


@dataclass(frozen=True, slots=True)
class Client:
    """A party: its name, and how it answers each kind of message.

    The handlers are usually the methods of an object that holds the party's data and whatever it must remember. That
    object lives through the whole run on every transport. The server sees only what a handler returns.
    """

    name: str
    handlers: Mapping[str, Callable[[Message], Message]]

    def answer(self, handler: str, packed: bytes) -> bytes:
        return encode(self.handlers[handler](decode(packed)))


@dataclass(frozen=True, slots=True)
class Traffic:
    """The size of the messages by client, without the transport's own framing."""

    uploaded: dict[str, int]
    downloaded: dict[str, int]

    @property
    def bytes_up(self) -> int:
        """From all clients to the server."""
        return sum(self.uploaded.values())

    @property
    def bytes_down(self) -> int:
        """From the server to all clients."""
        return sum(self.downloaded.values())

    def metrics(self) -> dict[str, Metric]:
        sizes = {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down}
        return {name: Metric.of(size, better="lower", unit="bytes") for name, size in sizes.items()}


@dataclass(frozen=True, slots=True)
class Exchange:
    """One message and its reply, as the bytes that travelled. `decode` opens them."""

    client: str
    handler: str
    request: bytes
    reply: bytes


class Transport(ABC):
    """Carries rounds to named clients. They are kept in order of name, so that who joined first changes nothing."""

    def __init__(self, names: Iterable[str], *, record: bool = False, allow_lost: bool = False) -> None:
        self._allow_lost, self._names = allow_lost, sorted(names)
        self.require_distinct(self._names)
        self.failures: dict[str, str] = {}
        """Why each lost client was lost."""
        self.exchanges: list[Exchange] = []
        """Everything that travelled, if `record` is set."""
        self.record = record
        self.traffic = Traffic(dict.fromkeys(self._names, 0), dict.fromkeys(self._names, 0))

    @staticmethod
    def require_distinct(names: Iterable[str]) -> None:
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise FederationError(f"Several parties are called {listing(repeated)}.\nGive each a name of its own.")

    @property
    def clients(self) -> list[str]:
        """Those that have not been lost."""
        return [name for name in self._names if name not in self.failures]

    def broadcast(
        self, handler: str, message: Message, to: Iterable[str] | None = None, read: Reader | None = None
    ) -> dict[str, Any]:
        """`send` the same message to every client, or to those named."""
        return self.send(handler, dict.fromkeys(self.clients if to is None else to, message), read)

    def send(self, handler: str, messages: Mapping[str, Message], read: Reader | None = None) -> dict[str, Any]:
        """One round: each named client's reply to its own message, or what `read` makes of it, in order of name.

        A client that fails or times out raises `FederationError`. With `allow_lost`, and while others are left, it
        only has no reply, is named in a warning, and gets no later message.
        """
        assert messages.keys() <= set(self._names), f"no such client: {messages.keys() - set(self._names)}"
        requests = {name: encode(messages[name]) for name in self.clients if name in messages}
        outcomes = self._deliver(handler, requests)
        replies = {}
        for name, request in requests.items():
            self.traffic.downloaded[name] += len(request)
            if isinstance(outcome := outcomes[name], str):
                self.drop(name, outcome)
                continue
            self.traffic.uploaded[name] += len(outcome)
            if self.record:
                self.exchanges.append(Exchange(name, handler, request, outcome))
            try:
                replies[name] = read(name, decode(outcome)) if read else decode(outcome)
            except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
                self.drop(name, f"its reply makes no sense ({clipped(str(error), 200)})")
        return replies

    def drop(self, name: str, reason: str) -> None:
        self.failures[name] = reason
        if not self.clients:
            reasons = "; ".join(f'"{lost}": {why}' for lost, why in self.failures.items())
            raise FederationError(f"Every party was lost ({reasons}).\nSee the parties' own output, and run again.")
        if not self._allow_lost:
            raise FederationError(
                f'The party "{name}" was lost: {reason}.\nSee its own output and run again, or give '
                f"{argument('allow_lost_parties', True)} for a result without its data."
            )
        warn(f'The party "{name}" was lost, and the run went on without it: {reason}.')

    @abstractmethod
    def _deliver(self, handler: str, requests: Mapping[str, bytes]) -> dict[str, bytes | str]:
        """Each client's reply, or as text the reason why there is none."""


class InProcess(Transport):
    """Calls the clients in turn. Messages are encoded as for the network, so the two sides share no memory.

    A handler that raises `ConnectionError` or `TimeoutError` stands for a lost client. Other errors reach the caller.

    >>> clients = [Client(name, {"add": lambda ask: {"sum": ask["n"] + 1}}) for name in "ab"]
    >>> InProcess(clients).broadcast("add", {"n": 10})
    {'a': {'sum': 11}, 'b': {'sum': 11}}
    """

    def __init__(self, clients: Iterable[Client], *, record: bool = False, allow_lost: bool = False) -> None:
        members = list(clients)
        super().__init__([client.name for client in members], record=record, allow_lost=allow_lost)
        self._members = {client.name: client for client in members}

    def _deliver(self, handler: str, requests: Mapping[str, bytes]) -> dict[str, bytes | str]:
        outcomes: dict[str, bytes | str] = {}
        for name, request in requests.items():
            try:
                outcomes[name] = self._members[name].answer(handler, request)
            except (ConnectionError, TimeoutError) as error:
                outcomes[name] = str(error) or type(error).__name__
        return outcomes
