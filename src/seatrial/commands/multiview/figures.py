"""The pictures of a clustering. None grows with the number of rows."""

import numpy as np

from seatrial.core.figures import Figure, Guide, Series
from seatrial.federated.multiview.alignment import TRUSTED, Clustering
from seatrial.federated.multiview.anchors import one_hot, unit_rows

_MOST_VIEWS = 8
_MOST_POINTS = 1200
_MOST_COLOURS = 8


def draw(found: Clustering, seed: int) -> list[Figure]:
    figures = [_confidence(found), _shares(found), _shapes(found), _map(found, seed), _spectra(found)]
    return [figure for figure in figures if figure.series]


def _confidence(found: Clustering) -> Figure:
    scores = {name: placed.confidence for name, placed in found.views.items() if placed.confidence is not None}
    return Figure(
        kind="bar",
        title=f'How surely each view is aligned with "{found.reference}"',
        series=[Series.of("", list(scores), list(scores.values()))] if len(scores) > 1 else [],
        y_label="confidence",
        guides=[Guide(axis="y", value=TRUSTED, label="a guess below")],
    )


def _shares(found: Clustering) -> Figure:
    clusters = found.views[found.reference].view.clusters
    return Figure(
        kind="heatmap",
        title="Each cluster's share of each view's rows",
        series=[
            Series.of(
                name, list(map(str, range(clusters))), np.bincount(each.labels, minlength=clusters) / len(each.labels)
            )
            for name, each in found.views.items()
        ],
        x_label="cluster",
        caption="If the parties draw on one population, the rows look alike. A match by shape does not use the sizes.",
    )


def _shapes(found: Clustering) -> Figure:
    series = []
    for name, placed in found.views.items():
        if placed.match and placed.match.shapes:
            (own, reference), order = placed.match.shapes, placed.match.order
            first, second = np.triu_indices(len(own), 1)
            x, y = reference[order[first], order[second]], own[first, second]
            series.append(Series.of(name, x / (x.max() or 1), y / (y.max() or 1)))
    return Figure(
        kind="scatter",
        title="The distances between clusters, view against view",
        series=series[:_MOST_VIEWS],
        x_label=f'in "{found.reference}"',
        y_label=f'in "{series[0].label}"' if len(series) == 1 else "in the other view",
        caption="One point for each two clusters. Views of one shape lie on a line, though the best order of unrelated "
        "views also leans that way. Without pairs, expect shared names rather than better clusters.",
    )


def _map(found: Clustering, seed: int) -> Figure:
    reference = found.views[found.reference]
    rows = np.random.default_rng(seed).permutation(len(reference.labels))[:_MOST_POINTS]
    points, labels = found.fused[rows], reference.labels[rows]
    centres = unit_rows(one_hot(labels, reference.view.clusters).T @ points)
    pulls = np.maximum(unit_rows(points) @ centres.T, 0) ** 2 + 1e-9
    angles = 2 * np.pi * np.arange(len(centres)) / len(centres)
    x, y = (pulls / pulls.sum(axis=1, keepdims=True) @ np.column_stack([np.sin(angles), np.cos(angles)])).T
    shown = np.minimum(labels, _MOST_COLOURS)
    return Figure(
        kind="scatter",
        title=f'The rows of "{found.reference}" in the fused space',
        series=[
            Series.of("the rest" if rest else str(each), x[shown == each], y[shown == each], muted=rest)
            for each in np.unique(shown).tolist()
            for rest in [each == _MOST_COLOURS]
        ],
        equal_axes=True,
        caption="Each cluster has a place on a circle, and pulls a row as much as it resembles it. Trails between two "
        "places are rows that could belong to either.",
    )


def _spectra(found: Clustering) -> Figure:
    clusters, series = found.views[found.reference].view.clusters, []
    for name, placed in list(found.views.items())[:_MOST_VIEWS]:
        values = placed.view.best.graph.eigenvalues(max(2 * clusters, 10) - 1)
        series.append(Series.of(name, np.arange(len(values) + 1) + 1, [1.0, *values]))
    return Figure(
        kind="line",
        title="How many clusters each view shows",
        series=series,
        x_label="eigenvalue's rank",
        y_label="eigenvalue of the anchor graph",
        guides=[Guide(axis="x", value=clusters, label="asked for")],
        caption="A view has as many clear clusters as there are eigenvalues before its line drops.",
    )
