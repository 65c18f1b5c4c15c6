"""A routing log, checked and embedded once, and each model's means in it. A query is held once, whoever answered."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.arrays import as_matrix
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped, listing, suggestion
from seatrial.federated.routing.embedding import OWN_VECTORS, Vectors, embed

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
MAX_QUERIES, MAX_MODELS, MAX_CLIENTS = 1_000_000, 500, 1_000
SOLE_CLIENT = "all"
SMALLEST_GROUP = 5
"""No vector that leaves a client is made of fewer distinct queries: a centre of one query is that query."""
RECORDS, QUALITY, QUALITY_SQUARED, COST, COST_SQUARED = range(5)
LEAST_COST_SHARE = 0.1
"""No query is expected to cost less than this share of its model's mean."""
_PSEUDO_RECORDS = 2


@dataclass(frozen=True, slots=True)
class Log:
    """`queries`, `models` and `clients` are sorted and distinct. The other arrays have one entry a record."""

    embedding: str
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
        return Log(self.embedding, *names, query, model, client, self.quality[kept], self.cost[kept])

    def by_client(self) -> dict[str, "Log"]:
        if len(self.clients) == 1:
            return {self.clients[0]: self}
        return {name: self.where(self.client == code) for code, name in enumerate(self.clients)}

    def fingerprints(self, *, text_only: bool = False) -> NDArray[np.uint64]:
        """A hash of each query, whatever spaces a spreadsheet or another writer left in it. They are stored."""
        texts = [" ".join(query.split()) for query in self.queries]
        if self.embedding == OWN_VECTORS and not text_only:  # It may be an id, which another log gives another query.
            texts = list(map("{} {} {}".format, texts, self.vectors.argmin(axis=1), self.vectors.argmax(axis=1)))
        digests = (hashlib.sha256(text.encode(errors="replace")).digest()[:8] for text in texts)
        return np.frombuffer(b"".join(digests), "<u8")

    def pooled(self) -> "Log":
        return replace(self, clients=np.array([SOLE_CLIENT], object), client=np.zeros_like(self.client))

    def totals(self) -> Floats:
        """(models, 5): the sums that `RECORDS` to `COST_SQUARED` index."""
        terms = (None, self.quality, self.quality**2, self.cost, self.cost**2)
        return np.column_stack([np.bincount(self.model, term, len(self.models)) for term in terms]).astype(np.float64)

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


def as_log(log: Any, embedding: str, name: str = "log") -> Log:
    """From a data frame, or what makes one, which errors call `name`. The order of its rows changes nothing."""
    if isinstance(log, Log):
        return log
    frame = as_frame(log, name, ["vector"] * (embedding == OWN_VECTORS))
    frame = frame.assign(client=frame.get("client", SOLE_CLIENT))
    query, queries = _codes(frame["query"], name, "queries", MAX_QUERIES)
    model, models = _codes(frame["model"], name, "models", MAX_MODELS)
    client, clients = _codes(frame["client"], name, "clients", MAX_CLIENTS)
    spellings = Counter(each.casefold().strip() for each in models)
    if twins := [each for each in models if spellings[each.casefold().strip()] > 1]:
        raise InputError(
            f"{name}: the models {listing(twins, 4)} differ only in letter case or spaces.\n"
            "Spell each model one way, or give different models names that differ more."
        )
    quality, cost = quality_and_cost(frame, name)
    vectors = _own_vectors(frame, query) if embedding == OWN_VECTORS else embed(queries.tolist(), embedding)
    order = np.lexsort((cost, quality, client, model, query))
    records: list[Any] = [each[order] for each in (query, model, client, quality, cost)]
    return Log(embedding, queries, vectors, models, clients, *records)


def as_frame(log: Any, name: str = "log", more_columns: Sequence[str] = ()) -> pd.DataFrame:
    try:
        frame = log if isinstance(log, pd.DataFrame) else pd.DataFrame(log)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected a data frame, found {type(log).__name__}.") from error
    for column in ("query", "model", "quality", "cost", *more_columns):
        if column not in frame:
            raise InputError(f'{name} has no column "{column}".\n{suggestion(column, map(str, frame.columns))}')
    if frame.empty:
        raise InputError(f"{name} has no records.\nGive one row for each time that a model answered a query.")
    return frame


def quality_and_cost(frame: pd.DataFrame, name: str = "log") -> tuple[Floats, Floats]:
    quality = _numbers(frame["quality"], name, 1, "Scale the scores to lie from 0 to 1: divide percentages by 100.")
    return quality, _numbers(frame["cost"], name, 1e15, "Give what the answer cost, in any one unit.")


def _codes(column: pd.Series, name: str, unit: str, limit: int) -> tuple[Indices, NDArray[np.object_]]:
    if (missing := column.isna().to_numpy()).any():
        raise InputError(
            f'{name}, row {missing.argmax()}, column "{column.name}": no value.\nFill it in, or remove it.'
        )
    codes, values = pd.factorize(np.array([str(each) for each in column], object), sort=True)
    require_within(len(values), limit, where=name, unit=unit, remedy="Give a part of it.")
    return codes.astype(np.intp), values


def _numbers(column: pd.Series, name: str, most: float, advice: str) -> Floats:
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if (bad := ~((values >= 0) & (values <= most))).any():
        row = int(bad.argmax())
        raise InputError(
            f'{name}, row {row}, column "{column.name}": expected a number from 0 to {most:g}, '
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


def model_means(totals: Floats) -> tuple[Floats, Floats]:
    """Quality is pulled a little towards the mean of all, so that one lucky answer does not make a model the best."""
    records, quality = totals[:, RECORDS], totals[:, QUALITY]
    pulled = (quality + _PSEUDO_RECORDS * quality.sum() / records.sum()) / (records + _PSEUDO_RECORDS)
    return pulled.clip(1e-4, 1 - 1e-4), totals[:, COST] / records


def cost_unit(mean_cost: Floats) -> Floats:
    """Costs are learnt relative to their model's mean, or the dear models drown the cheap. A free one has none."""
    return np.where(mean_cost > 0, mean_cost, 1.0)
