"""`seatrial routing`: learn which model should answer a query, measure that, and serve it."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.federation import TRAFFIC_METRICS
from seatrial.commands.routing.options import EvaluateOptions, JoiningOptions, ServeOptions, TrainOptions
from seatrial.core.result import Result


def train(options: TrainOptions) -> Result:
    from seatrial.commands.routing import training

    return training.train(options)


def join(options: JoiningOptions) -> Result:
    from seatrial.commands.routing import training

    return training.join(options)


def evaluate(options: EvaluateOptions) -> Result:
    from seatrial.commands.routing import evaluating

    return evaluating.run(options)


def serve(options: ServeOptions) -> Result:
    from seatrial.commands.routing.proxy import server

    return server.run(options)


def demo(folder: Path, seed: int) -> TrainOptions:
    from seatrial.commands.routing.example import write_example

    return TrainOptions(log=write_example(folder, seed), test=folder / "test.csv", budget=1.0)


_MEASURED = {
    "frontier_auc": "The mean quality over all budgets from the cheapest to the dearest model's cost.",
    "gain_over_blind": "That area less the blind router's, on the same queries: what reading the query adds.",
    "blind_auc": "The area of the router that knows each model's means and ignores the query.",
    "best_mix_auc": "The area of the best random mix of single models, chosen in hindsight on the test queries.",
    "oracle_auc": "The area of a router that knows every outcome in advance.",
    "log_cost_auc": "The area over the logarithm of the cost, in which the cheap end weighs more.",
    "budget_quality": "The mean quality of the test queries under `budget`.",
    "budget_cost": "What 1,000 test queries really cost under `budget`.",
    "overlap": "The share of the training queries whose like a model has met, for the model with the least.",
}
_ALONE = {
    "federation_gain": "The area less the mean area of the clients' local routers.",
    "local_auc": "The mean area of routers that each client trains alone.",
}
_COMPARED = _ALONE | {"pooled_auc": "The area of the same router trained on all logs in one place."}
_PARTIES = {"parties": "How many parties' logs the router has learnt from, with those of a `base`."}
_TABLES = {
    "models": "Each model's records, overlap, mean quality and cost for 1,000 queries, in training and on the test.",
    "frontier": "Each operating point: the budget that selects it, the quality expected, and what the test gave.",
}
_CLIENTS = {"clients": "Each client's records and bytes, its local router's area, and what it gains by joining."}
_ROUTER = {
    "router": "The router, for `routing evaluate`, `routing serve` and `base`.",
    "trained_queries": "Hashes of the training queries, by which `evaluate` knows them. Keep it private.",
}
_BUDGET = "test on more queries"

TRAIN = Command(
    options=TrainOptions,
    run=train,
    metrics=_MEASURED | _COMPARED | _PARTIES | TRAFFIC_METRICS,
    tables=_TABLES | _CLIENTS | {"learning": "The area, and its distance from the oracle's, by the number of records."},
    artifacts=_ROUTER,
    imports=("seatrial.commands.routing.training",),
    comparable_on=("budget",),
    budget=_BUDGET,
    demo=demo,
)
JOIN = Command(
    options=JoiningOptions,
    run=join,
    metrics=_MEASURED | _ALONE | _PARTIES | TRAFFIC_METRICS,
    tables=_TABLES | _CLIENTS,
    artifacts=_ROUTER,
    imports=("seatrial.commands.routing.training",),
    comparable_on=("budget",),
    budget=_BUDGET,
)
EVALUATE = Command(
    options=EvaluateOptions,
    run=evaluate,
    metrics=_MEASURED,
    tables=_TABLES,
    imports=("seatrial.commands.routing.evaluating",),
    comparable_on=("budget",),
    budget=_BUDGET,
)
SERVE = Command(
    options=ServeOptions,
    run=serve,
    metrics={
        "requests": "The requests that were routed.",
        "fallbacks": "Those that another model than the first choice answered.",
        "unanswered": "Those that no model answered in full.",
    },
    tables={"models": "How often each model answered, and how often it failed."},
    imports=("seatrial.commands.routing.proxy.server",),
)
