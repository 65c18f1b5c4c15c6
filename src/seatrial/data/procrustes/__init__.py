"""Which point is which, when one cloud is a rotated, shifted, shuffled and noisy copy of the other."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.data.procrustes.alignment import Alignment, align
    from seatrial.data.procrustes.transform import Transform

__all__ = ["Alignment", "Transform", "align"]
__getattr__, __dir__ = lazy_exports(__name__)
