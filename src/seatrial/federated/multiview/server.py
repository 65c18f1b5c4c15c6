"""The server's three rounds: who holds what, the anchor graphs, and each party's labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from seatrial.core.checks import require_whole
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.parallel import limit_threads
from seatrial.core.progress import report_progress
from seatrial.engines.federation import FederationError, Message, Transport
from seatrial.engines.federation.connection import Federation
from seatrial.federated.multiview.alignment import Clustering, align
from seatrial.federated.multiview.pairs import number_objects, well_paired
from seatrial.federated.multiview.party import Party
from seatrial.federated.multiview.view import ClusteredGraph, View

MAX_CLUSTERS = 100
_GRAPHS_FOR_SHAPE = 3


def cluster_views(
    parties: Sequence[Party],
    n_clusters: int,
    *,
    aligned: bool = False,
    federation: Federation | None = None,
    seed: int = 0,
) -> Clustering:
    """Give every row of every party's view a cluster, numbered alike in all views.

    Args:
        parties: Two or more. Empty for a server, whose parties call `join_clustering`.
        n_clusters: How many clusters to find, from 2 to 100.
        aligned: Row i is the same object in every view.
        federation: Where the parties run. By default, in this process.
        seed: The source of all randomness.
    """
    require_whole(2, MAX_CLUSTERS, n_clusters=n_clusters)
    (federation := federation or Federation()).require_data(bool(parties), "view")
    with federation.open("multiview", [party.client() for party in parties]) as transport:
        return cluster(transport, int(n_clusters), aligned, seed)


def cluster(transport: Transport, clusters: int, aligned: bool = False, seed: int = 0) -> Clustering:
    views = _gather(transport, clusters, aligned, seed)
    with limit_threads(1):  # Rounding that moved with the number of cores would move the labels.
        clustering = align(views, seed)
    outcomes = {}
    for name, each in clustering.views.items():
        if caution := each.caution(clustering.reference):
            warn(caution)
        outcomes[name] = {
            "labels": each.labels.astype(np.uint8),
            "aligned": each.aligned,
            "clusters": clusters,
            "confidence": clustering.confidence if name == clustering.reference else each.whole_confidence,
            "caution": caution,
        }
    transport.send("labels", outcomes)
    return replace(clustering, traffic=transport.traffic)


def _gather(transport: Transport, clusters: int, aligned: bool, seed: int) -> list[View]:
    def read_graphs(name: str, reply: Message) -> list[ClusteredGraph]:
        return [ClusteredGraph.read(reply["graphs"][at], len(tokens[name]), clusters) for at in range(count)]

    tokens = transport.broadcast("describe", {"clusters": clusters}, read=_read_tokens)
    if aligned:
        tokens = _by_position(tokens)
    _require_two(transport)

    objects = number_objects(list(tokens.values()))
    if strangers := [name for name, own in zip(tokens, objects, strict=True) if tokens[name].any() and own.max() < 0]:
        warn(f"No id of {listing(strangers)} is in another view. Check that all write their ids alike, under one key.")
    # Only a view that must be placed by its shape needs several graphs, but then so does the reference.
    count = 1 if len(well_paired(objects, clusters)) == len(objects) else _GRAPHS_FOR_SHAPE
    asks = {name: {"clusters": clusters, "count": count, "seed": [seed, at]} for at, name in enumerate(tokens)}
    report_progress("Building anchor graphs", 0)
    graphs = transport.send("graphs", asks, read_graphs)
    _require_two(transport)
    objects = number_objects([tokens[name] for name in graphs])
    return [View(name, graphs[name], own, clusters) for name, own in zip(graphs, objects, strict=True)]


def _read_tokens(_: str, description: Message) -> NDArray[np.uint64]:
    rows, ids = description["rows"], description["ids"]
    if not (isinstance(rows, int) and rows > 0 and (ids is None or np.shape(ids) == (rows,))):
        raise ValueError("not a description of a view")
    return np.zeros(rows, np.uint64) if ids is None else np.asarray(ids, np.uint64)


def _by_position(tokens: Mapping[str, NDArray[np.uint64]]) -> dict[str, NDArray[np.uint64]]:
    if len({len(own) for own in tokens.values()}) > 1:
        sizes = ", ".join(f'"{name}" has {len(own):,}' for name, own in tokens.items())
        raise InputError(f"Aligned views need the same number of rows: {sizes}.\nPair the rows by an id column.")
    if named := [name for name, own in tokens.items() if own.any()]:
        raise InputError(f"Aligned views are paired by position, yet {listing(named)} gave ids.\nUse one of the two.")
    return {name: np.arange(1, len(own) + 1, dtype=np.uint64) for name, own in tokens.items()}


def _require_two(transport: Transport) -> None:
    if len(transport.clients) < 2:
        lost = "".join(f' "{name}" was lost: {reason}.' for name, reason in transport.failures.items())
        raise FederationError(
            f"Aligning takes two views or more, and there is only {listing(transport.clients)}.{lost}\n"
            "Run again with another."
        )
