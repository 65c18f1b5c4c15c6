"""Which edges are proposed, by forward selection on the correlations, and how much evidence each needs to stay."""

import math
from typing import Literal

import numpy as np
from numba import njit
from scipy.special import chdtrc, chdtri

from seatrial.data.graph.blocks import Blocks, propose_blocks
from seatrial.data.graph.mixed import MixedNetwork
from seatrial.data.graph.network import Network, share_out
from seatrial.data.graph.sample import RIDGE, Flags, Floats, Indices, Sample

Mode = Literal["balanced", "strict"]

# Much above this, forward selection among many columns would feed on noise and never stop.
_FALSE_PROPOSALS_PER_COLUMN = 0.25
# A pair of neighbours can each hide the other, so the search looks past steps that do not pay.
_PATIENCE = 3
_EXPLAINED = 100 * RIDGE


def select(sample: Sample, mode: Mode, jobs: int | None, blocks: Blocks | None = None) -> tuple[Network, float]:
    """The graph, and the evidence that each of its edges exceeds. `blocks` is for a table with categories."""
    nodes, rows = len(sample.columns), sample.freedom + 1
    pairs = max(1, nodes * (nodes - 1) // 2)
    # Pure noise passes this with 1 / sqrt(n) edges on average. Leave-one-out, at 2, trains on the most rows possible.
    strict = max(2.0, float(chdtri(1, 1 / (pairs * math.sqrt(rows)))))
    lowest = min(strict, float(chdtri(1, _FALSE_PROPOSALS_PER_COLUMN / max(2, nodes))))

    if blocks is None:
        proposed = np.zeros((nodes, nodes), bool)
        share_out(propose, np.arange(nodes), 30 * nodes**2, jobs, sample.correlations, sample.freedom, lowest, proposed)
        network = Network(sample, np.column_stack(np.divmod(np.flatnonzero(proposed), nodes)), jobs)
    else:
        network = MixedNetwork(
            sample, blocks, np.argwhere(propose_blocks(blocks, sample.freedom, lowest, _PATIENCE)), jobs
        )
    network.prune(lowest)
    bar = strict if mode == "strict" else balanced_bar(network.evidence[network.kept], strict, lowest, pairs, rows)
    network.prune(bar)
    return network, bar


def balanced_bar(evidence: Floats, strict: float, lowest: float, pairs: int, rows: int) -> float:
    """Lower the strict bar to where it lets in the most true edges less false ones, if that clearly beats staying.

    Noise alone would put `pairs * P(chi2 > t)` edges over a bar t; the rest of those found are true. Their lead must
    be over 0.75 log n, so the chance of lowering the bar for nothing vanishes as n grows.
    """
    weak = np.sort(evidence[evidence <= strict])[::-1]
    false = (pairs - len(evidence) + len(weak)) * chdtrc(1, weak)
    lead = np.arange(1, len(weak) + 1) - 2 * false
    if not len(weak) or lead.max() <= 0.75 * math.log(rows):
        return strict
    last = int(lead.argmax())
    return float(weak[last] + (weak[last + 1] if last + 1 < len(weak) else lowest)) / 2


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def propose(nodes: Indices, correlations: Floats, freedom: int, bar: float, proposed: Flags) -> None:
    """Mark, above the diagonal of `proposed`, the columns that each node takes while a step is worth `bar`."""
    count = len(correlations)
    most = min(count, int(freedom / max(2.0, math.log(freedom))))
    basis, taken = np.empty((most, count)), np.empty(most, np.intp)
    covariance, variance, worth = np.empty(count), np.empty(count), np.empty(count)
    for node in nodes:
        for column in range(count):
            covariance[column], variance[column] = correlations[node, column], 1.0
        variance[node] = 0.0
        balance, kept = 0.0, 0
        for size in range(most):
            chosen = taken[size] = _most_useful(covariance, variance, worth)
            if worth[chosen] == 0 or covariance[node] < _EXPLAINED:
                break
            left = max(covariance[node] - worth[chosen], RIDGE)
            balance += (freedom - size - 1.5) * math.log(covariance[node] / left) - bar
            if balance > 0:
                balance, kept = 0.0, size + 1
            elif size + 1 == kept + _PATIENCE:
                break
            _take_out(chosen, correlations[chosen], basis, size, covariance, variance)
        for step in range(kept):
            proposed[min(node, taken[step]), max(node, taken[step])] = True


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _most_useful(covariance: Floats, variance: Floats, worth: Floats) -> int:
    for column in range(len(worth)):
        fall = covariance[column] ** 2 / max(variance[column], _EXPLAINED)
        worth[column] = fall if variance[column] > _EXPLAINED else 0.0
    # Floats that are not negative order as their bits do, and a maximum of integers is vectorised.
    bits, top = worth.view(np.int64), 0
    for column in range(len(bits)):
        top = max(top, bits[column])
    chosen = 0
    while bits[chosen] != top:
        chosen += 1
    return chosen


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _take_out(chosen: int, with_chosen: Floats, basis: Floats, size: int, covariance: Floats, variance: Floats) -> None:
    """One Gram-Schmidt step: remove what `chosen` explains from every column's variance and covariance."""
    direction = basis[size]
    for column in range(len(direction)):
        direction[column] = with_chosen[column]
    for step in range(size):
        earlier, overlap = basis[step], basis[step, chosen]
        for column in range(len(direction)):
            direction[column] -= overlap * earlier[column]
    scale = 1 / math.sqrt(max(variance[chosen], _EXPLAINED))
    along = covariance[chosen] * scale
    for column in range(len(direction)):
        direction[column] *= scale
        covariance[column] -= along * direction[column]
        variance[column] -= direction[column] ** 2
