"""The picture of a graph: the part that can be read, where its nodes go, and which names there is room for."""

import math
from collections.abc import Container, Hashable
from itertools import chain, islice, product

import networkx as nx
import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import clipped
from seatrial.core.figures import Figure, Series
from seatrial.core.wording import count
from seatrial.data.graph.sample import Flags, Floats

_MOST_NODES, _MOST_LINKS = 120, 200
_ALL_NAMED, _HUBS_NAMED = 40, 14
# In points on the report's canvas.
_FRAME = np.array([265.0, 270.0])
_LETTER_WIDTH, _MOST_LETTERS = 4.5, 18
_NODE, _NODE_AND_NAME = 7.0, 24.0


def network_figure(graph: nx.Graph, focus: Hashable, seed: int, nominal: Container[Hashable] = ()) -> Figure:
    """The graph, or as much of it as can be read. It must have an edge."""
    centre = focus if focus is not None and graph[focus] else None
    drawn = _readable_part(graph, centre)
    near = {centre, *graph[centre]} if centre is not None else set(drawn)
    nodes = sorted(drawn, key=lambda node: (node != centre, node not in near, -graph.degree[node]))
    named = len(nodes) if len(nodes) <= _ALL_NAMED else _HUBS_NAMED
    names = [clipped(str(node), _MOST_LETTERS) if index < named else "" for index, node in enumerate(nodes)]
    positions = _positions(nx.to_numpy_array(drawn, nodes, weight=None) > 0, names, seed).round(1)
    names, split = _legible(positions, names), len(near & set(nodes))
    series = [
        Series(x=positions[part, 0], y=positions[part, 1], names=names[part], muted=muted)
        for part, muted in ((slice(split), False), (slice(split, None), True))
        if names[part]
    ]
    caption = "Blue joins columns that rise together, orange those that move apart; a wider line is a stronger one."
    if any(node in nominal for node in nodes):
        caption += " Categories have no order, so their edges have no sign and are all blue."
    if len(drawn.edges) < len(graph.edges):
        caption += f" Of {len(graph.edges):,} edges, {len(drawn.edges):,} are drawn: "
        is_cut = len(drawn) < len(graph) - nx.number_of_isolates(graph)
        around = f"those around the best connected columns. Choose another with {argument('focus')}."
        whole = around if is_cut else "the strongest, and enough to hold it together."
        caption += whole if centre is None else "the nearest."
    if split < len(nodes):
        caption += " Grey columns are two steps away."
    if alone := nx.number_of_isolates(graph):
        caption += f" Not drawn: {count(alone, 'column')} with no edge."
    number_of = {node: index for index, node in enumerate(nodes)}
    return Figure(
        kind="network",
        title=f"Around {clipped(str(centre))}" if centre is not None else "Direct dependences",
        series=series,
        links=[(number_of[source], number_of[target], weight) for source, target, weight in drawn.edges(data="weight")],
        caption=caption,
    )


def _readable_part(graph: nx.Graph, centre: Hashable) -> nx.Graph:
    # A node's edges were added in order of evidence, so a breadth-first walk meets the best supported first.
    if centre is not None:
        nodes = [centre, *(node for _, node in islice(nx.bfs_edges(graph, centre, depth_limit=2), _ALL_NAMED - 1))]
    else:
        nodes = []
        for hub in sorted(graph, key=lambda node: -graph.degree[node]):
            if graph[hub] and len(nodes) < _MOST_NODES - 1 and hub not in nodes:
                nodes += [hub, *(node for _, node in islice(nx.bfs_edges(graph, hub), _MOST_NODES - len(nodes) - 1))]
    # Subgraph views order their nodes by hash, which differs from run to run.
    part = nx.from_edgelist(
        (*edge, {"size": abs(graph.edges[edge]["weight"])}) for edge in product(nodes, nodes) if graph.has_edge(*edge)
    )
    # A tree first, so that no node is left hanging; then the strongest, up to where lines become a tangle.
    spanning = nx.maximum_spanning_edges(part, weight="size", data=False)
    tree = spanning if centre is None else nx.bfs_edges(graph, centre, depth_limit=2)
    strongest = sorted(part.edges, key=lambda edge: -part.edges[edge]["size"])
    drawn, most_links = nx.Graph(), min(_MOST_LINKS, max(30, 2 * len(nodes)))
    for source, target in chain(islice(tree, len(nodes) - 1), strongest):
        if drawn.size() == most_links:
            break
        drawn.add_edge(source, target, weight=graph[source][target]["weight"])
    return drawn


def _positions(adjacency: Flags, names: list[str], seed: int) -> Floats:
    """(nodes, 2) positions. networkx lays out each component; it neither packs them nor makes room for names."""
    graph = nx.from_numpy_array(adjacency)
    components = sorted(map(sorted, nx.connected_components(graph)), key=len, reverse=True)
    positions = np.empty((len(graph), 2))
    positions[np.concatenate(components)] = _packed([_kamada_kawai(graph.subgraph(each), seed) for each in components])
    # The report stretches both axes over its canvas, so sizes in points hold only after the same stretch.
    positions = (positions - positions.min(axis=0)) / np.maximum(np.ptp(positions, axis=0), 1e-9) * _FRAME
    return _separated(positions, _boxes(names))


def _legible(positions: Floats, names: list[str]) -> list[str]:
    """The names, in order of importance, with each one blanked that would cover an earlier one."""
    widths, shown = _boxes(names)[:, 0], np.zeros(len(names), bool)
    for node, name in enumerate(names):
        across, up = np.abs(positions[shown] - positions[node]).T
        shown[node] = name and not ((across < (widths[shown] + widths[node]) / 2 - _NODE) & (up < 9)).any()
    return [name if show else "" for name, show in zip(names, shown, strict=True)]


def _kamada_kawai(component: nx.Graph, seed: int) -> Floats:
    # A power under 1 curls long chains, which would be one crowded line, and opens up tight clusters.
    wanted = {node: {to: hops**0.6 for to, hops in row.items()} for node, row in nx.shortest_path_length(component)}
    diameter = max(max(row.values()) for row in wanted.values())
    layout = nx.kamada_kawai_layout(component, wanted, nx.spring_layout(component, seed=seed), scale=diameter / 2)
    return np.array([layout[node] for node in sorted(component)])


def _packed(drawings: list[Floats]) -> Floats:
    """Lay the drawings out in rows, like words on a page."""
    sizes = np.array([np.ptp(drawing, axis=0) for drawing in drawings]) + np.array([1.0, 0.8])
    width = max(sizes[:, 0].max(), 1.1 * math.sqrt(sizes.prod(axis=1).sum()))
    placed, left, top, height = [], 0.0, 0.0, 0.0
    for drawing, size in zip(drawings, sizes, strict=True):
        if left + size[0] > width * 1.001:
            left, top, height = 0.0, top - height, 0.0
        placed.append(drawing + np.array([left - drawing[:, 0].min(), top - drawing[:, 1].max()]))
        left, height = left + size[0], max(height, size[1])
    return np.concatenate(placed)


def _boxes(names: list[str]) -> Floats:
    letters = np.array([len(name) for name in names])
    return np.column_stack([_NODE + _LETTER_WIDTH * letters, np.where(letters > 0, _NODE_AND_NAME, _NODE)])


def _separated(positions: Floats, boxes: Floats) -> Floats:
    """Push overlapping boxes apart, each pair along the axis on which it is nearer to being clear."""
    room = (boxes[:, None] + boxes) / 2
    order = np.sign(np.subtract.outer(np.arange(len(positions)), np.arange(len(positions))))[..., None]
    for sweep in range(200):
        offsets = positions[:, None] - positions + 1e-6 * order
        overlaps = np.maximum(room - np.abs(offsets), 0) * np.abs(order)
        if overlaps.min(axis=2).max() < 1:
            break
        # Going by shares of the box uses the whole width, but can jam; going by points then frees the last ones.
        depths = overlaps / room if sweep < 100 else overlaps
        pushes = np.sign(offsets) * overlaps * (depths <= depths[..., ::-1])
        positions = np.clip(positions + 0.3 * pushes.sum(axis=1), 0, _FRAME)
    return positions
