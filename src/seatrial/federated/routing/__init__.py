"""Which language model should answer a query, learnt from logs that stay with their owners."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.federated.routing.frontier import Curve, Frontier
    from seatrial.federated.routing.router import Router, measure_frontier
    from seatrial.federated.routing.training import Training, join_training, simulate_clients, train_router

__all__ = [
    "Curve",
    "Frontier",
    "Router",
    "Training",
    "join_training",
    "measure_frontier",
    "simulate_clients",
    "train_router",
]
__getattr__, __dir__ = lazy_exports(__name__)
