"""The figures of a graph's report."""

from collections.abc import Iterator
from itertools import chain, islice

import networkx as nx
import numpy as np

from seatrial.commands.graph.layout import legible, place_nodes
from seatrial.core.errors import clipped
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.wording import count, number
from seatrial.data.graph import GraphRecovery

_MOST_NODES, _MOST_LINKS = 120, 200
_ALL_NAMED, _HUBS_NAMED = 40, 14


def network_figure(graph: nx.Graph, focus: str | None, seed: int) -> Figure:
    """The graph, or as much of it as can be read. It must have an edge."""
    centre = focus if focus and graph[focus] else None
    drawn = _readable_part(graph, centre)
    near = {centre, *graph[centre]} if centre else set(drawn)
    nodes = sorted(drawn, key=lambda node: (node != centre, node not in near, -graph.degree[node]))
    named = len(nodes) if len(nodes) <= _ALL_NAMED else _HUBS_NAMED
    names = [clipped(node, 18) if place < named else "" for place, node in enumerate(nodes)]
    places = place_nodes(nx.to_numpy_array(drawn, nodes, weight=None) > 0, names, seed).round(1)
    names, split = legible(places, names), len(near & set(nodes))
    series = [
        Series(x=places[part, 0], y=places[part, 1], names=names[part], muted=muted)
        for part, muted in ((slice(split), False), (slice(split, None), True))
        if names[part]
    ]
    caption = "Blue joins columns that rise together, orange those that move apart; a wider line is a stronger one."
    if len(drawn.edges) < len(graph.edges):
        caption += f" Of {len(graph.edges):,} edges, {len(drawn.edges):,} are drawn: "
        is_cut = len(drawn) < len(graph) - nx.number_of_isolates(graph)
        around = "those around the best connected columns. Choose another with --focus."
        caption += "the nearest." if centre else around if is_cut else "the strongest, and enough to hold it together."
    if split < len(nodes):
        caption += " Grey columns are two steps away."
    if alone := nx.number_of_isolates(graph):
        caption += f" Not drawn: {count(alone, 'column')} with no edge."
    number_of = {node: place for place, node in enumerate(nodes)}
    return Figure(
        kind="network",
        title=f"Around {clipped(centre)}" if centre else "Direct dependences",
        series=series,
        links=[(number_of[source], number_of[target], weight) for source, target, weight in drawn.edges(data="weight")],
        caption=caption,
    )


def _readable_part(graph: nx.Graph, centre: str | None) -> nx.Graph:
    if centre:
        nodes = [centre, *(node for _, node in islice(_outwards(graph, centre, depth=2), _ALL_NAMED - 1))]
    else:
        nodes = []
        for hub in sorted(graph, key=lambda node: -graph.degree[node]):
            if graph[hub] and len(nodes) < _MOST_NODES - 1 and hub not in nodes:
                nodes += [hub, *(node for _, node in islice(_outwards(graph, hub), _MOST_NODES - len(nodes) - 1))]
    # Subgraph views order their nodes by hash, which differs from run to run.
    part = nx.Graph()
    part.add_weighted_edges_from(
        (
            (source, target, abs(graph[source][target]["weight"]))
            for source in nodes
            for target in nodes
            if graph.has_edge(source, target)
        ),
        weight="size",
    )
    # A tree first, so that no node is left hanging; then the strongest, up to where lines become a tangle.
    tree = _outwards(graph, centre, depth=2) if centre else nx.maximum_spanning_edges(part, weight="size", data=False)
    strongest = sorted(part.edges, key=lambda edge: -part.edges[edge]["size"])
    drawn, most_links = nx.Graph(), min(_MOST_LINKS, max(30, 2 * len(nodes)))
    for source, target in chain(islice(tree, len(nodes) - 1), strongest):
        if drawn.size() == most_links:
            break
        drawn.add_edge(source, target, weight=graph[source][target]["weight"])
    return drawn


def _outwards(graph: nx.Graph, start: str, depth: int | None = None) -> Iterator[tuple[str, str]]:
    """Breadth first. A node's edges were added in order of evidence, so the best supported come first."""
    return nx.bfs_edges(graph, start, depth_limit=depth)


def evidence_figure(fitted: GraphRecovery) -> Figure:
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
