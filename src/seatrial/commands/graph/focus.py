"""Whether other columns give the focus column away."""

from collections.abc import Hashable

import networkx as nx

from seatrial.core.result import Metric
from seatrial.data.graph import GraphRecovery
from seatrial.data.graph.cautions import FEW_ROWS


def twins_of(column: str | None, fitted: GraphRecovery) -> list[Hashable]:
    pairs = fitted.duplicates_.items()
    return [copy if original == column else original for copy, original in pairs if column in (copy, original)]


def focus_weight(graph: nx.Graph, focus: str, fitted: GraphRecovery) -> Metric:
    if focus not in graph:
        return Metric.undefined(f'"{focus}" is text of more than two values, which has no edges')
    if focus in fitted.constants_:
        return Metric.undefined(f'"{focus}" is constant')
    # A copy has no edge, and is the plainest leak of all.
    weights = [abs(edge["weight"]) for edge in graph[focus].values()] + [1.0] * len(twins_of(focus, fitted))
    if not weights and fitted.n_samples_ < FEW_ROWS:
        return Metric.undefined(f"{fitted.n_samples_} rows are too few to rule out even a strong edge")
    return Metric.of(max(weights, default=0.0))
