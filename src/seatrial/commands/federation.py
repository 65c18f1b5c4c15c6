"""How a federated command reaches its parties, and how a party joins: the same options for every method."""

from collections.abc import Sized
from dataclasses import fields
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from seatrial.commands.options import Options
from seatrial.commands.registry import require_extra
from seatrial.core.arguments import spelled_as_flags
from seatrial.engines.federation.address import Address
from seatrial.engines.federation.connection import Federation

AddressText = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]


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

    def federation(self, inputs: Sized, name: str) -> Federation:
        """Also validates these options, with the positional `inputs` that usage calls `name`."""
        with spelled_as_flags({}):
            federation = Federation(**self.named(*(field.name for field in fields(Federation))))
            federation.require_data(bool(len(inputs)), name)
        if self.flower or self.listen:
            require_extra("federated", "--listen" if self.listen else "--flower")
        return federation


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
