"""A lower bound: the steepest slope that a search finds at real inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.layers import Network
from seatrial.models.lipschitz.network.steps import (
    Activate,
    Concatenation,
    Convolution,
    Dense,
    Graph,
    MaxPool,
    Step,
    Sum,
    Weighted,
)

Array = NDArray[Any]
_STARTS, _STEPS, _FEWEST_STARTS = 64, 100, 4
_FLOP_BUDGET = 4e10
# What a neuron's elementwise work, and a layer's calls, cost in the time of one weight.
_NEURON_COST, _LAYER_COST = 200, 2_000
_POLISHED = 4
# A convolution's sweep costs hundreds of passes through it, so its search may take more.
_IMAGE_FLOP_BUDGET, _IMAGE_TRIALS = 1e12, 1_000


def steepest_input(network: Network, rows: Array | None, seed: int) -> tuple[float, Array]:
    """The largest Jacobian norm found, and the input (after any scaler that was set apart) where it is.

    Each step is one power iteration on the Jacobian at each input, and one step of ascent on the input.
    """
    random = np.random.default_rng(seed)
    graph = network.graph
    weights = sum(map(_multiplications, graph.steps))
    neurons = sum(step.size for step in graph.steps if isinstance(step, Dense | Convolution | MaxPool))
    cost = 8 * (weights + _NEURON_COST * neurons + _LAYER_COST * (len(network.layers) or len(graph.steps)))
    trials = _FLOP_BUDGET / cost
    count = int(np.clip(trials / _STEPS, _FEWEST_STARTS, _STARTS))
    steps = int(np.clip(trials / max(count, _STARTS // 2), 1, _STEPS))
    if any(isinstance(step, Convolution) for step in graph.steps):
        trials = max(trials, min(_IMAGE_TRIALS, _IMAGE_FLOP_BUDGET / cost))
        count = int(np.clip(trials / _STEPS, 2, _STARTS))
        steps = int(np.clip(trials / count, 4, _STEPS))
    with np.errstate(all="ignore"):
        units = _input_units(graph)
        points = random.normal(size=(count, network.inputs)) * np.geomspace(0.1, 100, count)[:, None] * units
        if rows is not None:
            steepest = _steepest_rows(graph, rows, int(trials / 4) + count, random)[: count // 2]
            # The nudge moves a row off any kink, where the one-sided slopes need not belong to one real Jacobian.
            points[: 2 * len(steepest) : 2] = steepest + 1e-6 * units * random.normal(size=steepest.shape)
        directions = _unit(random.normal(size=points.shape))[0]
        best, best_points, momentum = np.zeros(count), points.copy(), np.zeros_like(points)
        for step in range(steps):
            left = 1 - step / steps
            slopes, directions, ascent = _probe(graph, points, directions, 0.05 + 0.3 * left)
            better = slopes > best
            best[better], best_points[better] = slopes[better], points[better]
            momentum = 0.7 * momentum + _unit(ascent * units)[0]
            points = points + 0.3 * left * _unit(points / units)[1][:, None] * _unit(momentum)[0] * units
        if (
            _POLISHED * network.outputs * (weights + 10 * neurons + network.inputs * network.outputs)
            < _FLOP_BUDGET / 20
        ):
            for index in np.argsort(-best)[:_POLISHED]:
                best[index] = max(best[index], _jacobian_norm(graph, best_points[index]))
    return float(best.max()) * (1 - 1e-12), best_points[best.argmax()]


def _multiplications(step: Step) -> int:
    return step.weight.size * step.size // len(step.weight) if isinstance(step, Dense | Convolution) else 0


def _input_units(graph: Graph) -> Array:
    """For each input, a move that the first layer feels about as much as any other's."""
    if not isinstance(first := graph.steps[0], Dense) or graph.readers[0] > 1:
        return np.ones(math.prod(graph.shape))
    weight = first.weight
    felt = _unit(weight.T.astype(np.float64))[1] * np.sqrt(weight.shape[1] / len(weight))
    # An input that training has switched off is not worth a large move.
    return 1 / np.where(felt > 1e-9 * felt.max(), felt, felt.max() or 1.0)


def _unit(rows: Array) -> tuple[Array, Array]:
    """Rows of length 1 and their former lengths, without overflow in the squares. A row that is not finite is zero."""
    peaks = np.abs(rows).max(axis=1, keepdims=True)
    usable = (peaks > 0) & (peaks < np.inf)
    rows = np.where(usable, rows / peaks, 0.0)
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return rows / np.maximum(lengths, 1), np.where(usable, lengths * peaks, 0.0)[:, 0]


def _steepest_rows(graph: Graph, rows: Array, most: int, random: np.random.Generator) -> Array:
    rows = rows[random.permutation(len(rows))[: min(most, 2_000)]]
    directions = random.normal(size=rows.shape)
    for _ in range(2):
        slopes, directions, _ascent = _probe(graph, rows, directions, 0.1)
    return rows[np.argsort(-slopes)]


def _probe(graph: Graph, points: Array, directions: Array, softness: float) -> tuple[Array, Array, Array]:
    """With u the direction of J v at each point: |J'u|, the direction of J'u, and the way up for u'J v.

    Each tensor holds the values above their tangents, and on the way back, J'u above the way up.
    """
    count = len(points)
    tape: dict[int, tuple[Array, ...]] = {}
    tensors, unread, sound = {0: np.concatenate([points, directions])}, graph.readers, np.ones(count, dtype=bool)
    for tensor, step in enumerate(graph.steps, 1):
        given = [tensors[source] for source in step.sources]
        values, tangents = given[0][:count], given[0][count:]
        if isinstance(step, Activate):
            sound &= np.isfinite(values).all(axis=1)
            slopes = step.activation.derivative(values)
            tape[tensor] = slopes, _curvature(step.activation, values, softness) * tangents
            both = np.concatenate([step(values), slopes * tangents])
        elif isinstance(step, Weighted):
            both = step.push((), *given)
            both[:count] += step.bias
        elif isinstance(step, Sum | Concatenation):
            both = step(*given)
        else:
            tape[tensor] = (np.concatenate([values, values]),)
            both = np.concatenate([step(values), step.push([values], tangents)])
        unread.subtract(step.sources)
        tensors = {each: kept for each, kept in tensors.items() if unread[each]} | {tensor: both}
    sound &= np.isfinite(both[:count]).all(axis=1)
    tensors = {len(graph.steps): np.concatenate([_unit(both[count:])[0], np.zeros_like(both[count:])])}
    for tensor, step in reversed(list(enumerate(graph.steps, 1))):
        both, at = tensors.pop(tensor), tape.pop(tensor, ())
        if isinstance(step, Activate):
            slopes, bend = at
            parts: Any = [np.concatenate([slopes * both[:count], slopes * both[count:] + bend * both[:count]])]
        else:
            parts = step.pull(at, both)
        for source, part in zip(step.sources, parts, strict=True):
            tensors[source] = tensors[source] + part if source in tensors else part
    pulled, norms = _unit(tensors[0][:count])
    return norms * sound, np.where(norms[:, None] > 0, pulled, directions), tensors[0][count:]


def _curvature(activation: Activation, values: Array, softness: float) -> Array:
    """The second derivative, smoothed so that a kink is felt from a distance."""
    width = softness * np.abs(values).mean(axis=1, keepdims=True) + 1e-300
    if activation.name in ("relu", "leaky_relu"):
        jump = activation.derivative(np.ones(values.shape[1])) - activation.derivative(-np.ones(values.shape[1]))
        return jump / (width * (1 + (values / width) ** 2) ** 1.5)
    return (activation.derivative(values + width) - activation.derivative(values - width)) / width


def _jacobian_norm(graph: Graph, point: Array) -> float:
    values = graph.values(point[None])
    outputs = values[-1].shape[1]
    jacobian = graph.gradient([np.broadcast_to(each, (outputs, each.size)) for each in values], np.eye(outputs))
    return float(np.linalg.norm(jacobian, 2)) if np.isfinite(jacobian).all() and np.isfinite(values[-1]).all() else 0.0
