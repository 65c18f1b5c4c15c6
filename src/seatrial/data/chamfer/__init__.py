"""The Chamfer distance: how far one point set lies from another, exactly or to a chosen relative error."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.data.chamfer.distance import chamfer, chamfer_stream
    from seatrial.data.chamfer.result import Chamfer, Direction

__all__ = ["Chamfer", "Direction", "chamfer", "chamfer_stream"]
__getattr__, __dir__ = lazy_exports(__name__)
