"""The whole of training: set test queries aside, federate, measure, and compare with routers that had less."""

import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from seatrial.core.arguments import argument
from seatrial.core.checks import require_range, require_whole
from seatrial.core.errors import InputError, SeatrialWarning, warn
from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.progress import listening, track
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.federation import FederationError, InProcess, Traffic
from seatrial.engines.federation.connection import Federation, Server
from seatrial.federated.routing.embedding import HASHING
from seatrial.federated.routing.frontier import FEWEST_QUERIES, Frontier, TestSet
from seatrial.federated.routing.log import MAX_CLIENTS, SMALLEST_GROUP, Log, as_frame, as_log
from seatrial.federated.routing.party import Party, clients_of, with_safe_clients
from seatrial.federated.routing.policy import Predictor, step_for
from seatrial.federated.routing.router import Router

_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
_TASK_CONCENTRATION, _MODEL_CONCENTRATION = 0.6, 0.45


@dataclass(frozen=True, slots=True)
class LocalRouters:
    """The routers that the clients train alone."""

    areas: dict[str, float]
    own_gains: dict[str, float]
    """The shared router's area less the local one's on its own test queries, for each client that has enough."""
    auc: Estimate
    """Their mean area."""
    federation_gain: Estimate
    """The shared router's area less that mean, on the same queries."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Training(Reportable):
    """A trained `router`, the `traffic` that it took, and its `frontier` if there were test queries.

    The comparisons are the clients' `local` routers, the `pooled_auc` of training in one place, and a `learning_curve`
    of records and areas. If the `budget` cannot be met, it is `None` and `budget_problem` says why.
    """

    router: Router
    traffic: Traffic
    budget: float | None
    budget_problem: str | None = None
    frontier: Frontier | None = None
    local: LocalRouters | None = None
    pooled_auc: Estimate | None = None
    learning_curve: Sequence[tuple[int, float]] = ()

    def report(self) -> Result:
        """The frontier, what each client gains by joining, and whether more data would help."""
        from seatrial.federated.routing.report import report

        trained = self.frontier.trained if self.frontier else self.router._checked()
        return report(trained, self.frontier, self.budget, self)


def train_router(
    log: Any = None,
    test: Any = None,
    *,
    router: Router | None = None,
    budget: float | None = None,
    held_out_share: float = 0.25,
    simulate: int | None = None,
    new_records: bool = False,
    comparisons: bool = True,
    federation: Federation | None = None,
) -> Training:
    """Train a router across the clients of a log, and measure it on other queries.

    Args:
        log: The clients' records, as for `Router`. `None` for a server, whose parties call `join_training`.
        test: A log of other queries, each answered by every model.
        router: The settings and the seed, as an unfitted router; or a fitted one to add to. It is left unchanged.
        budget: Also measure the operating point at which 1,000 queries are expected to cost this.
        held_out_share: Without `test`, the share of the queries that every model answered to test on.
        simulate: First deal the log to this many clients, with `simulate_clients`.
        new_records: A client that the fitted `router` has learnt from brings only records that it has not.
        comparisons: Also train each client alone, on the pooled logs, and on parts of the data.
        federation: Where the clients run. By default, in this process.
    """
    (federation := federation or Federation()).require_data(log is not None, "log")
    router, is_new = copy(router or Router()), not hasattr(router, "models_")
    test = None if test is None else as_log(test, router.embedding, "test")
    if log is not None:
        log, test = _split(log, test, router, held_out_share, simulate)
        log = with_safe_clients(log)
    with federation.open("routing", clients_of(log) if log else []) as transport:
        router._fit(transport, extend=True, all_new=new_records)
    if log:
        router.trained_queries_ = np.union1d(router.trained_queries_, log.fingerprints())
    training, test_set = _measured(Training(router, transport.traffic, budget), test, router.seed)
    if not (log and test_set and comparisons):
        return training
    counted, several = log.where(np.isin(log.clients, router.clients_)[log.client]), len(log.clients) > 1
    if len(counted) and (several or not is_new):
        training = replace(training, local=trained_alone(router, counted, test_set))
    if is_new and several:
        pooled = test_set.areas_of(refitted(router, counted.pooled()), router.seed)
        training = replace(training, pooled_auc=test_set.interval(pooled))
    return replace(training, learning_curve=learning_curve(router, counted, test_set)) if is_new else training


def join_training(
    log: Any,
    server: Server,
    party: str,
    *,
    test: Any = None,
    embedding: str = HASHING,
    budget: float | None = None,
    seed: int = 0,
) -> Training:
    """Take part, with this `log` and under the name `party`, in the `train_router` that the `server` runs.

    All ends need the same `embedding`. The shared router comes back with budgets for this party's own queries. With a
    `test` log it is measured, at the `budget` too, and compared with a local router; `seed` draws the resamples.
    """
    own = as_log(as_frame(log).assign(client=party), embedding)
    test = None if test is None else as_log(test, embedding, "test")
    member = Party(party, own := _apart(own, test) if test else own)
    traffic = server.answer("routing", member.client())
    if member.trained is None:
        raise FederationError("The server ended before it had sent the router.\nSee its output, and run again.")
    router = Router(embedding=embedding, **member.settings)._keep(member.trained, own.fingerprints(), verified=True)
    training, test_set = _measured(Training(router, traffic, budget), test, seed)
    return replace(training, local=trained_alone(router, own, test_set)) if test_set else training


def _split(given: Any, test: Log | None, router: Router, share: float, simulate: int | None) -> tuple[Log, Log | None]:
    """What to train on, and what to test on if there is anything."""
    require_range(0, 0.9, held_out_share=share)
    frame = as_frame(given)
    models = sorted({*map(str, frame["model"].dropna().unique()), *getattr(router, "models_", ())})
    if test:  # One that will not do is refused before the work.
        TestSet.of(test, models, getattr(router, "trained_queries_", ()), "test")
    if simulate:
        frame, held = simulate_clients(frame, simulate, held_out_share=0 if test else share, seed=router.seed)
        test = test or (as_log(held, router.embedding) if len(held) else None)
    log = as_log(frame, router.embedding)
    if test:
        return _apart(log, test), test
    whole = np.flatnonzero((log.counts() > 0).sum(axis=1) == len(models))
    held = np.random.default_rng(router.seed).permutation(whole)[: round(share * len(whole))]
    if len(held) < FEWEST_QUERIES:
        return log, None
    return log.where(~np.isin(log.query, held)), log.where(np.isin(log.query, held))


def _apart(log: Log, test: Log) -> Log:
    shared = np.isin(log.fingerprints(text_only=True), test.fingerprints(text_only=True))
    if shared.all():
        advice = f"Leave {argument('test')} out, and some will be held out."
        raise InputError(f"Every training query is also a test query.\n{advice}")
    if shared.any():
        warn(f"Left out of training, since the test log has them too: {count(int(shared.sum()), 'query', 'queries')}.")
    return log.where(~shared[log.query]) if shared.any() else log


def _measured(training: Training, test: Log | None, seed: int) -> tuple[Training, TestSet | None]:
    """The training is done, perhaps with parties that have left, so nothing here may lose the router."""
    trained, test_set = training.router._checked(), None
    try:
        step_for(trained.points, training.budget)
    except InputError as error:
        training = replace(training, budget=None, budget_problem=str(error).replace("\n", " "))
    try:
        test_set = training.router._test_set(test, "The test log") if test else None
    except InputError as error:
        warn(str(error).replace("\n", " "))
    return replace(training, frontier=test_set.frontier(trained, training.budget, seed) if test_set else None), test_set


def trained_alone(router: Router, log: Log, test: TestSet) -> LocalRouters:
    resampled, own_gains, shared = {}, {}, router._checked().predictor
    for name, own in track(log.by_client().items(), "Local routers"):
        local = refitted(router, own)
        resampled[name] = test.areas_of(local, router.seed)
        if len(queries := np.unique(test.log.query[test.log.clients[test.log.client] == name])) >= FEWEST_QUERIES:
            own_gains[name] = test.area_of(shared, queries) - test.area_of(local, queries)
    areas, mean = {name: float(each[0]) for name, each in resampled.items()}, np.mean(list(resampled.values()), axis=0)
    gain = test.interval(test.areas_of(shared, router.seed) - mean, SHARE_CHANGE)
    return LocalRouters(areas, own_gains, test.interval(mean), gain)


def learning_curve(router: Router, log: Log, test: TestSet) -> list[tuple[int, float]]:
    """The number of records and the area, for growing shares of the queries."""
    rank, curve = np.random.default_rng(router.seed).permutation(len(log.queries)), []
    for share in track(_SHARES, "Smaller logs"):
        kept = rank[log.query] < share * len(rank)
        if kept.any() and max(len(own.queries) for own in log.where(kept).by_client().values()) >= SMALLEST_GROUP:
            part = refitted(router, log.where(kept))
            curve.append((int(part.arrays["totals"][:, 0].sum()), test.area_of(part)))
    return [*curve, (len(log), test.area_of(router._checked().predictor))]


def refitted(router: Router, log: Log) -> Predictor:
    """The progress and the cautions of a router that is only there to compare with would confuse."""
    with warnings.catch_warnings(action="ignore", category=SeatrialWarning), listening(lambda *_: None):
        return clone(router).fit(InProcess(clients_of(log)))._checked().predictor


def simulate_clients(
    log: Any, clients: int = 10, *, held_out_share: float = 0.25, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """From a `log` that every model answered: a training log with one record a query, and a test log.

    Each value of the `task` column, if there is one, is dealt unevenly to the `clients`, and each has its own uneven
    mix of models, drawn from `seed`. The test log has `held_out_share` of the queries. Both get a `client` column.
    """
    require_whole(1, MAX_CLIENTS, clients=clients)
    require_range(0, 1, held_out_share=held_out_share)
    frame, rng = as_frame(log), np.random.default_rng(seed)
    (query, queries), (model, models) = (
        pd.factorize(frame[key], sort=True, use_na_sentinel=False) for key in ("query", "model")
    )
    task = np.zeros(len(queries), np.intp)
    if "task" in frame:
        task[query] = pd.factorize(frame["task"], sort=True, use_na_sentinel=False)[0]
    owner = np.empty(len(queries), np.intp)
    for each in np.unique(task):
        shares = rng.dirichlet(np.full(clients, _TASK_CONCENTRATION))
        owner[task == each] = rng.choice(clients, (task == each).sum(), p=shares)
    held = (rng.permutation(len(queries)) < round(held_out_share * len(queries)))[query]

    # The first to arrive of exponential clocks is a draw by the client's mix, among the models that have a record.
    mixes = rng.dirichlet(np.full(len(models), _MODEL_CONCENTRATION), size=clients)
    by_pair = np.lexsort((model, query))
    arrival = np.empty(len(frame))
    arrival[by_pair] = rng.exponential(size=len(frame)) / np.maximum(mixes[owner[query], model], 1e-300)[by_pair]
    order = np.lexsort((arrival, query))
    kept = np.zeros(len(frame), bool)
    kept[order[np.unique(query[order], return_index=True)[1]]] = True

    names = np.array([f"client-{index + 1:0{len(str(clients))}}" for index in range(clients)], object)
    dealt = frame.assign(client=names[owner[query]])
    return dealt[kept & ~held].reset_index(drop=True), dealt[held].reset_index(drop=True)
