"""Local bounds for many rows: what they cost, and each one's search and check."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice, require_within
from seatrial.core.errors import InputError
from seatrial.core.parallel import blas_threads
from seatrial.core.progress import track
from seatrial.models.lipschitz.local.ascent import RANK
from seatrial.models.lipschitz.local.lowering import lowered
from seatrial.models.lipschitz.local.search import ROUNDS, SWEEPS, Search
from seatrial.models.lipschitz.local.sectors import Gate
from seatrial.models.lipschitz.local.verifier import LocalProof, Norm, Verifier
from seatrial.models.lipschitz.network.models import as_network
from seatrial.models.lipschitz.network.steps import Array, Convolution, Dense, Graph

MAX_BYTES = 8 << 30
NORMS = ("euclidean", "max")
# What a step's calls, and one pass over a number in memory, take in the time of an operation of a matrix product.
_CALL_COST, _MEMORY_COST = 1e6, 150
_THREADS_FROM = 1e10
# A claim is this much below what was proved, so that it is proved again where sums are rounded in another order.
_CLAIMED = 1 - 1e-6


@dataclass(frozen=True, slots=True, eq=False)
class LocalRadius:
    """What is claimed for one row."""

    radius: float
    proof: LocalProof


@dataclass(frozen=True, slots=True, eq=False)
class LocalCertificate:
    """The proofs of the radii that came from local bounds. It holds no row, and proves nothing until it is checked."""

    norm: Norm
    """The norm in which moves are measured."""
    rows: Mapping[int, LocalRadius] = field(repr=False)
    """By the number of the row."""


class LocalRows:
    """A graph, made ready for one row after another."""

    def __init__(self, graph: Graph, norm: Norm):
        self._graph, self._norm = lowered(graph), norm
        self.cost, self.bytes = _cost_and_bytes(self._graph)
        """For one row: about how many floating-point operations, and the most memory."""

    def radii(self, rows: Array, predicted: Array, known: Array, chosen: Iterable[int], seed: int) -> LocalCertificate:
        """Proofs for those of the `chosen` rows that get more than their `known` radius."""
        found = {}
        with self._running():
            search, verifier = Search(self._graph, self._norm, seed), Verifier(self._graph, self._norm)
            for row in track(chosen, "Certifying rows"):
                if proof := search.for_radius(rows[row], predicted[row], known[row]):
                    radius = verifier.radius(rows[row], predicted[row], proof) * _CLAIMED
                    if radius > known[row]:
                        found[int(row)] = LocalRadius(radius, proof)
        return LocalCertificate(self._norm, found)

    def check(self, rows: Array, predicted: Array, certificate: LocalCertificate) -> None:
        """Raise `InputError` unless every claim is proved."""
        with self._running():
            verifier = Verifier(self._graph, self._norm)
            for row, claim in track(certificate.rows.items(), "Checking rows"):
                if not (
                    0 <= row < len(rows) and verifier.radius(rows[row], predicted[row], claim.proof) >= claim.radius
                ):
                    raise InputError(
                        f"local_certificate: it does not prove its radius for row {row}.\nGive the network, the "
                        "rows in their order, and the options that it was made with. If they changed, make a new one."
                    )

    def bounds(self, rows: Array, ball: float, seed: int) -> Array:
        with self._running():
            search, verifier = Search(self._graph, self._norm, seed), Verifier(self._graph, self._norm)
            proofs = ((row, search.for_bound(row, ball)) for row in track(rows, "Bounding rows"))
            return np.array([verifier.bound(row, proof) if proof else math.inf for row, proof in proofs])

    def _running(self) -> Any:
        remedy = f"Export the network for a smaller input, or give {argument('local', False)}."
        require_within(self.bytes, MAX_BYTES, where="a local bound", unit="bytes of matrices", remedy=remedy)
        return blas_threads(1 if self.cost < _THREADS_FROM * SWEEPS else None)


def _cost_and_bytes(graph: Graph) -> tuple[float, int]:
    """The cost is for half of the neurons unstable, and the memory for all of them."""
    sizes, unread = list(map(math.prod, graph.shapes)), graph.readers
    count, most, live, sweep, climb, entries = sizes[0], sizes[0], {0}, 0.0, 0.0, 0
    for tensor, step in enumerate(graph.steps, 1):
        entering = sum(sizes[each] for each in live)
        unread.subtract(step.sources)
        live = {each for each in live if unread[each]} | {tensor}
        leaving, each_generator = sum(sizes[each] for each in live), _MEMORY_COST * step.size
        if isinstance(step, Dense | Convolution):
            taps = math.prod(step.weight.shape[2:])
            each_generator += step.size * (2 * step.weight[0].size + _MEMORY_COST * (taps - 1) / 2)
        sweep, climb = sweep + count * each_generator, climb + 2 * RANK * each_generator + _CALL_COST
        if isinstance(step, Gate):
            sweep += (count > entering) * entering**2 * (count + entering / 3) + 20 * _CALL_COST
            count, most = min(count, entering), min(most, entering)
            sweep += count**2 * (step.size / 2 + count + leaving)
            count, most = count + step.size // 2, most + step.size
        entries = max(entries, most * (entering + leaving))
    return (SWEEPS + 1) * sweep + SWEEPS * ROUNDS * climb, 8 * 3 * entries


def local_bounds(network: Any, data: Any, radius: float, *, norm: Norm = "euclidean", seed: int = 0) -> Array:
    """For each row of `data`, a certified Lipschitz bound between any two points within `radius` of it.

    `network` is anything that `as_network` takes. The input's moves are measured in `norm`, "euclidean" or "max", and
    the output's in Euclidean length. A bound is infinite where none was found, as when a layer norm's input can become
    constant. `seed` is the source of all randomness.

    >>> steeper_on_the_left = [[[1.0], [-1.0]], [[1.0, 3.0]]]
    >>> local_bounds(steeper_on_the_left, [[2.0], [-2.0]], radius=1).round(3).tolist()
    [1.0, 3.0]
    """
    require_choice(NORMS, norm=norm)
    if not 0 < radius < math.inf:
        raise InputError(f"radius must be above 0 and finite, found {radius}.")
    network = as_network(network)
    return LocalRows(network.graph, norm).bounds(network.scaled(data), radius, seed)
