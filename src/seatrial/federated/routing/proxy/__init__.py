"""An OpenAI-compatible proxy in front of a router's models. It needs the `serve` extra."""

from seatrial.federated.routing.proxy.app import Proxy
from seatrial.federated.routing.proxy.forwarding import Endpoint
from seatrial.federated.routing.proxy.server import serve

__all__ = ["Endpoint", "Proxy", "serve"]
