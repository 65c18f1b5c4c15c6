"""The steps in order: sweep, compare with the uniform rule, refine, and then measure the gap."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError
from seatrial.core.network.layers import Certificate, Network
from seatrial.core.network.models import as_network
from seatrial.core.parallel import blas_threads
from seatrial.models.lipschitz.chain import Chain, scaled_up
from seatrial.models.lipschitz.interior import optimal_multipliers
from seatrial.models.lipschitz.lower import steepest_input
from seatrial.models.lipschitz.multipliers import flip, uniform, uniform_floor
from seatrial.models.lipschitz.refine import affordable_evaluations, refined_multipliers
from seatrial.models.lipschitz.spectrum import DENSE_UP_TO, spectral_norm
from seatrial.models.lipschitz.sweep import Sweep, sweep


@dataclass(frozen=True, slots=True)
class LayerBound:
    """One layer's part in the bound. These figures explain the result, and are not certified."""

    spectral_norm: float
    product: float
    """The product bound from the input to this layer's values before its activation."""
    bound: float
    """The same by the sweep, where that is lower."""


@dataclass(frozen=True, slots=True, eq=False)
class LipschitzBound:
    """The smallest L with |f(x) - f(y)| <= L |x - y| for all x and y lies between `lower` and `upper`."""

    upper: float
    lower: float
    """The norm of the Jacobian at `witness`."""
    product: float
    """The product of the layers' spectral norms and steepest slopes: the naive bound, for comparison."""
    evaluations: int
    """How many steps refinement took."""
    converged: bool
    """Whether it stopped before its budget ran out, so that more steps would gain little."""
    witness: NDArray[np.float64] = field(repr=False)
    layers: tuple[LayerBound, ...] = field(repr=False)
    certificate: Certificate = field(repr=False)
    network: Network = field(repr=False)
    """The network as it was read. The bound rests on its `assumptions`."""


def certify(network: Any, *, refine: bool = True, evaluations: int | None = None, seed: int = 0) -> Certificate:
    """The certified upper bound alone, as `lipschitz_bound` finds it.

    >>> round(certify([[[3.0, 4.0]]]).bound, 9)
    5.0
    """
    network = as_network(network)
    found, _, _ = _search(Chain.of(network), refine, evaluations, seed)
    return replace(found.certificate, stated=network.stated)


def lipschitz_bound(
    network: Any, data: Any = None, *, refine: bool = True, evaluations: int | None = None, seed: int = 0
) -> LipschitzBound:
    """Bound how far a network's output can move when its input moves, both in Euclidean length.

    `network` is anything that `as_network` takes. Rows of `data` (n, inputs) help the search for the lower bound.
    Refinement takes at most `evaluations` steps; the default is 600, or fewer if that is over 400 GFLOP.

    >>> absolute_value = as_network([[[1.0], [-1.0]], [[1.0, 1.0]]], activation="relu")
    >>> bound = lipschitz_bound(absolute_value)
    >>> round(bound.lower, 3), round(bound.upper, 3), round(bound.product, 3)
    (1.0, 1.0, 2.0)
    """
    network = as_network(network)
    rows = None if data is None else network.scaled(data)
    chain = Chain.of(network)
    with fitting_threads(chain):
        norms, strongest = zip(*map(spectral_norm, chain.weights), strict=True)
        found, used, converged = _search(chain, refine, evaluations, seed, strongest)
        layers = list(_layer_bounds(chain, norms, found.so_far))
        lower, witness = steepest_input(network, rows, seed)
    if network.scaler is not None:
        factor, shift = network.scaler
        witness = (witness - shift) / np.where(factor == 0, 1, factor)
    certificate, listed = replace(found.certificate, stated=network.stated), tuple(layers[: len(network.layers)])
    return LipschitzBound(
        certificate.bound, lower, layers[-1].product, used, converged, witness, listed, certificate, network
    )


def _search(
    chain: Chain, refine: bool, evaluations: int | None, seed: int, strongest: Sequence[FloatArray | None] = ()
) -> tuple[Sweep, int, bool]:
    """`strongest` is given for a whole `LipschitzBound`, which also needs the bound up to each layer."""
    profile = bool(strongest)
    if evaluations is not None and evaluations < 0:
        raise InputError(f"evaluations must be at least 0, found {evaluations}.\nLeave it out for the default budget.")
    if chain.constant:
        return (
            Sweep(Certificate(0.0, (), ()), -math.inf, [], [math.inf] * len(chain.weights), np.zeros((0, 0))),
            0,
            True,
        )
    budget = 0 if not refine else affordable_evaluations(chain) if evaluations is None else evaluations
    with fitting_threads(chain):
        found, used = sweep(chain, flip(chain, seed), profile=profile), 0
        if chain.slopes and budget:
            choose, used = optimal_multipliers(chain, found.certificate, budget)
            if choose is None:
                choose, more = refined_multipliers(chain, found, budget - used)
                used += more
            if choose:
                found = _tighter(found, sweep(chain, choose, profile=profile))
        # The uniform rule sometimes wins on trained networks. It is skipped only where it provably cannot.
        if chain.slopes and (chain.widest <= DENSE_UP_TO or found.log_bound > uniform_floor(chain, strongest) - 0.01):
            found = _tighter(found, sweep(chain, uniform(chain), profile=profile))
    return found, used, used < budget or not chain.slopes


def _tighter(first: Sweep, second: Sweep) -> Sweep:
    return first if first.log_bound <= second.log_bound else second


def _layer_bounds(chain: Chain, norms: Sequence[float], so_far: list[float]) -> Iterator[LayerBound]:
    mantissa, exponent = 1.0, 0
    steepest = [1.0, *(slopes.steepest for slopes in chain.slopes)]
    for norm, scale, slope, bound in zip(norms, chain.exponents, steepest, so_far, strict=True):
        # The sweep's own allowance for rounding, so that the product is not the lower one where both are tight.
        mantissa, shift = math.frexp(mantissa * norm * slope * (1 + 4 * chain.slack))
        exponent += shift + scale
        product = mantissa and scaled_up(mantissa, exponent)
        yield LayerBound(norm and scaled_up(norm, scale), product, min(bound, product))


@contextmanager
def fitting_threads(chain: Chain) -> Iterator[None]:
    """One thread for a narrow network: more are slower there, and would make the result depend on their number."""
    with blas_threads(1 if chain.widest <= DENSE_UP_TO else None):
        yield
