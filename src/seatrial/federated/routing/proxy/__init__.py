"""An OpenAI-compatible proxy in front of a router's models. It needs the `serve` extra."""

from seatrial.federated.routing.proxy.app import Proxy, serve
from seatrial.federated.routing.proxy.forwarding import Endpoint

__all__ = ["Endpoint", "Proxy", "serve"]
