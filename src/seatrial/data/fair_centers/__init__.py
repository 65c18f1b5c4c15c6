"""Fair range k-supplier: k rows that keep every row near, with each group given its share."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.data.fair_centers.estimator import FairCenters

__all__ = ["FairCenters"]
__getattr__, __dir__ = lazy_exports(__name__)
