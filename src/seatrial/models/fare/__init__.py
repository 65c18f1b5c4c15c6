"""Whether images still come from the generator that was certified, from the traces that it leaves in them."""

from seatrial.models.fare.audit import Audit, History
from seatrial.models.fare.detector import Detector

__all__ = ["Audit", "Detector", "History"]
