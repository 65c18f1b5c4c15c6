"""The report's pictures."""

from collections import Counter

import numpy as np
import pandas as pd

from seatrial.commands.fair_centers.service import Service
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.points import plane_of
from seatrial.data.fair_centers import FairCenters

_COLOURS, _BARS = 6, 24


def map_of_centers(fit: FairCenters, service: Service, features: list[str], groups: list[str]) -> Figure:
    clouds = [service.sample, fit.cluster_centers_, service.farthest[0][3][None]]
    caption, scaled = "The centers, coloured by group, among a sample of the clients.", fit.scale
    if fit.metric == "haversine":
        clouds, labels, scaled = [cloud[:, ::-1] for cloud in clouds], (features[1], features[0]), False
    elif len(features) == 2 == service.sample.shape[1]:
        labels = features[0], features[1]
    else:
        if scaled:
            spread = np.concatenate(clouds).std(axis=0)
            clouds = [cloud / np.where(spread > 0, spread, 1) for cloud in clouds]
        flatten, labels = plane_of(*clouds[:2])
        clouds, scaled = [flatten(cloud) for cloud in clouds], False
        if service.sample.shape[1] > 2:
            caption += " Flattening hides part of each distance."
        else:
            labels = features[0], labels[1]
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
        x_label=labels[0],
        y_label=labels[1],
        equal_axes=not scaled,
        caption=caption,
        raw=True,
    )


def shares(groups: pd.DataFrame, k: int) -> Figure:
    several = groups["column"].nunique() > 1
    groups = groups.assign(share=k * groups["suppliers"] / groups.groupby("column")["suppliers"].transform("sum"))
    drawn = groups.nlargest(_BARS, "suppliers").sort_index()
    names = drawn["column"] + "=" + drawn["group"] if several else drawn["group"]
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


def distances(fit: FairCenters, service: Service, unit: str | None) -> Figure:
    return Figure(
        kind="histogram",
        title="How far the clients are from their centers",
        series=[Series.of("clients", service.edges, service.heights)],
        x_label=f"distance ({unit})" if unit else "distance",
        y_label="clients",
        guides=[Guide(axis="x", value=fit.lower_bound_, label="lower bound")],
        caption="The bars end at the radius. No fair choice brings every client to the left of the line.",
    )
