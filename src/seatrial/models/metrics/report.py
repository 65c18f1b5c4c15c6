"""A set of metrics as a result: its sentence, its worst items and its pictures."""

from dataclasses import dataclass, field

import numpy as np

from seatrial.core.figures import Figure, Series
from seatrial.core.result import Metric, Reportable, Result, Table
from seatrial.core.sharing import MOST_UNEXPLAINED, may_be_a_cell
from seatrial.core.wording import count, number
from seatrial.models.metrics.groups import groups_figure, groups_tables
from seatrial.models.metrics.meanings import TABLES, WORST_GROUP


@dataclass(frozen=True, slots=True, repr=False)
class ScoreSummary(Reportable):
    """What `summarize_scores` returns."""

    metrics: dict[str, Metric]
    """By name, each with its interval and its items."""
    groups: dict[str, dict[str, Metric]] = field(default_factory=dict)
    """By group, such as `language=fr`, and then by name. The groups that are too small to count are here too."""
    min_group_size: int = 1
    """The fewest rows of a group that counts."""

    def report(self, *, name: str = "the scores") -> Result:
        """The metrics, their worst items and their distributions. The headline calls their source `name`."""
        metrics = self.metrics
        is_private = sum(map(may_be_a_cell, metrics.values())) > MOST_UNEXPLAINED
        stated = [_stated(key, each) for key, each in metrics.items() if not (is_private and may_be_a_cell(each))][:3]
        others = len(metrics) - len(stated)
        rest = f", with {count(others, 'more figure')}" if stated and others else ""
        sizes = {len(metric.items) + len(metric.unscored) for metric in metrics.values() if metric.items}
        over = f"Over {count(sizes.pop(), 'item')} in" if len(sizes) == 1 else "In"
        headline = f"{over} {name}, {', '.join(stated) or f'there are {others:,} figures'}{rest}."
        tables: dict[str, Table] = {}
        figures = _figures(metrics, is_private)
        if self.groups:
            rows = {group: max(len(each.members or ()) for each in own.values()) for group, own in self.groups.items()}
            tables = groups_tables(self.groups, rows, self.min_group_size)
            table = tables["groups"]
            # A column without a direction may be a salary, and a group may be one person.
            tables["groups"] = table.model_copy(
                update={"shareable": all(metrics[key].better for key in table.columns[3:])}
            )
            first = table.columns[3]
            figures = groups_figure(first, worst := metrics[WORST_GROUP + first], metrics[first]) + figures
            if worst.value is not None:
                headline += f" The worst group is {worst.subject}, where {first} is {number(worst.value, 3)}."
        if (table := _worst_items(metrics)).rows:
            tables["worst_items"] = table
        return Result(headline=headline, metrics=metrics, tables=tables, figures=figures).described(None, TABLES)


def _stated(name: str, metric: Metric) -> str:
    if metric.value is None:
        return f"{name} is undefined"
    return f"{name} is {number(metric.value, 3)}" + (f" ({len(metric.unscored):,} unscored)" if metric.unscored else "")


def _worst_items(metrics: dict[str, Metric]) -> Table:
    rows = []
    for name, metric in metrics.items():
        if metric.items and metric.better:
            ranked = sorted(metric.items.items(), key=lambda pair: pair[1], reverse=metric.better == "lower")
            rows += [[name, item, score] for item, score in ranked[:10] if score != ranked[-1][1]]
    return Table(columns=["metric", "item", "score"], rows=rows)


def _figures(metrics: dict[str, Metric], is_private: bool) -> list[Figure]:
    defined = {name: metric for name, metric in metrics.items() if metric.value is not None}
    shares = {name: metric for name, metric in defined.items() if 0 <= metric.estimate().value <= 1}
    # Shares and counts on one axis would flatten the shares.
    drawn = dict(list((shares or defined).items())[:20])
    bars = Series.of_estimates("", list(drawn), drawn.values())
    caption = "Whiskers are the intervals." if any(bars.high or ()) else ""
    figures = [Figure(kind="bar", title="The metrics", series=[bars], raw=is_private, caption=caption)]
    graded = [
        (name, list(metric.items.values()))
        for name, metric in defined.items()
        if len(set((metric.items or {}).values())) > 2 and metric.items
    ]
    for name, scores in graded[:3]:
        heights, edges = np.histogram(np.array(scores), bins=np.linspace(min(scores), max(scores), 31))
        series = [Series.of(name, edges, heights)]
        figures.append(
            Figure(
                kind="histogram",
                title=f"{name}, item by item",
                series=series,
                x_label=name,
                y_label="items",
                raw=not defined[name].better,
            )
        )
    return figures
