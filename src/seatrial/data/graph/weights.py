"""Step 6: how strong each edge is, from the slopes at its two ends."""

import numpy as np

from seatrial.data.graph.network import Network
from seatrial.data.graph.sample import RIDGE, Floats


def partial_correlations(network: Network) -> Floats:
    """For each kept edge, the correlation of its two columns with all the others held fixed."""
    owners, others, noise = network.owners, network.others, network.noise
    if (crowded := noise == 0).any():
        # A row of the precision matrix times a column of the correlations is 1, which gives the missing diagonal.
        shares = network.alive * network.slope * network.sample.correlations[owners, others]
        precision = 1 + np.bincount(others, shares / np.maximum(noise[owners], RIDGE), len(noise))
        noise = np.where(crowded, 1 / np.maximum(precision, 1), noise)
    return np.clip(_pooled(network, network.slope * np.sqrt(noise[others] / noise[owners])), -1, 1)


def couplings(network: Network) -> Floats:
    """For each kept edge, J in P(x) ~ exp(sum J x_i x_j + ...), with each column coded as -1 and 1."""
    half_steps = np.ptp(network.sample.columns, axis=1) / 2
    return _pooled(network, network.logit_slope * half_steps[network.others] / 2)


def _pooled(network: Network, by_end: Floats) -> Floats:
    return (network.trust * by_end)[network.ends[network.kept]].sum(axis=1)
