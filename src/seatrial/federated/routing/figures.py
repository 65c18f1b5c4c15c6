"""The pictures of a router."""

from typing import Literal

import numpy as np

from seatrial.core.figures import Figure, Guide, Series
from seatrial.federated.routing.comparisons import LocalRouters
from seatrial.federated.routing.frontier import Curve, Frontier
from seatrial.federated.routing.log import Floats

_COST = "cost of 1,000 queries"
_MOST_LINES, _MOST_BARS = 7, 20


def quality_by_cost(frontier: Frontier, budget: float | None) -> Figure:
    single, scale = frontier.single, _scale(frontier.single.cost)
    low, high = single.cost.min(), single.cost.max()
    grid = np.geomspace(low, high, 120) if scale == "log" else np.linspace(low, high, 120)

    def line(label: str, curve: Curve, mark: str = "line", muted: bool = False) -> Series:
        return Series.of(label, grid, np.interp(grid, *curve.hull()), mark=mark, muted=muted)

    # Beyond a handful the names would cover each other, so only the models on the best mix keep theirs.
    named = np.isin(single.cost, single.hull()[0]) | (len(single.cost) <= 6)
    return Figure(
        kind="line",
        title="Quality for each budget",
        caption="Higher is better. Each line is the best mix of its own operating points on the test queries.",
        x_label=_COST,
        y_label="mean quality",
        x_scale=scale,
        guides=_budget(budget),
        series=[
            line("router", frontier.router),
            line("blind router", frontier.blind),
            line("best mix of models", single, "dashed"),
            line("oracle", frontier.oracle, muted=True),
            Series.of(
                "single models", single.cost, single.quality, names=np.where(named, frontier.models, ""), mark="points"
            ),
            Series.of("a model at random", [single.cost.mean()], [single.quality.mean()], mark="points"),
        ],
    )


def shares(frontier: Frontier) -> Figure:
    order, peaks = np.argsort(frontier.router.cost, kind="stable"), frontier.shares.max(axis=0)
    used = [model for model in np.argsort(-peaks, kind="stable")[:_MOST_LINES] if peaks[model] >= 0.02]
    return Figure(
        kind="line",
        title="Where the queries go",
        caption="The share of the test queries that the most used models get, at each level of spending.",
        x_label=_COST,
        y_label="share of queries",
        x_scale=_scale(frontier.router.cost),
        series=[Series.of(frontier.models[at], frontier.router.cost[order], frontier.shares[order, at]) for at in used],
    )


def gains(local: LocalRouters, frontier: Frontier) -> Figure:
    ranked = sorted(local.areas, key=local.areas.__getitem__)
    names = ranked if len(ranked) <= _MOST_BARS else ranked[: _MOST_BARS // 2] + ranked[-_MOST_BARS // 2 :]
    series = [
        Series.of("on all test queries", names, [frontier.router.auc.value - local.areas[name] for name in names])
    ]
    if local.own_gains.keys() & names:
        series.append(Series.of("on its own", names, [local.own_gains.get(name) for name in names]))
    return Figure(
        kind="bar",
        title="What each client gains by joining",
        caption="The shared router's area less that of a router trained on the client's log alone."
        + " Only the largest and the smallest gains are drawn." * (len(names) < len(ranked)),
        y_label="gain in area",
        series=series,
    )


def learning(records: Floats, gaps: Floats, frontier: Frontier) -> Figure:
    return Figure(
        kind="line",
        title="Would more data help?",
        caption="The oracle also knows each answer's luck, so the gap levels off above zero.",
        x_label="training records",
        y_label="area short of the oracle",
        x_scale="log",
        guides=[Guide(axis="y", value=frontier.oracle.auc.value - frontier.blind.auc.value, label="blind, all data")],
        series=[Series.of("router", records, gaps)],
    )


def expected(budgets: Floats, quality: Floats, budget: float | None) -> Figure:
    return Figure(
        kind="line",
        title="Expected quality for each budget",
        caption="The router's own forecast for its training queries. It is not a measurement, and tends to be high.",
        x_label=_COST,
        y_label="expected quality",
        x_scale=_scale(budgets),
        guides=_budget(budget),
        series=[Series.of("router", budgets, quality)],
    )


def _scale(costs: Floats) -> Literal["linear", "log"]:
    return "log" if 0 < 5 * costs.min() < costs.max() else "linear"


def _budget(budget: float | None) -> list[Guide]:
    return [] if budget is None else [Guide(axis="x", value=budget, label="budget")]
