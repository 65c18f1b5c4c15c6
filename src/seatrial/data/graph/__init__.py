"""Which columns depend directly on which: graph recovery by approximate cross-validation."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.data.graph.estimator import GraphRecovery

__all__ = ["GraphRecovery"]
__getattr__, __dir__ = lazy_exports(__name__)
