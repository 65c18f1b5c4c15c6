"""How a federated command reaches its parties, and how a party joins: the same options for every method."""

import os
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from seatrial.commands.options import Options
from seatrial.commands.registry import require_extra
from seatrial.core.errors import InputError
from seatrial.core.result import Metric

if TYPE_CHECKING:
    from seatrial.engines.federation import Client, Traffic, Transport
    from seatrial.engines.federation.address import Address

TRAFFIC_METRICS = {
    "bytes_up": "The size of all messages from the parties to the server.",
    "bytes_down": "The size of all messages from the server to the parties.",
}


def _address(text: str) -> str:
    from seatrial.engines.federation.address import Address

    return str(Address.parse(text))


AddressText = Annotated[str, AfterValidator(_address)]


class FederationOptions(Options):
    """For a method's server. With none of these, the parties are its input files and all runs in one process."""

    flower: bool = False
    """Rehearse: pass the messages between these files' parties through a Flower server on this machine."""
    listen: AddressText | None = None
    """Be the server of parties that run `join`, at HOST:PORT. A bare port is open to this machine alone."""
    parties: int | None = Field(default=None, ge=1)
    """With --listen, how many parties to wait for."""
    wait: float = Field(default=600, gt=0)
    """With --listen, the seconds to wait for them."""
    round_timeout: float = Field(default=600, gt=0)
    """On Flower, the seconds that a party has for each answer before it counts as lost."""
    allow_lost_parties: bool = False
    """Go on without a party that fails or is too slow. The result then lacks its data."""
    tls_cert: Path | None = None
    """With --listen, the server's certificate (PEM). Required beyond loopback."""
    tls_key: Path | None = None
    """That certificate's private key (PEM)."""

    @model_validator(mode="after")
    def _flags_agree(self) -> Self:
        if self.listen is None:
            if self.parties or self.tls_cert or self.tls_key:
                raise ValueError("--parties, --tls-cert and --tls-key are for a server. Add --listen HOST:PORT.")
        elif self.flower:
            raise ValueError("--flower rehearses with files, and --listen waits for parties. Give one of the two.")
        elif self.parties is None:
            raise ValueError("--listen needs --parties, the number of parties to wait for.")
        elif (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("--tls-cert and --tls-key go together. Give both.")
        return self

    def require_inputs(self, inputs: Sized, name: str) -> None:
        """A server has no data of its own, and any other run must have some."""
        if self.listen and len(inputs):
            raise InputError(f"A server reads no {name}.\nLeave it out here, and give it to a party's `join` command.")
        if not self.listen and not len(inputs):
            raise InputError(f"{name} is required.\nGive the parties' files, or wait for them with --listen.")


class JoinOptions(Options):
    """For a party."""

    server: AddressText
    """The server's HOST:PORT. Beyond loopback the connection is always TLS."""
    party: str | None = Field(default=None, min_length=1, max_length=100)
    """This party's name, as the server will show it (default: from its file's name)."""
    wait: float = Field(default=600, gt=0)
    """The seconds to wait for the server to start."""
    tls_ca: Path | None = None
    """The certificate (PEM) that vouches for the server's (default: the system's)."""


@contextmanager
def federation(options: FederationOptions, method: str, clients: Sequence["Client"]) -> Iterator["Transport"]:
    """The transport that the options ask for. Under `listen`, `clients` is empty."""
    from seatrial.engines.federation import InProcess
    from seatrial.engines.federation.address import Address
    from seatrial.engines.federation.secret import SECRET_VARIABLE

    if not (options.flower or options.listen):
        yield InProcess(clients, allow_lost=options.allow_lost_parties)
        return
    require_extra("federated", "--listen" if options.listen else "--flower")
    address = Address.parse(options.listen) if options.listen else None
    certificate = (options.tls_cert, options.tls_key) if options.tls_cert and options.tls_key else None
    if address and not address.is_loopback and not (certificate and has_shared_secret()):
        raise InputError(
            f"--listen {address} is open to other machines, which needs encryption and a secret.\n"
            f"Give --tls-cert and --tls-key, and set {SECRET_VARIABLE} here and for each party."
        )

    from seatrial.engines.federation import flower

    if address is None:
        opened = flower.rehearse(
            clients, method, round_timeout=options.round_timeout, allow_lost=options.allow_lost_parties
        )
    else:
        assert options.parties is not None
        opened = flower.listen(
            address,
            method,
            options.parties,
            certificate=certificate,
            secret=_secret(address),
            wait=options.wait,
            round_timeout=options.round_timeout,
            allow_lost=options.allow_lost_parties,
        )
    with opened as transport:
        yield transport


def take_part(options: JoinOptions, method: str, client: "Client") -> "Traffic":
    """Answer the server's rounds until its run ends."""
    require_extra("federated", f'"{method} join"')
    from seatrial.engines.federation import flower
    from seatrial.engines.federation.address import Address

    server = Address.parse(options.server)
    return flower.take_part(client, method, server, secret=_secret(server), authority=options.tls_ca, wait=options.wait)


def has_shared_secret() -> bool:
    """Without one, all ends of a federation are this user's own processes on this machine."""
    from seatrial.engines.federation.secret import SECRET_VARIABLE

    return bool(os.environ.get(SECRET_VARIABLE))


def _secret(server: "Address") -> str:
    from seatrial.engines.federation.secret import SECRET_VARIABLE, own_secret

    if has_shared_secret():
        return os.environ[SECRET_VARIABLE]
    if not server.is_loopback:
        raise InputError(f"The server at {server} will ask for its secret.\nSet {SECRET_VARIABLE} to it.")
    return own_secret()


def traffic_metrics(traffic: "Traffic") -> dict[str, Metric]:
    return {name: Metric.of(getattr(traffic, name), better="lower", unit="bytes") for name in TRAFFIC_METRICS}
