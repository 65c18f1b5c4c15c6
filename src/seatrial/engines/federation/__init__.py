"""A server's rounds of messages with clients that keep their data, in one process or on Flower."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.engines.federation.transport import Client, FederationError, InProcess, Message, Traffic, Transport

__all__ = ["Client", "FederationError", "InProcess", "Message", "Traffic", "Transport"]
__getattr__, __dir__ = lazy_exports(__name__)
