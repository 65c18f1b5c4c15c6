"""Where to draw a graph's nodes, in points on the report's canvas, and which names there is room for."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components, shortest_path

Floats = NDArray[np.float64]

_FRAME = np.array([265.0, 270.0])
_LETTER_WIDTH, _MOST_LETTERS = 4.5, 18
_NODE, _NODE_AND_NAME = 7.0, 24.0
_STARTS = 4


def place_nodes(joined: NDArray[np.bool_], names: list[str], seed: int) -> Floats:
    """(nodes, 2) places: each component drawn so that distance follows the path length, then room made for names."""
    total, component = connected_components(joined, directed=False)
    members = sorted((np.flatnonzero(component == each) for each in range(total)), key=len, reverse=True)
    rng = np.random.default_rng(seed)
    drawings = [_least_stress(shortest_path(joined[np.ix_(nodes, nodes)], unweighted=True), rng) for nodes in members]
    places = np.empty((len(joined), 2))
    places[np.concatenate(members)] = _packed(drawings)
    return _separated(_filling(places), _boxes(names))


def legible(places: Floats, names: list[str]) -> list[str]:
    """The names, in order of importance, with each one blanked that would cover an earlier one."""
    widths, shown = _boxes(names)[:, 0], np.zeros(len(names), bool)
    for node, name in enumerate(names):
        across, up = np.abs(places[shown] - places[node]).T
        shown[node] = name and not ((across < (widths[shown] + widths[node]) / 2 - _NODE) & (up < 9)).any()
    return [name if show else "" for name, show in zip(names, shown, strict=True)]


def _least_stress(steps: Floats, rng: np.random.Generator) -> Floats:
    """Stress majorisation from a few starts, turned to lie along the x axis."""
    # A power under 1 curls long chains, which would be one crowded line; a lower one opens up tight clusters.
    wanted = steps ** (0.5 if (steps == 1).sum() > 3 * len(steps) else 0.8)
    weights = np.divide(1, wanted**2, out=np.zeros_like(wanted), where=wanted > 0)
    solve = np.linalg.pinv(np.diag(weights.sum(axis=1)) - weights, hermitian=True)
    squares = wanted**2 - (wanted**2).mean(axis=0)
    values, vectors = np.linalg.eigh(squares.mean(axis=1, keepdims=True) - squares)
    classical = np.zeros(len(steps), complex)
    for part, axis in zip((1, 1j), range(len(steps) - 1, -1, -1), strict=False):
        classical += part * vectors[:, axis] * math.sqrt(max(values[axis], 0) / 2)
    best, least = classical, math.inf
    for start in range(_STARTS):
        points = classical + (0.05 + start / 2) * (rng.normal(size=len(steps)) + 1j * rng.normal(size=len(steps)))
        for _ in range(100):
            offsets = points[:, None] - points
            points = solve @ (weights * wanted / np.maximum(np.abs(offsets), 1e-9) * offsets).sum(axis=1)
        if (stress := (weights * (np.abs(points[:, None] - points) - wanted) ** 2).sum()) < least:
            best, least = points, stress
    best = best * np.exp(-0.5j * np.angle((best**2).sum()))
    return np.column_stack([best.real, best.imag])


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


def _filling(places: Floats) -> Floats:
    """The report stretches both axes over its canvas, so sizes in points hold only after the same stretch."""
    places = places.round(3)
    return (places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-9) * _FRAME


def _boxes(names: list[str]) -> Floats:
    letters = np.array([min(len(name), _MOST_LETTERS) for name in names])
    return np.column_stack([_NODE + _LETTER_WIDTH * letters, np.where(letters > 0, _NODE_AND_NAME, _NODE)])


def _separated(places: Floats, boxes: Floats) -> Floats:
    """Push overlapping boxes apart, each pair along the axis on which it is nearer to being clear."""
    room = (boxes[:, None] + boxes) / 2
    order = np.sign(np.subtract.outer(np.arange(len(places)), np.arange(len(places))))[..., None]
    for sweep in range(200):
        offsets = places[:, None] - places + 1e-6 * order
        overlaps = np.maximum(room - np.abs(offsets), 0) * np.abs(order)
        if overlaps.min(axis=2).max() < 1:
            break
        # Going by shares of the box uses the whole width, but can jam; going by points then frees the last ones.
        depths = overlaps / room if sweep < 100 else overlaps
        pushes = np.sign(offsets) * overlaps * (depths <= depths[..., ::-1])
        places = np.clip(places + 0.3 * pushes.sum(axis=1), 0, _FRAME)
    return places
