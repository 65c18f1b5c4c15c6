"""The network as the recursion sees it: weights near 1 in size, slope ranges, and the allowance for rounding."""

import math
from dataclasses import dataclass

import numpy as np

from seatrial.core.arrays import FloatArray
from seatrial.models.lipschitz.network.layers import Network

UNIT_ROUNDOFF = 2.0**-53
_RESCALE_BEYOND = 20
_LEAST_FOLD_ALLOWANCE = 1e-9


@dataclass(frozen=True, slots=True)
class Slopes:
    """An activation's slopes [a, b], in the terms that the recursion uses."""

    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def reach(self) -> float:
        return (self.high - self.low) / 2

    @property
    def product(self) -> float:
        return self.low * self.high

    @property
    def steepest(self) -> float:
        return max(self.high, -self.low)

    @property
    def headroom(self) -> float:
        """The multiplier g (1 + headroom) is the best one for a lone eigenvalue g."""
        return max(abs(self.middle) / self.reach, 1e-9)

    def gain(self, multiplier: float, eigenvalue: float) -> float:
        """What an eigenvalue of G becomes in P."""
        return self.middle**2 * multiplier**2 / (multiplier - eigenvalue) - self.product * multiplier


@dataclass(frozen=True, slots=True)
class Chain:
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
