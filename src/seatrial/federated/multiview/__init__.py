"""Clusters that mean the same in every party's view, though the views' rows do not line up (Fed-AGA)."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.federated.multiview.alignment import Clustering
    from seatrial.federated.multiview.estimator import MultiviewClustering
    from seatrial.federated.multiview.party import Party, PartyLabels, join_clustering
    from seatrial.federated.multiview.server import cluster_views

__all__ = ["Clustering", "MultiviewClustering", "Party", "PartyLabels", "cluster_views", "join_clustering"]
__getattr__, __dir__ = lazy_exports(__name__)
