"""Where a federation's server listens."""

import ipaddress
import re
from dataclasses import dataclass

from seatrial.core.errors import InputError, clipped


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

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
