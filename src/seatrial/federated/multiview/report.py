"""A clustering as a result. No picture grows with the number of rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from seatrial.core.arguments import as_code
from seatrial.core.errors import listing
from seatrial.core.estimate import SHARE
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count
from seatrial.engines.federation import Traffic
from seatrial.federated.multiview.alignment import TRUSTED, AlignedView, Clustering
from seatrial.federated.multiview.anchors import one_hot, unit_rows
from seatrial.federated.multiview.meanings import METRICS, PARTY_METRICS, TABLES
from seatrial.federated.multiview.party import PartyLabels

_MOST_VIEWS, _MOST_POINTS, _MOST_COLOURS = 8, 1200, 8


def report(clustering: Clustering) -> Result:
    views = list(clustering.views.values())
    rows, clusters = sum(len(each.labels) for each in views), views[0].view.clusters
    cautions = [caution for each in views if (caution := each.caution(clustering.reference))]
    if (used := len(np.unique(np.concatenate([each.labels for each in views])))) < clusters:
        cautions.append(f"Only {used} of the {clusters} clusters hold any row. Ask for fewer.")
    aligned = np.concatenate([each.aligned for each in views if each.basis != "reference"])
    tables = {"views": _views(views, clustering.traffic), "clusters": _clusters(views)}
    tables |= {"matches": _matches(clustering), "labels": _labels(clustering.views)}
    figures = [draw(clustering) for draw in (_confidences, _shares, _shapes, _map, _spectra)]
    return Result(
        headline=_headline(clustering, rows, used),
        metrics={
            "alignment_confidence": _confidence(clustering.confidence),
            "aligned_share": Metric.of(aligned.mean(), better="higher", range=SHARE),
            "paired_share": Metric.of(sum(int((each.view.objects >= 0).sum()) for each in views) / rows, range=SHARE),
            "views": Metric.of(len(views), better="higher"),
            **clustering.traffic.metrics(),
        },
        tables={name: table.shared() for name, table in tables.items() if table.rows},
        figures=[figure for figure in figures if figure.series],
        warnings=cautions,
        remedy=_remedy([each for each in views if each.is_guess or not each.aligned.all()], clusters),
    ).described(METRICS, TABLES)


def party_report(party: PartyLabels) -> Result:
    start = f'The {len(party.labels):,} rows of "{party.name}" fall into {len(np.unique(party.labels))} clusters'
    return Result(
        headline=start + (", but not all are surely aligned with the others'." if party.caution else "."),
        metrics={"alignment_confidence": _confidence(party.confidence), **party.traffic.metrics()},
        tables={"labels": _labels({party.name: party}).shared()},
        warnings=[party.caution] if party.caution else [],
    ).described(PARTY_METRICS, TABLES)


def _confidence(confidence: float | None) -> Metric:
    if confidence is None:
        return Metric.undefined("three clusters or fewer cannot be matched without known pairs", better="higher")
    return Metric.of(confidence, better="higher", range=SHARE)


def _headline(clustering: Clustering, rows: int, clusters: int) -> str:
    views, confidence = clustering.views, clustering.confidence
    start = f"The {rows:,} rows of {len(views)} views fall into {count(clusters, 'cluster')}"
    if guesses := [name for name, each in views.items() if each.is_guess]:
        return f'{start}, but the alignment of {listing(guesses, 4)} with "{clustering.reference}" is a guess.'
    if marked := sum(int((~each.aligned).sum()) for each in views.values()):
        return f"{start}, aligned across the views but for {count(marked, 'row')} (confidence {confidence:.2f})."
    return f"{start} that mean the same in each (confidence {confidence:.2f})."


def _remedy(guesses: Sequence[AlignedView], clusters: int) -> str | None:
    advice = []
    if any(each.contrast is None for each in guesses):
        advice.append(
            "Find a few objects that the views share, name them in one column of each, and give it as "
            f"{as_code('ids')}: about {5 * clusters}, from every cluster, beginning with the `clusters` table's "
            "typical rows."
        )
    if any(each.contrast is None and each.view.clusters > 3 for each in guesses):
        advice.append(f"Where a view's columns share one unit, {as_code('scale', False)} keeps its shape.")
    if any(each.contrast is not None for each in guesses):
        other = as_code("n_clusters")
        advice.append(f"Check the pairing, add pairs from every cluster, try other {other}, or leave the view out.")
    return " ".join(advice) or None


def _views(views: Sequence[AlignedView], traffic: Traffic) -> Table:
    return Table.of(
        view=[each.view.name for each in views],
        rows=[len(each.labels) for each in views],
        paired=[int((each.view.objects >= 0).sum()) for each in views],
        basis=[each.basis for each in views],
        confidence=[each.whole_confidence for each in views],
        fused=[each.fused for each in views],
        bytes_up=[traffic.uploaded[each.view.name] for each in views],
    )


def _clusters(views: Sequence[AlignedView]) -> Table:
    rows = []
    for each in views:
        members = one_hot(each.labels, each.view.clusters)
        # The row most like its cluster's mean.
        likeness = each.view.embedding @ (each.view.embedding.T @ members)
        typical = np.where(members > 0, likeness, -np.inf).argmax(axis=0)
        for cluster, size in enumerate(np.bincount(each.labels, minlength=each.view.clusters).tolist()):
            rows.append([each.view.name, cluster, size, int(typical[cluster]) if size else None])
    return Table(columns=["view", "cluster", "rows", "typical_row"], rows=rows)


def _matches(clustering: Clustering) -> Table:
    rows = []
    for name, each in clustering.views.items():
        if each.match is None or each.confidence is None:
            continue
        for evidence, chosen in zip(each.match.evidence, each.match.order, strict=True):
            rival = np.where(np.arange(len(evidence)) == chosen, -1, evidence).argmax()
            runner_up = [int(clustering.renaming[rival]), round(float(evidence[rival]), 4)]
            runner_up_or_none = runner_up if runner_up[1] else [None, None]
            rows.append([name, int(clustering.renaming[chosen]), round(float(evidence[chosen]), 4), *runner_up_or_none])
    rows.sort(key=lambda row: row[:2])
    return Table(columns=["view", "cluster", "evidence", "runner_up", "runner_up_evidence"], rows=rows)


def _labels(views: Mapping[str, AlignedView | PartyLabels]) -> Table:
    return Table.of(
        view=[name for name, each in views.items() for _ in range(len(each.labels))],
        row=np.concatenate([np.arange(len(each.labels)) for each in views.values()]),
        cluster=np.concatenate([each.labels for each in views.values()]),
        aligned=np.concatenate([each.aligned for each in views.values()]),
    )


def _confidences(clustering: Clustering) -> Figure:
    scores = {name: each.confidence for name, each in clustering.views.items() if each.confidence is not None}
    return Figure(
        kind="bar",
        title=f'How surely each view is aligned with "{clustering.reference}"',
        series=[Series.of("", list(scores), list(scores.values()))] if len(scores) > 1 else [],
        y_label="confidence",
        guides=[Guide(axis="y", value=TRUSTED, label="a guess below")],
    )


def _shares(clustering: Clustering) -> Figure:
    clusters = clustering.views[clustering.reference].view.clusters
    return Figure(
        kind="heatmap",
        title="Each cluster's share of each view's rows",
        series=[
            Series.of(
                name, list(map(str, range(clusters))), np.bincount(each.labels, minlength=clusters) / len(each.labels)
            )
            for name, each in clustering.views.items()
        ],
        x_label="cluster",
        caption="If the parties draw on one population, the rows look alike. A match by shape does not use the sizes.",
    )


def _shapes(clustering: Clustering) -> Figure:
    series = []
    for name, each in clustering.views.items():
        if each.match and each.match.shapes:
            (own, reference), order = each.match.shapes, each.match.order
            first, second = np.triu_indices(len(own), 1)
            x, y = reference[order[first], order[second]], own[first, second]
            series.append(Series.of(name, x / (x.max() or 1), y / (y.max() or 1)))
    return Figure(
        kind="scatter",
        title="The distances between clusters, view against view",
        series=series[:_MOST_VIEWS],
        x_label=f'in "{clustering.reference}"',
        y_label=f'in "{series[0].label}"' if len(series) == 1 else "in the other view",
        caption="One point for each two clusters. Views of one shape lie on a line, though the best order of unrelated "
        "views also leans that way. Without pairs, expect shared names rather than better clusters.",
    )


def _map(clustering: Clustering) -> Figure:
    reference = clustering.views[clustering.reference]
    rows = np.random.default_rng(clustering.seed).permutation(len(reference.labels))[:_MOST_POINTS]
    points, labels = clustering.fused[rows], reference.labels[rows]
    centres = unit_rows(one_hot(labels, reference.view.clusters).T @ points)
    pulls = np.maximum(unit_rows(points) @ centres.T, 0) ** 2 + 1e-9
    angles = 2 * np.pi * np.arange(len(centres)) / len(centres)
    x, y = (pulls / pulls.sum(axis=1, keepdims=True) @ np.column_stack([np.sin(angles), np.cos(angles)])).T
    shown = np.minimum(labels, _MOST_COLOURS)
    return Figure(
        kind="scatter",
        title=f'The rows of "{clustering.reference}" in the fused space',
        series=[
            Series.of("the rest" if rest else str(each), x[shown == each], y[shown == each], muted=rest)
            for each in np.unique(shown).tolist()
            for rest in [each == _MOST_COLOURS]
        ],
        equal_axes=True,
        caption="Each cluster has a place on a circle, and pulls a row as much as it resembles it. Trails between two "
        "places are rows that could belong to either.",
    )


def _spectra(clustering: Clustering) -> Figure:
    clusters, series = clustering.views[clustering.reference].view.clusters, []
    for name, each in list(clustering.views.items())[:_MOST_VIEWS]:
        values = each.view.best.graph.eigenvalues(max(2 * clusters, 10) - 1)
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
