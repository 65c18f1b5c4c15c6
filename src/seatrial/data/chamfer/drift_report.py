"""A drift test as a result: what moved, by how much, and whether there were rows enough to tell."""

import numpy as np

from seatrial.core.arguments import as_code
from seatrial.core.checks import require_range
from seatrial.core.errors import clipped, listing
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.figures import Figure, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.data.chamfer.drift import Drift
from seatrial.data.chamfer.meanings import METRICS, SIGNS, TABLES

_LEVEL, _LEAST_P = 0.05, 0.001
_COLLAPSED = 0.5
_BARS = 12


def report(drift: Drift, top: int, names: tuple[str, str]) -> Result:
    require_range(1, top=top)
    a, b = (f"A ({names[0]})", f"B ({names[1]})") if names[0] == names[1] else names
    columns, shifts = drift.columns, [each.shift for each in drift.columns]
    value, low, high = (max(getattr(each, end) for each in shifts) for end in ("value", "low", "high"))
    tables = {
        "columns": Table.of(
            column=[each.name for each in columns],
            shift=[each.value for each in shifts],
            p_value=[each.p_value for each in columns],
            missing=[each.missing[0] for each in columns],
            missing_in_reference=[each.missing[1] for each in columns],
        ),
        "signs": Table.of(sign=[SIGNS[name] for name in drift.signs], p_value=list(drift.signs.values())),
        "farthest": Table.of(row=drift.rows[:top], distance=drift.distances[:top]),
    }
    return Result(
        headline=_headline(drift, a, b),
        metrics={
            "p_value": _p_value(drift),
            "effect_size": Metric.of(drift.effect_size, better="lower", reason="the reference's rows are all the same"),
            "column_shift": Metric.of(Estimate(value, low, high, n=drift.sizes[0], range=SHARE), better="lower"),
        },
        tables={name: table.shared() for name, table in tables.items()},
        figures=[_column_bars(drift), *_distances(drift, a, b)],
        remedy=_remedy(drift),
    ).described(METRICS, TABLES)


def _p_value(drift: Drift) -> Metric:
    """It has no direction: between batches from one source it is uniform, so `regress` on it would mean nothing."""
    if drift.large_enough or drift.p_value <= _LEAST_P:
        return Metric.of(drift.p_value, range=(_LEAST_P, 1))
    return Metric.undefined(
        f"{count(drift.sizes[0], 'row')} against {drift.sizes[1]:,} are too few to tell, as an effect size of "
        f"{number(drift.detectable, 2)} could be missed and the tolerance is {number(drift.tolerance)}"
    )


def _headline(drift: Drift, a: str, b: str) -> str:
    effect, (n, m) = drift.effect_size, drift.sizes
    figures = f"p = {number(drift.p_value)}"
    if drift.p_value >= _LEVEL:
        both = f"{count(n, 'row')} of {a} and {m:,} of {b}"
        if not drift.large_enough:
            return f"The {both} are too few to tell whether they have drifted apart."
        bound = f"; the effect size is at most {number(effect.high, 2)}" if np.isfinite(effect.high) else ""
        return f"No drift was found between {both} ({figures}{bound})."
    figures += f", effect size {number(effect.value, 2)}" if np.isfinite(effect.value) else ""
    return f"The rows of {a} have drifted from {b} ({figures}): {_cause(drift)}."


def _cause(drift: Drift) -> str:
    if drift.spacing < _COLLAPSED and drift.signs["crowding"] < _LEVEL:
        return f"they have collapsed onto few points, at {drift.spacing:.0%} of the reference's spacing"
    moved = [each.name for each in drift.columns if each.p_value < _LEVEL]
    # The numbers of an embedding's dimensions tell less than the kind of drift does.
    if moved and (len(drift.columns) <= _BARS or not moved[0].isdecimal()):
        return f"{listing(moved, 4)} moved"
    return SIGNS[min(drift.signs, key=drift.signs.__getitem__)]


def _remedy(drift: Drift) -> str | None:
    if drift.p_value < _LEVEL:
        return (
            "Look at the first rows of the tables `columns` and `farthest`: a changed unit, a new category or new gaps "
            "point to the pipeline. If the drift is real, measure the model on the new rows. Large samples reveal "
            "harmless drift too, so gate those on `effect_size` and `column_shift`."
        )
    if not drift.large_enough:
        return (
            f"Test more rows: {drift.rows_needed:,} in each sample are enough, or a little over half as many against a "
            f"much larger reference. If only gross drift matters, raise {as_code('tolerance')}."
        )
    return None


def _column_bars(drift: Drift) -> Figure:
    drawn = drift.columns[:_BARS]
    names = [f"column {each.name}" if each.name.isdecimal() else clipped(each.name, 30) for each in drawn]
    return Figure(
        kind="bar",
        title="How far each column moved" if len(drawn) == len(drift.columns) else "The columns that moved most",
        series=[Series.of_estimates("shift", names, [each.shift for each in drawn], scale=100)],
        y_label="largest difference in the share of rows (points)",
        caption="The clearest drift comes first. Whiskers are 95% intervals.",
    )


def _distances(drift: Drift, a: str, b: str) -> list[Figure]:
    if not (reach := max(drift.distances.max(), drift.reference_distances.max())):
        return []
    edges = np.linspace(min(drift.distances.min(), drift.reference_distances.min(), 0.99 * reach), reach, 41)
    return [
        Figure(
            kind="histogram",
            title=f"How far rows lie from {b}",
            series=[
                Series.of(name, edges, 100 * np.histogram(values, edges)[0] / len(values), muted=name == b)
                for name, values in ((b, drift.reference_distances), (a, drift.distances))
            ],
            x_label="distance to the nearest other reference row",
            y_label="share of rows (%)",
            caption="Without drift the two have one shape. A tail to the right is rows of a new kind.",
        )
    ]
