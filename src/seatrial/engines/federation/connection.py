"""How a server reaches its parties, and a party its server. Suite validation reads this, so it imports no NumPy."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError
from seatrial.engines.federation.address import SECRET_VARIABLE, Address, shared_secret

if TYPE_CHECKING:
    from seatrial.engines.federation.transport import Client, Traffic, Transport


@dataclass(frozen=True, slots=True, kw_only=True)
class Federation:
    """Where the parties run: in this process by default, or with `flower` on threads behind a real Flower server.

    With `listen` ("HOST:PORT"), this is the server of `parties` other processes, which have `wait` seconds to join.
    Beyond loopback it needs `tls_cert` and `tls_key` (PEM files). A party that takes over `round_timeout` seconds to
    answer is lost, which is an error without `allow_lost_parties`.
    """

    flower: bool = False
    listen: str | None = None
    parties: int | None = None
    wait: float = 600
    round_timeout: float = 600
    allow_lost_parties: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def __post_init__(self) -> None:
        flower, listen, parties, cert, key = map(argument, ("flower", "listen", "parties", "tls_cert", "tls_key"))
        if self.listen is None:
            if self.parties or self.tls_cert or self.tls_key:
                raise InputError(f"{parties}, {cert} and {key} are for a server. Add {listen} HOST:PORT.")
        elif self.flower:
            raise InputError(f"{flower} rehearses with your data, and {listen} waits for parties. Give one of the two.")
        elif not self.parties:
            raise InputError(f"{listen} needs {parties}, the number of parties to wait for.")
        elif (self.tls_cert is None) != (self.tls_key is None):
            raise InputError(f"{cert} and {key} go together. Give both.")

    def require_data(self, given: bool, name: str) -> None:
        """The input `name` must be `given`, but to a server, which has no data of its own."""
        if self.listen and given:
            raise InputError(f"A server reads no {name}.\nLeave it out here, and give it to a party that joins.")
        if not (self.listen or given):
            raise InputError(
                f"{name} is required.\nGive the parties' data, or wait for them with {argument('listen')}."
            )

    def open(self, method: str, clients: Sequence["Client"]) -> AbstractContextManager["Transport"]:
        """A transport to the `clients`, or under `listen` to the parties that join for this `method`."""
        from seatrial.engines.federation.transport import InProcess

        if not (self.flower or self.listen):
            return nullcontext(InProcess(clients, allow_lost=self.allow_lost_parties))
        from seatrial.engines.federation import flower

        if not self.listen:
            return flower.rehearse(self, method, clients)
        address = Address.parse(self.listen)
        if not (address.is_loopback or (self.tls_cert and shared_secret())):
            raise InputError(
                f"{argument('listen', str(address))} is open to other machines, which needs encryption and a secret.\n"
                f"Give {argument('tls_cert')} and {argument('tls_key')}, and set {SECRET_VARIABLE} at every end."
            )
        return flower.listen(self, method, address.secret())


@dataclass(frozen=True, slots=True)
class Server:
    """The server at `address` ("HOST:PORT") that a party joins, waiting up to `wait` seconds for it to start.

    Beyond loopback the connection is TLS, trusting the PEM file `tls_ca` or else the system's certificates.
    """

    address: str
    wait: float = 600
    tls_ca: Path | None = None

    def answer(self, method: str, client: "Client") -> "Traffic":
        """Answer the rounds of this `method` as the `client`, until the run ends."""
        from seatrial.engines.federation.flower import take_part

        server = Address.parse(self.address)
        return take_part(client, method, server, secret=server.secret(), authority=self.tls_ca, wait=self.wait)
