"""Figures by group, and the figure of the worst group."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from seatrial.core.arguments import argument
from seatrial.core.checks import require_within
from seatrial.core.errors import listing, warn
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import TAIL, Z_95
from seatrial.core.result import Better, Metric, Table
from seatrial.core.wording import count
from seatrial.models.metrics.predictions import Indices

MAX_GROUPS = 1_000
GAP = "(empty)"
_MOST_DRAWN = 20
_FEWEST_SHARED = 10
Grouping = tuple[Indices, list[str]]
"""Each row's group in one column, and the groups' names."""
ByGroup = Mapping[str, Mapping[str, Metric]]
"""By group, then by metric."""


def groupings(columns: Mapping[str, Any]) -> list[Grouping]:
    """The groups of each column, named `COLUMN=VALUE`. Its gaps are a group."""
    found: list[Grouping] = []
    for column, cells in columns.items():
        codes, values = pd.factorize(pd.Series(cells), use_na_sentinel=False)
        remedy = "Group by a column with fewer values, or cut this one into bands."
        total = len(values) + sum(len(names) for _, names in found)
        require_within(total, MAX_GROUPS, where=f'{argument("groups")} "{column}"', unit="groups", remedy=remedy)
        names, merged = np.unique([f"{column}={_spelt(value)}" for value in values], return_inverse=True)
        found.append((merged[codes], names.tolist()))
    return found


def _spelt(value: Any) -> str:
    text = "" if pd.isna(value) else str(value).strip()
    # pandas writes the group 3 as 3.0 once its column has held a gap.
    return (text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text) or GAP


def members(found: list[Grouping]) -> Iterator[tuple[str, Indices]]:
    """Each group that has rows, with those rows in their order."""
    for codes, names in found:
        parts = np.split(np.argsort(codes, kind="stable"), np.bincount(codes, minlength=len(names)).cumsum()[:-1])
        yield from ((name, rows) for name, rows in zip(names, parts, strict=True) if len(rows))


def note_left_out(sizes: Mapping[str, int], least: int) -> None:
    if small := {name: size for name, size in sizes.items() if size < least}:
        named = [name for name, size in small.items() if size >= _FEWEST_SHARED]
        where = [f"The table `groups` has {listing(named, 4)}."] if named else []
        if len(named) < len(small):
            where.append(f"Those of fewer than {_FEWEST_SHARED} rows are in `tiny_groups`.")
        warn(
            f"The worst_group figures leave out {count(len(small), 'group')} of fewer than {least:,} rows, as "
            f"{argument('min_group_size')} says. {' '.join(where)}"
        )


def worst_group(figures: Mapping[str, Metric], better: Better | None, about: str) -> Metric:
    """The worst of the `figures`, which are by group.

    Its bad end is the worst of the groups' own. That needs no correction, since it is wrong only if the truly worst
    group's is. Its good end is wrong if any group's is, so there each group gets its part of the 2.5% (Bonferroni).
    """
    kept = {"groups": dict(figures), "better": better, "about": f"In the worst group: {about[:1].lower()}{about[1:]}"}
    undefined = next((name for name, each in figures.items() if each.value is None), None)
    if not figures or better is None or undefined:
        if undefined:
            reason = f"in the group {undefined}, {figures[undefined].reason}"
        else:
            unknown = f"it is not known which way is better. Say so with {argument('better')}"
            reason = unknown if figures else f"no group is as large as {argument('min_group_size')} asks"
        return Metric(value=None, reason=reason).model_copy(update=kept)
    sign = 1 if better == "higher" else -1
    estimates = {name: each.estimate() for name, each in figures.items()}
    worst = min(estimates, key=lambda name: sign * estimates[name].value)
    wide = [among(each, len(figures)) for each in estimates.values()]
    if better == "higher":
        low, high = min(each.low for each in estimates.values()), min(each.high for each in wide)
    else:
        low, high = max(each.low for each in wide), max(each.high for each in estimates.values())
    estimate = replace(estimates[worst], low=low, high=high)
    return Metric.of(estimate, unit=figures[worst].unit).model_copy(update=kept | {"subject": worst})


def among(estimate: Estimate, groups: int) -> Estimate:
    """The interval, widened so that it holds together with those of the other `groups`."""
    least, most = estimate.range or (-math.inf, math.inf)
    if groups == 1:
        return estimate
    if most - least == math.inf:
        freedom = max((estimate.n or 1) - 1, 1)
        factor = float(stdtrit(freedom, TAIL / groups) / stdtrit(freedom, TAIL))
        low, high = (estimate.value + factor * (end - estimate.value) for end in (estimate.low, estimate.high))
        return replace(estimate, low=max(low, least), high=min(high, most))
    share, factor = (estimate.value - least) / (most - least), (float(ndtri(TAIL / groups)) / Z_95) ** 2

    def widened(end: float, side: int) -> float:
        """Wilson's end, for the sample size at which his 95% interval ends where this one does."""
        if not 0 < (end := (end - least) / (most - least)) < 1:
            return most if side > 0 else least
        spread = factor * (end - share) ** 2 / (end * (1 - end))
        reach = math.sqrt(max(spread * share * (1 - share), 0) + spread**2 / 4)
        return least + (most - least) * (share + spread / 2 + side * reach) / (1 + spread)

    return replace(estimate, low=widened(estimate.low, -1), high=widened(estimate.high, 1))


def groups_tables(by_group: ByGroup, sizes: Mapping[str, int], least: int) -> dict[str, Table]:
    """The counted groups first, each part from its worst in the first metric.

    The figures of a group of one row are its label and its score, and its name is a cell, so that is not shared.
    """
    names = list(dict.fromkeys(name for figures in by_group.values() for name in figures))
    order = sorted(by_group, key=lambda group: (sizes[group] < least, _merit(by_group[group].get(names[0]))))
    columns = ["group", "rows", "counted", *names]
    shared: list[list[Any]] = []
    tiny: list[list[Any]] = []
    for group in order:
        size, figures = sizes[group], (getattr(by_group[group].get(name), "value", None) for name in names)
        (tiny if size < min(least, _FEWEST_SHARED) else shared).append([group, size, size >= least, *figures])
    tables = {"groups": Table(columns=columns, rows=shared).shared()}
    return tables | ({"tiny_groups": Table(columns=columns, rows=tiny)} if tiny else {})


def groups_figure(name: str, worst: Metric, overall: Metric) -> list[Figure]:
    """The worst of the groups that count, beside the figure for all rows."""
    defined = {group: each for group, each in (worst.groups or {}).items() if each.value is not None}
    drawn = sorted(defined, key=lambda group: _merit(defined[group]))[:_MOST_DRAWN]
    if not drawn or overall.value is None:
        return []
    which = f"The worst {len(drawn)} of {len(defined):,} groups. " if len(drawn) < len(defined) else ""
    return [
        Figure(
            kind="bar",
            title=f"{name} by group",
            series=[Series.of_estimates("", drawn, map(defined.get, drawn))],
            guides=[Guide(axis="y", value=overall.value, label="all rows")],
            y_label=name,
            caption=f"{which}Whiskers are each group's own 95% interval.",
            raw=not worst.better,
        )
    ]


def _merit(metric: Metric | None) -> float:
    if metric is None or metric.value is None:
        return -math.inf
    return -metric.value if metric.better == "lower" else metric.value
