"""Signs that a table does not meet the method's assumptions."""

from collections.abc import Hashable, Sequence

import numpy as np

from seatrial.core.errors import listing, warn
from seatrial.data.graph.network import Network
from seatrial.data.graph.sample import Flags

FEW_ROWS = 50


def caution(network: Network, names: Sequence[Hashable], *, ranks: bool) -> None:
    sample, nodes = network.sample, len(names)
    columns, rows = sample.columns, sample.freedom + 1

    def named(chosen: Flags) -> str:
        return listing([names[place] for place in np.flatnonzero(chosen).tolist()], 6)

    if rows < FEW_ROWS:
        warn(f"There are only {rows} rows to go on, so any but the strongest edges will be missed.")
    elif nodes:
        some = columns[:: nodes // 25 + 1]
        if (alike := np.einsum("ij,ij->", some[:, 1:], some[:, :-1]) / len(some)) > 0.2 + 2 / np.sqrt(rows):
            warn(
                f"Each row resembles the one before it (correlation {alike:.2f}). Unless the table was merely sorted, "
                "its rows are not independent, which makes false edges: name the batches, or difference a time series."
            )
        if not ranks and (wild := np.maximum(columns.max(axis=1), -columns.min(axis=1)) ** 2 > 0.5).any():
            warn(f"One row holds most of the variance of {named(wild)}, and can hide edges. Use the copula family.")
    if (exact := (network.noise > 0) & (network.noise < 1e-7)).any():
        warn(
            f"Other columns fix {named(exact)} exactly, as parts fix a total, so the edges and weights there mean "
            "little. Leave out one column of each such set."
        )
    if (crowded := network.noise == 0).any():
        warn(f"There are too few rows to weigh the neighbours of {named(crowded)} against each other.")
    edges, pairs = int(network.degree.sum()) // 2, nodes * (nodes - 1) // 2
    if nodes >= 8 and edges > 0.6 * pairs:
        warn(
            f"The graph holds {edges:,} of the {pairs:,} possible edges. Stacked batches, or a cause that no column "
            "records, make a graph this full: name the batches, if there are any."
        )
