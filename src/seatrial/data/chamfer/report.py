"""A Chamfer distance as a result: the sentence, the farthest rows, and pictures of where the distance lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seatrial.core.arrays import FloatArray, as_numpy
from seatrial.core.checks import require_range
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Series, thinned
from seatrial.core.points import Gaps, plane_of
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.data.chamfer.meanings import METRICS, TABLES
from seatrial.data.chamfer.result import Chamfer, Direction

_MARKED = 10


@dataclass(frozen=True, slots=True)
class _Way:
    direction: Direction
    key: str
    source: str
    target: str
    clouds: tuple[FloatArray, FloatArray] | None
    source_gaps: Gaps
    target_gaps: Gaps


def report(chamfer: Chamfer, top: int, names: tuple[str, str], gaps: Sequence[Gaps]) -> Result:
    require_range(1, top=top)
    (a, b), clouds = names, chamfer.clouds
    if a == b:
        a, b = f"A ({a})", f"B ({b})"
    ways = [_Way(chamfer.forward, "a_to_b", a, b, clouds, gaps[0], gaps[1])]
    if chamfer.backward:
        ways.append(_Way(chamfer.backward, "b_to_a", b, a, clouds and (clouds[1], clouds[0]), gaps[1], gaps[0]))
    term = f"{'squared ' * chamfer.squared}{'angle' if chamfer.metric == 'angular' else chamfer.metric + ' distance'}"
    unit = None if chamfer.metric != "angular" else "rad²" if chamfer.squared else "rad"

    figures = {"distance": chamfer.distance, "mean": chamfer.mean, "expected_mean": chamfer.expected_mean}
    figures["largest"] = _largest(ways)
    if chamfer.backward:
        figures |= {way.key: way.direction.mean for way in ways}
    return Result(
        headline=_headline(chamfer, a, b, term),
        metrics={name: Metric.of(figure, better="lower", unit=unit) for name, figure in figures.items()},
        tables={"farthest": _farthest(ways, top, chamfer.distance.value).shared()},
        figures=[figure for way in ways for figure in _figures(way, term, chamfer.metric == "angular")],
    ).described(METRICS, TABLES)


def _headline(chamfer: Chamfer, a: str, b: str, term: str) -> str:
    sure = (
        "exactly, for these rows" if chamfer.distance.interval == "exact" else f"to within {number(100 * chamfer.eps)}%"
    )
    total, mean = number(chamfer.distance.value), number(chamfer.mean.value)
    if chamfer.backward:
        return (
            f"Between {a} and {b}, the {term} to the nearest row of the other set sums to {total} over both "
            f"directions, whose means add up to {mean} ({sure})."
        )
    rows = count(chamfer.forward.count, "row")
    return f"Over the {rows} of {a}, the {term} to the nearest row of {b} sums to {total}, a mean of {mean} ({sure})."


def _largest(ways: list[_Way]) -> Estimate:
    seen = max(float(way.direction.distances.max()) for way in ways)
    ceiling = max(way.direction.ceiling for way in ways)
    return Estimate.exact(seen) if seen >= ceiling else Estimate(seen, seen, ceiling, "certified")


def _farthest(ways: list[_Way], top: int, total: float) -> Table:
    rows: list[dict[str, Any]] = [
        ({"set": way.key[0].upper()} if len(ways) > 1 else {})
        | {
            "row": way.source_gaps.file_rows(way.direction.rows[index]),
            "distance": way.direction.distances[index],
            "nearest_row": way.target_gaps.file_rows(way.direction.neighbours[index]),
            "share": way.direction.distances[index] / total if total else 0.0,
            # Otherwise a row that was not solved could be farther.
            "rank_certain": way.direction.distances[index] >= max(each.direction.ceiling for each in ways),
        }
        for way in ways
        for index in way.direction.farthest(top)
    ]
    rows = sorted(rows, key=lambda row: -row["distance"])[:top]
    return Table.of(**{column: [row[column] for row in rows] for column in rows[0]})


def _figures(way: _Way, term: str, angular: bool) -> list[Figure]:
    figures = [_map(way, *way.clouds, angular)] if way.clouds else []
    return figures + ([_profile(way, term)] if way.direction.distance.value else [])


def _map(way: _Way, points: FloatArray, reference: FloatArray, angular: bool) -> Figure:
    direction = way.direction
    marked = direction.farthest(_MARKED)
    marked = direction.rows[marked[direction.distances[marked] > 0]]
    # Rows are picked before they are read, since a set may be on a device.
    shown = thinned(np.arange(len(reference)), 1500), thinned(np.arange(len(points)), 1000), marked
    clouds = [as_numpy(cloud[rows]) for cloud, rows in zip((reference, points, points), shown, strict=True)]
    if angular:
        clouds = [cloud / np.abs(cloud).max(axis=1, keepdims=True) for cloud in clouds]
        clouds = [cloud / np.linalg.norm(cloud, axis=1, keepdims=True) for cloud in clouds]
    flatten, (x_label, y_label) = plane_of(*clouds)
    others, ours, far = (flatten(cloud).T for cloud in clouds)
    series = [Series.of(way.target, *others, muted=True), Series.of(way.source, *ours)]
    if len(marked):
        names = [f"row {way.source_gaps.file_rows(marked[0])}"] + [""] * len(marked[1:])
        series.append(Series.of("farthest rows", *far, names=names))
    flat = " Rows that look close here may lie apart along other axes." if points.shape[1] > 2 else ""
    return Figure(
        kind="scatter",
        title=f"The rows of {way.source} that lie farthest from {way.target}",
        series=series,
        caption=f"A sample of each set, and the farthest rows found.{flat}",
        x_label=x_label,
        y_label=y_label,
        equal_axes=True,
        raw=True,
    )


def _profile(way: _Way, term: str) -> Figure:
    direction = way.direction
    edges = np.linspace(0, float(direction.distances.max()), 41)
    bins = np.minimum((direction.distances / edges[-1] * 40).astype(np.intp), 39)
    carried = np.bincount(bins, weights=direction.carried, minlength=40)
    estimated = "" if direction.distance.interval == "exact" else " Estimated from the rows that were solved."
    return Figure(
        kind="histogram",
        title=f"Which rows of {way.source} carry the distance",
        series=[Series.of(way.source, edges, 100 * carried / (carried.sum() or 1))],
        caption="Each bar is the share of the sum that comes from rows at that distance. Bars far to the right of the "
        f"mean are a few stray rows; one heap is a gap that all rows share.{estimated}",
        x_label=f"{term} to the nearest row of {way.target}",
        y_label="share of the sum (%)",
        guides=[Guide(axis="x", value=direction.mean.value, label="mean")],
    )
