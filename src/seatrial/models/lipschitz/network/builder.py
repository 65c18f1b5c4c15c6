"""Making a `Network` step by step. Every reader goes through here, so every one accounts for rounding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.arrays import FloatArray, as_numpy
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.folding import EPSILON, MAX_WIDTH, as_layers, folded, pruned, spread_over_parts
from seatrial.models.lipschitz.network.layers import Network
from seatrial.models.lipschitz.network.steps import (
    Activate,
    Concatenation,
    Convolution,
    Dense,
    Graph,
    LayerNorm,
    MaxPool,
    Scale,
    Step,
    Sum,
    Weighted,
    layout,
)
from seatrial.models.lipschitz.network.windows import Sizes, Window

MAX_NEURONS = 1 << 24
# Room for the few operations that made a factor, such as a batch norm's 1 / sqrt(variance + epsilon).
_FACTOR_ROUNDINGS = 8
SUPPORTED = (
    "What is bounded: linear layers, convolutions, batch norm, pools, elementwise activations, sums and concatenations."
)
PRODUCT = "a product of two tensors that both depend on the input, as in attention or a gate,"
BROADCAST = "a sum that repeats one branch to the size of another"


def refusal(where: str, what: str, advice: str = SUPPORTED) -> InputError:
    return InputError(f"{where}: {what} cannot be bounded soundly, so the network is refused.\n{advice}")


def real_array(values: Any, where: str) -> FloatArray:
    """Finite numbers in single or double precision, without a copy if they already are."""
    try:
        array = as_numpy(values)
        # The narrow floats of ONNX files, such as bfloat16, are of kind V.
        if array.dtype.kind not in "fiubV":
            raise TypeError(f"found {array.dtype} values")
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(np.float32 if array.itemsize <= 2 else np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: expected an array of real numbers ({error}).") from error
    if array.size == 0:
        raise InputError(f"{where} is empty (shape {array.shape}).\nRemove the layer, or save the network again.")
    if not np.isfinite(array).all():
        place = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise InputError(
            f"{where}: expected finite numbers, found {array[place]} at {list(place)}.\n"
            "Use a checkpoint from before training diverged."
        )
    return array


class NetworkBuilder:
    """Each step reads the tensor `current` and replaces it. A reader sets `current` to take another branch."""

    def __init__(self, source: str, inputs: int, *, logits: bool = False, after_scaler: bool = False):
        require_within(inputs, MAX_NEURONS, where=source, unit="inputs", remedy="Bound a smaller network.")
        self.source, self.current = source, 0
        self._logits, self._after_scaler = logits, after_scaler
        self._input: Sizes = (inputs,)
        self._steps: list[Step] = []
        self._head: str | None = None
        self._scores = 0

    @property
    def width(self) -> int:
        return math.prod(self._shape(self.current))

    def place(self, name: str) -> str:
        return f'{self.source}, layer "{clipped(name)}"'

    def linear(self, name: str, weight: Any, bias: Any = None) -> None:
        """x -> weight @ x + bias."""
        where = self.place(name)
        weight = real_array(weight, where)
        if weight.ndim != 2 or weight.shape[1] != self.width:
            raise InputError(
                f"{where}: expected a matrix that takes {self.width:,} inputs, found shape {weight.shape}.\n"
                "Give the layers in order, each as outputs by inputs."
            )
        _require_narrow(len(weight), where)
        step = Dense(name, (self.current,), (len(weight),), np.ascontiguousarray(weight), np.zeros(len(weight)), None)
        joined = self._steps[self.current - 1] if self.current else None
        # Flattened images of several sizes have no frequencies in common.
        if isinstance(joined, Concatenation) and any(len(self._shape(each)) > 1 for each in joined.sources):
            parts = list(zip(joined.sources, joined.sizes, strict=True))
            self._add(*spread_over_parts(step, parts, len(self._steps) + 1))
        else:
            self._add(step)
        if bias is not None:
            self.shift(name, bias)

    def convolution(self, name: str, kernel: Any, window: Window, groups: int = 1, bias: Any = None) -> None:
        """With `kernel` as (filters, channels / groups, *window.kernel), and a `bias` for each filter."""
        kernel = real_array(kernel, self.place(name))
        filters, channels = len(kernel), kernel.shape[1] * groups
        if channels * math.prod(window.inputs) != self.width or filters % groups:
            raise ValueError(f"a kernel of shape {kernel.shape} does not fit its input")
        shape = self._image(name, filters, window)
        if not window.counts().any():
            raise refusal(self.place(name), "a window that reads only padding", "Remove the layer.")
        self._add(Convolution(name, (self.current,), shape, kernel, np.zeros(math.prod(shape)), None, window, groups))
        if bias is not None:
            offsets = real_array(bias, f"{self.place(name)}, bias").reshape(filters)
            self.shift(name, offsets.repeat(math.prod(window.outputs)))

    def average_pool(self, name: str, window: Window, divisors: Any = 1) -> None:
        """The sum over each window, divided by one number or by one for each output position."""
        channels = self.width // math.prod(window.inputs)
        self.convolution(name, np.ones((channels, 1, *window.kernel), np.float32), window, channels)
        self.divide(name, np.broadcast_to(divisors, (channels, *window.outputs)))

    def pad(self, name: str, sizes: Sequence[int], pads: Sequence[int]) -> None:
        """Zeros before and after each axis of `sizes`, listed as for `Window.of`. A negative number crops."""
        if any(pads):
            self.average_pool(name, Window.of(sizes, [1] * len(sizes), pads=pads))

    def max_pool(self, name: str, window: Window) -> None:
        channels = self.width // math.prod(window.inputs)
        shape = self._image(name, channels, window)
        if not window.counts().all():
            raise refusal(self.place(name), "a max pool with a window that holds only padding", "Pad less.")
        self._add(MaxPool(name, (self.current,), shape, window))

    def layer_norm(self, name: str, span: int, epsilon: float) -> None:
        self._add(LayerNorm(name, (self.current,), self._shape(self.current), span, epsilon))

    def add(self, name: str, other: int) -> None:
        """Add tensor `other`, of the same size."""
        shape = self._shape(self.current)
        self._add(Sum(name, (self.current, other), shape if shape == self._shape(other) else (self.width,)))

    def concatenate(self, name: str, tensors: Sequence[int]) -> None:
        shapes = [self._shape(each) for each in tensors]
        sizes = tuple(map(math.prod, shapes))
        alike = len({shape[1:] for shape in shapes}) == 1
        shape = (sum(shape[0] for shape in shapes), *shapes[0][1:]) if alike else (sum(sizes),)
        require_within(sum(sizes), MAX_NEURONS, where=self.place(name), unit="neurons", remedy="Use a smaller input.")
        self._add(Concatenation(name, tuple(tensors), shape, sizes))

    def shift(self, name: str, offset: Any) -> None:
        offsets = self._per_neuron(offset, f"{self.place(name)}, bias")
        if offsets.any():
            self._add(Scale(name, (self.current,), self._shape(self.current), self._per_neuron(1, name), offsets, None))

    def scale(self, name: str, factor: Any) -> None:
        factors = self._per_neuron(factor, self.place(name))
        if (factors != 1).any():
            rounding = _FACTOR_ROUNDINGS * EPSILON * np.abs(factors)
            self._add(Scale(name, (self.current,), self._shape(self.current), factors, np.zeros(self.width), rounding))

    def divide(self, name: str, divisor: Any) -> None:
        divisors = self._per_neuron(divisor, self.place(name))
        if not divisors.all():
            raise refusal(self.place(name), "a division by zero", "Mend the layer's constants.")
        self.scale(name, 1 / divisors)

    def batch_norm(self, name: str, mean: Any, variance: Any, epsilon: float, gain: Any, offset: Any) -> None:
        spread = self._per_neuron(variance, self.place(name)) + epsilon
        if not (spread > 0).all():
            raise refusal(self.place(name), "a variance that is not positive", "Mend the layer's running statistics.")
        self.shift(name, -self._per_neuron(mean, self.place(name)))
        self.divide(name, np.sqrt(spread))
        self.scale(name, 1 if gain is None else gain)
        self.shift(name, 0 if offset is None else offset)

    def activation(self, name: str, activation: Activation) -> None:
        if activation.name == "leaky_relu":
            self._per_neuron(activation.parameters, self.place(name))
        self._add(Activate(name, (self.current,), self._shape(self.current), activation))

    def head(self, name: str, kind: str) -> None:
        """End the network at its logits, which go into a softmax, a log-softmax or a classifier's sigmoid."""
        # The other two shrink every distance, so the logits' bound holds for their outputs too.
        if kind == "log-softmax" and not self._logits:
            advice = f"Give {argument('logits', True)} to bound the scores that go into it."
            raise refusal(self.place(name), "a log-softmax, which can stretch distances,", advice)
        self._require_open(name)
        self._head, self._scores = kind, self.current

    def finish(self, **facts: Any) -> Network:
        """The network whose output is `current`, with `facts` as its other fields."""
        head = self._head if self.current == self._scores else None
        last = self._steps[self.current - 1] if self.current else None
        if self._logits and not head and isinstance(last, Activate) and last.activation == Activation("sigmoid"):
            self.current, head = last.sources[0], "sigmoid"
        graph, scaler = pruned(self._input, self._steps, self.current), None
        if self._after_scaler:
            graph, scaler = self._without_scaler(graph)
        if not graph.steps:
            size = math.prod(graph.shape)
            graph = Graph(graph.shape, (Scale("output", (0,), graph.shape, np.ones(size), np.zeros(size), None),))
        graph = folded(graph)
        for step in graph.steps:
            if len(step.shape) == 1:
                _require_narrow(step.size, self.place(step.name))
            computed = isinstance(step, Weighted) and step.rounding is not None and (step.weight, step.rounding)
            if computed and not all(np.isfinite(each).all() for each in computed):
                raise refusal(self.place(step.name), "a product of weights above 1e308", "Scale the weights down.")
        layers = as_layers(graph)
        return Network(layers or (), head=head, scaler=scaler, _graph=None if layers else graph, **facts)

    def _without_scaler(self, graph: Graph) -> tuple[Graph, tuple[FloatArray, FloatArray]]:
        factor, shift = np.ones(math.prod(graph.shape)), np.zeros(math.prod(graph.shape))
        count, readers = 0, graph.readers
        for step in graph.steps:
            if not isinstance(step, Scale) or readers[count] > 1:
                break
            factor, shift, count = factor * step.weight, step(shift), count + 1
        if not count:
            raise InputError(f"{self.source} does not start with a scaler.\nLeave out {argument('after_scaler')}.")
        steps = (replace(step, sources=tuple(each - count for each in step.sources)) for step in graph.steps[count:])
        return Graph(graph.shape, tuple(steps)), (factor, shift)

    def _shape(self, tensor: int) -> Sizes:
        return self._steps[tensor - 1].shape if tensor else self._input

    def _image(self, name: str, filters: int, window: Window) -> Sizes:
        """The shape that a window makes. The first one also shows that the input is an image, and of what size."""
        size, positions = filters * math.prod(window.outputs), math.prod(window.inputs)
        require_within(size, MAX_NEURONS, where=self.place(name), unit="neurons", remedy="Use a smaller input.")
        require_within(math.prod(window.kernel), 1 << 20, where=self.place(name), unit="taps", remedy="Use fewer.")
        require_within(len(window.inputs), 3, where=self.place(name), unit="axes", remedy="Use fewer.")
        if not any(isinstance(step, Convolution | MaxPool) for step in self._steps):
            plain = {0}
            for tensor, step in enumerate(self._steps, 1):
                if plain.issuperset(step.sources) and not isinstance(step, Dense):
                    plain.add(tensor)
            if self.current in plain and self._input[0] % positions == 0:
                self._input = layout(self._input[0] // positions, window.inputs)
                for index in (tensor - 1 for tensor in plain if tensor):
                    step = self._steps[index]
                    self._steps[index] = replace(step, shape=layout(step.size // positions, window.inputs))
        return layout(filters, window.outputs)

    def _add(self, *steps: Step) -> None:
        self._require_open(steps[0].name)
        self._steps.extend(steps)
        self.current = len(self._steps)

    def _require_open(self, name: str) -> None:
        if self._head:
            raise refusal(self.place(name), f"a step after the {self._head}", f"End the network at its {self._head}.")

    def _per_neuron(self, values: Any, where: str) -> FloatArray:
        array = real_array(values, where)
        if array.size not in (1, self.width):
            raise InputError(f"{where}: expected {self.width:,} values, found shape {array.shape}.")
        return np.broadcast_to(array.astype(np.float64).ravel(), (self.width,))


def _require_narrow(width: int, where: str) -> None:
    require_within(width, MAX_WIDTH, where=where, unit="neurons", remedy="Bound a narrower network.")
