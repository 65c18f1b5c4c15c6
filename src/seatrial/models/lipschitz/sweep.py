"""The forward sweep, which is the proof: whatever chooses the multipliers, the bound that comes out is valid.

G_1 = W_1 W_1'. With slopes in [a, b], m = (a + b) / 2 and any diagonal E_k above G_k,

    G_{k+1} = W_{k+1} (m^2 E_k (E_k - G_k)^-1 E_k - a b E_k) W_{k+1}',    bound^2 = lambda_max(G_L).

These steps are a Cholesky factorisation of one block-tridiagonal matrix. Its diagonal is lowered by `Chain.slack`,
which exceeds the factorisation's backward error, so success in floating point implies success in exact arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.linalg import blas, lapack

from seatrial.core.arrays import FloatArray
from seatrial.core.progress import track
from seatrial.models.lipschitz.network.layers import Certificate, Network
from seatrial.models.lipschitz.spectrum import Matrix, Resident, top_eigenvalue

UNIT_ROUNDOFF = 2.0**-53
_RESCALE_BEYOND = 20
_LEAST_FOLD_ALLOWANCE = 1e-9
Chooser = Callable[[int, Matrix, int], FloatArray]
"""Given k, the upper triangle of -G_k / 4^x, and x, returns the diagonal of E_k / 4^x."""

# Limits on the multipliers' range keep underflow far below the slack.
_LEAST_SHARE, _NEGLIGIBLE = 2.0**-120, 2.0**-400


class Slopes:
    """An activation's slopes [a, b], in the terms that the recursion uses."""

    def __init__(self, low: float, high: float):
        self.low, self.high = low, high
        self.middle, self.reach = (low + high) / 2, (high - low) / 2
        self.product = low * high
        self.steepest = max(high, -low)
        self.headroom = max(abs(self.middle) / self.reach, 1e-9)
        """The multiplier g (1 + headroom) is the best one for a lone eigenvalue g."""

    def gain(self, multiplier: float, eigenvalue: float) -> float:
        """What an eigenvalue of G becomes in P."""
        return self.middle**2 * multiplier**2 / (multiplier - eigenvalue) - self.product * multiplier


@dataclass(frozen=True, slots=True)
class Chain:
    """The network as the sweep sees it: weights near 1 in size, slope ranges, and the allowance for rounding."""

    weights: list[FloatArray]
    """Layer k's matrix is weights[k] * 2 ** exponents[k]. An activation at the output is followed by the identity."""
    exponents: list[int]
    roundings: list[FloatArray | None]
    slopes: list[Slopes]
    """One fewer than the weights."""
    constant: bool
    """Whether some layer is exactly zero."""
    slack: float
    """The share of each multiplier that is given up to cover rounding: twice what `verify` asks for."""
    fold_allowance: float
    """The norm, in the scaled block matrix, that a folded layer's rounding is held to."""
    resident: Sequence[Resident] = ()
    """The weights on a device, if the search runs on one."""

    @property
    def matrices(self) -> Sequence[Matrix]:
        return self.resident or self.weights

    @property
    def widest(self) -> int:
        return max(len(weight) for weight in self.weights)

    @classmethod
    def of(cls, network: Network) -> "Chain":
        weights = [layer.weight for layer in network.layers]
        roundings = [layer.rounding for layer in network.layers]
        slopes = [Slopes(*layer.activation.slopes) for layer in network.layers if layer.activation]
        if len(slopes) == len(weights):
            weights.append(np.eye(network.outputs))
            roundings.append(None)
        exponents, constant = [], False
        for k, (weight, rounding) in enumerate(zip(weights, roundings, strict=True)):
            peak = max(float(weight.max()), -float(weight.min()), 0 if rounding is None else float(rounding.max()))
            constant |= peak == 0
            exponent = math.frexp(peak)[1]
            exponents.append(exponent if abs(exponent) > _RESCALE_BEYOND else 0)
            if exponents[k]:
                weights[k] = np.ldexp(weight, -exponent, dtype=np.float64)
                roundings[k] = None if rounding is None else np.ldexp(rounding, -exponent)

        widest = max(map(len, weights))
        backward_error = 16 * (widest + 2) * (max(widest, network.inputs) + 2) * UNIT_ROUNDOFF
        folded = any(rounding is not None for rounding in roundings)
        allowance = max(_LEAST_FOLD_ALLOWANCE, backward_error) if folded else 0.0
        cancellation = max([(each.middle**2 + abs(each.product)) / each.reach**2 for each in slopes], default=1.0)
        slack = 2 * cancellation * (backward_error + 5 * allowance)
        return cls(weights, exponents, roundings, slopes, constant, slack, allowance)


def scaled_up(mantissa: float, exponent: int) -> float:
    """mantissa * 2 ** exponent for a positive mantissa, never rounded down."""
    try:
        return math.nextafter(math.ldexp(mantissa, exponent), math.inf)
    except OverflowError:
        return math.inf


@dataclass(frozen=True, slots=True)
class Sweep:
    certificate: Certificate
    log_bound: float
    """In base 2. It compares bounds that are beyond the range of a float."""
    relative: list[FloatArray]
    """Each E_k over the mean of G_k's diagonal."""
    so_far: list[float]
    """If asked for: sqrt(lambda_max(G_k)) for each layer, as estimated."""
    output: FloatArray
    """The upper triangle of G_L / bound^2. The exact matrix is below this one plus slack times the identity."""


class Gram(Protocol):
    """The products of a sweep: -G for one layer after another."""

    def negated(self) -> Any:
        """A `Matrix`, of which at least the upper triangle is filled."""

    def factor(self, negated: Any, diagonal: FloatArray) -> Any:
        """The Cholesky factor of `diagonal` - G, or `None`. It may overwrite `negated`."""

    def advance(self, k: int, factor: Any, multipliers: FloatArray, exponent: int) -> None:
        """From the Cholesky factor of E_k - G_k to G_{k+1} / 4^exponent."""


class BlasGram:
    """On the CPU, in buffers that are used again: fresh pages cost a tenth of a sweep."""

    def __init__(self, chain: Chain):
        self._chain = chain
        self._square = np.zeros(chain.widest**2)
        self._wide = np.empty(max(weight.size for weight in chain.weights))
        self._solved = self._scaled(0, np.ones(chain.weights[0].shape[1]))
        self._gain = 1.0
        self._extra: tuple[float, FloatArray] | None = None

    def _scaled(self, k: int, columns: FloatArray) -> FloatArray:
        weight = self._chain.weights[k]
        scaled = self._wide[: weight.size].reshape(weight.shape)
        return np.einsum("ij,j->ij", weight, columns, out=scaled).T

    def negated(self) -> FloatArray:
        width = self._solved.shape[1]
        square = self._square[: width**2].reshape(width, width).T
        square = blas.dsyrk(-self._gain, self._solved, trans=1, c=square, overwrite_c=1)
        if self._extra:
            square = blas.dsyrk(*self._extra, beta=1.0, trans=1, c=square, overwrite_c=1)
        return square

    def factor(self, negated: FloatArray, diagonal: FloatArray) -> FloatArray | None:
        np.einsum("ii->i", negated)[:] += diagonal
        factor, failed = lapack.dpotrf(negated, clean=0, overwrite_a=1)
        # Some LAPACKs let NaN through.
        return factor if not failed and np.isfinite(factor.diagonal()).all() else None

    def advance(self, k: int, factor: FloatArray, multipliers: FloatArray, exponent: int) -> None:
        slopes = self._chain.slopes[k]
        scaled = self._scaled(k + 1, np.ldexp(multipliers, -exponent))
        self._solved, self._gain = blas.dtrsm(1.0, factor, scaled, trans_a=1, overwrite_b=1), slopes.middle**2
        self._extra = None
        if slopes.product:
            self._extra = slopes.product, (self._chain.weights[k + 1] * np.ldexp(np.sqrt(multipliers), -exponent)).T


def sweep(
    chain: Chain, choose: Chooser, *, profile: bool = False, products: Callable[[Chain], Gram] = BlasGram
) -> Sweep:
    gram, last = products(chain), len(chain.slopes)
    exponent, entering = 0, np.ones(chain.weights[0].shape[1])
    kept, exponents, relative, so_far = [], [], [], []
    for k in track(range(last), "Bounding layers"):
        exponent += chain.exponents[k]
        negated = gram.negated()
        if profile:
            so_far.append(scaled_up(math.sqrt(max(top_eigenvalue(negated, 5e-2), 0)), exponent))
        mean = -negated.diagonal().mean()
        chosen = choose(k, negated, exponent) if mean > _NEGLIGIBLE else 0.0
        wanted = np.maximum(chosen, _least_multipliers(chain, k, entering))
        factor, multipliers = _factor(gram, negated, np.maximum(wanted, _LEAST_SHARE * wanted.max()), chain.slack)
        shift = math.frexp(multipliers.max())[1] // 2
        gram.advance(k, factor, multipliers, shift)
        exponent += shift
        kept.append(np.ldexp(multipliers, -2 * shift))
        exponents.append(exponent)
        relative.append(multipliers / max(mean, _NEGLIGIBLE))
        entering = kept[-1] * chain.slopes[k].steepest ** 2

    exponent += chain.exponents[last]
    negated = gram.negated()
    output = np.triu(-np.asarray(negated))
    top = max(top_eigenvalue(negated, 1e-11), float(_least_multipliers(chain, last, entering).max()))
    squared = _factor(gram, negated, np.full(len(negated), top * (1 + 2 * chain.slack)), chain.slack)[1][0]
    root = math.nextafter(math.sqrt(squared), math.inf)
    certificate = Certificate(scaled_up(root, exponent), tuple(kept), tuple(exponents))
    return Sweep(certificate, math.log2(root) + exponent, relative, [*so_far, certificate.bound], output / squared)


def _least_multipliers(chain: Chain, k: int, entering: FloatArray) -> FloatArray:
    """Multipliers at which the rounding of a folded layer stays within its allowance."""
    rounding, width = chain.roundings[k], len(chain.weights[k])
    if rounding is None:
        return np.full(width, _NEGLIGIBLE)
    return np.einsum("ij,ij,j->i", rounding, rounding, entering) * (width / chain.fold_allowance**2) + _NEGLIGIBLE


def _factor(gram: Gram, negated: Matrix, multipliers: FloatArray, slack: float) -> tuple[Any, FloatArray]:
    """The Cholesky factor of (1 - slack) E - G, and the E, raised if need be, at which there is one."""
    # A near miss is rounding. Anything more is a poor estimate, and a nearly singular factor would loosen the bound.
    for growth in (4 * slack, 1e-6, 1e-3, *[0.2] * 5, *[3.0] * 600):
        if (factor := gram.factor(negated, multipliers * (1 - slack))) is not None:
            return factor, multipliers
        negated, multipliers = gram.negated(), multipliers * (1 + growth)
    raise AssertionError("no multiplier made the matrix positive definite")
