"""The search for the upper bound: sweep, refine, and compare with the uniform rule."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError
from seatrial.core.parallel import blas_threads
from seatrial.models.lipschitz.chain import Chain
from seatrial.models.lipschitz.interior import optimal_multipliers
from seatrial.models.lipschitz.multipliers import flip, uniform, uniform_floor
from seatrial.models.lipschitz.network.layers import Certificate
from seatrial.models.lipschitz.network.models import as_network
from seatrial.models.lipschitz.refine import affordable_evaluations, refined_multipliers
from seatrial.models.lipschitz.spectrum import DENSE_UP_TO
from seatrial.models.lipschitz.sweep import Sweep, sweep


def certify(network: Any, *, refine: bool = True, evaluations: int | None = None, seed: int = 0) -> Certificate:
    """The certified upper bound alone. `network`, `refine`, `evaluations` and `seed` are as in `lipschitz_bound`.

    >>> round(certify([[[3.0, 4.0]]]).bound, 9)
    5.0
    """
    network = as_network(network)
    best, _, _ = search(Chain.of(network), refine, evaluations, seed)
    return replace(best.certificate, stated=network.stated)


def search(
    chain: Chain, refine: bool, evaluations: int | None, seed: int, strongest: Sequence[FloatArray | None] = ()
) -> tuple[Sweep, int, bool]:
    """`strongest` is given for a whole `LipschitzBound`, which also needs the bound up to each layer."""
    profile = bool(strongest)
    if evaluations is not None and evaluations < 0:
        raise InputError(f"evaluations must be at least 0, found {evaluations}.\nLeave it out for the default budget.")
    if chain.constant:
        zero = Sweep(Certificate(0.0, (), ()), -math.inf, [], [math.inf] * len(chain.weights), np.zeros((0, 0)))
        return zero, 0, True
    budget = 0 if not refine else affordable_evaluations(chain) if evaluations is None else evaluations
    with fitting_threads(chain):
        best, used = sweep(chain, flip(chain, seed), profile=profile), 0
        if chain.slopes and budget:
            choose, used = optimal_multipliers(chain, best.certificate, budget)
            if choose is None:
                choose, more = refined_multipliers(chain, best, budget - used)
                used += more
            if choose:
                best = _tighter(best, sweep(chain, choose, profile=profile))
        # The uniform rule sometimes wins on trained networks. It is skipped only where it provably cannot.
        if chain.slopes and (chain.widest <= DENSE_UP_TO or best.log_bound > uniform_floor(chain, strongest) - 0.01):
            best = _tighter(best, sweep(chain, uniform(chain), profile=profile))
    return best, used, used < budget or not chain.slopes


def _tighter(first: Sweep, second: Sweep) -> Sweep:
    return first if first.log_bound <= second.log_bound else second


def fitting_threads(chain: Chain) -> AbstractContextManager[Any]:
    """One thread for a narrow network: more are slower there, and would make the result depend on their number."""
    return blas_threads(1 if chain.widest <= DENSE_UP_TO else None)
