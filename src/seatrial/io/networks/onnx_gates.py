"""GELU and SiLU as exporters spell them out, node by node. They are recognised by algebra, in any order of operations.

A value is a sum of terms c x^p g, where g is 1 or Erf, Tanh or Sigmoid of another such sum.
"""

import math
from collections import defaultdict
from itertools import product
from typing import TypeAlias

from seatrial.models.lipschitz.network.activations import GELU_CUBIC, GELU_GAIN, Activation

Gate: TypeAlias = "tuple[str, tuple[tuple[int, float], ...]] | None"
Sum: TypeAlias = "dict[tuple[int, Gate], float]"

OPERATIONS = ("Add", "Mul", "Div", "Pow", "Erf", "Tanh", "Sigmoid")
INPUT: Sum = {(1, None): 1.0}
# Each is share * x * (offset + gate(polynomial)).
_FORMS = {
    "gelu": (0.5, 1, "Erf", {1: math.sqrt(0.5)}),
    "gelu_tanh": (0.5, 1, "Tanh", {1: GELU_GAIN, 3: GELU_GAIN * GELU_CUBIC}),
    "silu": (1.0, 0, "Sigmoid", {1: 1.0}),
}
# Constants in single precision are this close. The activations' slope ranges leave a hundred times the room.
_TOLERANCE = 1e-6


def constant(value: float) -> Sum:
    return {(0, None): value}


def apply(op: str, operands: list[Sum]) -> "Sum | None":
    """The result of one node, or `None` if it is not such a sum."""
    first, last = operands[0], operands[-1]
    number = last.get((0, None)) if len(last) == 1 else None
    if op == "Add":
        return {term: first.get(term, 0.0) + last.get(term, 0.0) for term in first | last}
    if op == "Mul":
        return _times(first, last)
    if op == "Div" and number:
        return _times(first, constant(1 / number))
    if op == "Pow" and number == 3 and (square := _times(first, first)):
        return _times(square, first)
    if op in ("Erf", "Tanh", "Sigmoid") and not any(gate for _, gate in first):
        return {(0, (op, tuple((power, factor) for (power, _), factor in first.items()))): 1.0}
    return None


def _times(left: Sum, right: Sum) -> "Sum | None":
    terms: Sum = defaultdict(float)
    for (power, gate), (other_power, other_gate) in product(left, right):
        if (gate and other_gate) or power + other_power > 3:
            return None
        terms[power + other_power, gate or other_gate] += left[power, gate] * right[other_power, other_gate]
    return dict(terms)


def recognise(value: Sum) -> Activation | None:
    gate = next((gate for _, gate in value if gate), None)
    for name, (share, offset, function, polynomial) in _FORMS.items():
        wanted: Sum = {(1, gate): share} | ({(1, None): share} if offset else {})
        if gate and gate[0] == function and _close(dict(gate[1]), polynomial) and _close(value, wanted):
            return Activation(name)
    return None


def _close(given: "Sum | dict[int, float]", wanted: "Sum | dict[int, float]") -> bool:
    factors: dict[object, float] = dict(given.items())
    return given.keys() == wanted.keys() and all(
        math.isclose(factors[term], factor, rel_tol=_TOLERANCE) for term, factor in wanted.items()
    )
