"""The normalisation that a network's inputs get before they reach it, as a step of the network."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError
from seatrial.core.wording import count
from seatrial.models.lipschitz.network.folding import EPSILON, as_layers, folded
from seatrial.models.lipschitz.network.layers import Network
from seatrial.models.lipschitz.network.steps import Graph, Scale


def with_normalisation(network: Network, mean: Sequence[float], std: Sequence[float]) -> Network:
    """The network that first takes (x - `mean`) / `std`, so that bounds and radii are in the units of x.

    Each holds one number, or one for each channel. If `network` was read with `after_scaler`, they join that scaler.

    >>> from seatrial.models.lipschitz import as_network
    >>> with_normalisation(as_network([[[3.0]]]), mean=[1.0], std=[0.5])([[2.0]]).tolist()
    [[6.0]]
    """
    graph = network.graph
    channels = graph.shape[0] if len(graph.shape) > 1 else 1
    for name, given in (("mean", mean), ("std", std)):
        if len(given) not in (1, channels):
            raise InputError(
                f"{argument(name)} has {count(len(given), 'number')}, and the network's input has "
                f"{count(channels, 'channel')}.\nGive one number, or one for each channel."
            )
    if not (all(map(math.isfinite, mean)) and all(1e-100 < each < 1e100 for each in std)):
        raise InputError(f"expected a finite {argument('mean')} and a {argument('std')} above 0, found {mean}, {std}.")
    centres, spreads = (np.asarray(each, np.float64).repeat(network.inputs // len(each)) for each in (mean, std))
    factor, shift = 1 / spreads, -centres / spreads
    if network.scaler is not None:
        return replace(network, scaler=(factor * network.scaler[0], shift * network.scaler[0] + network.scaler[1]))
    if (spreads == 1).all() and not centres.any():
        return network
    first = Scale("normalisation", (0,), graph.shape, factor, shift, EPSILON * factor)
    later = (replace(step, sources=tuple(source + 1 for source in step.sources)) for step in graph.steps)
    graph = folded(Graph(graph.shape, (first, *later)))
    layers = as_layers(graph)
    return replace(network, layers=layers or (), _graph=None if layers else graph)
