"""A client: it keeps its rows and its anchors, and sends graphs."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_score

from seatrial.core.arguments import argument, with_flag
from seatrial.core.arrays import FloatArray, as_matrix
from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.parallel import limit_threads
from seatrial.core.result import Reportable, Result
from seatrial.engines.federation import Client, Message, Traffic
from seatrial.engines.federation.address import shared_secret
from seatrial.engines.federation.connection import Server
from seatrial.federated.multiview.anchors import (
    ROWS_PER_ANCHOR,
    AnchorGraph,
    Labels,
    link,
    most_typical,
    one_hot,
    place_anchors,
)
from seatrial.federated.multiview.categories import signatures
from seatrial.federated.multiview.view import NO_ID

ID_KEY_VARIABLE = "SEATRIAL_ID_KEY"
_ANCHORS_PER_CLUSTER = 2
_FEWEST_ROWS = 20
_SILHOUETTE_ROWS = 1000


class Party:
    """One owner's view, whose rows stay in this object.

    Args:
        name: What the results call the view.
        rows: An (n, d) array or data frame of numbers.
        ids: Each row's object, or `None` where unknown. They leave only as hashes, keyed by SEATRIAL_ID_KEY.
        scale: Whether to standardise the columns.
        keep: The names or indices of columns that are measurements, though they look like ids.
        source: What errors call the view, if not `name`.
    """

    def __init__(
        self,
        name: str,
        rows: Any,
        *,
        ids: Sequence[Any] | None = None,
        scale: bool = True,
        keep: Collection[Any] = (),
        source: str = "",
    ):
        self.name = name
        self._source = name = source or name
        matrix = as_matrix(rows, name)
        self._columns = list(getattr(rows, "columns", ()))
        _refuse_id_columns(matrix, self._columns or range(matrix.shape[1]), keep, name)
        # Rounding leaves a constant column a tiny spread, which scaling would blow up.
        varies = matrix.max(axis=0) > matrix.min(axis=0)
        if not varies.any():
            raise InputError(f"{name}: all its rows are the same.\nGive columns that tell them apart.")
        self._centre = matrix.mean(axis=0, dtype=np.float64)
        spreads = matrix.std(axis=0, dtype=np.float64)
        self._gain = varies / np.where(varies, spreads if scale else spreads.max(), 1)
        self._rows = self._standard(matrix)
        self._id_key = os.environ.get(ID_KEY_VARIABLE, "")
        self._tokens = None if ids is None else _tokens(ids, len(matrix), name, self._id_key)
        self._home: tuple[FloatArray, AnchorGraph] | None = None
        self.outcome: Message = {}
        """What the server sent last: `labels`, `aligned`, `confidence`, `clusters` and `caution`."""

    def client(self) -> Client:
        return Client(self.name, {"describe": self._describe, "graphs": self._graphs, "labels": self._labels})

    def predict(self, rows: Any) -> Labels:
        """The clusters of new `rows`, by the votes of their nearest anchors. A data frame's columns go by name."""
        if self._home is None or not self.outcome:
            raise InputError(f"{self._source} has no clusters yet.\nCall `cluster_views` or `join_clustering` first.")
        if self._columns and hasattr(rows, "columns"):
            if missing := [name for name in self._columns if name not in rows.columns]:
                raise InputError(f"The new rows lack {listing(missing)}.\nGive the columns of {self._source}.")
            rows = rows[self._columns]
        matrix, (anchors, graph) = as_matrix(rows, self._source), self._home
        if matrix.shape[1] != len(self._gain):
            raise InputError(f"{self._source} was fitted on {len(self._gain)} columns, found {matrix.shape[1]}.")
        votes = graph.at_anchors(one_hot(self.outcome["labels"], self.outcome["clusters"]))
        return (link(self._standard(matrix), anchors, self.outcome["clusters"]).matrix @ votes).argmax(axis=1)

    def _standard(self, matrix: FloatArray) -> FloatArray:
        return (matrix - self._centre) * self._gain

    def _describe(self, ask: Message) -> Message:
        needed = max(_FEWEST_ROWS, ask["clusters"] * _ANCHORS_PER_CLUSTER * ROWS_PER_ANCHOR)
        if len(self._rows) < needed:
            raise InputError(
                f"{self._source}: {ask['clusters']} clusters need at least {needed} rows, found {len(self._rows)}.\n"
                "Ask for fewer clusters, or give more rows."
            )
        return {"rows": len(self._rows), "ids": self._tokens}

    def _graphs(self, ask: Message) -> Message:
        with limit_threads(1):
            made = [
                self._graph(ask["clusters"], np.random.default_rng([*ask["seed"], at])) for at in range(ask["count"])
            ]
        made.insert(0, made.pop(most_typical([message["labels"] for _, _, message in made], ask["clusters"])))
        self._home = made[0][:2]
        return {"graphs": [message for _, _, message in made]}

    def _graph(self, clusters: int, rng: np.random.Generator) -> tuple[FloatArray, AnchorGraph, Message]:
        anchors = place_anchors(self._rows, clusters, rng)
        if len(anchors) < max(clusters, 2):
            raise InputError(
                f"{self._source}: too few of its rows differ to make {clusters} clusters.\n"
                "Ask for fewer clusters, or give more columns."
            )
        graph = link(self._rows, anchors, clusters)
        labels, points = graph.categories(clusters, rng)
        sizes = np.maximum(np.bincount(labels, minlength=clusters), 1)
        # Two halves of the rows show how much of the shape is sampling error.
        half = rng.random(len(labels)) < 0.5
        gaps, *halves = (self._gaps(np.where(kept, labels, -1), clusters) for kept in (True, half, ~half))
        some = rng.permutation(len(labels))[:_SILHOUETTE_ROWS]
        crispness = silhouette_score(points[some], labels[some]) if len(set(labels[some])) > 1 else -1
        message = {
            "nearest": graph.nearest,
            "weights": graph.weights,
            "anchors": graph.anchor_count,
            "labels": labels.astype(np.uint8),
            "gaps": gaps / (gaps.max() or 1),
            "noise": 1 - np.sum(signatures(halves[0]) * signatures(halves[1])) ** 2,
            # The second term keeps a view with one giant category and a few specks from leading.
            "quality": crispness + np.log(sizes * clusters / len(labels)).mean(),
        }
        return anchors, graph, message

    def _gaps(self, labels: Labels, clusters: int) -> FloatArray:
        means = np.array([_trimmed_mean(self._rows[labels == category]) for category in range(clusters)])
        return cdist(means, means)

    def _labels(self, outcome: Message) -> Message:
        self.outcome = outcome
        return {}


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class PartyLabels(Reportable):
    """What the party `name` receives: each row's cluster in `labels`, and in `aligned` whether that is trusted.

    `confidence` is its view's score, `caution` says why that is a guess if it is, and `traffic` counts the bytes.
    """

    name: str
    labels: Labels
    aligned: NDArray[np.bool_]
    confidence: float | None
    caution: str | None
    traffic: Traffic

    def report(self) -> Result:
        """The confidence, and each row's cluster."""
        from seatrial.federated.multiview.report import party_report

        return party_report(self)


def join_clustering(party: Party, server: Server) -> PartyLabels:
    """Take part, as this `party`, in the `cluster_views` that the `server` runs."""
    if party._tokens is not None and shared_secret() and not party._id_key:
        raise InputError(
            f"{ID_KEY_VARIABLE} is not set, so the server could test guesses at the ids against their hashes.\n"
            "Set it to a long random secret that all parties share, and that the server does not know."
        )
    traffic = server.answer("multiview", party.client())
    labels, aligned, confidence, caution = (
        party.outcome[key] for key in ("labels", "aligned", "confidence", "caution")
    )
    if caution:
        warn(caution)
    return PartyLabels(party.name, labels, aligned, confidence, caution, traffic)


def _refuse_id_columns(matrix: FloatArray, columns: Iterable[Any], keep: Collection[Any], name: str) -> None:
    for column, values, span in zip(columns, matrix.T, np.ptp(matrix, axis=0), strict=True):
        suspect = column not in keep and (span == len(values) - 1 or re.search(r"(?i)(^|[\W_])id$", str(column)))
        if suspect and (values % 1 == 0).all() and len(set(values)) == len(values) >= _FEWEST_ROWS:
            raise InputError(
                f'{name}: "{column}" looks like an id, which as a measurement would distort the clusters.\n'
                f"Give it as {argument('ids')} if the views share it, remove it{with_flag('drop')} if not, "
                f"or name it in {argument('keep')} if it is a measurement."
            )


def _trimmed_mean(rows: FloatArray) -> FloatArray:
    """Without rows so far out that they alone would move it."""
    if len(rows) == 0:
        return np.zeros(rows.shape[1])
    distances = cdist(rows, rows.mean(axis=0, keepdims=True))[:, 0]
    return rows[distances <= 5 * np.median(distances)].mean(axis=0)


def _tokens(ids: Sequence[Any], rows: int, name: str, key: str) -> NDArray[np.uint64]:
    values = np.asarray(ids, dtype=object)
    if values.shape != (rows,):
        raise InputError(f"{name}: expected one id for each of its {rows:,} rows, found shape {values.shape}.")
    keyed = hashlib.blake2b(key=hashlib.sha256(key.encode(errors="replace")).digest(), digest_size=8)
    tokens, seen = np.full(rows, NO_ID, np.uint64), dict[str, int]()
    for row in np.flatnonzero(~pd.isna(values)).tolist():
        if not (text := _spelling(values[row])):
            continue
        if seen.setdefault(text, row) != row:
            raise InputError(
                f'{name}: rows {seen[text]} and {row} have the same id, "{clipped(text)}".\n'
                "Give each object one row, and leave an unknown id empty."
            )
        digest = keyed.copy()
        digest.update(text.encode(errors="replace"))
        tokens[row] = int.from_bytes(digest.digest()) or 1
    return tokens


def _spelling(value: Any) -> str:
    """A column of whole numbers with gaps is often saved as floats, so 17.0 is 17."""
    text = unicodedata.normalize("NFC", str(value)).strip()
    whole, point, zeros = text.partition(".")
    return whole if point and zeros == "0" and whole.removeprefix("-").isdecimal() else text
