"""`seatrial metrics`: a user's own figures, or another tool's, as a result that the gate can judge."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from seatrial.commands.contract import Command
from seatrial.commands.options import Positional, TableOptions
from seatrial.commands.score_ranges import Ranges, parse_range
from seatrial.core.figures import Figure, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.core.sharing import MOST_UNEXPLAINED, may_be_a_cell
from seatrial.core.wording import count, number


class MetricsOptions(TableOptions):
    """Reads figures or per-item scores from JSON, any table, or a log of lm-eval or Inspect."""

    file: Annotated[Path, Positional]
    """The figures or scores."""
    item: str | None = None
    """The column that names the items, for paired baselines (default: an id, else the prompt, else the row)."""
    column: list[str] = Field(default=[])
    """Take only this column of scores. Repeatable."""
    range: Ranges = Field(default=[])
    """The possible scores: LOW:HIGH for all metrics, or NAME=LOW:HIGH for one. An end may be inf. Repeatable."""
    cluster: str | None = None
    """The column, or the key of a log's metadata, whose rows are repeats of one item and count as one draw."""
    same_order: bool = False
    """The items have no names, but stand in the same order in every run: pair them with a baseline by position."""
    figures: bool = False
    """The table's only row holds finished figures, and not the scores of one item."""
    subset: bool = False
    """lm-eval or Inspect was told to score only some items (--limit or --samples), and they stand for the whole."""


def _read(options: MetricsOptions) -> dict[str, Metric]:
    from seatrial.io.scores import ScoreLayout, read_scores

    layout = ScoreLayout(
        item=options.item,
        columns=options.column,
        cluster=options.cluster,
        ranges=dict(map(parse_range, options.range)),
        same_order=options.same_order,
        figures=options.figures,
        subset=options.subset,
    )
    return read_scores(options.file, options.table_format(), layout)


def run(options: MetricsOptions) -> Result:
    metrics = _read(options)
    is_private = sum(map(may_be_a_cell, metrics.values())) > MOST_UNEXPLAINED
    stated = [_stated(name, each) for name, each in metrics.items() if not (is_private and may_be_a_cell(each))][:3]
    others = len(metrics) - len(stated)
    rest = f", with {count(others, 'more figure')}" if stated and others else ""
    sizes = {len(metric.items) + len(metric.unscored) for metric in metrics.values() if metric.items}
    over = f"Over {count(sizes.pop(), 'item')} in" if len(sizes) == 1 else "In"
    return Result(
        headline=f"{over} {options.file.name}, {', '.join(stated) or f'there are {others:,} figures'}{rest}.",
        metrics=metrics,
        tables={"worst_items": table} if (table := _worst_items(metrics)).rows else {},
        figures=_figures(metrics, is_private),
    )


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
    import numpy as np

    defined = {name: metric for name, metric in metrics.items() if metric.value is not None}
    shares = {name: metric for name, metric in defined.items() if 0 <= metric.estimate().value <= 1}
    # Shares and counts on one axis would flatten the shares.
    drawn = dict(list((shares or defined).items())[:20])
    parts = {part: [getattr(metric, part) for metric in drawn.values()] for part in ("value", "low", "high")}
    bars = Series(x=list(drawn), y=parts["value"], low=parts["low"], high=parts["high"])
    figures = [
        Figure(
            kind="bar",
            title="The file's figures",
            series=[bars],
            raw=is_private,
            caption="Whiskers are the intervals." if any(parts["high"]) else "",
        )
    ]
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


def demo(folder: Path, seed: int) -> MetricsOptions:
    import numpy as np
    from sklearn.datasets import load_wine
    from sklearn.model_selection import KFold, cross_val_predict
    from sklearn.naive_bayes import GaussianNB

    from seatrial.io.results import write_table

    features, kinds = load_wine(return_X_y=True)
    folds = KFold(5, shuffle=True, random_state=seed)
    chances = cross_val_predict(GaussianNB(), features, kinds, cv=folds, method="predict_proba")
    brier = ((chances - np.eye(3)[kinds]) ** 2).sum(axis=1)
    scores = Table.of(id=range(len(kinds)), accuracy=(chances.argmax(axis=1) == kinds) * 1, brier=brier)
    write_table(scores, folder / "wine-scores.csv")
    return MetricsOptions(file=folder / "wine-scores.csv")


COMMAND = Command(
    options=MetricsOptions,
    run=run,
    metrics={},
    own_metrics=_read,
    tables={"worst_items": "The ten worst items of each metric that has items and a direction."},
    imports=("seatrial.io.scores",),
    budget="score more items",
    demo=demo,
)
