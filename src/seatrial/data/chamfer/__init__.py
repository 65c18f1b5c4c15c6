"""The Chamfer distance: how far one point set lies from another, exactly or to a chosen relative error."""

from seatrial.data.chamfer.distance import chamfer, chamfer_stream
from seatrial.data.chamfer.result import Chamfer, Direction

__all__ = ["Chamfer", "Direction", "chamfer", "chamfer_stream"]
