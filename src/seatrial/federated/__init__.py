"""Methods for parties that cannot pool their data."""

from seatrial.engines.federation.connection import Federation, Server

__all__ = ["Federation", "Server"]
