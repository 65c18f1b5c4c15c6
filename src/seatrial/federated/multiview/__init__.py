"""Clusters that mean the same in every party's view, though the views' rows do not line up (Fed-AGA)."""

from seatrial.federated.multiview.estimator import MultiviewClustering

__all__ = ["MultiviewClustering"]
