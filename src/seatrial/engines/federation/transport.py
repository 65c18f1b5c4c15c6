"""The server's side of a federation: send a round, count its bytes, and notice a client that is lost."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.result import Metric
from seatrial.engines.federation.message import Message, decode, encode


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

    uploaded: Mapping[str, int]
    downloaded: Mapping[str, int]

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
    """One message and its reply, as the bytes that travelled. `message.decode` opens them."""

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
        self._uploaded, self._downloaded = dict.fromkeys(self._names, 0), dict.fromkeys(self._names, 0)

    @staticmethod
    def require_distinct(names: Iterable[str]) -> None:
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise FederationError(f"Several parties are called {listing(repeated)}.\nGive each a name of its own.")

    @property
    def clients(self) -> list[str]:
        """Those that have not been lost."""
        return [name for name in self._names if name not in self.failures]

    @property
    def traffic(self) -> Traffic:
        return Traffic(dict(self._uploaded), dict(self._downloaded))

    def broadcast(self, handler: str, message: Message, to: Iterable[str] | None = None) -> dict[str, Message]:
        """`send` the same message to every client, or to those named."""
        return self.send(handler, dict.fromkeys(self.clients if to is None else to, message))

    def send(self, handler: str, messages: Mapping[str, Message]) -> dict[str, Message]:
        """One round: each named client's reply to its own message, in order of name.

        A client that fails or times out raises `FederationError`. With `allow_lost`, and while others are left, it
        only has no reply, is named in a warning, and gets no later message.
        """
        assert messages.keys() <= set(self._names), f"no such client: {messages.keys() - set(self._names)}"
        requests = {name: encode(messages[name]) for name in self.clients if name in messages}
        outcomes = self._deliver(handler, requests)
        replies = {}
        for name, request in requests.items():
            self._downloaded[name] += len(request)
            if isinstance(outcome := outcomes[name], str):
                self.drop(name, outcome)
                continue
            self._uploaded[name] += len(outcome)
            if self.record:
                self.exchanges.append(Exchange(name, handler, request, outcome))
            try:
                replies[name] = decode(outcome)
            except ValueError as error:
                self.drop(name, f"its reply is {error}")
        return replies

    def drop(self, name: str, reason: str) -> None:
        """Give a client up, as when its reply makes no sense."""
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
