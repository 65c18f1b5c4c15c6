"""A routing log, checked and embedded once. A query that many models answered is held once."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.arrays import as_matrix
from seatrial.core.errors import InputError, clipped, suggestion
from seatrial.core.limits import require_within
from seatrial.federated.routing.embedding import OWN_VECTORS, Vectors, embed

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
MAX_QUERIES, MAX_MODELS, MAX_CLIENTS = 1_000_000, 500, 1_000
MAX_COST = 1e15
SOLE_CLIENT, SMALL_CLIENTS = "all", "small clients"


@dataclass(frozen=True, slots=True)
class Log:
    """`queries`, `models` and `clients` are sorted and distinct. The other arrays have one entry a record."""

    queries: NDArray[np.object_]
    vectors: Vectors
    models: NDArray[np.object_]
    clients: NDArray[np.object_]
    query: Indices
    model: Indices
    client: Indices
    quality: Floats
    cost: Floats

    def __len__(self) -> int:
        return len(self.query)

    def where(self, kept: NDArray[Any]) -> "Log":
        """These records, and only the queries, models and clients that they name."""
        (queries, query), (models, model), (clients, client) = (
            np.unique(codes[kept], return_inverse=True) for codes in (self.query, self.model, self.client)
        )
        names = self.queries[queries], self.vectors[queries], self.models[models], self.clients[clients]
        return Log(*names, query, model, client, self.quality[kept], self.cost[kept])

    def by_client(self) -> dict[str, "Log"]:
        if len(self.clients) == 1:
            return {self.clients[0]: self}
        return {name: self.where(self.client == code) for code, name in enumerate(self.clients)}

    def with_clients_of(self, fewest: int) -> "Log":
        """Clients with under `fewest` queries become one, or join the next smallest if together they are too few."""
        pairs = np.unique(np.column_stack([self.client, self.query]), axis=0)
        sizes = np.bincount(pairs[:, 0])
        small = sizes < fewest
        if not small.any() or len(sizes) == 1:
            return self
        name = SMALL_CLIENTS
        if not small.all() and len(np.unique(self.query[small[self.client]])) < fewest:
            name = self.clients[~small][sizes[~small].argmin()]
        clients, codes = np.unique(np.where(small, name, self.clients), return_inverse=True)
        return replace(self, clients=clients, client=codes[self.client])

    def pooled(self) -> "Log":
        return replace(self, clients=np.array([SOLE_CLIENT], object), client=np.zeros_like(self.client))

    def counts(self) -> NDArray[np.intp]:
        """(queries, models): how many records each pair has."""
        shape = len(self.queries), len(self.models)
        return np.bincount(self.query * shape[1] + self.model, minlength=shape[0] * shape[1]).reshape(shape)

    def outcomes(self) -> tuple[Floats, Floats]:
        """(queries, models): each pair's mean quality and mean cost; NaN where it has no record."""
        counts, pair = self.counts(), self.query * len(self.models) + self.model
        sums = (np.bincount(pair, values, counts.size).reshape(counts.shape) for values in (self.quality, self.cost))
        quality, cost = (total / np.where(counts > 0, counts, np.nan) for total in sums)
        return quality, cost


def as_log(log: Any, embedding: str) -> Log:
    """From a data frame, or what makes one. The order of its rows changes nothing."""
    if isinstance(log, Log):
        return log
    frame = as_frame(log, "vector") if embedding == OWN_VECTORS else as_frame(log)
    query, queries = _codes(frame["query"], "queries", MAX_QUERIES)
    model, models = _codes(frame["model"], "models", MAX_MODELS)
    client, clients = _codes(frame.assign(client=frame.get("client", SOLE_CLIENT))["client"], "clients", MAX_CLIENTS)
    quality = _numbers(frame["quality"], 1, "Scale the scores to lie from 0 to 1.")
    cost = _numbers(frame["cost"], MAX_COST, "Give what the answer cost, in any one unit.")
    vectors = _own_vectors(frame, query) if embedding == OWN_VECTORS else embed(queries.tolist(), embedding)
    order = np.lexsort((cost, quality, client, model, query))
    return Log(
        queries, vectors, models, clients, query[order], model[order], client[order], quality[order], cost[order]
    )


def as_frame(log: Any, *more_columns: str) -> pd.DataFrame:
    try:
        frame = log if isinstance(log, pd.DataFrame) else pd.DataFrame(log)
    except (TypeError, ValueError) as error:
        raise InputError(f"log: expected a data frame, found {type(log).__name__}.") from error
    for column in ("query", "model", "quality", "cost", *more_columns):
        if column not in frame:
            raise InputError(f'The log has no column "{column}".\n{suggestion(column, map(str, frame.columns))}')
    if frame.empty:
        raise InputError("The log has no records.\nGive one row for each time that a model answered a query.")
    return frame


def _codes(column: pd.Series, unit: str, limit: int) -> tuple[Indices, NDArray[np.object_]]:
    if (missing := column.isna().to_numpy()).any():
        raise InputError(
            f'log, row {missing.argmax()}, column "{column.name}": no value.\nFill it in, or remove the row.'
        )
    codes, names = pd.factorize(np.array([str(each) for each in column], object), sort=True)
    require_within(len(names), limit, where="log", unit=unit, remedy="Give a part of it.")
    return codes.astype(np.intp), names


def _numbers(column: pd.Series, most: float, advice: str) -> Floats:
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if (bad := ~((values >= 0) & (values <= most))).any():
        row = int(bad.argmax())
        raise InputError(
            f'log, row {row}, column "{column.name}": expected a number from 0 to {most:g}, '
            f"found {clipped(str(column.iloc[row]))}.\n{advice}"
        )
    return values


def _own_vectors(frame: pd.DataFrame, query: Indices) -> Vectors:
    given = as_matrix(list(frame["vector"]), 'log, column "vector"').astype(np.float32, copy=False)
    vectors = given[np.unique(query, return_index=True)[1]]
    # Embedding services do not repeat themselves to the last digit.
    differs = np.linalg.norm(given - vectors[query], axis=1) > 0.05 * np.linalg.norm(given, axis=1)
    if differs.any():
        raise InputError(
            f'The query "{clipped(str(frame["query"].iloc[differs.argmax()]))}" has two different vectors.\n'
            "Give each query a text or an id of its own, and embed them all in one way."
        )
    return vectors
