"""Exact nearest neighbours of tensors, on the device where they are."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.engines.neighbours.choice import Kernel
    from seatrial.engines.neighbours.search import nearest

__all__ = ["Kernel", "nearest"]
__getattr__, __dir__ = lazy_exports(__name__)
