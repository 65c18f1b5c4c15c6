"""How the chosen centers serve the clients, gathered a chunk at a time for the report."""

import numpy as np
from numba import njit

from seatrial.core.arrays import FloatArray
from seatrial.core.figures import MAX_POINTS
from seatrial.data.fair_centers.scans import Floats, Rows, nearest
from seatrial.data.fair_centers.space import Space
from seatrial.data.fair_centers.stream import Chunk

_BINS, _FARTHEST = 30, 20


class Service:
    def __init__(self, centers: FloatArray, space: Space, radius: float):
        self.centers, self.space = space.embed(centers, "X"), space
        self.client_counts, self.radii = np.zeros(len(centers), np.int64), np.zeros(len(centers))
        self.group_radii: dict[tuple[str, str], float] = {}
        self.edges: Floats = np.linspace(0, radius or 1, _BINS + 1)
        self.histogram = np.zeros(_BINS, np.int64)
        self.farthest: list[tuple[float, int, int, FloatArray]] = []
        """The distance, row, center and values of the worst served clients, the worst first."""
        self.sample, self._stride = centers[:0], 1
        """Clients taken evenly, for a figure."""

    def add(self, clients: Chunk) -> Rows:
        """Count these clients in, and return the nearest center of each."""
        owners, keys = nearest(clients.points, self.centers, self.space.squared)
        distances, first, top = self.space.distance(keys), clients.first_row, self.edges[-1]
        self.client_counts += np.bincount(owners, minlength=len(self.centers))
        _raise_to(self.radii, owners, distances)
        self.histogram += np.histogram(np.minimum(distances, top), _BINS, (0, top))[0]
        # At least 20 clients are as far as the 20th of any subset, so only those need sorting.
        far = np.flatnonzero(distances >= np.sort(distances[:: 1 + len(keys) // 2_000])[-_FARTHEST:][0])
        worst = far[np.argsort(-distances[far], kind="stable")[:_FARTHEST]]
        self.farthest += [(distances[row], first + row, owners[row], clients.raw[row].copy()) for row in worst]
        self.farthest = sorted(self.farthest, key=lambda client: -client[0])[:_FARTHEST]
        labels = clients.labels
        _raise_to(radii := np.zeros(len(labels.combinations)), labels.codes, distances)
        for combination, radius in zip(labels.combinations, radii, strict=True):
            for group in zip(labels.columns, combination, strict=True):
                self.group_radii[group] = max(radius, self.group_radii.get(group, 0.0))
        while first + len(keys) > MAX_POINTS * self._stride:
            self.sample, self._stride = self.sample[::2], 2 * self._stride
        self.sample = np.concatenate([self.sample, clients.raw[-first % self._stride :: self._stride]])
        return owners


@njit(cache=True, nogil=True)
def _raise_to(maxima: Floats, indices: Rows, values: Floats) -> None:
    """`np.maximum.at`, which took a fifth of a bare fit."""
    for row in range(len(values)):
        maxima[indices[row]] = max(maxima[indices[row]], values[row])
