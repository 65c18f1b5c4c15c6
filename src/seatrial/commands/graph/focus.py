"""Whether other columns give the focus column away."""

from collections.abc import Hashable

import networkx as nx
import pandas as pd

from seatrial.core.result import Metric
from seatrial.data.graph import GraphRecovery
from seatrial.data.graph.intake import encoded


def twins_of(column: str | None, fitted: GraphRecovery) -> list[Hashable]:
    pairs = fitted.duplicates_.items()
    return [copy if original == column else original for copy, original in pairs if column in (copy, original)]


def focus_weight(graph: nx.Graph, focus: str, fitted: GraphRecovery) -> Metric:
    if focus in fitted.constants_:
        return Metric.undefined(f'"{focus}" is constant')
    # A copy has no edge, and is the plainest leak of all.
    weights = [abs(edge["weight"]) for edge in graph[focus].values()] + [1.0] * len(twins_of(focus, fitted))
    return Metric.of(max(weights, default=0.0))


def separations(frame: pd.DataFrame, focus: str) -> dict[Hashable, float]:
    """How well each other column, alone, sorts the complete rows by the focus, from 0 to 1. Empty if that is constant.

    It is the slope of the column's ranks on the focus's: 2 AUC - 1 for two values, Spearman's rho without ties.
    A partial correlation misses a leak that is recorded twice, since each record explains the other away.
    """
    rows = encoded(frame).dropna(axis="columns", how="all").dropna()
    if focus not in rows or rows[focus].nunique() < 2:
        return {}
    target = rows.pop(focus).rank().to_numpy() - (len(rows) + 1) / 2
    slopes = {name: column.rank().to_numpy() @ target / (target @ target) for name, column in rows.items()}
    return {name: min(1.0, abs(float(slope))) for name, slope in slopes.items()}
