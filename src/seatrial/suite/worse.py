"""What got worse since the baseline, as tables and a figure in the check's result."""

from collections.abc import Sequence

from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Result, Table
from seatrial.suite.baseline import Comparison
from seatrial.suite.differences import Difference

TABLES = ("worse_groups", "worse_items")
_MOST_DRAWN = 20


def with_worse(result: Result, comparison: Comparison, gated: Sequence[str]) -> Result:
    """The groups of the `gated` metrics, or else of the first that has any; and the items, which are not shared."""
    by_group = [name for name, each in comparison.differences.items() if each.groups]
    chosen = [name for name in by_group if name in gated] or by_group[:1]
    rows, figures = [], []
    for name in chosen:
        sign = -1 if result.metrics[name].better == "lower" else 1
        ranked = sorted(comparison.differences[name].groups.values(), key=lambda each: sign * each.estimate.value)
        rows += [_row(name, each) for each in ranked if sign * each.estimate.value < 0]
        figures.append(_figure(name, ranked))
    tables = {}
    if rows:
        columns = ["group", "metric", "baseline", "now", "change", "low", "high"]
        about = "The groups that lost since the baseline, most first, each with the 95% interval of its change."
        table = Table.of(**dict(zip(columns, zip(*rows, strict=True), strict=True)))
        tables["worse_groups"] = table.model_copy(update={"about": about}).shared()
    if (items := comparison.worse_items(gated)) and items.rows:
        tables["worse_items"] = items
    return result.replace(tables=tables | result.tables, figures=figures[:2] + result.figures)


def _row(name: str, difference: Difference) -> list[object]:
    change, baseline = difference.estimate, difference.baseline or 0.0
    return [difference.group, name, baseline, baseline + change.value, change.value, change.low, change.high]


def _figure(name: str, ranked: list[Difference]) -> Figure:
    drawn = ranked[:_MOST_DRAWN]
    which = f"The {len(drawn)} of {len(ranked):,} groups that did worst. " if len(drawn) < len(ranked) else ""
    return Figure(
        kind="bar",
        title=f"{name.removeprefix('worst_group_')} since the baseline, by group",
        series=[Series.of_estimates("", [each.group for each in drawn], [each.estimate for each in drawn])],
        guides=[Guide(axis="y", value=0)],
        y_label="this run minus the baseline",
        caption=f"{which}Whiskers are each group's own 95% interval.",
    )
