"""Where a federation's server listens, and the secret that admits a party there."""

import ipaddress
import os
import re
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.errors import InputError, clipped

SECRET_VARIABLE = "SEATRIAL_FEDERATION_SECRET"


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """A bare port means this machine alone.

        >>> str(Address.parse("9092")), Address.parse("[::1]:9092").is_loopback
        ('127.0.0.1:9092', True)
        """
        parts = re.fullmatch(r"(?:(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]*)):)?([0-9]{1,5})", text.strip())
        if not parts or not 0 < int(parts[3]) < 2**16:
            raise InputError(f'expected HOST:PORT or a port, such as 127.0.0.1:9092, found "{clipped(text)}".')
        return cls(parts[1] or parts[2] or "127.0.0.1", int(parts[3]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def from_inside(self) -> "Address":
        """How the server reaches its own port."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)

    def secret(self) -> str:
        if not (shared_secret() or self.is_loopback):
            raise InputError(f"The server at {self} will ask for its secret.\nSet {SECRET_VARIABLE} to it.")
        return shared_secret() or own_secret()

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def shared_secret() -> str | None:
    """Without one, all ends of a federation are this user's own processes on this machine."""
    return os.environ.get(SECRET_VARIABLE)


def own_secret() -> str:
    """The same in all of one user's processes, from a file that nobody else can read."""
    file = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial" / "federation-secret"
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
                draft.write(secrets.token_hex())
                draft.flush()
                with suppress(FileExistsError):  # The ends start together, and the first one's must stand.
                    os.link(draft.name, file)
        secret = file.read_text(encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot keep a secret in {file}: {error.strerror}.\nSet {SECRET_VARIABLE} at every end."
        ) from error
    if not secret:
        raise InputError(f"{file} is empty.\nDelete it, and run again.")
    return secret
