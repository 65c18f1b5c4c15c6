"""A lower bound: the steepest slope that a search finds at real inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas

from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.layers import Network

Array = NDArray[Any]
_STARTS, _STEPS, _FEWEST_STARTS = 64, 100, 4
_FLOP_BUDGET = 4e10
# What a neuron's elementwise work, and a layer's calls, cost in the time of one weight.
_NEURON_COST, _LAYER_COST = 200, 2_000
_POLISHED = 4
_CACHED_WEIGHTS = 1 << 16


def steepest_input(network: Network, rows: Array | None, seed: int) -> tuple[float, Array]:
    """The largest Jacobian norm found, and the input (after any scaler that was set apart) where it is.

    Each step is one power iteration on the Jacobian at each input, and one step of ascent on the input.
    """
    random = np.random.default_rng(seed)
    weights = sum(layer.weight.size for layer in network.layers)
    cost = 8 * sum(layer.weight.size + _NEURON_COST * len(layer.weight) + _LAYER_COST for layer in network.layers)
    trials = _FLOP_BUDGET / cost
    count = int(np.clip(trials / _STEPS, _FEWEST_STARTS, _STARTS))
    steps = int(np.clip(trials / max(count, _STARTS // 2), 1, _STEPS))
    with np.errstate(all="ignore"):
        units = _input_units(network)
        points = random.normal(size=(count, network.inputs)) * np.geomspace(0.1, 100, count)[:, None] * units
        if rows is not None:
            steepest = _steepest_rows(network, rows, int(trials / 4) + count, random)[: count // 2]
            # The nudge moves a row off any kink, where the one-sided slopes need not belong to one real Jacobian.
            points[: 2 * len(steepest) : 2] = steepest + 1e-6 * units * random.normal(size=steepest.shape)
        directions = _unit(random.normal(size=points.shape))[0]
        best, best_points, momentum = np.zeros(count), points.copy(), np.zeros_like(points)
        for step in range(steps):
            left = 1 - step / steps
            slopes, directions, ascent = _probe(network, points, directions, 0.05 + 0.3 * left)
            better = slopes > best
            best[better], best_points[better] = slopes[better], points[better]
            momentum = 0.7 * momentum + _unit(ascent * units)[0]
            points = points + 0.3 * left * _unit(points / units)[1][:, None] * _unit(momentum)[0] * units
        if _POLISHED * network.outputs * (weights + network.inputs * network.outputs) < _FLOP_BUDGET / 20:
            for index in np.argsort(-best)[:_POLISHED]:
                best[index] = max(best[index], _jacobian_norm(network, best_points[index]))
    return float(best.max()) * (1 - 1e-12), best_points[best.argmax()]


def _input_units(network: Network) -> Array:
    """For each input, a move that the first layer feels about as much as any other's."""
    weight = network.layers[0].weight
    felt = _unit(weight.T.astype(np.float64))[1] * np.sqrt(network.inputs / len(weight))
    # An input that training has switched off is not worth a large move.
    return 1 / np.where(felt > 1e-9 * felt.max(), felt, felt.max() or 1.0)


def _unit(rows: Array) -> tuple[Array, Array]:
    """Rows of length 1 and their former lengths, without overflow in the squares. A row that is not finite is zero."""
    peaks = np.abs(rows).max(axis=1, keepdims=True)
    usable = (peaks > 0) & (peaks < np.inf)
    rows = np.where(usable, rows / peaks, 0.0)
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return rows / np.maximum(lengths, 1), np.where(usable, lengths * peaks, 0.0)[:, 0]


def _steepest_rows(network: Network, rows: Array, most: int, random: np.random.Generator) -> Array:
    rows = rows[random.permutation(len(rows))[: min(most, 2_000)]]
    directions = random.normal(size=rows.shape)
    for _ in range(2):
        slopes, directions, _ascent = _probe(network, rows, directions, 0.1)
    return rows[np.argsort(-slopes)]


def _probe(network: Network, points: Array, directions: Array, softness: float) -> tuple[Array, Array, Array]:
    """With u the direction of J v at each point: |J'u|, the direction of J'u, and the way up for u'J v."""
    count, tape = len(points), []
    both = np.concatenate([points, directions])
    sound = np.ones(count, dtype=bool)
    for layer in network.layers:
        both = _forward(both, layer.weight)
        values, tangents = both[:count] + layer.bias, both[count:]
        sound &= np.isfinite(values).all(axis=1)
        if layer.activation:
            slopes = layer.activation.derivative(values)
            tape.append((slopes, _curvature(layer.activation, values, softness) * tangents))
            both = np.concatenate([layer.activation(values), slopes * tangents])
    both = np.concatenate([_unit(both[count:])[0], np.zeros_like(both[count:])])
    for layer in reversed(network.layers):
        if layer.activation:
            slopes, bend = tape.pop()
            both = np.concatenate([slopes * both[:count], slopes * both[count:] + bend * both[:count]])
        both = _backward(both, layer.weight)
    pulled, norms = _unit(both[:count])
    return norms * sound, np.where(norms[:, None] > 0, pulled, directions), both[count:]


def _bands(weight: Array) -> list[slice]:
    """Few enough rows at a time to stay in cache while they are widened to double precision."""
    height = len(weight) if weight.dtype == np.float64 else max(64, _CACHED_WEIGHTS // weight.shape[1])
    return [slice(start, start + height) for start in range(0, len(weight), height)]


def _forward(rows: Array, weight: Array) -> Array:
    return np.hstack([blas.dgemm(1.0, weight[band].T, rows.T, trans_a=1).T for band in _bands(weight)])


def _backward(rows: Array, weight: Array) -> Array:
    total = np.zeros((weight.shape[1], len(rows)), order="F")
    for band in _bands(weight):
        total = blas.dgemm(1.0, weight[band].T, rows[:, band].T, 1.0, total, overwrite_c=1)
    return total.T


def _curvature(activation: Activation, values: Array, softness: float) -> Array:
    """The second derivative, smoothed so that a kink is felt from a distance."""
    width = softness * np.abs(values).mean(axis=1, keepdims=True) + 1e-300
    if activation.name in ("relu", "leaky_relu"):
        jump = activation.derivative(np.ones(values.shape[1])) - activation.derivative(-np.ones(values.shape[1]))
        return jump / (width * (1 + (values / width) ** 2) ** 1.5)
    return (activation.derivative(values + width) - activation.derivative(values - width)) / width


def _jacobian_norm(network: Network, point: Array) -> float:
    slopes = []
    for layer in network.layers:
        point = layer.weight @ point + layer.bias
        slopes.append(layer.activation.derivative(point) if layer.activation else 1.0)
        point = layer.activation(point) if layer.activation else point
    jacobian = np.eye(network.outputs)
    for layer, slope in zip(network.layers[::-1], slopes[::-1], strict=True):
        jacobian = (jacobian * slope) @ layer.weight
    return float(np.linalg.norm(jacobian, 2)) if np.isfinite(jacobian).all() and np.isfinite(point).all() else 0.0
