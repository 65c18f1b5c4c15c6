"""The whole measurement: the certified bound, the steepest real slope, and each labelled row's radius."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.result import Reportable, Result
from seatrial.models.lipschitz.local.verifier import Norm
from seatrial.models.lipschitz.lower import steepest_input
from seatrial.models.lipschitz.network.layers import Certificate, Network
from seatrial.models.lipschitz.network.models import as_network
from seatrial.models.lipschitz.network.steps import Activate, Convolution, Dense, MaxPool, Sum
from seatrial.models.lipschitz.radii import (
    CertifiedRadii,
    certified_radii,
    has_global_bound,
    item_shape,
    refuse_layer_norm,
)
from seatrial.models.lipschitz.search import (
    GraphSearch,
    chain_on,
    checked_search,
    fitting_threads,
    search_device,
    search_graph,
)
from seatrial.models.lipschitz.spectrum import spectral_norm
from seatrial.models.lipschitz.sweep import Chain, scaled_up


@dataclass(frozen=True, slots=True)
class LayerBound:
    """One layer's part in the bound. These figures explain the result, and are not certified."""

    name: str
    inputs: int
    outputs: int
    activation: str
    spectral_norm: float
    product: float
    """The product bound from the input to this layer's values before its activation."""
    bound: float
    """The same by the sweep, where that is lower."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LipschitzBound(Reportable):
    """The smallest L with |f(x) - f(y)| <= L |x - y| for all x and y lies between `lower` and `upper`."""

    upper: float
    """Infinite for a network with a layer norm, which has only local bounds."""
    lower: float
    """The norm of the Jacobian at `witness`."""
    product: float
    """The product of the layers' spectral norms and steepest slopes: the naive bound, for comparison."""
    evaluations: int
    """How many steps refinement took."""
    converged: bool
    """Whether it stopped before its budget ran out, so that more steps would gain little."""
    witness: NDArray[np.float64]
    """The steepest input that was found."""
    layers: tuple[LayerBound, ...]
    """Each layer's spectral norm, and the bounds up to it."""
    certificate: Certificate
    """The proof of `upper`, which `verify` checks."""
    network: Network
    """The network as it was read. The bound rests on its `assumptions`."""
    radii: CertifiedRadii | None
    """Each row's certified radius, if labels were given."""
    _refined: bool

    def report(self, *, radius: float | None = None) -> Result:
        """The bounds, each layer's part in them and, with labels, the accuracy that is certified at `radius`."""
        from seatrial.models.lipschitz.report import of_bound

        return of_bound(self, radius)


def lipschitz_bound(
    network: Any,
    data: Any = None,
    labels: Any = None,
    *,
    classes: Sequence[Any] | None = None,
    norm: Norm = "euclidean",
    local: bool | None = None,
    refine: bool = True,
    evaluations: int | None = None,
    device: Any = None,
    seed: int = 0,
) -> LipschitzBound:
    """Bound how far a network's output can move when its input moves, both in Euclidean length.

    Args:
        network: Anything that `as_network` takes.
        data: Real inputs (n, inputs) or images, which help the search for the lower bound.
        labels: The class of each row. Each then gets a certified radius.
        classes: The classes' names in order, as in `certified_radii`.
        norm: The norm of the radii: "euclidean" or "max". The bounds themselves are always Euclidean.
        local: Whether the radii use local bounds too. The default does where that is affordable.
        refine: Whether to tighten the bound toward that of the full semidefinite program.
        evaluations: The most steps of refinement. The default is 600, or fewer for a large network.
        device: Where to search for the upper bound of a chain of dense layers, such as "cuda". The default is the CPU.
        seed: The source of all randomness.

    >>> absolute_value = as_network([[[1.0], [-1.0]], [[1.0, 1.0]]], activation="relu")
    >>> bound = lipschitz_bound(absolute_value)
    >>> round(bound.lower, 3), round(bound.upper, 3), round(bound.product, 3)
    (1.0, 1.0, 2.0)
    """
    network = as_network(network, input_shape=item_shape(network, data))
    rows = None if data is None else network.scaled(data)
    device = search_device(network, device)
    if network.layers:
        chain = chain_on(device, network)
        with fitting_threads(chain):
            norms, strongest = zip(*map(spectral_norm, chain.matrices), strict=True)
            best, used, converged = checked_search(network, chain, refine, evaluations, seed, strongest, device=device)
            lower, witness = steepest_input(network, rows, seed)
        certificate = replace(best.certificate, stated=network.stated)
        layers, product = _chain_bounds(network, chain, norms, best.so_far)
    elif not has_global_bound(network):
        if labels is None:
            raise refuse_layer_norm(
                network, f"Give {argument('data')} with labels, for a certified radius around each row."
            )
        lower, witness = steepest_input(network, rows, seed)
        certificate, used, converged, layers, product = Certificate(math.inf, (), ()), 0, True, (), math.inf
    else:
        found = search_graph(network.graph, refine, evaluations, seed, profile=True)
        lower, witness = steepest_input(network, rows, seed)
        certificate, used, converged = found.certificate, found.evaluations, found.converged
        layers, product = tuple(_graph_bounds(found)), found.product.certificate.bound
    if network.scaler is not None:
        factor, shift = network.scaler
        witness = (witness - shift) / np.where(factor == 0, 1, factor)
    how: dict[str, Any] = {"certificate": certificate, "classes": classes, "norm": norm, "local": local, "seed": seed}
    radii = None if labels is None else certified_radii(network, data, labels, **how)
    return LipschitzBound(
        certificate.bound, lower, product, used, converged, witness, layers, certificate, network, radii, refine
    )


def _chain_bounds(
    network: Network, chain: Chain, norms: Sequence[float], so_far: list[float]
) -> tuple[tuple[LayerBound, ...], float]:
    mantissa, exponent, layers = 1.0, 0, []
    steepest = [1.0, *(slopes.steepest for slopes in chain.slopes)]
    for layer, norm, scale, slope, bound in zip(
        (*network.layers, None), norms, chain.exponents, steepest, so_far, strict=False
    ):
        # The sweep's own allowance for rounding, so that the product is not the lower one where both are tight.
        mantissa, shift = math.frexp(mantissa * norm * slope * (1 + 4 * chain.slack))
        exponent += shift + scale
        product = mantissa and scaled_up(mantissa, exponent)
        if layer:
            about = (layer.name, layer.weight.shape[1], len(layer.weight), str(layer.activation or "none"))
            layers.append(LayerBound(*about, norm and scaled_up(norm, scale), product, min(bound, product)))
    return tuple(layers), product


def _graph_bounds(found: GraphSearch) -> Iterator[LayerBound]:
    """A row for each matrix, kernel and max pool. Its bounds are taken after any sums that it goes straight into."""
    graph = found.product.graph
    products, bounds = (
        found.product.so_far(),
        found.product.so_far(found.so_far | {len(graph.steps): found.certificate.bound}),
    )
    first_readers = {
        source: each for each, step in reversed(list(enumerate(graph.steps, 1))) for source in step.sources
    }
    shown = [each for each, step in enumerate(graph.steps, 1) if isinstance(step, Dense | Convolution | MaxPool)]
    for tensor in shown or [len(graph.steps)]:
        step, end, after = graph.steps[tensor - 1], tensor, None
        while end in first_readers and isinstance(after := graph.steps[first_readers[end] - 1], Sum):
            end = first_readers[end]
        activation = str(after.activation) if isinstance(after, Activate) else "none"
        about = (step.name, math.prod(graph.shapes[step.sources[0]]), step.size, activation)
        yield LayerBound(*about, found.product.gains[tensor - 1], products[end], bounds[end])
