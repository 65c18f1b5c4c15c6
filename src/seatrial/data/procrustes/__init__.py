"""Which point is which, when one cloud is a turned, shifted, shuffled and noisy copy of the other."""

from seatrial.data.procrustes.alignment import Alignment, align
from seatrial.data.procrustes.transform import Transform

__all__ = ["Alignment", "Transform", "align"]
