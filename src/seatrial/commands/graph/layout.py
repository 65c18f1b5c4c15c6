"""Where to draw a graph's nodes, in points on the report's canvas, and which names there is room for."""

import math

import networkx as nx
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_FRAME = np.array([265.0, 270.0])
_LETTER_WIDTH, _MOST_LETTERS = 4.5, 18
_NODE, _NODE_AND_NAME = 7.0, 24.0


def place_nodes(adjacency: NDArray[np.bool_], names: list[str], seed: int) -> Floats:
    """(nodes, 2) positions. networkx lays out each component; it neither packs them nor makes room for names."""
    graph = nx.from_numpy_array(adjacency)
    components = sorted(map(sorted, nx.connected_components(graph)), key=len, reverse=True)
    positions = np.empty((len(graph), 2))
    positions[np.concatenate(components)] = _packed([_kamada_kawai(graph.subgraph(each), seed) for each in components])
    # The report stretches both axes over its canvas, so sizes in points hold only after the same stretch.
    positions = (positions - positions.min(axis=0)) / np.maximum(np.ptp(positions, axis=0), 1e-9) * _FRAME
    return _separated(positions, _boxes(names))


def legible(positions: Floats, names: list[str]) -> list[str]:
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
    letters = np.array([min(len(name), _MOST_LETTERS) for name in names])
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
