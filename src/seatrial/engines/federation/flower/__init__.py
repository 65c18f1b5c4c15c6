"""The rounds on Flower: a SuperLink relays them between the server's process and each party's.

Flower's stock runners start a new process for every message, and run whatever app reaches the SuperLink's port. Here
the server and the parties talk to the SuperLink through Flower's own clients and stay alive, so a party reads its
data once and no code is ever taken from the network. Those clients are why the Flower version is pinned.
"""

import os

from seatrial.engines.federation.flower.settings import OFFLINE

os.environ.update(OFFLINE)  # Flower reads these as it is imported.

from seatrial.engines.federation.flower.party import take_part
from seatrial.engines.federation.flower.server import listen, rehearse

__all__ = ["listen", "rehearse", "take_part"]
