"""A clustering as a result."""

from collections.abc import Sequence

import numpy as np

from seatrial.commands.federation import traffic_metrics
from seatrial.commands.multiview.figures import draw
from seatrial.core.errors import listing, warn
from seatrial.core.estimate import SHARE
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count
from seatrial.engines.federation import Traffic
from seatrial.federated.multiview.alignment import Clustering, Placed
from seatrial.federated.multiview.anchors import one_hot


def present(found: Clustering, traffic: Traffic, seed: int) -> Result:
    views = list(found.views.values())
    others = [placed for placed in views if placed.basis != "reference"]
    rows, clusters = sum(len(placed.labels) for placed in views), views[0].view.clusters
    if (used := len(np.unique(np.concatenate([placed.labels for placed in views])))) < clusters:
        warn(f"Only {used} of the {clusters} clusters hold any row. Ask for fewer.")
    tables = {"views": _views(views, traffic), "clusters": _clusters(views)}
    if (matches := _matches(found)).rows:
        tables["matches"] = matches
    return Result(
        headline=_headline(found, rows, used),
        metrics={
            "alignment_confidence": confidence_metric(found.confidence),
            "aligned_share": Metric.of(
                np.concatenate([each.aligned for each in others]).mean(), better="higher", range=SHARE
            ),
            "paired_share": Metric.of(sum(int((each.view.objects >= 0).sum()) for each in views) / rows, range=SHARE),
            "views": Metric.of(len(views), better="higher"),
            **traffic_metrics(traffic),
        },
        tables={name: each.shared() for name, each in (tables | {"labels": _labels(views)}).items()},
        figures=draw(found, seed),
        remedy=_remedy([placed for placed in views if placed.is_guess or not placed.aligned.all()], clusters),
    )


def confidence_metric(confidence: float | None) -> Metric:
    if confidence is None:
        return Metric.undefined("three clusters or fewer cannot be matched without known pairs", better="higher")
    return Metric.of(confidence, better="higher", range=SHARE)


def _headline(found: Clustering, rows: int, clusters: int) -> str:
    start = f"The {rows:,} rows of {len(found.views)} views fall into {count(clusters, 'cluster')}"
    if guesses := [name for name, placed in found.views.items() if placed.is_guess]:
        return f'{start}, but the alignment of {listing(guesses, 4)} with "{found.reference}" is a guess.'
    if marked := sum(int((~placed.aligned).sum()) for placed in found.views.values()):
        return f"{start}, aligned across the views but for {count(marked, 'row')} (confidence {found.confidence:.2f})."
    return f"{start} that mean the same in each (confidence {found.confidence:.2f})."


def _remedy(guesses: Sequence[Placed], clusters: int) -> str | None:
    advice = []
    if any(placed.contrast is None for placed in guesses):
        advice.append(
            "Find a few objects that the views share, name them in one column of each, and give it as `--id`: about "
            f"{5 * clusters}, from every cluster, beginning with the `clusters` table's typical rows."
        )
    if any(placed.contrast is None and placed.view.clusters > 3 for placed in guesses):
        advice.append("Where a view's columns share one unit, `--no-scale` keeps its shape.")
    if any(placed.contrast is not None for placed in guesses):
        advice.append("Check the pairing, add pairs from every cluster, try other `--clusters`, or leave the view out.")
    return " ".join(advice) or None


def _views(views: Sequence[Placed], traffic: Traffic) -> Table:
    return Table.of(
        view=[placed.view.name for placed in views],
        rows=[len(placed.labels) for placed in views],
        paired=[int((placed.view.objects >= 0).sum()) for placed in views],
        basis=[placed.basis for placed in views],
        confidence=[placed.whole_confidence for placed in views],
        fused=[placed.fused for placed in views],
        bytes_up=[traffic.uploaded[placed.view.name] for placed in views],
    )


def _clusters(views: Sequence[Placed]) -> Table:
    rows = []
    for placed in views:
        members = one_hot(placed.labels, placed.view.clusters)
        # The row most like its cluster's mean.
        likeness = placed.view.embedding @ (placed.view.embedding.T @ members)
        typical = np.where(members > 0, likeness, -np.inf).argmax(axis=0)
        for cluster, size in enumerate(np.bincount(placed.labels, minlength=placed.view.clusters).tolist()):
            rows.append([placed.view.name, cluster, size, int(typical[cluster]) if size else None])
    return Table(columns=["view", "cluster", "rows", "typical_row"], rows=rows)


def _matches(found: Clustering) -> Table:
    rows = []
    for name, placed in found.views.items():
        if placed.match is None or placed.confidence is None:
            continue
        for evidence, chosen in zip(placed.match.evidence, placed.match.order, strict=True):
            rival = np.where(np.arange(len(evidence)) == chosen, -1, evidence).argmax()
            runner_up = [int(found.renaming[rival]), round(float(evidence[rival]), 4)]
            runner_up_or_none = runner_up if runner_up[1] else [None, None]
            rows.append([name, int(found.renaming[chosen]), round(float(evidence[chosen]), 4), *runner_up_or_none])
    rows.sort(key=lambda row: row[:2])
    return Table(columns=["view", "cluster", "evidence", "runner_up", "runner_up_evidence"], rows=rows)


def _labels(views: Sequence[Placed]) -> Table:
    return Table.of(
        view=[placed.view.name for placed in views for _ in range(len(placed.labels))],
        row=np.concatenate([np.arange(len(placed.labels)) for placed in views]),
        cluster=np.concatenate([placed.labels for placed in views]),
        aligned=np.concatenate([placed.aligned for placed in views]),
    )
