"""A router and what was measured of it, as a result."""

from itertools import compress
from typing import Any, Literal

import numpy as np

from seatrial.core.arguments import as_code
from seatrial.core.errors import listing
from seatrial.core.estimate import SHARE
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.federated.routing.frontier import FEWEST_QUERIES, Curve, Frontier
from seatrial.federated.routing.log import RECORDS, Floats
from seatrial.federated.routing.meanings import METRICS, TABLES
from seatrial.federated.routing.policy import BUDGET_QUERIES
from seatrial.federated.routing.rounds import Trained
from seatrial.federated.routing.training import LocalRouters, Training

_UNTESTED = f"there is no test set of {FEWEST_QUERIES} or more queries that every model answered"
_FEW_RECORDS, _MOST_LINES, _MOST_BARS = 30, 7, 20


def report(
    trained: Trained, frontier: Frontier | None = None, budget: float | None = None, training: Training | None = None
) -> Result:
    metrics = _areas(frontier, training) if frontier else {"frontier_auc": Metric.undefined(_UNTESTED, better="higher")}
    metrics["overlap"] = Metric.undefined("this router is older than that count; train it again", better="higher")
    if trained.overlap is not None:
        metrics["overlap"] = Metric.of(trained.overlap.min(), better="higher", range=SHARE)
    tables = {"models": _models(trained, frontier), "frontier": _operating_points(trained, frontier)}
    if frontier:
        figures = [_quality_by_cost(frontier, budget), _shares(frontier)]
    else:
        figures = [_expected(trained.points[:, 1] * BUDGET_QUERIES, trained.points[:, 2], budget)]
    if training:
        metrics |= {"parties": Metric.of(len(trained.clients), better="higher"), **training.traffic.metrics()}
        tables["clients"] = _clients(trained, training)
        if frontier and training.local:
            figures.append(_gains(training.local, frontier))
        if frontier and len(training.learning_curve) > 1:
            records, areas = np.array(training.learning_curve).T
            gaps = frontier.oracle.auc.value - areas
            tables["learning"] = Table.of(records=records.astype(int), frontier_auc=areas, suboptimality=gaps)
            figures.append(_learning(records, gaps, frontier))
    return Result(
        headline=_headline(trained, frontier, training),
        metrics=metrics,
        tables={name: table.shared() for name, table in tables.items()},
        figures=figures,
        warnings=_cautions(trained, frontier, training),
        remedy=_remedy(trained, frontier),
    ).described(METRICS, TABLES)


def _areas(frontier: Frontier, training: Training | None) -> dict[str, Metric]:
    local = training.local if training else None
    metrics = {
        "frontier_auc": Metric.of(frontier.router.auc, better="higher"),
        "gain_over_blind": Metric.of(frontier.gain_over_blind, better="higher"),
    }
    if local:
        metrics["federation_gain"] = Metric.of(local.federation_gain, better="higher")
    if training and training.budget_problem:
        metrics |= dict.fromkeys(("budget_quality", "budget_cost"), Metric.undefined(training.budget_problem))
    elif frontier.budget is not None:
        metrics["budget_quality"] = Metric.of(frontier.budget_quality, better="higher")
        metrics["budget_cost"] = Metric.of(frontier.budget_cost, better="lower", unit="per 1,000 queries")
    others = {"blind_auc": frontier.blind, "best_mix_auc": frontier.single, "oracle_auc": frontier.oracle}
    metrics |= {name: Metric.of(curve.auc) for name, curve in others.items()}
    metrics["log_cost_auc"] = Metric.of(frontier.router.log_cost_auc, better="higher")
    compared = {"local_auc": local.auc if local else None, "pooled_auc": training.pooled_auc if training else None}
    return metrics | {name: Metric.of(area) for name, area in compared.items() if area is not None}


def _headline(trained: Trained, frontier: Frontier | None, training: Training | None) -> str:
    if frontier is None:
        models = count(len(trained.predictor.models), "model")
        records = count(sum(each.records for each in trained.contributions), "record")
        return f"The router has learnt {models} from {records}, but its frontier was not measured."
    gain = frontier.gain_over_blind
    verdict = f"{abs(gain.value):.3f} {'more' if gain.low > 0 else 'less'} than"
    if gain.low <= 0 <= gain.high:
        verdict = f"within the noise ({gain.value:+.3f}) of"
    alone = f"; a client alone reaches {training.local.auc.value:.3f}" if training and training.local else ""
    return (
        f"Averaged over all budgets the router reaches a quality of {frontier.router.auc.value:.3f}, "
        f"{verdict} a router that ignores the query{alone}."
    )


def _remedy(trained: Trained, frontier: Frontier | None) -> str | None:
    advice = []
    if frontier is None:
        advice.append(
            "Send a few hundred other queries to every model, and measure on that log with `measure_frontier`."
        )
    elif frontier.gain_over_blind.low <= 0 and len(trained.predictor.models) > 1:
        advice.append(
            "Reading the query is not shown to help. Test on more queries, log more answers of the models nearest the "
            f"frontier, or try {as_code('embedding')}; until then a fixed mix of models does as well."
        )
    if trained.cautions():
        advice.append(
            "For more overlap, send a random few hundred of all queries to each model whose `overlap` is under 1, and "
            f"add those answers with {as_code('partial_fit')}."
        )
    return " ".join(advice) or None


def _cautions(trained: Trained, frontier: Frontier | None, training: Training | None) -> list[str]:
    cautions, predictor = trained.cautions(), trained.predictor
    if few := list(compress(predictor.models, predictor.arrays["totals"][:, RECORDS] < _FEW_RECORDS)):
        cautions.append(f"With under {_FEW_RECORDS} records, little is known of {listing(few, 5)}.")
    if training and training.budget_problem:
        cautions.append(training.budget_problem)
    if frontier and frontier.budget is not None and frontier.budget_cost.low > frontier.budget * (1 + 1e-6):
        cautions.append(
            f"1,000 test queries cost {number(frontier.budget_cost.value)}, over the budget of {frontier.budget:g}: "
            "they are unlike the queries that the budgets were set on, or the logs hold too few costs."
        )
    return cautions


def _models(trained: Trained, frontier: Frontier | None) -> Table:
    predictor = trained.predictor
    (quality, cost), records = predictor.blind(), predictor.arrays["totals"][:, RECORDS].astype(int)
    columns: dict[str, Any] = {"model": np.array(predictor.models, object), "records": records}
    columns |= {"quality": quality, "cost": cost * BUDGET_QUERIES, "overlap": trained.overlap}
    if frontier:
        indices = [frontier.models.index(name) for name in predictor.models]
        columns |= {"test_quality": frontier.single.quality[indices], "test_cost": frontier.single.cost[indices]}
    order = np.argsort(-quality, kind="stable")
    return Table.of(**{name: values[order] for name, values in columns.items() if values is not None})


def _operating_points(trained: Trained, frontier: Frontier | None) -> Table:
    """From the cheapest up, and only where the routing changes."""
    weights, costs, quality = trained.points.T
    columns = {"budget": costs * BUDGET_QUERIES, "expected_quality": quality}
    if frontier:
        columns |= {"cost": frontier.router.cost, "quality": frontier.router.quality}
    changes = np.r_[True, np.diff(np.stack(list(columns.values()))).any(axis=0)]
    return Table.of(**{name: values[changes][::-1] for name, values in (columns | {"cost_weight": weights}).items()})


def _clients(trained: Trained, training: Training) -> Table:
    names = trained.clients
    columns: dict[str, Any] = {
        "client": names,
        "records": [sum(part.records for part in trained.contributions if part.client == name) for name in names],
        "bytes_up": [training.traffic.uploaded.get(name) for name in names],
    }
    if training.local and training.frontier:
        columns["local_auc"] = areas = [training.local.areas.get(name) for name in names]
        columns["gain"] = [None if area is None else training.frontier.router.auc.value - area for area in areas]
        columns["gain_on_own_queries"] = [training.local.own_gains.get(name) for name in names]
    return Table.of(**columns)


def _quality_by_cost(frontier: Frontier, budget: float | None) -> Figure:
    single, scale = frontier.single, _scale(frontier.single.cost)
    low, high = single.cost.min(), single.cost.max()
    grid = np.geomspace(low, high, 120) if scale == "log" else np.linspace(low, high, 120)

    def line(label: str, curve: Curve, mark: str = "line", muted: bool = False) -> Series:
        return Series.of(label, grid, np.interp(grid, *curve.hull()), mark=mark, muted=muted)

    # Beyond a handful the names would cover each other, so only the models on the best mix keep theirs.
    named = np.isin(single.cost, single.hull()[0]) | (len(single.cost) <= 6)
    return _by_cost(
        single.cost,
        budget,
        title="Quality for each budget",
        caption="Higher is better. Each line is the best mix of its own operating points on the test queries.",
        y_label="mean quality",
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


def _shares(frontier: Frontier) -> Figure:
    order, peaks = np.argsort(frontier.router.cost, kind="stable"), frontier.shares.max(axis=0)
    used = [model for model in np.argsort(-peaks, kind="stable")[:_MOST_LINES] if peaks[model] >= 0.02]
    return _by_cost(
        frontier.router.cost,
        None,
        title="Where the queries go",
        caption="The share of the test queries that the most used models get, at each level of spending.",
        y_label="share of queries",
        series=[Series.of(frontier.models[at], frontier.router.cost[order], frontier.shares[order, at]) for at in used],
    )


def _gains(local: LocalRouters, frontier: Frontier) -> Figure:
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


def _learning(records: Floats, gaps: Floats, frontier: Frontier) -> Figure:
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


def _expected(budgets: Floats, quality: Floats, budget: float | None) -> Figure:
    return _by_cost(
        budgets,
        budget,
        title="Expected quality for each budget",
        caption="The router's own forecast for its training queries. It is not a measurement, and tends to be high.",
        y_label="expected quality",
        series=[Series.of("router", budgets, quality)],
    )


def _scale(costs: Floats) -> Literal["linear", "log"]:
    return "log" if 0 < 5 * costs.min() < costs.max() else "linear"


def _by_cost(costs: Floats, budget: float | None, **parts: Any) -> Figure:
    guides = [] if budget is None else [Guide(axis="x", value=budget, label="budget")]
    return Figure(kind="line", x_label="cost of 1,000 queries", x_scale=_scale(costs), guides=guides, **parts)
