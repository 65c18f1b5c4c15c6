"""A network as a graph of steps, each with its value and its Jacobian's products.

Every tensor is a matrix (items, size) whose rows are in C order, so a reshape is no step. Tensor 0 is the input, tensor
k is what `steps[k - 1]` makes, and the last one is the output.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas

from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.windows import Sizes, Window

Array = NDArray[Any]
_CACHED_WEIGHTS = 1 << 16


def layout(channels: int, sizes: Sequence[int]) -> Sizes:
    """A tensor's shape: (channels, *sizes), or (channels,) if it has one position."""
    return (channels, *sizes) if math.prod(sizes) > 1 else (channels,)


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    name: str
    sources: tuple[int, ...]
    shape: Sizes
    """That of one item's output, as `layout` gives it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __call__(self, *values: Array) -> Array:
        return self.push(values, *values)

    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        """The Jacobian at the sources' values `at`, times a move of each source. An affine step ignores `at`."""
        raise NotImplementedError

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        """The transposed Jacobian times `gradient`, for each source."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True, eq=False)
class Weighted(Step):
    """An affine step of one source."""

    weight: Array = field(repr=False)
    bias: Array = field(repr=False)
    """One for each output neuron."""
    rounding: Array | None = field(repr=False)
    """Where `weight` was computed, as from a batch norm: how far each entry can be from the exact one."""

    def __call__(self, *values: Array) -> Array:
        return self.push(values, *values) + self.bias


@dataclass(frozen=True, slots=True, eq=False)
class Scale(Weighted):
    """x -> weight * x + bias, with a weight for each neuron."""

    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        return moves[0] * self.weight

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        return (gradient * self.weight,)


@dataclass(frozen=True, slots=True, eq=False)
class Dense(Weighted):
    """x -> weight @ x + bias."""

    def _bands(self) -> list[slice]:
        """Few enough rows at a time to stay in cache while they are widened to double precision."""
        rows, columns = self.weight.shape
        height = rows if self.weight.dtype == np.float64 else max(64, _CACHED_WEIGHTS // columns)
        return [slice(start, start + height) for start in range(0, rows, height)]

    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        return np.hstack([blas.dgemm(1.0, self.weight[band].T, moves[0].T, trans_a=1).T for band in self._bands()])

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        total = np.zeros((self.weight.shape[1], len(gradient)), order="F")
        for band in self._bands():
            total = blas.dgemm(1.0, self.weight[band].T, gradient[:, band].T, 1.0, total, overwrite_c=1)
        return (total.T,)


@dataclass(frozen=True, slots=True, eq=False)
class Convolution(Weighted):
    """A cross-correlation with zero padding, whose weight is (filters, channels / groups, *kernel)."""

    window: Window
    groups: int

    @property
    def source_shape(self) -> Sizes:
        return layout(self.weight.shape[1] * self.groups, self.window.inputs)

    def alone(self) -> "Graph":
        """A graph of this step, whose norm is at least the step's: an axis of one pixel that it widens has two."""
        pairs = zip(self.window.inputs, self.window.outputs, strict=True)
        inputs = tuple(max(size, min(count, 2)) for size, count in pairs)
        step = replace(self, sources=(0,), window=replace(self.window, inputs=inputs))
        return Graph(step.source_shape, (step,))

    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        return self._correlate(moves[0], transposed=False)

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        return (self._correlate(gradient, transposed=True),)

    def _correlate(self, rows: Array, *, transposed: bool) -> Array:
        kernel = self.weight.reshape(self.groups, -1, *self.weight.shape[1:])
        before, after = self.window.inputs, self.window.outputs
        if transposed:
            kernel, before, after = kernel.swapaxes(1, 2), after, before
        # With the channels first and the items last, a tap is one matrix product over long runs of memory.
        given = np.ascontiguousarray(rows.T).reshape(self.groups, -1, *before, len(rows))
        total = np.zeros((*kernel.shape[:2], *after, len(rows)))
        for tap, written, read in self.window.taps():
            if transposed:
                written, read = read, written
            at_tap: tuple[Any, ...] = (..., *tap)
            part, matrix = given[:, :, *read], np.ascontiguousarray(kernel[at_tap], np.float64)
            flat = part.reshape(*part.shape[:2], -1)
            product = matrix * flat if matrix.shape[2] == 1 else matrix @ flat
            total[:, :, *written] += product.reshape(*matrix.shape[:2], *part.shape[2:])
        return total.reshape(-1, len(rows)).T


@dataclass(frozen=True, slots=True, eq=False)
class Sum(Step):
    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        return sum(moves[1:], moves[0])

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        return [gradient] * len(self.sources)


@dataclass(frozen=True, slots=True, eq=False)
class Concatenation(Step):
    """The sources end to end, which for images is along their channels."""

    sizes: Sizes

    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        return np.hstack(moves)

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        return np.split(gradient, list(accumulate(self.sizes[:-1])), axis=1)


@dataclass(frozen=True, slots=True, eq=False)
class Activate(Step):
    activation: Activation

    def __call__(self, *values: Array) -> Array:
        return self.activation(values[0])

    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        return self.activation.derivative(at[0]) * moves[0]

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        return (self.push(at, gradient),)


@dataclass(frozen=True, slots=True, eq=False)
class MaxPool(Step):
    window: Window

    @property
    def source_shape(self) -> Sizes:
        return layout(self.shape[0], self.window.inputs)

    def _winners(self, values: Array) -> Array:
        """For each output, the neuron that it copies."""
        maps = values.reshape(len(values), self.shape[0], *self.window.inputs)
        neurons = np.arange(values.shape[1]).reshape(maps.shape[1:])
        best = np.full((*maps.shape[:2], *self.window.outputs), -np.inf)
        winners = np.zeros(best.shape, np.intp)
        for _, written, read in self.window.taps():
            better = ~(maps[:, :, *read] < best[:, :, *written])
            np.copyto(best[:, :, *written], maps[:, :, *read], where=better)
            np.copyto(winners[:, :, *written], neurons[:, *read], where=better)
        return winners.reshape(len(values), -1)

    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        return np.take_along_axis(moves[0], self._winners(at[0]), axis=1)

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        size = at[0].shape[1]
        places = self._winners(at[0]) + size * np.arange(len(gradient))[:, None]
        return (np.bincount(places.ravel(), gradient.ravel(), size * len(gradient)).reshape(-1, size),)


@dataclass(frozen=True, slots=True, eq=False)
class LayerNorm(Step):
    """Each run of `span` neurons less its mean, over the root of its variance plus `epsilon`. Its gain is a `Scale`."""

    span: int
    epsilon: float

    def _centred(self, rows: Array) -> Array:
        runs = rows.reshape(len(rows), -1, self.span)
        return runs - runs.mean(axis=2, keepdims=True)

    def _spread(self, centred: Array) -> Array:
        return np.sqrt((centred**2).mean(axis=2, keepdims=True) + self.epsilon)

    def __call__(self, *values: Array) -> Array:
        centred = self._centred(values[0])
        return (centred / self._spread(centred)).reshape(len(centred), -1)

    def push(self, at: Sequence[Array], *moves: Array) -> Array:
        centred, move = self._centred(at[0]), self._centred(moves[0])
        spread = self._spread(centred)
        along = (centred * move).mean(axis=2, keepdims=True) / spread**2
        return ((move - centred * along) / spread).reshape(len(move), -1)

    def pull(self, at: Sequence[Array], gradient: Array) -> Sequence[Array]:
        return (self.push(at, gradient),)


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    shape: Sizes
    """That of one input."""
    steps: tuple[Step, ...]
    """Each after its sources. The output depends on all of them."""

    @property
    def shapes(self) -> list[Sizes]:
        """Each tensor's."""
        return [self.shape, *(step.shape for step in self.steps)]

    @property
    def readers(self) -> Counter[int]:
        """How many times each tensor is read."""
        return Counter(source for step in self.steps for source in step.sources)

    def matches(self, other: "Graph") -> bool:
        """Whether both have the same steps, to the bit."""
        return self.shapes == other.shapes and all(
            type(ours) is type(theirs)
            and all(np.array_equal(getattr(ours, each.name), getattr(theirs, each.name)) for each in fields(ours))
            for ours, theirs in zip(self.steps, other.steps, strict=True)
        )

    def __call__(self, rows: Array) -> Array:
        values, unread = {0: rows}, self.readers
        for tensor, step in enumerate(self.steps, 1):
            values[tensor] = step(*(values[source] for source in step.sources))
            unread.subtract(step.sources)
            values = {each: value for each, value in values.items() if unread[each] or each == tensor}
        return values[len(self.steps)]

    def values(self, rows: Array) -> list[Array]:
        """Every tensor, for inputs (items, size)."""
        values = [rows]
        for step in self.steps:
            values.append(step(*(values[source] for source in step.sources)))
        return values

    def gradient(self, values: Sequence[Array], weights: Array) -> Array:
        """For each item, the gradient of weights . output at the input whose tensors are `values`."""
        pulled = {len(self.steps): weights}
        for tensor, step in reversed(list(enumerate(self.steps, 1))):
            parts = step.pull([values[source] for source in step.sources], pulled.pop(tensor))
            for source, part in zip(step.sources, parts, strict=True):
                pulled[source] = pulled[source] + part if source in pulled else part
        return pulled[0]
