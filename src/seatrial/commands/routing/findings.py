"""A router and what was measured of it, as a result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seatrial.commands.routing import figures
from seatrial.core.errors import listing, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.engines.federation import Traffic
from seatrial.federated.routing import Frontier, Router
from seatrial.federated.routing.blind import RECORDS
from seatrial.federated.routing.frontier import FEWEST_QUERIES
from seatrial.federated.routing.policy import BUDGET_QUERIES
from seatrial.federated.routing.study import Locals

_UNTESTED = f"there is no test set of {FEWEST_QUERIES} or more queries that every model answered"
_PER_BUDGET = "per 1,000 queries"
_FEW_RECORDS = 30


@dataclass(frozen=True, slots=True)
class Findings:
    router: Router
    budget: float | None
    frontier: Frontier | None = None
    traffic: Traffic | None = None
    alone: Locals | None = None
    pooled: Estimate | None = None
    learning: Sequence[tuple[int, float]] = ()
    budget_problem: str | None = None


def present(found: Findings) -> Result:
    _caution(found)
    tables = {"models": _models(found), "frontier": _frontier(found)}
    if found.traffic:
        tables["clients"] = _clients(found, found.traffic)
    drawn = [figures.expected(found.router, found.budget)]
    if frontier := found.frontier:
        drawn = [figures.quality_by_cost(frontier, found.budget), figures.shares(frontier)]
        if found.alone:
            drawn.append(figures.gains(found.alone.clients, frontier))
        if len(found.learning) > 1:
            records, areas = np.array(found.learning).T
            gaps = frontier.oracle.auc.value - areas
            tables["learning"] = Table.of(records=records.astype(int), frontier_auc=areas, suboptimality=gaps)
            drawn.append(figures.learning(records, gaps, frontier))
    tables = {name: each.shared() for name, each in tables.items()}
    return Result(
        headline=_headline(found),
        metrics=_metrics(found) | _overlap(found.router),
        tables=tables,
        figures=drawn,
        remedy=_remedy(found),
    )


def _metrics(found: Findings) -> dict[str, Metric]:
    frontier = found.frontier
    if frontier is None:
        return {"frontier_auc": Metric.undefined(_UNTESTED, better="higher")}
    metrics = {
        "frontier_auc": Metric.of(frontier.router.auc, better="higher"),
        "gain_over_blind": Metric.of(frontier.gain_over_blind, better="higher"),
    }
    if found.alone:
        metrics["federation_gain"] = Metric.of(found.alone.federation_gain, better="higher")
    if found.budget_problem:
        metrics |= dict.fromkeys(("budget_quality", "budget_cost"), Metric.undefined(found.budget_problem))
    elif found.budget is not None:
        metrics["budget_quality"] = Metric.of(frontier.budget_quality, better="higher")
        metrics["budget_cost"] = Metric.of(frontier.budget_cost, better="lower", unit=_PER_BUDGET)
    others = {"blind_auc": frontier.blind, "best_mix_auc": frontier.single, "oracle_auc": frontier.oracle}
    metrics |= {name: Metric.of(curve.auc) for name, curve in others.items()}
    metrics["log_cost_auc"] = Metric.of(frontier.router.log_cost_auc, better="higher")
    if found.alone:
        metrics["local_auc"] = Metric.of(found.alone.auc)
    if found.pooled is not None:
        metrics["pooled_auc"] = Metric.of(found.pooled)
    return metrics


def _overlap(router: Router) -> dict[str, Metric]:
    if router.overlap_ is None:
        return {"overlap": Metric.undefined("this router is older than that count; train it again", better="higher")}
    return {"overlap": Metric.of(router.overlap_.min(), better="higher", range=SHARE)}


def _headline(found: Findings) -> str:
    router, frontier = found.router, found.frontier
    if frontier is None:
        records = sum(each.records for each in router._checked().contributions)
        return (
            f"The router has learnt {count(len(router.models_), 'model')} from {count(records, 'record')}, "
            "but its frontier was not measured."
        )
    gain = frontier.gain_over_blind
    verdict = (
        f"{gain.value:.3f} more than"
        if gain.low > 0
        else f"{-gain.value:.3f} less than"
        if gain.high < 0
        else f"within the noise ({gain.value:+.3f}) of"
    )
    alone = f"; a client alone reaches {found.alone.auc.value:.3f}" if found.alone else ""
    return (
        f"Averaged over all budgets the router reaches a quality of {frontier.router.auc.value:.3f}, "
        f"{verdict} a router that ignores the query{alone}."
    )


def _remedy(found: Findings) -> str | None:
    advice = [_how_to_measure(found)]
    if found.router.overlap_ is not None and found.router.overlap_.min() < 1:
        advice.append(
            "For more overlap, send a random few hundred of all queries to each model whose `overlap` is under 1, and "
            "add those answers with `--base`."
        )
    return " ".join(filter(None, advice)) or None


def _how_to_measure(found: Findings) -> str | None:
    if found.frontier is None:
        return (
            "Send a few hundred other queries to every model, and measure on that log with `seatrial routing evaluate`."
        )
    if found.frontier.gain_over_blind.low <= 0 and len(found.router.models_) > 1:
        return (
            "Reading the query is not shown to help. Test on more queries, log more answers of the models nearest the "
            "frontier, or try `--encoder`; until then a fixed mix of models does as well."
        )
    return None


def _caution(found: Findings) -> None:
    records = found.router._checked().predictor.arrays["totals"][:, RECORDS]
    if (few := records < _FEW_RECORDS).any():
        warn(f"With under {_FEW_RECORDS} records, little is known of {listing(found.router.models_[few], 5)}.")
    if found.budget_problem:
        warn(found.budget_problem)
    if found.frontier and found.budget is not None and found.frontier.budget_cost.low > found.budget * (1 + 1e-6):
        warn(
            f"1,000 test queries cost {number(found.frontier.budget_cost.value)}, over the budget of {found.budget:g}: "
            "they are unlike the queries that the budgets were set on, or the logs hold too few costs."
        )


def _models(found: Findings) -> Table:
    predictor = found.router._checked().predictor
    quality, cost = predictor.blind()
    records = predictor.arrays["totals"][:, RECORDS].astype(int)
    columns: dict[str, Any] = {"model": found.router.models_, "records": records}
    columns |= {"quality": quality, "cost": cost * BUDGET_QUERIES}
    if found.router.overlap_ is not None:
        columns["overlap"] = found.router.overlap_
    if frontier := found.frontier:
        places = [frontier.models.index(name) for name in predictor.models]
        columns |= {"test_quality": frontier.single.quality[places], "test_cost": frontier.single.cost[places]}
    order = np.argsort(-quality, kind="stable")
    return Table.of(**{name: values[order] for name, values in columns.items()})


def _frontier(found: Findings) -> Table:
    """From the cheapest up, and only where the routing changes."""
    points = found.router.operating_points_
    columns = {name: points[name].to_numpy() for name in ("budget", "expected_quality")}
    if found.frontier:
        columns |= {"cost": found.frontier.router.cost, "quality": found.frontier.router.quality}
    changes = np.r_[True, np.diff(np.stack(list(columns.values()))).any(axis=0)]
    columns["cost_weight"] = points["cost_weight"].to_numpy()
    return Table.of(**{name: values[changes][::-1] for name, values in columns.items()})


def _clients(found: Findings, traffic: Traffic) -> Table:
    parts = found.router._checked().contributions
    names = found.router.clients_
    columns: dict[str, Any] = {
        "client": names,
        "records": [sum(part.records for part in parts if part.client == name) for name in names],
        "bytes_up": [traffic.uploaded.get(name) for name in names],
    }
    if found.alone and found.frontier:
        alone, shared = [found.alone.clients.get(name) for name in names], found.frontier.router.auc.value
        columns["local_auc"] = [each and each.auc for each in alone]
        columns["gain"] = [each and shared - each.auc for each in alone]
        columns["gain_on_own_queries"] = [each and each.own_gain for each in alone]
    return Table.of(**columns)
