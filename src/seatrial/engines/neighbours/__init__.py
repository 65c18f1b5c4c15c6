"""Exact nearest neighbours of tensors, on the device where they are."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.engines.neighbours.backend import Backend, Kernel, choose_backend
    from seatrial.engines.neighbours.search import Index, nearest

__all__ = ["Backend", "Index", "Kernel", "choose_backend", "nearest"]
__getattr__, __dir__ = lazy_exports(__name__)
