"""The estimator: fit on a log or through a federation, and route by a budget."""

from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from seatrial.core.arrays import as_matrix
from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.engines.federation import InProcess, Transport
from seatrial.federated.routing import overlap, rounds, stored
from seatrial.federated.routing.centres import SMALLEST_GROUP
from seatrial.federated.routing.embedding import (
    HASHING,
    OWN_VECTORS,
    PLAIN_POOLING,
    Vectors,
    embed,
    probe,
    probes_agree,
)
from seatrial.federated.routing.frontier import TestSet
from seatrial.federated.routing.log import Floats, Indices, Log, as_log
from seatrial.federated.routing.party import Party
from seatrial.federated.routing.policy import BUDGET_QUERIES, KINDS, steps_for

_RANGES = {"cells": (1, 1_000), "components": (1, 256), "rounds": (0, 1_000), "seed": (0, 2**32 - 1)}


class Router(BaseEstimator):
    """Sends each query to the model with the most expected quality - cost_weight * expected cost.

    A log is a data frame with one row for each answer: `query`, `model`, `quality` (0 to 1) and `cost`. With a `client`
    column, each client keeps its rows and the router is federated. Without one it is centralised, and on one client's
    rows it is that client's local router.

    - `kind`: "ridge", "kmeans" or "mlp". `cells` is for the second, `components` for the others, `rounds` for the last.
    - `embedding`: "hashing"; a sentence encoder's name or folder; or "vectors", to use the log's `vector` column and
      route (n, d) arrays.

    After fitting: `models_`, `operating_points_`, `clients_`, and `bytes_up_` and `bytes_down_` of the last fit.
    `overlap_` is each model's share of the training queries whose like it has met; None for a version 1 router.
    """

    def __init__(
        self,
        kind: str = "ridge",
        *,
        embedding: str = HASHING,
        components: int = 32,
        cells: int = 20,
        rounds: int = 20,
        seed: int = 0,
    ) -> None:
        self.kind = kind
        self.embedding = embedding
        self.components = components
        self.cells = cells
        self.rounds = rounds
        self.seed = seed

    def fit(self, log: Any, y: None = None) -> Self:
        return self._fit(log, None)

    def partial_fit(self, log: Any, y: None = None) -> Self:
        """Add new clients, models or records, without the earlier logs. Budgets then refer to this log's queries."""
        return self._extend(log, all_new=True)

    def estimate(self, queries: Any) -> tuple[Floats, Floats]:
        """(n, models): the expected quality and the expected cost of each query at each of `models_`.

        Where a model has met no query like it, the quality is no estimate but a cautious stand-in.
        """
        return self._checked().predictor(self._vectors(self._given(queries)))

    def rank(self, queries: Any, *, budget: float | None = None) -> NDArray[np.object_]:
        """(n, models): the models' names, best first. `budget` is the most that 1,000 queries may cost on average."""
        trained, given = self._checked(), self._given(queries)
        weights = trained.points[steps_for(trained.points, budget, given), :1]
        quality, cost = trained.predictor(self._vectors(given))
        return self.models_[np.lexsort((cost, weights * cost - quality))]

    def predict(self, queries: Any, *, budget: float | None = None) -> NDArray[np.object_]:
        """The model for each query. Without a `budget`, cost only breaks ties."""
        return self.rank(queries, budget=budget)[:, 0]

    def score(self, log: Any, y: None = None) -> float:
        """The area under the frontier, on queries that every model answered."""
        predictor = self._checked().predictor
        return TestSet.of(as_log(log, self.embedding), predictor.models).area_of(predictor)

    def to_bytes(self) -> bytes:
        """The content of a `router.safetensors`."""
        trained = self._checked()
        return stored.packed(self.get_params() | {"kind": trained.predictor.kind}, trained)

    @classmethod
    def from_bytes(cls, content: bytes, *, name: str = "This") -> Self:
        """The router that `to_bytes` gave, in this or an earlier release. Errors call the bytes `name`."""
        settings, trained = stored.unpacked(content, name)
        return cls(**settings)._keep(trained, verified=False)

    def _extend(self, log: Any, *, all_new: bool) -> Self:
        return self._fit(log, self._checked() if hasattr(self, "_trained") else None, all_new=all_new)

    def _fit(self, log: Any, base: rounds.Trained | None, *, all_new: bool = True) -> Self:
        self._require_settings()
        if isinstance(log, Transport):
            transport = log
        else:
            transport = InProcess(party.client() for party in parties_of(as_log(log, self.embedding), self.embedding))
        if base and base.predictor.kind != self.kind:
            raise InputError(f'This router is of the kind "{base.predictor.kind}".\nTo change that, call fit.')
        plan = rounds.Plan(self.kind, self.cells, self.components, self.rounds, self.seed, probe(self.embedding))
        self._keep(rounds.train(transport, plan, base, all_new=all_new), verified=True)
        warn_of_overlap(self)
        self.bytes_up_, self.bytes_down_ = transport.traffic.bytes_up, transport.traffic.bytes_down
        return self

    def _keep(self, trained: rounds.Trained, *, verified: bool) -> Self:
        self._trained, self._verified_embedding = trained, self.embedding if verified else None
        self._pooling = PLAIN_POOLING if self.embedding.startswith(PLAIN_POOLING) else ""
        self.models_ = np.array(trained.predictor.models, object)
        self.clients_ = list(dict.fromkeys(each.client for each in trained.contributions))
        self.overlap_ = overlap.met_shares(trained.predictor.arrays) if trained.predictor.knows_overlap else None
        budgets = trained.points * [1, BUDGET_QUERIES, 1]
        self.operating_points_ = pd.DataFrame(budgets, columns=["cost_weight", "budget", "expected_quality"])
        return self

    def _checked(self) -> rounds.Trained:
        if not hasattr(self, "_trained"):
            raise NotFittedError("This router has not been fitted. Call fit first.")
        if self._verified_embedding != self.embedding:
            if self._pooling and self.embedding not in (HASHING, OWN_VECTORS):  # An encoder that moved pools as before.
                self.embedding = self._pooling + self.embedding.removeprefix(self._pooling)
            if not probes_agree(probe(self.embedding), self._trained.probe):
                raise InputError(
                    f'"{self.embedding}" does not give the vectors that this router was trained on.\n'
                    "Name the encoder that it was trained with, or train it again."
                )
            self._verified_embedding = self.embedding
        return self._trained

    def _vectors(self, given: list[str] | Vectors) -> Vectors:
        return embed(given, self.embedding) if isinstance(given, list) else given

    def _steps(self, log: Log, budget: float | None) -> Indices:
        """The operating point that `rank` gives each of the log's queries."""
        return steps_for(self._checked().points, budget, log.vectors if self.embedding == OWN_VECTORS else log.queries)

    def _given(self, queries: Any) -> list[str] | Vectors:
        if isinstance(queries, pd.DataFrame):
            column = "vector" if self.embedding == OWN_VECTORS else "query"
            queries = list(queries[column]) if column in queries else queries.to_numpy()
        if isinstance(queries, str):
            raise InputError("queries: expected a list of texts, found one text.\nPut it in a list.")
        texts = [isinstance(query, str) for query in queries]
        if self.embedding == OWN_VECTORS and not any(texts):
            return as_matrix(queries, "queries").astype(np.float32, copy=False)
        if not all(texts):
            raise InputError(f"queries, row {texts.index(False)}: expected text.\nGive each query as a string.")
        return list(queries)

    def _require_settings(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f'unknown kind "{self.kind}".\n{suggestion(str(self.kind), KINDS)}')
        for name, (least, most) in _RANGES.items():
            if not (isinstance(value := getattr(self, name), Integral) and least <= int(value) <= most):
                raise InputError(f"{name} must be a whole number from {least} to {most:,}, found {value!r}.")


def warn_of_overlap(router: Router) -> None:
    if router.overlap_ is not None and (lacking := router.overlap_ < 1).any():
        warn(
            f"The logs lack overlap: {listing(router.models_[lacking], 5)} never met some kinds of query, up to "
            f"{1 - router.overlap_.min():.1%} of them. There the router assumes a lower quality than the others'."
        )


def with_safe_clients(log: Log) -> Log:
    """Sums of very few queries would give them away, so such clients' records are summed with others'."""
    joined = log.with_clients_of(SMALLEST_GROUP)
    if small := sorted(set(log.clients) - set(joined.clients)):
        warn(f"Counted with other clients, since each has under {SMALLEST_GROUP} queries: {listing(small)}.")
    return joined


def parties_of(log: Log, embedding: str) -> list[Party]:
    return [Party(name, own, embedding) for name, own in with_safe_clients(log).by_client().items()]
