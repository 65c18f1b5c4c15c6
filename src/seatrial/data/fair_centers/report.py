"""Fitted centers as a result: the sentence, the tables, the pictures and the advice."""

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from seatrial.core.arguments import as_code
from seatrial.core.arrays import FloatArray
from seatrial.core.estimate import Estimate
from seatrial.core.figures import MAX_POINTS, Figure, Guide, Series
from seatrial.core.points import plane_of
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.data.fair_centers.groups import MISSING, Labels, missing_labels
from seatrial.data.fair_centers.meanings import METRICS, TABLES
from seatrial.data.fair_centers.passes import Passes
from seatrial.data.fair_centers.scans import Floats, Rows
from seatrial.data.fair_centers.space import Space
from seatrial.data.fair_centers.stream import Chunk

_BINS, _FARTHEST = 30, 20
if TYPE_CHECKING:
    from seatrial.data.fair_centers.estimator import FairCenters

_OPTIMAL, _LOOSE_GAP, _HIGH_PRICE = 1e-8, 0.2, 1.1
_COLOURS, _BARS = 6, 24


class Service:
    """How the centers serve the clients, gathered a chunk at a time."""

    def __init__(self, centers: FloatArray, space: Space, radius: float):
        self.centers, self.space = space.embed(centers, "X"), space
        self.client_counts, self.radii = np.zeros(len(centers), np.int64), np.zeros(len(centers))
        self.group_radii: dict[tuple[str, str], float] = {}
        self.edges: Floats = np.linspace(0, radius or 1, _BINS + 1)
        self.histogram = np.zeros(_BINS, np.int64)
        self.farthest: list[tuple[float, int, int]] = []
        """The distance, row and center of the worst served clients, the worst first."""
        self.worst, self._worst_key = centers[:0], -1.0
        """The values of the first of them, (1, d)."""
        self.sample, self._stride = centers[:0], 1
        """Clients taken evenly, for a figure."""
        self._untallied: list[tuple[int, Rows, Floats, Labels]] = []

    def add(self, clients: Chunk, passes: Passes) -> Rows:
        """Return each client's nearest center. Only what needs the rows is done now, and the rest in `tally`."""
        owners, keys = passes.nearest(clients.points, self.centers)
        if keys[row := keys.argmax()] > self._worst_key:
            self.worst, self._worst_key = clients.raw[[row]], keys[row]
        while clients.first_row + len(keys) > MAX_POINTS * self._stride:
            self.sample, self._stride = self.sample[::2], 2 * self._stride
        self.sample = np.concatenate([self.sample, clients.raw[-clients.first_row % self._stride :: self._stride]])
        # A copy, since the caller may write to `labels_`.
        self._untallied.append((clients.first_row, owners.astype(np.int16), keys, clients.labels))
        return owners

    def tally(self) -> None:
        """Count in the clients that were added since the last call."""
        while self._untallied:
            first, owners, keys, labels = self._untallied.pop(0)
            distances, top = self.space.distance(keys), self.edges[-1]
            self.client_counts += np.bincount(owners, minlength=len(self.centers))
            np.maximum.at(self.radii, owners, distances)
            self.histogram += np.histogram(np.minimum(distances, top), _BINS, (0, top))[0]
            # At least 20 clients are as far as the 20th of any subset, so only those need sorting.
            far = np.flatnonzero(distances >= np.sort(distances[:: 1 + len(keys) // 2_000])[-_FARTHEST:][0])
            worst = far[np.argsort(-distances[far], kind="stable")[:_FARTHEST]]
            self.farthest += [(distances[row], first + row, owners[row]) for row in worst]
            self.farthest = sorted(self.farthest, key=lambda client: -client[0])[:_FARTHEST]
            np.maximum.at(radii := np.zeros(len(labels.combinations)), labels.codes, distances)
            for combination, radius in zip(labels.combinations, radii, strict=True):
                for group in zip(labels.columns, combination, strict=True):
                    self.group_radii[group] = max(radius, self.group_radii.get(group, 0.0))


def report(fit: "FairCenters", service: Service, names: pd.Series | None) -> Result:
    service.tally()
    unit, price = service.space.unit, fit.price_of_fairness_
    gap = fit.radius_ / fit.lower_bound_ - 1 if fit.radius_ > fit.lower_bound_ * (1 + _OPTIMAL) else 0.0
    metrics = {
        "radius": Metric.of(Estimate.exact(fit.radius_), better="lower", unit=unit),
        "lower_bound": Metric.of(fit.lower_bound_, unit=unit),
        "gap": Metric.of(gap, better="lower"),
        "price_of_fairness": Metric.of(price, better="lower")
        if math.isfinite(price.value)
        else Metric.undefined("without the bounds the radius is 0", better="lower"),
        "unconstrained_radius": Metric.of(fit.unconstrained_radius_, better="lower", unit=unit),
    }
    if hasattr(fit, "points_held_"):
        metrics["points_held"] = Metric.of(fit.points_held_, better="lower")
    features = list(service.space.features) or [f"x{axis}" for axis in range(fit.n_features_in_)]
    groups = [", ".join(labels) for labels in fit.center_groups_.to_numpy()]
    return Result(
        headline=_headline(fit, int(service.client_counts.sum()), gap, unit),
        metrics=metrics,
        tables=_tables(fit, service, features, groups, names),
        figures=[_map(fit, service, features, groups), _shares(fit.groups_), _distances(fit, service, unit)],
        warnings=missing_labels(fit.groups_),
        remedy=_remedy(fit, gap),
    ).described(METRICS, TABLES)


def _headline(fit: "FairCenters", clients: int, gap: float, unit: str | None) -> str:
    centers = count(len(fit.center_indices_), "center keeps", "centers keep")
    radius = f"{number(fit.radius_)} {unit or ''}".strip()
    quality = f"at most {math.ceil(1000 * gap) / 10:g}% above the best possible" if gap else "the best possible"
    fairly = "With each group given its share, " if len(fit.groups_) > 1 else ""
    return f"{fairly}{centers} {count(clients, 'row')} within a radius of {radius}, {quality}."


def _remedy(fit: "FairCenters", gap: float) -> str | None:
    if fit.price_of_fairness_.low > _HIGH_PRICE:
        looser = f"Widen {as_code('bounds')}" if fit.bounds else f"Raise {as_code('slack')}"
        return (
            f"The bounds cost distance. {looser}, raise {as_code('n_clusters')}, or add suppliers near the rows of "
            "the table `farthest`."
        )
    if gap > _LOOSE_GAP and hasattr(fit, "points_held_"):
        return f"If the table fits in memory, avoid {as_code('fit_stream')} for a smaller radius and a tighter bound."
    return (
        f"Raise {as_code('effort')} to narrow the gap between the radius and its bound." if gap > _LOOSE_GAP else None
    )


def _tables(
    fit: "FairCenters", service: Service, features: list[str], groups: list[str], names: pd.Series | None
) -> dict[str, Table]:
    rows, label = fit.center_indices_, {} if names is None else {"label": names}
    radii = map(service.group_radii.get, zip(fit.groups_["column"], fit.groups_["group"], strict=True))
    distances, far_rows, owners = zip(*service.farthest, strict=True)
    chosen = dict(zip(features, fit.cluster_centers_.T, strict=True))
    chosen |= {str(each.name or "label"): each for each in label.values()}
    chosen |= dict(fit.center_groups_.mask(fit.center_groups_ == MISSING).items())
    return {
        "centers": Table.of(row=rows, **label, group=groups, clients=service.client_counts, radius=service.radii),
        "groups": Table.of(**fit.groups_, radius=radii).shared(),
        "farthest": Table.of(row=far_rows, distance=distances, center_row=rows[list(owners)]).shared(),
        "chosen": Table.of(**chosen),
    }


def _map(fit: "FairCenters", service: Service, features: list[str], groups: list[str]) -> Figure:
    clouds = [service.sample, fit.cluster_centers_, service.worst]
    caption, axes = "The centers, coloured by group, among a sample of the clients.", [*features, ""]
    if fit.metric == "haversine" and not service.space.longitude_first:
        clouds, axes = [cloud[:, ::-1] for cloud in clouds], features[::-1]
    elif len(features) != 2 or fit.metric == "angular":
        if fit.metric == "angular":
            clouds = [service.space.embed(cloud, "X") for cloud in clouds]
        elif fit.scale:
            spread = np.concatenate(clouds).std(axis=0)
            clouds = [cloud / np.where(spread > 0, spread, 1) for cloud in clouds]
        flatten, plane = plane_of(*clouds[:2])
        clouds = [flatten(cloud) for cloud in clouds]
        if len(features) > 2:
            caption, axes = f"{caption} Flattening hides part of each distance.", list(plane)
    sample, centers, worst = clouds
    common = [group for group, _ in Counter(groups).most_common()]
    coloured = common if len(common) <= _COLOURS else common[: _COLOURS - 1]
    names = np.array([group if group in coloured else "other groups" for group in groups])
    series = [Series.of("clients", *sample.T, muted=True)]
    series += [Series.of(name, *centers[names == name].T) for name in sorted(set(names.tolist()))]
    series.append(Series.of("", *worst.T, muted=True, names=["farthest client"]))
    return Figure(
        kind="scatter",
        title="The centers",
        series=series,
        x_label=axes[0],
        y_label=axes[1],
        equal_axes=service.space.spread is None or len(features) != 2,
        caption=caption,
        raw=True,
    )


def _shares(groups: pd.DataFrame) -> Figure:
    totals = groups.groupby("column")[["centers", "suppliers"]].transform("sum")
    groups = groups.assign(share=totals["centers"] * groups["suppliers"] / totals["suppliers"])
    drawn = groups.nlargest(_BARS, "suppliers").sort_index()
    names = drawn["column"] + "=" + drawn["group"] if groups["column"].nunique() > 1 else drawn["group"]
    return Figure(
        kind="bar",
        title="Each group's centers" if len(drawn) == len(groups) else f"The centers of the {_BARS} largest groups",
        series=[
            Series.of("chosen", names, drawn["centers"], low=drawn["least"], high=drawn["most"]),
            Series.of("in exact proportion", names, drawn["share"], muted=True),
        ],
        y_label="centers",
        caption="Whiskers are the bounds.",
    )


def _distances(fit: "FairCenters", service: Service, unit: str | None) -> Figure:
    return Figure(
        kind="histogram",
        title="How far the clients are from their centers",
        series=[Series.of("clients", service.edges, service.histogram)],
        x_label=f"distance ({unit})" if unit else "distance",
        y_label="clients",
        guides=[Guide(axis="x", value=fit.lower_bound_, label="lower bound")],
        caption="The bars end at the radius. No fair choice brings every client to the left of the line.",
    )
