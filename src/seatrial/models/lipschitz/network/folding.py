"""Multiplying affine steps together, with a bound on the rounding of each product."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seatrial.models.lipschitz.network.layers import Layer
from seatrial.models.lipschitz.network.steps import (
    Activate,
    Array,
    Convolution,
    Dense,
    Graph,
    MaxPool,
    Scale,
    Step,
    Sum,
    Weighted,
)

MAX_WIDTH, _MOST_ENTRIES = 16_384, 1 << 26
EPSILON = 2.0**-52
_UNDERFLOW = 2.0**-1000
Uncertain = tuple[Array, Array | None]
"""Weights, and how far each can be from the exact one."""


def _product(outer: Uncertain, inner: Uncertain, multiply: np.ufunc) -> Uncertain:
    left, right = outer[0].astype(np.float64), inner[0].astype(np.float64)
    # A sum of k products errs by at most k epsilon times the sum of their sizes, however much they cancel.
    doubt = (len(right) if multiply is np.matmul else 1) * EPSILON * np.abs(right)
    if inner[1] is not None:
        doubt += 1.001 * inner[1]
    if right.any():
        doubt += _UNDERFLOW
    with np.errstate(over="ignore", invalid="ignore"):
        if not (doubt.any() and (left.any() or (outer[1] is not None and outer[1].any()))):
            return multiply(left, right), None
        rounding = multiply(np.abs(left), doubt) + _UNDERFLOW
        if outer[1] is not None:
            rounding += multiply(1.001 * outer[1], np.abs(right) + doubt)
        return multiply(left, right), rounding


def _is_identity(step: Weighted) -> bool:
    return isinstance(step, Scale) and step.rounding is None and bool((step.weight == 1).all())


def varies_by_position(step: Scale) -> bool:
    by_channel = step.weight.reshape(step.shape[0], -1)
    return bool((by_channel != by_channel[:, :1]).any())


def _merged(inner: Weighted, outer: Weighted) -> Weighted:
    """One step for both. Either may be a `Scale`, and else both are `Dense`."""
    with np.errstate(over="ignore", invalid="ignore"):
        bias = outer(inner.bias[None])[0] if inner.bias.any() else outer.bias
    if _is_identity(outer):
        return replace(inner, bias=bias)
    if _is_identity(inner):
        return replace(outer, sources=inner.sources, bias=bias)
    first, second = (inner.weight, inner.rounding), (outer.weight, outer.rounding)
    if isinstance(outer, Scale):
        if not isinstance(inner, Scale):
            rows, shape = len(inner.weight), (-1, *[1] * (inner.weight.ndim - 1))
            doubt = None if outer.rounding is None else outer.rounding.reshape(rows, -1).max(axis=1).reshape(shape)
            second = outer.weight.reshape(rows, -1)[:, 0].reshape(shape), doubt
        weight, rounding = _product(second, first, np.multiply)
        return replace(inner, weight=weight, bias=bias, rounding=rounding)
    weight, rounding = _product(second, first, np.multiply if isinstance(inner, Scale) else np.matmul)
    name = outer.name if isinstance(inner, Scale) else f"{inner.name} + {outer.name}"
    return replace(outer, name=name, sources=inner.sources, weight=weight, bias=bias, rounding=rounding)


def _can_merge(inner: Step, outer: Step) -> bool:
    if isinstance(outer, Scale):
        return isinstance(inner, Scale | Dense) or (isinstance(inner, Convolution) and not varies_by_position(outer))
    return isinstance(outer, Dense) and isinstance(inner, Scale | Dense)


def pruned(shape: tuple[int, ...], steps: Sequence[Step], output: int) -> Graph:
    """The steps that `output` depends on, numbered anew."""
    needed = {0, output}
    for tensor in range(output, 0, -1):
        if tensor in needed:
            needed.update(steps[tensor - 1].sources)
    numbers = {tensor: number for number, tensor in enumerate(sorted(needed))}
    kept = (steps[tensor - 1] for tensor in sorted(needed - {0}))
    return Graph(shape, tuple(replace(step, sources=tuple(numbers[each] for each in step.sources)) for step in kept))


def folded(graph: Graph) -> Graph:
    """With each scale and dense step multiplied into the step before it, if possible and nothing else reads that."""
    steps, readers = list(graph.steps), graph.readers
    for index, step in enumerate(steps):
        while (source := step.sources[0]) and readers[source] == 1 and _can_merge(inner := steps[source - 1], step):
            assert isinstance(inner, Weighted)
            assert isinstance(step, Weighted)
            step = steps[index] = _merged(inner, step)
    return pruned(graph.shape, steps, len(steps))


def as_layers(graph: Graph) -> tuple[Layer, ...] | None:
    """A folded graph as a chain of dense layers, if that is what it is."""
    if not all(
        isinstance(step, Dense | Scale | Activate) and step.sources == (source,)
        for source, step in enumerate(graph.steps)
    ):
        return None
    layers = []
    for before, step in zip((None, *graph.steps), (*graph.steps, None), strict=True):
        activation = step.activation if isinstance(step, Activate) else None
        if isinstance(before, Weighted):
            weight, rounding = before.weight, before.rounding
            if isinstance(before, Scale):
                weight, rounding = np.diag(weight), None if rounding is None else np.diag(rounding)
            name = before.name if isinstance(before, Dense) else step.name if step else "output"
            layers.append(Layer(name, np.ascontiguousarray(weight), before.bias, activation, rounding))
        elif step and activation:
            layers.append(Layer(step.name, np.eye(step.size), np.zeros(step.size), activation))
    return tuple(layers)


def unrolled(graph: Graph, widest: int = MAX_WIDTH) -> Graph | None:
    """The graph with a matrix for each convolution. `None` if one would be too large, or there is a max pool."""
    sizes = list(map(math.prod, graph.shapes))
    if not any(isinstance(step, Convolution | MaxPool) for step in graph.steps):
        return graph
    for step in graph.steps:
        entries = step.size * sizes[step.sources[0]] * isinstance(step, Convolution)
        if isinstance(step, MaxPool) or entries > _MOST_ENTRIES or (step.size > widest and not isinstance(step, Scale)):
            return None
    steps: list[Step] = []
    for step in graph.steps:
        if isinstance(step, Convolution):
            rounding = None if step.rounding is None else _matrix(step, step.rounding)
            step = Dense(step.name, step.sources, step.shape, _matrix(step, step.weight), step.bias, rounding)
        steps.append(replace(step, shape=(step.size,)))
    return folded(Graph((sizes[0],), tuple(steps)))


def _matrix(step: Convolution, kernel: Array) -> Array:
    window, groups = step.window, step.groups
    outputs, inputs = (np.arange(math.prod(each)).reshape(each) for each in (window.outputs, window.inputs))
    by_group = kernel.reshape(groups, -1, *kernel.shape[1:])
    matrix = np.zeros((*by_group.shape[:2], outputs.size, groups, kernel.shape[1], inputs.size), kernel.dtype)
    for tap, written, read in window.taps():
        for group in range(groups):
            matrix[group, :, outputs[written].ravel(), group, :, inputs[read].ravel()] = by_group[group][:, :, *tap]
    return matrix.reshape(step.size, -1)


def spread_over_parts(step: Dense, parts: Sequence[tuple[int, int]], first_tensor: int) -> list[Step]:
    """A dense step on a concatenation of these (tensor, size) parts, as a sum of one step for each."""
    steps: list[Step] = []
    start = 0
    for tensor, size in parts:
        weight = np.ascontiguousarray(step.weight[:, start : start + size])
        steps.append(replace(step, sources=(tensor,), weight=weight))
        start += size
    return [*steps, Sum(step.name, tuple(range(first_tensor, first_tensor + len(parts))), step.shape)]
