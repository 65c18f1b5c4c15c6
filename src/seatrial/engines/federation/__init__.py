"""A server's rounds of messages with clients that keep their data, in one process or on Flower.

>>> clients = [Client(name, {"add": lambda ask, own=own: {"sum": own + ask["n"]}}) for name, own in zip("ab", (1, 2))]
>>> InProcess(clients).broadcast("add", {"n": 10})
{'a': {'sum': 11}, 'b': {'sum': 12}}
"""

from seatrial.engines.federation.message import Message
from seatrial.engines.federation.transport import Client, Exchange, FederationError, InProcess, Traffic, Transport

__all__ = ["Client", "Exchange", "FederationError", "InProcess", "Message", "Traffic", "Transport"]
