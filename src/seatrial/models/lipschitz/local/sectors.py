"""What an activation or a layer norm can do on a ball: a linear map, and a rest that is bounded by its input's move.

Each rule is proved in docs/lipschitz-radii.md.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.steps import Activate, Array, LayerNorm

Gate = Activate | LayerNorm
UNIT = 2.0**-52
"""Twice the unit roundoff."""
UP = 1 + 1e-8
"""Rounds up a sum of as many positive numbers as a tensor can hold."""
_PIECES = 8
_DERIVATIVE_ERROR = 1e-13
# Between these points the derivative is monotone.
_TURNS = {
    "relu": (),
    "leaky_relu": (),
    "softplus": (),
    "tanh": (0.0,),
    "sigmoid": (0.0,),
    "elu": (0.0, math.ulp(0.0)),
    "gelu": (-math.sqrt(2), math.sqrt(2)),
    "gelu_tanh": (-1.4185040087908283, 1.4185040087908283),
    "silu": (-2.3993572805154675, 2.3993572805154675),
}


@dataclass(frozen=True, slots=True, eq=False)
class Sector:
    """A move d of the input gives linear(d) + e, where each run of e is at most `reach` times as long as that of d."""

    linear: Callable[[Array], Array]
    """A symmetric map."""
    reach: Array
    steepest: Array
    """For each neuron, at least the norm of `linear` on its run, plus `reach`."""


def span_of(gate: Gate) -> int:
    """How many neurons make a run."""
    return gate.span if isinstance(gate, LayerNorm) else 1


def run_moves(generators: Array, span: int) -> Array:
    """For each neuron, a bound on the length of its run in w @ generators, for any w of length 1."""
    if span == 1:
        return np.sqrt(np.einsum("pn,pn->n", generators, generators)) * UP
    runs = generators.reshape(len(generators), -1, span).transpose(1, 0, 2)
    gram = runs.transpose(0, 2, 1) @ runs if span < len(generators) else runs @ runs.transpose(0, 2, 1)
    rounding = (span + len(generators)) * UNIT * np.einsum("rii->r", gram)
    # The Frobenius norm is above the largest eigenvalue.
    return np.sqrt(np.linalg.norm(gram, axis=(1, 2)) + rounding + 1e-140).repeat(span) * UP


def run_lengths(box: Array, span: int) -> Array:
    """For each neuron, a bound on the length of its run, from one on each neuron."""
    return box if span == 1 else np.linalg.norm(box.reshape(-1, span) + 1e-140, axis=1).repeat(span) * UP


def sector(gate: Gate, centre: Array, doubt: float, moves: Array, *, from_centre: bool) -> Sector:
    """For inputs whose runs lie within `moves` of a centre, which itself lies within `doubt` of `centre`.

    With `from_centre`, it holds only for moves that start at the centre, and is narrower.
    """
    if isinstance(gate, LayerNorm):
        return _layer_norm(gate, centre, doubt, moves, from_centre)
    low, high = slopes(gate.activation, centre, doubt, moves, from_centre=from_centre)
    middle = (low + high) / 2
    reach = np.maximum(high - middle, middle - low) * UP
    return Sector(lambda move: move * middle, reach, (np.abs(middle) + reach) * UP)


def slopes(
    activation: Activation, centre: Array, doubt: float, moves: Array, *, from_centre: bool
) -> tuple[Array, Array]:
    """For each neuron, the least and the greatest slope of a secant."""
    # The ends of each interval are rounded too.
    blur = doubt * UP + 2 * UNIT * (np.abs(centre) + moves) + 1e-300
    if not from_centre:
        return _derivative_range(activation, centre - moves - blur, centre + moves + blur)
    if activation.name in ("relu", "leaky_relu"):
        own, other = activation.derivative(centre), activation.derivative(np.where(centre > 0, -1.0, 1.0))
        # The share of the longest move that lies beyond the kink.
        beyond = np.clip(1 - (np.abs(centre) - blur) / np.maximum(moves, 1e-300), 0, 1)
        far = own + (other - own) * (beyond + 4 * UNIT * (beyond > 0))
        error = 4 * UNIT * (np.abs(own) + np.abs(other)) * (beyond > 0)
        # A centre that may be on the other side of the kink has `beyond` at 1, so both slopes are held.
        return np.minimum(own, far) - error, np.maximum(own, far) + error
    # A secant's slope is the mean of the derivative along it.
    ends = centre + np.multiply.outer(np.outer([-1, 1], np.arange(_PIECES + 1) / _PIECES), moves)
    starts, stops = np.minimum(ends[:, :-1], ends[:, 1:]), np.maximum(ends[:, :-1], ends[:, 1:])
    lows, highs = _derivative_range(activation, starts - blur, stops + blur)
    counts = np.arange(1, _PIECES + 1)[:, None]
    low, high = (lows.cumsum(axis=1) / counts).min(axis=(0, 1)), (highs.cumsum(axis=1) / counts).max(axis=(0, 1))
    error = _PIECES * UNIT * max(map(abs, activation.slopes)) * (lows.min(axis=(0, 1)) != highs.max(axis=(0, 1)))
    return low - error, high + error


def _derivative_range(activation: Activation, start: Array, stop: Array) -> tuple[Array, Array]:
    is_clip = activation.name == "clip"
    turns = (math.nextafter(activation.parameters[0], math.inf),) if is_clip else _TURNS[activation.name]
    seen = activation.derivative(np.array([start, stop, *(np.clip(turn, start, stop) for turn in turns)]))
    is_exact = is_clip or activation.name in ("relu", "leaky_relu")
    error = 0.0 if is_exact else _DERIVATIVE_ERROR * max(map(abs, activation.slopes))
    return seen.min(axis=0) - error, seen.max(axis=0) + error


def _layer_norm(gate: LayerNorm, centre: Array, doubt: float, moves: Array, from_centre: bool) -> Sector:
    """Over a run that moves by the share t of its length, the Jacobian changes by t (2 - t) / (1 - t) / spread."""
    runs, share = centre.reshape(-1, gate.span), 4 * (gate.span + 8) * UNIT
    spread = np.sqrt(runs.var(axis=1) + gate.epsilon).repeat(gate.span) * (1 - share)
    blur = doubt + share * np.linalg.norm(runs, axis=1).repeat(gate.span)

    def change(move: Array) -> Array:
        part = move / (spread * math.sqrt(gate.span)) * UP
        return np.where(part < 0.99, part * (2 - part) / (1 - part) / spread * UP, np.inf)

    reach = (change(blur) + change(blur + moves)) / 2 if from_centre else change(blur + moves)
    return Sector(lambda move: gate.push([centre[None]], move), reach, (1 / spread + reach) * UP)
