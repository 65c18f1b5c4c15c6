"""The Chamfer distance: how far one point set lies from another, and whether a batch has drifted from a reference."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.data.chamfer.distance import chamfer, chamfer_stream
    from seatrial.data.chamfer.drift import Drift, drift_test
    from seatrial.data.chamfer.drift_columns import ColumnDrift
    from seatrial.data.chamfer.loss import chamfer_loss
    from seatrial.data.chamfer.result import Chamfer, Direction
    from seatrial.data.chamfer.scores import FScore, f_score, hausdorff

__all__ = [
    "Chamfer",
    "ColumnDrift",
    "Direction",
    "Drift",
    "FScore",
    "chamfer",
    "chamfer_loss",
    "chamfer_stream",
    "drift_test",
    "f_score",
    "hausdorff",
]
__getattr__, __dir__ = lazy_exports(__name__)
