"""The normalisation that a network's inputs get before they reach it, as a step of the network."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError
from seatrial.core.wording import count
from seatrial.models.lipschitz.network.folding import EPSILON, as_layers, folded
from seatrial.models.lipschitz.network.layers import Network
from seatrial.models.lipschitz.network.steps import Graph, Scale

_ROWS_LOOKED_AT = 256
# In standard deviations. Inputs that fit lie 1 from the mean, and those normalised twice over 3 at the usual settings.
_FARTHEST_SPREAD = 2.5


def with_normalisation(network: Network, mean: Sequence[float], std: Sequence[float]) -> Network:
    """The network that first takes (x - `mean`) / `std`, so that bounds and radii are in the units of x.

    Each holds one number, or one for each channel. If `network` was read with `after_scaler`, they join that scaler.

    >>> from seatrial.models.lipschitz import as_network
    >>> with_normalisation(as_network([[[3.0]]]), mean=[1.0], std=[0.5])([[2.0]]).tolist()
    [[6.0]]
    """
    graph = network.graph
    channels = network.input_shape[0] if len(network.input_shape) > 1 else 1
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


def require_same_units(rows: FloatArray, mean: Sequence[float], std: Sequence[float]) -> None:
    """Refuse pixels in [0, 1] with the statistics of bytes, and the reverse. Either scales every result by 255."""
    sample = rows[:: max(1, len(rows) // _ROWS_LOOKED_AT)]
    centres, spreads = (np.repeat(each, rows.shape[1] // len(each)) for each in (mean, std))
    both = f"{argument('mean')} and {argument('std')}"
    if ((sample >= 0) & (sample <= 1)).all():
        if max(mean) > 1 or max(std) > 10:
            raise InputError(
                f"data: its values lie in [0, 1], as bytes are divided by 255, and {both} are for larger ones.\n"
                "Divide both by 255."
            )
    elif min(mean) > 0 and max(*mean, *std) < 1 and (((sample - centres) / spreads) ** 2).mean() > _FARTHEST_SPREAD**2:
        raise InputError(
            f"data: its values run from {rows.min():g} to {rows.max():g}, and {both} are for values in [0, 1].\n"
            f"Divide pixels by 255. If they are normalised already, give {argument('mean', 0)} {argument('std', 1)}."
        )
