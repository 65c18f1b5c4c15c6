"""Whether images still come from the generator that was certified, from the traces that it leaves in them."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.models.fare.audit import Audit, History
    from seatrial.models.fare.detector import Detector

__all__ = ["Audit", "Detector", "History"]
__getattr__, __dir__ = lazy_exports(__name__)
