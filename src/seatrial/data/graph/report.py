"""A recovered graph as a result: its edges, what gives the focus away, and how it differs from a reference."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import pandas as pd

from seatrial.core.errors import InputError, listing
from seatrial.core.estimate import SHARE
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.data.graph.figures import network_figure
from seatrial.data.graph.intake import FEW_ROWS
from seatrial.data.graph.meanings import METRICS, TABLES

if TYPE_CHECKING:
    from seatrial.data.graph.estimator import GraphRecovery

_GIVES_AWAY = 0.99


def report(fitted: "GraphRecovery", reference: Any, cautions: list[str]) -> Result:
    edges, graph, focus, separations = fitted.edges_, fitted.to_networkx(), fitted.focus_, fitted.separations_
    node = focus if focus in graph else None
    twins = [name for pair in fitted.duplicates_.items() if focus in pair for name in pair if name != focus]
    leaks = [name for name in separations if separations[name] >= _GIVES_AWAY]
    metrics = {"edge_count": Metric.of(len(edges))}
    tables = {"edges": Table.of(**edges), "columns": _columns(fitted, graph)}
    headline, remedy = _headline(fitted, graph, node, twins), None
    if leaks:
        remedy = f"Find out whether the label is known before {listing(leaks, 4)}. Retrain without what comes after it."
    if leaks and not twins:
        headline += f'; "{focus}" can be read from {"each of " * (len(leaks) > 1)}{listing(leaks, 4)} alone'
    if reference is not None:
        known = _reference_graph(reference, graph, fitted.texts_)
        new = [[*edge, "new"] for edge in graph.edges if not known.has_edge(*edge)]
        missing = [[*edge, "missing"] for edge in known.edges if not graph.has_edge(*edge)]
        shared, both = len(edges) - len(new), len(edges) + len(known.edges)
        metrics["reference_f1"] = Metric.of(2 * shared / both if both else 1.0, better="higher", range=SHARE)
        tables["differences"] = Table.of(**pd.DataFrame(new + missing, columns=["source", "target", "change"]))
        headline += f"; the graph has {shared:,} of the reference's {count(len(known.edges), 'edge')}"
        headline += f" and {count(len(new), 'other')}" if new else " and no other"
    metrics["strongest_weight"] = Metric.of(max(edges["weight"].abs(), default=0.0))
    if focus is not None:
        metrics["focus_weight"] = _focus_weight(fitted, graph, twins)
        metrics["focus_separation"] = (
            Metric.of(max(separations.values()), range=SHARE)
            if separations
            else Metric.undefined(f'"{focus}" is constant, or the only column')
        )
    metrics["detection_limit"] = Metric.of(fitted.detection_limit_, better="lower")
    left_out = len(fitted.constants_) + len(fitted.duplicates_)
    metrics["isolated_columns"] = Metric.of(nx.number_of_isolates(graph) - left_out)
    return Result(
        headline=headline + ".",
        metrics=metrics,
        tables={name: table.shared() for name, table in tables.items()},
        figures=[network_figure(graph, node, fitted.random_state, fitted.categories_), _evidence(fitted)]
        if len(edges)
        else [],
        warnings=cautions,
        remedy=remedy,
    ).described(METRICS, TABLES)


def _headline(fitted: "GraphRecovery", graph: nx.Graph, focus: Hashable, twins: list[Hashable]) -> str:
    columns = count(len(graph), "column")
    total = f"The {columns} have {count(len(graph.edges), 'direct dependence')}"
    if twins:
        return f'{total}, and "{focus}" is repeated by {listing(twins, 4)}'
    if len(graph) < 2:
        return "There is no graph, since fewer than two columns hold numbers or categories"
    if not graph.edges:
        return (
            f"No two of the {columns} have a direct, monotone dependence that {count(fitted.n_samples_, 'row')} can "
            f"show (partial correlations from about {number(fitted.detection_limit_, 2)})"
        )
    if focus is not None:
        near = sorted(graph[focus], key=lambda other: -abs(graph[focus][other]["weight"]))
        return f'{total}, and "{focus}" ' + (f"depends directly on {listing(near, 4)}" if near else "has none")
    *pair, weight = max(graph.edges(data="weight"), key=lambda edge: abs(edge[2]))
    return f"{total}, the strongest between {listing(pair[:1])} and {listing(pair[1:])} ({weight:.2f})"


def _columns(fitted: "GraphRecovery", graph: nx.Graph) -> Table:
    degrees = dict(sorted(graph.degree, key=lambda entry: -entry[1])) | dict.fromkeys(fitted.texts_, 0)
    left_out = dict.fromkeys(fitted.constants_, "constant") | dict.fromkeys(fitted.texts_, "text")
    left_out |= {copy: f"repeats {original}" for copy, original in fitted.duplicates_.items()}
    of_focus = {} if fitted.focus_ is None else {"focus_separation": map(fitted.separations_.get, degrees)}
    sizes = {"categories": map(fitted.categories_.get, degrees)} if fitted.categories_ else {}
    return Table.of(column=degrees, edges=degrees.values(), left_out=map(left_out.get, degrees), **of_focus, **sizes)


def _focus_weight(fitted: "GraphRecovery", graph: nx.Graph, twins: list[Hashable]) -> Metric:
    if (focus := fitted.focus_) not in graph:
        return Metric.undefined(f'"{focus}" is left out of the graph as text')
    if focus in fitted.constants_:
        return Metric.undefined(f'"{focus}" is constant')
    # A copy has no edge, and is the plainest leak of all.
    weights = [abs(edge["weight"]) for edge in graph[focus].values()] + [1.0] * len(twins)
    if not weights and fitted.n_samples_ < FEW_ROWS:
        return Metric.undefined(f"{fitted.n_samples_} rows are too few to rule out even a strong edge")
    return Metric.of(max(weights, default=0.0))


def _reference_graph(reference: Any, graph: nx.Graph, texts: list[Hashable]) -> nx.Graph:
    known = nx.from_pandas_edgelist(reference) if isinstance(reference, pd.DataFrame) else nx.Graph(reference)
    known.remove_nodes_from(texts)
    known.remove_edges_from(list(nx.selfloop_edges(known)))
    if strangers := [name for name in known if name not in graph]:
        raise InputError(f"reference: no column is named {listing(strangers, 4)}.\nMend the name, or remove the edge.")
    return known


def _evidence(fitted: "GraphRecovery") -> Figure:
    evidence = fitted.edges_["evidence"].to_numpy()
    training_rows = fitted.n_samples_ / (fitted.threshold_ - 1)
    return Figure(
        kind="scatter",
        title="The evidence for each edge",
        series=[Series.of("", np.arange(1, len(evidence) + 1), evidence)],
        guides=[Guide(axis="y", value=fitted.threshold_, label=f"threshold, {number(fitted.threshold_, 3)}")],
        x_label="edges, the best supported first",
        y_label="evidence",
        y_scale="log",
        caption=f"Edges near the threshold may come and go with other rows. It stands for cross-validation that trains "
        f"on {training_rows:,.0f} of the {fitted.n_samples_:,} rows, in the {fitted.family_} family.",
    )
