"""Which columns depend directly on which: graph recovery by approximate cross-validation."""

from seatrial.data.graph.estimator import GraphRecovery
from seatrial.data.graph.separation import separations

__all__ = ["GraphRecovery", "separations"]
