"""The three update rules. Each yields, for ever, the weights, their least margin and the step they take next."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from seatrial.models.margin.geometry import Floats
from seatrial.models.margin.losses import Loss
from seatrial.models.margin.nearby import Nearby

Iterates = Iterator[tuple[Floats, float, Floats]]


def plain(rows: Floats, weights: Floats, rate: float, loss: Loss) -> Iterates:
    """Gradient descent on the mean loss."""
    nearby = Nearby(rows)
    while True:
        near, margins = nearby.at(weights)
        step = (loss.pull(margins) @ near) * (rate / len(rows))
        yield weights, margins.min(), step
        weights = weights + step


def normalised(rows: Floats, weights: Floats, rate: float, *, momentum: bool) -> Iterates:
    """Descent on the log of the exponential loss, alone or with the momentum of Ji, Srebro and Telgarsky (2021)."""
    nearby, carried = Nearby(rows), np.zeros_like(weights)
    for done in count():
        near, margins = nearby.at(weights)
        least = margins.min()
        pulls = np.exp(np.maximum(least - margins, -600))
        step = (pulls @ near) * (rate / pulls.sum())
        if momentum:
            carried = done / (done + 1) * (carried + step)
            step += carried
        yield weights, least, step
        weights = weights + step
