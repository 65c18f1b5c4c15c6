"""A certified bound on how far a network's output can move when its input moves (FLIP).

>>> network = as_network([[[1.0, 2.0], [0.0, -1.0]], [[1.0, 1.0]]], activation="relu")
>>> bound = lipschitz_bound(network)
>>> bound.lower <= bound.upper < bound.product, verify(network, bound.certificate)
(True, True)
"""

from seatrial.core.network.layers import Certificate, Network
from seatrial.core.network.models import as_network
from seatrial.models.lipschitz.bound import LipschitzBound, certify, lipschitz_bound
from seatrial.models.lipschitz.radii import CertifiedRadii, certified_radii
from seatrial.models.lipschitz.verifier import verify

__all__ = [
    "Certificate",
    "CertifiedRadii",
    "LipschitzBound",
    "Network",
    "as_network",
    "certified_radii",
    "certify",
    "lipschitz_bound",
    "verify",
]
