"""Step 5: how much evidence an edge needs, which is to say how few rows the cross-validation trains on."""

import math
from typing import Literal

import numpy as np
from scipy.special import chdtrc, chdtri

from seatrial.data.graph.network import Network, share_out
from seatrial.data.graph.propose import propose
from seatrial.data.graph.sample import Floats, Sample

Mode = Literal["balanced", "strict"]

# Much above this, forward selection among many columns would feed on noise and never stop.
_FALSE_PROPOSALS_PER_COLUMN = 0.25


def select(sample: Sample, mode: Mode, jobs: int | None) -> tuple[Network, float]:
    """The graph, and the evidence that each of its edges exceeds."""
    nodes, rows = len(sample.columns), sample.freedom + 1
    pairs = max(1, nodes * (nodes - 1) // 2)
    # Pure noise passes this with 1 / sqrt(n) edges on average. Leave-one-out, at 2, trains on the most rows possible.
    strict = max(2.0, float(chdtri(1, 1 / (pairs * math.sqrt(rows)))))
    lowest = min(strict, float(chdtri(1, _FALSE_PROPOSALS_PER_COLUMN / max(2, nodes))))

    proposed = np.zeros((nodes, nodes), bool)
    share_out(propose, np.arange(nodes), 30 * nodes**2, jobs, sample.correlations, sample.freedom, lowest, proposed)
    network = Network(sample, np.column_stack(np.divmod(np.flatnonzero(proposed), nodes)), jobs)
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
