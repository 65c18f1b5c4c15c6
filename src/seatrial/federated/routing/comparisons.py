"""What federating gains: simulated clients, and the same router trained alone, on pooled logs and on less data."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.progress import listening, track
from seatrial.engines.federation import InProcess
from seatrial.federated.routing.centres import SMALLEST_GROUP
from seatrial.federated.routing.frontier import FEWEST_QUERIES, TestSet
from seatrial.federated.routing.log import MAX_CLIENTS, Log, as_frame
from seatrial.federated.routing.party import clients_of
from seatrial.federated.routing.policy import Predictor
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
    if not (1 <= clients <= MAX_CLIENTS and 0 <= held_out_share < 1):
        raise InputError(
            f"expected 1 to {MAX_CLIENTS:,} clients and a share under 1, found {clients} and {held_out_share}."
        )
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
