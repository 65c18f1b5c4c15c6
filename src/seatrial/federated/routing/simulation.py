"""What a federation would look like, made from one log in which every model answered every query."""

from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError
from seatrial.federated.routing.log import MAX_CLIENTS, as_frame

_TASK_CONCENTRATION, _MODEL_CONCENTRATION = 0.6, 0.45


def simulate_clients(
    log: Any, clients: int = 10, *, held_out_share: float = 0.25, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A training log with one record a query, and a test log with all records of the held-out queries.

    Each value of the `task` column, if there is one, is dealt unevenly to the clients, and each client has its own
    uneven mix of models. Both logs get a `client` column.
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

    names = np.array([f"client-{place + 1:0{len(str(clients))}}" for place in range(clients)], object)
    dealt = frame.assign(client=names[owner[query]])
    return dealt[kept & ~held].reset_index(drop=True), dealt[held].reset_index(drop=True)
