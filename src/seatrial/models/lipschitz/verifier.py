"""The check of a certificate. It shares no code with the search that made it, and needs only Cholesky."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, blas, cholesky, solve_triangular

from seatrial.core.errors import InputError
from seatrial.core.parallel import blas_threads
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import number
from seatrial.models.lipschitz.graph.verifier import verify_product, verify_schedule
from seatrial.models.lipschitz.network.folding import as_layers, unrolled
from seatrial.models.lipschitz.network.layers import Certificate, Layer, Network
from seatrial.models.lipschitz.network.models import as_network
from seatrial.models.lipschitz.network.pools import with_pairs_spelt_out
from seatrial.models.lipschitz.network.steps import Convolution, Dense, Graph


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class VerifiedBound(Reportable):
    """A Lipschitz bound, `upper`, that a certificate was seen to prove for `network`."""

    upper: float
    network: Network

    def report(self) -> Result:
        """The bound, and what it assumes."""
        from seatrial.models.lipschitz.report import of_verified

        return of_verified(self)


def verified_bound(network: Any, certificate: Certificate) -> VerifiedBound:
    """As `verify`, but gives the bound, and raises `InputError` if `certificate` does not prove it for `network`."""
    if not verify(network := as_network(network), certificate):
        raise InputError(
            f"certificate: it does not prove its bound of {number(certificate.bound)} for this network.\nRead the "
            "network with the options that the certificate was made with. If its weights have changed, make a new one."
        )
    return VerifiedBound(certificate.bound, network)


def verify(network: Any, certificate: Certificate) -> bool:
    """Whether `certificate` proves its bound for `network`, rounding included."""
    network = as_network(network)
    if certificate.bound == math.inf:
        return True
    if certificate.norms is not None:
        return verify_product(network.graph, certificate, _proves_norm)
    if network.layers and not certificate.schedule:
        return verify_chain(network.layers, certificate)
    if not (graph := proved_graph(network.graph, certificate)):
        return False
    if schedule := certificate.schedule:
        with blas_threads(1 if schedule.torus else None):
            return verify_schedule(graph, certificate)
    return bool((layers := as_layers(graph)) and verify_chain(layers, certificate))


def proved_graph(graph: Graph, certificate: Certificate) -> Graph | None:
    """The form of `graph`, with the same function, to whose gates the certificate's multipliers belong."""
    schedule = certificate.schedule
    if schedule and schedule.pairs:
        graph = with_pairs_spelt_out(graph)[0]
    return graph if schedule and not schedule.unrolled else unrolled(graph)


def _proves_norm(step: Dense | Convolution, certificate: Certificate) -> bool:
    if not step.weight.any() and step.rounding is None:
        return certificate.bound >= 0
    if isinstance(step, Dense):
        return verify_chain((Layer(step.name, step.weight, step.bias, None, step.rounding),), certificate)
    return certificate.bound == math.inf or bool(certificate.schedule and verify_schedule(step.alone(), certificate))


def verify_chain(layers: tuple[Layer, ...], certificate: Certificate, device: Any = None) -> bool:
    """Let E_0 = I, E_L = bound^2 I and V_k = E_k^-1/2 W_k E_{k-1}^1/2, and let [a, b] hold the slopes of the activation
    before layer k. The bound holds if the block-tridiagonal matrix with I + a b V_k V_k' on its diagonal and
    (a + b) / 2 V_k below it is positive definite. That is so if Cholesky succeeds with the diagonal lowered by more
    than its own backward error. With `device`, it is factored there.
    """
    maps: list[tuple[Any, Any]] = [(layer.weight, layer.rounding) for layer in layers]
    # The input acts as an activation with a b = 0 and a middle slope of 1.
    slopes = [(0.0, 2.0)] + [layer.activation.slopes for layer in layers if layer.activation]
    if len(slopes) > len(maps):
        maps.append((np.eye(len(maps[-1][0])), None))
    if certificate.bound == math.inf or any(rounding is None and not weight.any() for weight, rounding in maps):
        return certificate.bound >= 0

    sizes = [maps[0][0].shape[1], *(len(weight) for weight, _ in maps)]
    mantissa, exponent = math.frexp(certificate.bound)
    exponents = [0, *certificate.exponents, exponent]
    if [np.shape(each) for each in certificate.multipliers] != [(size,) for size in sizes[1:-1]]:
        return False
    in_range = all(((each > 2.0**-200) & (each < 2.0**200)).all() for each in certificate.multipliers)
    if not (in_range and mantissa > 0 and len(exponents) == len(sizes)):
        return False
    roots = [np.ones(sizes[0]), *(np.sqrt(each.astype(np.float64)) for each in certificate.multipliers)]
    roots.append(np.full(sizes[-1], mantissa))

    shifts = [max(-4000, min(4000, before - after)) for before, after in pairwise(exponents)]

    def scaled(matrix: Any, k: int) -> Any:
        return np.ldexp(matrix, shifts[k], dtype=np.float64) * roots[k] / roots[k + 1][:, None]

    with np.errstate(all="ignore"):
        steepest = [1.0] + [max(high, -low) for low, high in slopes[1:]]
        folding = [
            steepest[k] * np.linalg.norm(scaled(doubt, k)) for k, (_, doubt) in enumerate(maps) if doubt is not None
        ]
        cancellation = max(((low + high) ** 2 + 4 * abs(low * high)) / (high - low) ** 2 for low, high in slopes)
        backward_error = 16 * (max(sizes[1:]) + 2) * (max(sizes) + 2) * 2.0**-53
        slack = cancellation * (backward_error + 5 * max(folding, default=0.0))
        if device is not None:
            from seatrial.models.lipschitz.device_verifier import factors_on

            weights, residual = [weight for weight, _ in maps], cancellation * backward_error / 2
            return bool(slack < 0.01) and factors_on(device, weights, shifts, roots, slopes, slack, residual)
        factor: Any = None
        for k, ((weight, _), (low, high)) in enumerate(zip(maps, slopes, strict=True)):
            block = scaled(weight, k)
            try:
                solved = block.T if factor is None else solve_triangular(factor, block.T, trans="T")
                rest = (1 - slack) * np.eye(len(block)) - blas.dsyrk(((low + high) / 2) ** 2, solved, trans=1)
                factor = cholesky(rest + blas.dsyrk(low * high, block) if low else rest)
            except (LinAlgError, ValueError):  # The second is SciPy's answer to an overflow.
                return False
    return bool(slack < 0.01 and np.isfinite(factor).all())
