"""The rounds on Flower: a SuperLink relays them between the server's process and each party's.

Flower's stock runners start a new process for every message, and run whatever app reaches the SuperLink's port. Here
the server and the parties talk to the SuperLink through Flower's own clients and stay alive, so a party reads its
data once and no code is ever taken from the network. Those clients are why the Flower version is pinned.
"""

import os

# Flower reads these as it is imported. The SuperLink's process starts from this package too.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
)

from seatrial.engines.federation.flower.party import take_part
from seatrial.engines.federation.flower.server import listen, rehearse

__all__ = ["listen", "rehearse", "take_part"]
