"""A feedforward network, as a chain of dense layers or a graph of steps, and the certificate of a bound on it."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray, as_matrix
from seatrial.core.errors import InputError
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.steps import Activate, Dense, Graph, Step


def long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the axes of length 1, which change no value's place."""
    return tuple(size for size in shape if size != 1)


@dataclass(frozen=True, slots=True)
class Architecture:
    """What a user states about weights that come alone, and thereby that they form a plain chain."""

    activation: tuple[str, ...] = ()
    """One for all hidden layers, or one for each and optionally the output."""
    layers: tuple[str, ...] = ()
    """The layers' names in order."""
    transposed: bool | None = None
    """Whether the matrices are stored inputs by outputs."""
    batch_norm: Literal["before", "after"] | None = None
    """Whether a batch norm stands before or after the activation of the layer that it follows."""
    batch_norm_epsilon: float | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """x -> activation(weight @ x + bias)."""

    name: str
    weight: FloatArray = field(repr=False)
    """Outputs by inputs."""
    bias: FloatArray = field(repr=False)
    activation: Activation | None
    """Only the last layer may have none."""
    rounding: FloatArray | None = field(default=None, repr=False)
    """Where several maps were multiplied into `weight`: how far each entry can be from their exact product."""


@dataclass(frozen=True, slots=True, eq=False)
class Network:
    """What `as_network` and `read_network` make. Call it on rows (n, inputs) to get its outputs."""

    layers: tuple[Layer, ...]
    """For a chain of dense layers: those in order, with any scaler or batch norm folded in. Otherwise empty."""
    assumptions: tuple[str, ...] = ()
    """What its source did not show, in words. A bound holds only if these do."""
    head: str | None = None
    """The final softmax, log-softmax or sigmoid, if the outputs here are the logits that go into one."""
    classes: tuple[str, ...] | None = None
    """The label of each class, if the source names them. Empty if the outputs are known not to be classes."""
    features: tuple[str, ...] | None = None
    """The name of each input, if the source names them."""
    scaler: tuple[FloatArray, FloatArray] | None = field(default=None, repr=False)
    """The factor and shift of an input scaler that was set apart: distances are measured after it."""
    stated: Architecture | None = None
    """What the user stated, if the source holds weights alone."""
    _graph: Graph | None = field(default=None, repr=False)
    _stated_shape: tuple[int, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if bool(self.layers) == bool(self._graph) or not all(layer.activation for layer in self.layers[:-1]):
            raise InputError("a Network needs an activation between every two layers.\nMake it with as_network.")

    @property
    def graph(self) -> Graph:
        """Its steps, whether or not they form a chain."""
        if self._graph:
            return self._graph
        steps: list[Step] = []
        for layer in self.layers:
            shape = (len(layer.weight),)
            steps.append(Dense(layer.name, (len(steps),), shape, layer.weight, layer.bias, layer.rounding))
            if layer.activation:
                steps.append(Activate(layer.name, (len(steps),), shape, layer.activation))
        return Graph((self.inputs,), tuple(steps))

    @property
    def inputs(self) -> int:
        return math.prod(self._graph.shape) if self._graph else int(self.layers[0].weight.shape[1])

    @property
    def input_shape(self) -> tuple[int, ...]:
        """That of one input, channels first. Where the first step flattens or reshapes it, that in its source."""
        stated, used = long_axes(self._stated_shape), self._graph.shape if self._graph else (self.inputs,)
        if len(stated) < 2 or stated == long_axes(used):
            return used
        return stated if len(stated) > 2 else (1, *stated)

    @property
    def outputs(self) -> int:
        return self._graph.steps[-1].size if self._graph else int(self.layers[-1].weight.shape[0])

    def scaled(self, rows: Any) -> NDArray[np.float64]:
        """`rows` as the first layer takes them. A data frame's columns are matched by name."""
        if self.features and hasattr(rows, "columns"):
            if missing := [name for name in self.features if name not in rows.columns]:
                raise InputError(f'data has no column "{missing[0]}", which the network takes.\nAdd it.')
            rows = rows[list(self.features)]
        if getattr(rows, "ndim", 0) > 2:
            given, taken = tuple(rows.shape[1:]), self.input_shape
            if min(len(long_axes(given)), len(long_axes(taken))) > 1 and long_axes(given) != long_axes(taken):
                raise InputError(
                    f"data holds items of shape {given}, and the network takes {taken}.\n"
                    "Give them in that shape, with the channels first."
                )
            rows = rows.reshape(len(rows), -1)
        matrix = as_matrix(rows, "data").astype(np.float64)
        if matrix.shape[1] != self.inputs:
            raise InputError(
                f"data has {matrix.shape[1]:,} columns, and the network takes {self.inputs:,}.\n"
                "Give one row an item, with the network's inputs in order."
            )
        return matrix if self.scaler is None else matrix * self.scaler[0] + self.scaler[1]

    def __call__(self, rows: Any) -> NDArray[np.float64]:
        return self.graph(self.scaled(rows))


@dataclass(frozen=True, slots=True)
class Stage:
    """One round of a graph's sweep. Tensors go by their numbers, and -t is a copy of t with zeros around it."""

    steps: tuple[int, ...]
    """The tensors that linear steps make first."""
    kept: tuple[int, ...]
    """The tensors that are then stacked, and carried on."""
    spacing: tuple[int, ...]
    """On each axis, the step between the positions of the torus that are then kept. With 0, only the first is."""
    gate: int | None = None
    """The tensor that takes the place of the first kept one, by a step that needs multipliers."""
    clears: bool = False
    """Whether the gate also sets all that lies outside the image to zero, for a later step's padding."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """The order of a graph's sweep. `verify` checks that it computes the network, and takes none of it on trust."""

    torus: tuple[int, ...]
    """The size of the periodic grid on which the input lies. Empty for a vector."""
    stages: tuple[Stage, ...]
    unrolled: bool = False
    """Whether it is for the graph with a matrix in the place of each convolution."""
    pairs: bool = False
    """Whether it is for the graph with its max pools of pairs spelt out."""


@dataclass(frozen=True, slots=True, eq=False)
class Certificate:
    """The multipliers that prove a Lipschitz bound: activation k has E_k = diag(multipliers[k]) * 4 ** exponents[k]."""

    bound: float
    """What it claims. A certificate that was read from a file proves nothing until `verify` accepts it."""
    multipliers: tuple[NDArray[np.float64], ...] = field(repr=False)
    """For each activation: one a neuron, or in an image one a channel."""
    exponents: tuple[int, ...] = field(repr=False)
    """Kept apart because E_k grows or shrinks exponentially with depth."""
    stated: Architecture | None = None
    """The architecture that the user stated, if the network's source does not show it."""
    schedule: Schedule | None = field(default=None, repr=False)
    """For a sweep over anything but a chain of dense layers: its order, with a gate for each set of multipliers."""
    norms: "tuple[Certificate, ...] | None" = field(default=None, repr=False)
    """If the bound is the product of the steps' norms: the proof for each matrix and kernel."""
