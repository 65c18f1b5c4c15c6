"""The activations that can be bounded: each one's values, its derivative, and a range that holds all its slopes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr

from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError, clipped

Array = NDArray[Any]
GELU_GAIN, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True, slots=True)
class _Kind:
    value: Callable[[Array, Array], Array]
    derivative: Callable[[Array, Array], Array]
    slopes: Callable[[Array], tuple[float, float]]
    default: tuple[float, ...] = ()


def _gelu_gate(z: Array) -> Array:
    return np.tanh(GELU_GAIN * (z + GELU_CUBIC * z**3))


def _gelu_tanh_derivative(z: Array, _: Array) -> Array:
    gate = _gelu_gate(z)
    return (1 + gate + z * (1 - gate**2) * GELU_GAIN * (1 + 3 * GELU_CUBIC * z**2)) / 2


def _leaky_slopes(leaks: Array) -> tuple[float, float]:
    high = max(1.0, float(leaks.max()))
    # The proof's allowance for rounding grows without limit as the range closes, so it is kept a tenth wide.
    return min(1.0, float(leaks.min()), 0.9 * high), high


# GELU's slopes overshoot [0, 1] by 0.12890 (0.12899 with tanh) and SiLU's by 0.09984. The ranges are rounded outward,
# far enough to hold for a file whose constants were rounded to single precision.
_KINDS = {
    "relu": _Kind(lambda z, _: np.maximum(z, 0), lambda z, _: (z > 0) * 1.0, lambda _: (0, 1)),
    "leaky_relu": _Kind(
        lambda z, leak: np.where(z > 0, z, leak * z),
        lambda z, leak: np.where(z > 0, 1.0, leak),
        _leaky_slopes,
        default=(0.01,),
    ),
    "tanh": _Kind(lambda z, _: np.tanh(z), lambda z, _: 1 - np.tanh(z) ** 2, lambda _: (0, 1)),
    "sigmoid": _Kind(lambda z, _: expit(z), lambda z, _: expit(z) * expit(-z), lambda _: (0, 0.25)),
    "gelu": _Kind(
        lambda z, _: z * ndtr(z),
        lambda z, _: ndtr(z) + z * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi),
        lambda _: (-0.1291, 1.1291),
    ),
    "gelu_tanh": _Kind(lambda z, _: z * (1 + _gelu_gate(z)) / 2, _gelu_tanh_derivative, lambda _: (-0.1291, 1.1291)),
    "silu": _Kind(lambda z, _: z * expit(z), lambda z, _: expit(z) * (1 + z * expit(-z)), lambda _: (-0.0999, 1.0999)),
    "elu": _Kind(
        lambda z, alpha: np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0))),
        lambda z, alpha: np.where(z > 0, 1.0, alpha * np.exp(np.minimum(z, 0))),
        lambda alpha: (min(0.0, float(alpha[0])), max(1.0, float(alpha[0]))),
        default=(1.0,),
    ),
    "softplus": _Kind(lambda z, _: np.logaddexp(z, 0), lambda z, _: expit(z), lambda _: (0, 1)),
    "clip": _Kind(
        lambda z, ends: np.clip(z, ends[0], ends[1]),
        lambda z, ends: ((z > ends[0]) & (z < ends[1])) * 1.0,
        lambda _: (0, 1),
        default=(-1.0, 1.0),
    ),
}
_SPELLINGS = {"leakyrelu": "leaky_relu", "logistic": "sigmoid", "swish": "silu"}
_LARGEST_PARAMETER = 1e3


@dataclass(frozen=True, slots=True)
class Activation:
    """A function that acts on each neuron by itself."""

    name: str
    parameters: tuple[float, ...] = ()
    """Leaky ReLU's slope (one, or one a neuron), ELU's alpha, or the two ends of a clip."""

    def __post_init__(self) -> None:
        require_choice(_KINDS, activation=self.name)
        default = _KINDS[self.name].default
        given = tuple(map(float, self.parameters)) or default
        if len(given) != len(default) and self.name != "leaky_relu":
            raise InputError(f"{self.name} takes {len(default)} parameters, found {len(given)}.")
        if not all(abs(each) <= (math.inf if self.name == "clip" else _LARGEST_PARAMETER) for each in given):
            raise InputError(f"{self.name}: expected parameters within ±1,000, found {clipped(str(given))}.")
        object.__setattr__(self, "parameters", given)

    @classmethod
    def parse(cls, text: str) -> "Activation":
        """From a name, with any parameters after colons.

        >>> Activation.parse("LeakyReLU:0.2").slopes
        (0.2, 1.0)
        """
        name, *parameters = text.strip().lower().split(":")
        name = name.replace("-", "_")
        try:
            numbers = tuple(map(float, parameters))
        except ValueError:
            raise InputError(f'activation "{clipped(text)}": expected a number after ":", as in elu:0.5.') from None
        return cls(_SPELLINGS.get(name, name), numbers)

    @property
    def slopes(self) -> tuple[float, float]:
        """(a, b) such that a <= (f(x) - f(y)) / (x - y) <= b for all x and y."""
        low, high = _KINDS[self.name].slopes(np.array(self.parameters))
        return float(low), float(high)

    def __call__(self, values: Array) -> Array:
        return _KINDS[self.name].value(values, np.array(self.parameters))

    def derivative(self, values: Array) -> Array:
        return _KINDS[self.name].derivative(values, np.array(self.parameters))

    def __str__(self) -> str:
        shown = self.parameters if len(self.parameters) <= 2 else ()
        return ":".join([self.name, *(f"{each:g}" for each in shown)])
