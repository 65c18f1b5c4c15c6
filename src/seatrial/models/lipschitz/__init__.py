"""A certified bound on how far a network's output can move when its input moves (FLIP).

>>> from seatrial.models.lipschitz import as_network, lipschitz_bound, verify
>>> network = as_network([[[1.0, 2.0], [0.0, -1.0]], [[1.0, 1.0]]], activation="relu")
>>> bound = lipschitz_bound(network)
>>> bound.lower <= bound.upper < bound.product, verify(network, bound.certificate)
(True, True)
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.models.lipschitz.bound import LipschitzBound, lipschitz_bound
    from seatrial.models.lipschitz.local.rows import LocalCertificate, local_bounds
    from seatrial.models.lipschitz.network.layers import Certificate, Network
    from seatrial.models.lipschitz.network.models import as_network
    from seatrial.models.lipschitz.network.normalisation import with_normalisation
    from seatrial.models.lipschitz.radii import CertifiedRadii, certified_radii, verified_radii
    from seatrial.models.lipschitz.search import certify
    from seatrial.models.lipschitz.verifier import VerifiedBound, verified_bound, verify

__all__ = [
    "Certificate",
    "CertifiedRadii",
    "LipschitzBound",
    "LocalCertificate",
    "Network",
    "VerifiedBound",
    "as_network",
    "certified_radii",
    "certify",
    "lipschitz_bound",
    "local_bounds",
    "verified_bound",
    "verified_radii",
    "verify",
    "with_normalisation",
]
__getattr__, __dir__ = lazy_exports(__name__)
