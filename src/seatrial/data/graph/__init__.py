"""Which columns depend directly on which: graph recovery by approximate cross-validation."""

from seatrial.data.graph.estimator import GraphRecovery

__all__ = ["GraphRecovery"]
