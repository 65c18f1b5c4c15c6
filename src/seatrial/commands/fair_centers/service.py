"""How the chosen centers serve the clients, gathered a block at a time."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.commands.fair_centers.inputs import Inputs
from seatrial.core.arrays import FloatArray
from seatrial.core.figures import MAX_POINTS
from seatrial.data.fair_centers import FairCenters
from seatrial.data.fair_centers.groups import label_of

_BINS, _CELLS_PER_BLOCK, _FARTHEST = 30, 1 << 21, 20


@dataclass
class Service:
    served: NDArray[np.int64]
    """How many clients are nearest to each center."""
    reaches: NDArray[np.float64]
    """The distance to each center's farthest client."""
    edges: NDArray[np.float64]
    heights: NDArray[np.int64]
    sample: FloatArray
    """Clients taken evenly, for a figure."""
    farthest: list[tuple[float, int, int, NDArray[np.float64]]] = field(default_factory=list)
    """The distance, row, center and place of the worst served, the worst first."""
    group_radii: dict[tuple[str, str], float] = field(default_factory=dict)


def measure_service(fit: FairCenters, inputs: Inputs) -> Service:
    k, stride = len(fit.center_indices_), 1
    edges = np.linspace(0, fit.radius_ or 1, _BINS + 1)
    found = Service(np.zeros(k, np.int64), np.zeros(k), edges, np.zeros(_BINS, np.int64), fit.cluster_centers_[:0])
    for table in inputs.clients:
        points = inputs.points(table)
        owners, distances, step = np.empty(len(points), np.int64), np.empty(len(points)), _CELLS_PER_BLOCK // k
        for start in range(0, len(points), step):
            block = fit.transform(points[start : start + step])
            owners[start : start + step], distances[start : start + step] = block.argmin(axis=1), block.min(axis=1)
        found.served += np.bincount(owners, minlength=k)
        np.maximum.at(found.reaches, owners, distances)
        found.heights += np.histogram(np.minimum(distances, edges[-1]), edges)[0]
        worst = np.argsort(-distances, kind="stable")[:_FARTHEST]
        found.farthest += [(distances[at], table.first_row + at, owners[at], points[at].copy()) for at in worst]
        found.farthest = sorted(found.farthest, key=lambda client: -client[0])[:_FARTHEST]
        for column, labels in inputs.groups(table).items():
            for label, radius in pd.Series(distances).groupby(labels, dropna=False).max().items():
                group = column, label_of(label)
                found.group_radii[group] = max(radius, found.group_radii.get(group, 0.0))
        found.sample = np.concatenate([found.sample, points[-table.first_row % stride :: stride]])
        while len(found.sample) > MAX_POINTS:
            found.sample, stride = found.sample[::2], 2 * stride
    return found


def labels_of_centers(fit: FairCenters, inputs: Inputs) -> dict[str, list[str | None]]:
    """The centers' cells in the group columns and the label column."""
    cells: dict[str, list[str | None]] = {name: [] for name in filter(None, [inputs.label, *inputs.group_columns])}
    for table in inputs.suppliers:
        places = fit.center_indices_ - table.first_row
        if len(places := places[(places >= 0) & (places < len(table))]):
            for name, column in cells.items():
                column.extend(table.labels(name, allow_missing=True)[places])
    return cells
