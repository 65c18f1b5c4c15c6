"""A Chamfer distance as a result: the sentence, the farthest rows, and pictures of where the distance lies."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from seatrial.commands.point_sets import plane_of
from seatrial.core.arrays import FloatArray
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Series, thinned
from seatrial.core.result import Artifact, Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.data.chamfer import Chamfer, Direction
from seatrial.io.points import Gaps

if TYPE_CHECKING:
    from seatrial.commands.chamfer import ChamferOptions

_MARKED = 10


@dataclass(frozen=True, slots=True)
class _Way:
    found: Direction
    key: str
    source: str
    target: str
    clouds: tuple[FloatArray, FloatArray] | None
    source_gaps: Gaps
    target_gaps: Gaps


def present(
    options: "ChamferOptions", found: Chamfer, clouds: tuple[FloatArray, FloatArray] | None, gaps: list[Gaps]
) -> Result:
    a, b = options.a.name, options.b.name
    if a == b:
        a, b = f"A ({a})", f"B ({b})"
    ways = [_Way(found.forward, "a_to_b", a, b, clouds, gaps[0], gaps[1])]
    if found.backward:
        ways.append(_Way(found.backward, "b_to_a", b, a, clouds and (clouds[1], clouds[0]), gaps[1], gaps[0]))
    term = f"{'squared ' * options.squared}{'angle' if options.metric == 'angular' else options.metric + ' distance'}"
    unit = None if options.metric != "angular" else "rad²" if options.squared else "rad"

    figures = {"distance": found.distance, "mean": found.mean, "largest": _largest(ways)}
    if found.backward:
        figures |= {way.key: _mean(way.found) for way in ways}
    whole = all(len(way.found.rows) == way.found.count for way in ways)
    return Result(
        headline=_headline(found, a, b, term, options.eps),
        metrics={name: Metric.of(figure, better="lower", unit=unit) for name, figure in figures.items()},
        tables={"farthest": _farthest(ways, options.top, found.distance.value).shared()},
        figures=[figure for way in ways for figure in _figures(way, term, options.metric == "angular")],
        artifacts={"neighbours": Artifact("neighbours.npz", lambda path: _save(ways, path))} if whole else {},
    )


def _headline(found: Chamfer, a: str, b: str, term: str, eps: float) -> str:
    sure = "exactly" if found.distance.interval == "exact" else f"to within {number(100 * eps)}%"
    total, mean = number(found.distance.value), number(found.mean.value)
    if found.backward:
        return (
            f"Between {a} and {b}, the {term} to the nearest row of the other set sums to {total} over both "
            f"directions, whose means add up to {mean} ({sure})."
        )
    rows = count(found.forward.count, "row")
    return f"Over the {rows} of {a}, the {term} to the nearest row of {b} sums to {total}, a mean of {mean} ({sure})."


def _mean(way: Direction) -> Estimate:
    total = way.distance
    return Estimate(total.value / way.count, total.low / way.count, total.high / way.count, total.interval, total.n)


def _largest(ways: list[_Way]) -> Estimate:
    seen, ceiling = max(float(way.found.distances.max()) for way in ways), max(way.found.ceiling for way in ways)
    return Estimate.exact(seen) if seen >= ceiling else Estimate(seen, seen, ceiling, "certified")


def _farthest(ways: list[_Way], top: int, total: float) -> Table:
    rows: list[dict[str, Any]] = [
        ({"set": way.key[0].upper()} if len(ways) > 1 else {})
        | {
            "row": way.source_gaps.file_rows(way.found.rows[place]),
            "distance": way.found.distances[place],
            "nearest_row": way.target_gaps.file_rows(way.found.neighbours[place]),
            "share": way.found.distances[place] / total if total else 0.0,
            # Otherwise a row that was not solved could be farther.
            "rank_certain": way.found.distances[place] >= max(each.found.ceiling for each in ways),
        }
        for way in ways
        for place in way.found.farthest(top)
    ]
    rows = sorted(rows, key=lambda row: -row["distance"])[:top]
    return Table.of(**{column: [row[column] for row in rows] for column in rows[0]})


def _save(ways: list[_Way], path: Path) -> None:
    arrays: dict[str, Any] = {"format": "seatrial.neighbours/1"}
    for way in ways:
        arrays[f"{way.key}_row"] = way.source_gaps.spread(way.target_gaps.file_rows(way.found.neighbours), -1)
        arrays[f"{way.key}_distance"] = way.source_gaps.spread(way.found.distances, np.nan)
    np.savez(path, **arrays)


def _figures(way: _Way, term: str, angular: bool) -> list[Figure]:
    figures = [_map(way, *way.clouds, angular)] if way.clouds else []
    return figures + ([_profile(way, term)] if way.found.distance.value else [])


def _map(way: _Way, points: FloatArray, reference: FloatArray, angular: bool) -> Figure:
    found = way.found
    marked = found.farthest(_MARKED)
    marked = found.rows[marked[found.distances[marked] > 0]]
    clouds = [thinned(reference, 1500), thinned(points, 1000), points[marked]]
    if angular:
        clouds = [cloud / np.abs(cloud).max(axis=1, keepdims=True) for cloud in clouds]
        clouds = [cloud / np.linalg.norm(cloud, axis=1, keepdims=True) for cloud in clouds]
    flatten, (x_label, y_label) = plane_of(*clouds)
    others, ours, far = (flatten(cloud).T for cloud in clouds)
    series = [Series.of(way.target, *others, muted=True), Series.of(way.source, *ours)]
    if len(marked):
        series.append(
            Series.of(
                "farthest rows", *far, names=[f"row {way.source_gaps.file_rows(marked[0])}"] + [""] * len(marked[1:])
            )
        )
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
    found = way.found
    edges = np.linspace(0, float(found.distances.max()), 41)
    bins = np.minimum((found.distances / edges[-1] * 40).astype(np.intp), 39)
    carried = np.bincount(bins, weights=found.carried, minlength=40)
    estimated = "" if found.distance.interval == "exact" else " Estimated from the rows that were solved."
    return Figure(
        kind="histogram",
        title=f"Which rows of {way.source} carry the distance",
        series=[Series.of(way.source, edges, 100 * carried / (carried.sum() or 1))],
        caption="Each bar is the share of the sum that comes from rows at that distance. Bars far to the right of the "
        f"mean are a few stray rows; one heap is a gap that all rows share.{estimated}",
        x_label=f"{term} to the nearest row of {way.target}",
        y_label="share of the sum (%)",
        guides=[Guide(axis="x", value=found.distance.value / found.count, label="mean")],
    )
