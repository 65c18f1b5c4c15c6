"""A view as the server knows it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse.csgraph import shortest_path

from seatrial.core.arrays import FloatArray
from seatrial.engines.federation import Message
from seatrial.federated.multiview.anchors import MAX_ANCHORS, AnchorGraph, Labels, one_hot

NO_ID = 0


@dataclass(frozen=True)
class ClusteredGraph:
    """One anchor graph, with the categories that its party found in it."""

    graph: AnchorGraph
    labels: Labels
    gaps: FloatArray
    """The distances between the categories' means, as shares of the largest."""
    noise: float
    """One less the squared correlation of those distances in two halves of the rows."""
    quality: float

    @cached_property
    def paths(self) -> FloatArray | None:
        return path_distances(self.graph, self.labels, len(self.gaps))

    @classmethod
    def read(cls, sent: Message, rows: int, clusters: int) -> "ClusteredGraph":
        """Raises `ValueError` for what no party of ours would send."""
        nearest, weights, labels, gaps = (np.asarray(sent[key]) for key in ("nearest", "weights", "labels", "gaps"))
        if not (
            (nearest.dtype.name, labels.dtype.name, nearest.ndim) == ("uint16", "uint8", 2)
            and (nearest.shape, labels.shape, gaps.shape) == (weights.shape, (rows,), (clusters, clusters))
            and len(nearest) == rows
            and max(nearest.max(), 1) < sent["anchors"] <= MAX_ANCHORS
            and labels.max() < clusters
            and weights.min() >= 0
            and np.isfinite([weights.sum(), gaps.sum(), sent["noise"], sent["quality"]]).all()
        ):
            raise ValueError("not an anchor graph")
        return cls(
            AnchorGraph(nearest, weights, sent["anchors"]), labels.astype(np.intp), gaps, sent["noise"], sent["quality"]
        )


@dataclass(frozen=True)
class View:
    name: str
    graphs: list[ClusteredGraph]
    """The most typical first. The others show how much of it is chance."""
    objects: Labels
    """For each row, the number of its object if another view has that too, else -1."""
    clusters: int

    def __len__(self) -> int:
        return len(self.objects)

    @property
    def best(self) -> ClusteredGraph:
        return self.graphs[0]

    @cached_property
    def embedding(self) -> FloatArray:
        return self.best.graph.embedding(self.clusters)


def path_distances(graph: AnchorGraph, labels: Labels, clusters: int) -> FloatArray | None:
    """The distances between categories along the anchor graph; `None` if it falls apart between them."""
    affinity = graph.affinity
    own = np.sqrt(np.maximum(np.diag(affinity), 1e-300))
    overlap = affinity / own / own[:, None]
    lengths = np.where(overlap > 0, 1 - np.log(np.clip(overlap, 1e-300, 1)), 0)
    paths = shortest_path(lengths, method="D", directed=False)
    mass = graph.matrix.T @ one_hot(labels, clusters).astype(np.float64)
    mass /= np.maximum(mass.sum(axis=0), 1e-12)
    apart = np.isinf(paths)
    if (mass.T @ apart @ mass).max() > 0.5:
        return None
    squares = mass.T @ np.where(apart, 1.5 * paths[~apart].max(), paths) ** 2 @ mass
    # Less each category's own spread, as the distance between two means is in Euclidean space.
    spread = np.diag(squares) / 2
    return np.sqrt(np.maximum(squares - spread - spread[:, None], 0))
