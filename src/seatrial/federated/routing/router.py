"""The estimator: fit on a log or through a federation, and route by a budget."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from seatrial.core.arrays import as_matrix
from seatrial.core.checks import require_choice, require_whole
from seatrial.core.errors import InputError, warn
from seatrial.core.result import ReportingEstimator, Result
from seatrial.engines.federation import InProcess, Transport
from seatrial.federated.routing import stored
from seatrial.federated.routing.embedding import (
    HASHING,
    OWN_VECTORS,
    PLAIN_POOLING,
    Vectors,
    embed,
    probe,
    probes_agree,
)
from seatrial.federated.routing.frontier import Frontier, TestSet
from seatrial.federated.routing.log import Floats, as_log
from seatrial.federated.routing.party import clients_of
from seatrial.federated.routing.policy import BUDGET_QUERIES, KINDS, steps_for
from seatrial.federated.routing.rounds import RouterConfig, Trained, train

_NO_QUERIES = np.empty(0, np.uint64)
_RANGES = {"cells": (1, 1_000), "components": (1, 256), "rounds": (0, 1_000), "seed": (0, 2**32 - 1)}


class Router(ReportingEstimator, BaseEstimator):
    """Sends each query to the model with the most expected quality - cost_weight * expected cost.

    A log is a data frame with one row for each answer: `query`, `model`, `quality` (0 to 1) and `cost`. With a `client`
    column, each client keeps its rows and the router is federated. Without one it is centralised, and on one client's
    rows it is that client's local router.

    - `kind`: "ridge", "kmeans" or "mlp". `cells` is for the second, `components` for the others, `rounds` for the last.
    - `embedding`: "hashing"; a sentence encoder's name or folder; or "vectors", to use the log's `vector` column and
      route (n, d) arrays.
    - `seed`: the source of all randomness.

    After fitting: `models_`, `operating_points_`, `clients_`, and `bytes_up_` and `bytes_down_` of the last fit.
    `overlap_` is each model's share of the training queries whose like it has met; None for a version 1 router.
    `trained_queries_` holds hashes of the training queries, which `measure_frontier` leaves out. `to_bytes` omits them.

    >>> from seatrial.datasets import make_routing_logs
    >>> Router().fit(make_routing_logs()[0]).predict(["fix the bug in my python function"], budget=1).tolist()
    ['coder']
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
        """Learn from the `log`. `y` is ignored."""
        return self._fit(log, extend=False)

    def partial_fit(self, log: Any, y: None = None) -> Self:
        """Add the `log`'s clients, models or records. Budgets then refer to its queries. `y` is ignored."""
        return self._fit(log, extend=True)

    def estimate(self, queries: Any) -> tuple[Floats, Floats]:
        """(n, models): the expected quality and the expected cost of the `queries` at each of `models_`.

        Where a model has met no query like it, the quality is no estimate but a cautious stand-in.
        """
        return self._checked().predictor(self._vectors(self._given(queries)))

    def rank(self, queries: Any, *, budget: float | None = None) -> NDArray[np.object_]:
        """(n, models): the models for the `queries`, best first. `budget` is what 1,000 may cost on average."""
        trained, given = self._checked(), self._given(queries)
        weights = trained.points[steps_for(trained.points, budget, given), :1]
        quality, cost = trained.predictor(self._vectors(given))
        return self.models_[np.lexsort((cost, weights * cost - quality))]

    def predict(self, queries: Any, *, budget: float | None = None) -> NDArray[np.object_]:
        """The model for each of the `queries`. Without a `budget`, cost only breaks ties."""
        return self.rank(queries, budget=budget)[:, 0]

    def score(self, log: Any, y: None = None) -> float:
        """The area under the frontier on the `log`. `y` is ignored.

        As in scikit-learn, training queries count too. `measure_frontier` leaves them out.
        """
        predictor = self._checked().predictor
        return TestSet.of(as_log(log, self.embedding), predictor.models).area_of(predictor)

    def to_bytes(self) -> bytes:
        """The content of a `router.safetensors`."""
        trained = self._checked()
        return stored.packed(self.get_params() | {"kind": trained.predictor.kind}, trained)

    @classmethod
    def from_bytes(cls, content: bytes, *, name: str = "This") -> Self:
        """The router whose `content` `to_bytes` gave, in this or an earlier release. Errors call it `name`."""
        settings, trained = stored.unpacked(content, name)
        return cls(**settings)._keep(trained, _NO_QUERIES, verified=False)

    def report(self) -> Result:
        """What the router has learnt, and its own forecast for each budget. `measure_frontier` tests it."""
        from seatrial.federated.routing.report import report

        return report(self._checked())

    def _fit(self, log: Any, *, extend: bool, all_new: bool = True) -> Self:
        require_choice(KINDS, kind=self.kind)
        for name, (least, most) in _RANGES.items():
            require_whole(least, most, **{name: getattr(self, name)})
        base = self._checked() if extend and hasattr(self, "_trained") else None
        if base and base.predictor.kind != self.kind:
            raise InputError(f'This router is of the kind "{base.predictor.kind}".\nTo change that, call fit.')
        transport, known = log, self.trained_queries_ if base else _NO_QUERIES
        if not isinstance(log, Transport):
            log = as_log(log, self.embedding)
            transport, known = InProcess(clients_of(log)), np.union1d(known, log.fingerprints())
            del log  # The clients have their own copies of its vectors.
        self._keep(train(transport, RouterConfig(**self.get_params()), base, all_new), known, verified=True)
        for caution in self._trained.cautions():
            warn(caution)
        self.bytes_up_, self.bytes_down_ = transport.traffic.bytes_up, transport.traffic.bytes_down
        return self

    def _keep(self, trained: Trained, queries: NDArray[np.uint64], *, verified: bool) -> Self:
        self._trained, self._verified_embedding = trained, self.embedding if verified else None
        self._pooling = PLAIN_POOLING if self.embedding.startswith(PLAIN_POOLING) else ""
        self.models_ = np.array(trained.predictor.models, object)
        self.clients_, self.overlap_, self.trained_queries_ = trained.clients, trained.overlap, queries
        budgets = trained.points * [1, BUDGET_QUERIES, 1]
        self.operating_points_ = pd.DataFrame(budgets, columns=["cost_weight", "budget", "expected_quality"])
        return self

    def _test_set(self, log: Any, name: str = "log") -> TestSet:
        models = self._checked().predictor.models
        return TestSet.of(as_log(log, self.embedding, name), models, self.trained_queries_, name)

    def _checked(self) -> Trained:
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


def measure_frontier(router: Router, log: Any, *, budget: float | None = None, seed: int = 0) -> Frontier:
    """Route the queries of the `log` at every cost weight, and look up what the chosen models really did.

    Q(c) is the most quality that a random mix of operating points reaches at a mean cost of c. The area is the mean of
    Q from the cheapest to the dearest single model's cost. Intervals come from resampling the queries with `seed`.
    With a `budget` for 1,000 queries, its operating point is measured too. The queries that the `router` was trained
    on are left out, and a log that is mostly those is refused.
    """
    return router._test_set(log).frontier(router._checked(), budget, seed)
