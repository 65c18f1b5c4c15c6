"""Following an ONNX graph from its input to its output. Each node must be understood, or the network is refused."""

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.files import shown
from seatrial.io.networks import onnx_gates
from seatrial.io.networks.onnx_file import FOLDS, RESHAPES, Array, Node, load, reshaped
from seatrial.io.networks.onnx_windows import WINDOWED, add_windowed
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.builder import BROADCAST, PRODUCT, NetworkBuilder, real_array, refusal
from seatrial.models.lipschitz.network.layers import Network

_OTHER_BATCH = 7
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PLAIN = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "Softplus": "softplus"}
# What a classifier does with its scores: pick the label, and lay out the probabilities.
_AFTER_SCORES = ("ArgMax", "ArrayFeatureExtractor", "ZipMap", "Cast", "Identity", "Reshape")


def read_onnx(path: Path, *, logits: bool, after_scaler: bool) -> Network:
    graph, nodes, constants = load(path)
    name = shown(path)
    if attention := _attention(nodes):
        raise refusal(f'{name}, layer "{clipped(attention.name)}"', "attention, whose slope has no limit,")
    inputs = [each for each in graph.input if each.name not in constants]
    if len(inputs) != 1:
        what = f"a graph with {len(inputs)} inputs ({listing(each.name for each in inputs)})"
        raise refusal(name, what, "Export a model of one input.")
    shape = [max(dimension.dim_value, 0) for dimension in inputs[0].type.tensor_type.shape.dim]
    if not shape or 0 in shape[len(shape) > 1 :]:
        raise InputError(
            f'{name}: the size of input "{inputs[0].name}" is not fixed.\n'
            "Export it with a fixed shape. Only the first of several axes, the batch, may be free."
        )
    width = math.prod(shape[len(shape) > 1 :])

    def read(first: int) -> Network:
        builder = NetworkBuilder(name, width, logits=logits, after_scaler=after_scaler)
        return _Walk(builder, nodes, constants, inputs[0], first).finish([each.name for each in graph.output])

    network = read(shape[0] or 1)
    if shape[0] or not any(node.op in ("Shape", "Concat", *RESHAPES) for node in nodes):
        return network
    # A free batch can be mixed by a reshape, or its size can enter the arithmetic.
    with suppress(InputError):
        if network.graph.matches(read(_OTHER_BATCH).graph):
            return network
    advice = "Export it with a fixed batch size of 1, if that is how it runs."
    raise refusal(name, "a graph that may treat a batch otherwise than each of its items", advice)


def _attention(nodes: list[Node]) -> Node | None:
    """Found beforehand, since the walk would stop at some reshuffle on the way to it, and name that."""
    weighted: set[str] = set()
    for node in nodes:
        if node.op.endswith("Attention") or (node.op in ("MatMul", "Einsum") and weighted.intersection(node.inputs)):
            return node
        if node.op == "Softmax" or weighted.intersection(node.inputs):
            weighted.update(node.outputs)
    return None


@dataclass(frozen=True, slots=True)
class _Value:
    """What depends on the input: the builder's tensor, and its shape and type in the graph."""

    tensor: int
    shape: tuple[int, ...]
    element: int
    refused: InputError | None = None
    """Why it has no tensor. It may still turn out to be part of a GELU or SiLU."""


class _Walk:
    """`current`, `shape` and `element` describe the value that the node in hand works on."""

    def __init__(
        self, builder: NetworkBuilder, nodes: list[Node], constants: dict[str, Array], start: Any, first_axis: int
    ):
        self.builder, self.nodes, self.constants = builder, deque(nodes), dict(constants)
        self.current, self.element = start.name, start.type.tensor_type.elem_type
        self.shape = (first_axis, *(each.dim_value for each in start.type.tensor_type.shape.dim[1:]))
        self.batch, self.item = first_axis if len(self.shape) > 1 else 1, self.shape[1:]
        self.values = {self.current: _Value(0, self.shape, self.element)}
        self.forms: dict[str, dict[str, onnx_gates.Sum]] = {}
        """Each value as a formula in earlier ones, by their names."""
        self.derived: set[str] = set()
        """The labels and probabilities that come from the scores."""
        self.labels: set[str] = set()
        self.classes: tuple[str, ...] | None = None
        self.node: Node | None = None

    def finish(self, outputs: list[str]) -> Network:
        try:
            while node := self._next():
                self._step(node)
        except InputError:
            raise
        except (ValueError, TypeError, IndexError, KeyError, ZeroDivisionError) as error:
            # The checker does not look at shapes or values, so an inconsistent graph surfaces here.
            assert self.node
            raise self._refusal(self.node, f"this {self.node.op} ({error})") from error
        # The class scores' labels and probabilities may come along, but not with the bound of another tensor.
        covered = self.derived if self.current in self.derived else {self.current}
        if stray := [name for name in outputs if name not in covered]:
            raise refusal(self.builder.source, f"the further output {listing(stray)}", "Export one output.")
        self._take(self.current)
        return self.builder.finish(classes=self.classes, _stated_shape=self.item)

    def _refusal(self, node: Node, what: str) -> InputError:
        return refusal(self.builder.place(node.name), what)

    def _next(self) -> Node | None:
        """The next node that depends on the input's values. Those before it are folded into the constants."""
        while self.nodes:
            node = self.node = self.nodes.popleft()
            arguments = [self.constants.get(name) for name in node.inputs]
            if node.op == "Shape" and node.inputs[0] in self.values:
                span = slice(node.attributes.get("start"), node.attributes.get("end"))
                self.constants[node.outputs[0]] = np.array(self.values[node.inputs[0]].shape[span], np.int64)
            elif any(name not in self.constants for name in _data_read(node)):
                return node
            elif node.op in FOLDS:
                if node.op == "CastLike" and arguments[1] is None:
                    arguments[1] = np.empty(0, helper.tensor_dtype_to_np_dtype(self.values[node.inputs[1]].element))
                with np.errstate(all="ignore"):
                    self.constants[node.outputs[0]] = np.asarray(FOLDS[node.op](node, *arguments))
            else:
                raise self._refusal(node, node.op)
        return None

    def _take(self, name: str) -> int:
        """Work on this value next."""
        if name not in self.values:
            assert self.node
            raise self._refusal(self.node, "the use of a node's second output")
        value = self.values[name]
        if value.refused:
            raise value.refused
        self.current, self.builder.current, self.shape, self.element = name, value.tensor, value.shape, value.element
        return value.tensor

    def _step(self, node: Node) -> None:
        flowing = [name for name in node.inputs if name and name not in self.constants]
        if node.op == "ArgMax" or self.derived.intersection(flowing):
            self._after_scores(node, flowing)
            return
        made = node.outputs[0]
        try:
            if not self._gated(node, flowing):
                self._compute(node, flowing)
        except InputError as error:
            if not self.forms[made]:
                raise
            self.current, self.values[made] = made, replace(self.values[flowing[0]], refused=error)
            return
        self.values[self.current] = _Value(self.builder.current, self.shape, self.element)

    def _compute(self, node: Node, flowing: list[str]) -> None:
        for name in reversed(flowing):
            self._take(name)
            if self.element not in _FLOATS and node.op not in ("Cast", *RESHAPES):
                raise self._refusal(node, f"{node.op} on whole numbers")
            # Reshapes keep the values in order, so a batch may lose its axis for as long as nothing is computed.
            if self.batch > 1 and self.shape[:1] != (self.batch,) and node.op not in (*RESHAPES, "Identity", "Cast"):
                raise self._refusal(node, f"{node.op} after a reshape that mixes the items of a batch")
        if len(flowing) > 1 or node.op == "Concat":
            self._join(node, flowing)
        elif node.inputs[0] != self.current and node.op not in ("Add", "Sub", "Mul"):
            raise self._refusal(node, f"{node.op} with the data as a later operand")
        elif self._two_class_head(node):
            return
        else:
            self._apply(node, [self.constants.get(name) for name in node.inputs if name != self.current])
        self.current = node.outputs[0]
        if node.op in ("Softmax", "LogSoftmax"):
            self.derived.add(self.current)

    def _join(self, node: Node, flowing: list[str]) -> None:
        if node.op not in ("Add", "Sub", "Sum", "Concat"):
            raise self._refusal(node, PRODUCT if node.op in ("Mul", "MatMul", "Gemm", "Einsum") else node.op)
        if flowing != node.inputs:
            raise self._refusal(node, f"a {node.op} of the data with constants")
        tensors, shapes = zip(*((self.values[name].tensor, self.values[name].shape) for name in flowing), strict=True)
        if node.op == "Concat":
            axis = range(len(self.shape))[node.attributes["axis"]]
            if math.prod(self.shape[:axis]) != self.batch:
                raise self._refusal(node, "a concatenation along another axis than the channels")
            if len({(shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
                raise ValueError(f"the shapes {shapes} do not fit")
            self.builder.concatenate(node.name, tensors)
            self.shape = (*self.shape[:axis], sum(shape[axis] for shape in shapes), *self.shape[axis + 1 :])
            return
        self.shape = np.broadcast_shapes(*shapes)
        if any(math.prod(shape) != math.prod(self.shape) for shape in shapes):
            raise self._refusal(node, BROADCAST)
        self.builder.current = tensors[-1]
        self.builder.scale(node.name, -1 if node.op == "Sub" else 1)
        for tensor in tensors[:-1]:
            self.builder.add(node.name, tensor)

    def _apply(self, node: Node, arguments: list[Any]) -> None:
        op, name, attribute = node.op, node.name, node.attributes.get
        first, second, *_ = *arguments, None, None
        if activation := self._activation(node, first, second):
            self.builder.activation(name, activation)
        elif op in ("Gemm", "MatMul"):
            self._matrix_product(node, first, second)
        elif op in WINDOWED:
            if self.shape[0] != self.batch or len(self.shape) < 3:
                raise self._refusal(node, f"a {op} of anything but whole images")
            self.shape = (self.batch, *add_windowed(self.builder, node, self.shape[1:], arguments))
        elif op == "LayerNormalization" and (self.batch == 1 or attribute("axis", -1) % len(self.shape)):
            span = math.prod(self.shape[attribute("axis", -1) :])
            self.builder.layer_norm(name, span, attribute("epsilon", float(np.float32(1e-5))))
            self.builder.scale(name, self._per_neuron(first))
            self.builder.shift(name, 0 if second is None else self._per_neuron(second))
        elif op in ("Add", "Sub", "Mul", "Div"):
            self._arithmetic(node, self._per_neuron(first))
        elif op == "Neg":
            self.builder.scale(name, -1)
        elif op == "Scaler":
            self.builder.shift(name, -self._per_neuron(attribute("offset", 0.0)))
            self.builder.scale(name, self._per_neuron(attribute("scale", 1.0)))
        elif op == "BatchNormalization":
            if attribute("training_mode") or any(node.outputs[1:]):
                raise self._refusal(node, "a batch norm in training mode")
            gain, offset, mean, variance = map(self._per_channel, arguments)
            self.builder.batch_norm(name, mean, variance, attribute("epsilon", float(np.float32(1e-5))), gain, offset)
        elif op in ("Softmax", "LogSoftmax") and self._is_last_axis(attribute("axis", -1)):
            self.builder.head(name, "softmax" if op == "Softmax" else "log-softmax")
        elif op in RESHAPES:
            self.shape = reshaped(node, np.broadcast_to(0, self.shape), *arguments).shape
        elif op == "Cast" and attribute("to") in _FLOATS:
            self.element = node.attributes["to"]
        elif op == "Dropout" and second:
            raise self._refusal(node, "dropout in training mode")
        elif op not in ("Identity", "Dropout"):
            raise self._refusal(node, op)

    def _activation(self, node: Node, first: Array | None, second: Array | None) -> Activation | None:
        attribute = node.attributes.get
        match node.op:
            case "LeakyRelu":
                return Activation("leaky_relu", (attribute("alpha", float(np.float32(0.01))),))
            case "PRelu":
                leaks = self._per_neuron(first)
                return Activation("leaky_relu", tuple(leaks[:1] if (leaks == leaks[0]).all() else leaks))
            case "Elu":
                return Activation("elu", (attribute("alpha", 1.0),))
            case "Gelu":
                return Activation("gelu_tanh" if attribute("approximate") == "tanh" else "gelu")
            case "Swish" if attribute("alpha", 1.0) == 1:
                return Activation("silu")
            case "Clip":
                low = attribute("min", -math.inf) if first is None else first.item()
                return Activation("clip", (low, attribute("max", math.inf) if second is None else second.item()))
        return Activation(_PLAIN[node.op]) if node.op in _PLAIN else None

    def _is_last_axis(self, axis: int) -> bool:
        return axis in (-1, len(self.shape) - 1) and self.shape[-1] == self.builder.width

    def _per_neuron(self, values: Any) -> Array:
        """A constant as it broadcasts over one item. It may add axes of length 1, but may not repeat the data."""
        assert self.node
        values = real_array(values, self.builder.place(self.node.name)).astype(np.float64)
        shape = np.broadcast_shapes(self.shape, values.shape)
        if math.prod(shape) != math.prod(self.shape) or (self.batch > 1 and shape != self.shape):
            raise ValueError(f"a constant of shape {values.shape} repeats data of shape {self.shape}")
        self.shape = shape
        return np.broadcast_to(values, (1, *shape[1:]) if self.batch > 1 else shape).ravel()

    def _per_channel(self, values: Array) -> Array:
        return self._per_neuron(values.reshape(self.shape[1], *[1] * (len(self.shape) - 2)))

    def _arithmetic(self, node: Node, values: Array) -> None:
        if node.op == "Sub" and node.inputs[0] == self.current:
            values = -values
        elif node.op == "Sub":
            self.builder.scale(node.name, -1)
        {"Mul": self.builder.scale, "Div": self.builder.divide}.get(node.op, self.builder.shift)(node.name, values)

    def _matrix_product(self, node: Node, matrix: Array, offset: Array | None) -> None:
        attribute = node.attributes.get
        if attribute("transA") or matrix.ndim > 2 or not self._is_last_axis(-1):
            raise self._refusal(node, f"a {node.op} that does not act on each item as one vector")
        weight = np.atleast_2d(matrix if attribute("transB") else matrix.T)
        self.builder.linear(node.name, weight)
        self.shape = (*self.shape[:-1], len(weight))[: None if matrix.ndim == 2 else -1]
        self.builder.scale(node.name, attribute("alpha", 1.0))
        if offset is not None:
            self.builder.shift(node.name, attribute("beta", 1.0) * self._per_neuron(offset))

    def _gated(self, node: Node, flowing: list[str]) -> bool:
        """Note the node's formulas, and add a GELU or SiLU if one of them spells that out."""
        forms = self.forms[node.outputs[0]] = {}
        scalars = {name: self.constants[name] for name in node.inputs if name in self.constants}
        first = self.values.get(flowing[0])
        if not first or first.element not in _FLOATS or node.op not in onnx_gates.OPERATIONS:
            return False
        if any(each.size != 1 or each.ndim > len(first.shape) for each in scalars.values()):
            return False
        known = {name: {name: onnx_gates.INPUT} | self.forms.get(name, {}) for name in flowing}
        for base in (each for each in known[flowing[0]] if all(each in known[name] for name in flowing)):
            operands = [
                known[name][base] if name in known else onnx_gates.constant(float(scalars[name].item()))
                for name in node.inputs
            ]
            if (form := onnx_gates.apply(node.op, operands)) is None:
                continue
            if activation := onnx_gates.recognise(form):
                self._take(base)
                self.builder.activation(node.name, activation)
                self.current = node.outputs[0]
                return True
            forms[base] = form
        return False

    def _two_class_head(self, node: Node) -> bool:
        """Take p = Sigmoid(z), Sub(1, p) and their Concat, as skl2onnx ends a classifier of two classes."""
        if node.op != "Sigmoid" or self.builder.width != 1 or len(self.nodes) < 2:
            return False
        (probability,), other, both = node.outputs, self.nodes[0], self.nodes[1]
        is_complement = (
            other.op == "Sub" and other.inputs[1] == probability and np.all(self.constants.get(other.inputs[0]) == 1)
        )
        if not (is_complement and both.op == "Concat" and both.inputs == [other.outputs[0], probability]):
            return False
        if self.constants[other.inputs[0]].size != 1 or not self._is_last_axis(both.attributes["axis"]):
            return False
        self.nodes.popleft()
        self.current = self.nodes.popleft().outputs[0]
        self.builder.head(node.name, "sigmoid")
        self.derived.add(self.current)
        return True

    def _after_scores(self, node: Node, flowing: list[str]) -> None:
        if node.op not in _AFTER_SCORES or not self.derived.union([self.current]).issuperset(flowing):
            raise self._refusal(node, f"{node.op} after the class scores")
        if node.op == "ArgMax" and not (self.derived and self._is_last_axis(node.attributes.get("axis", 0))):
            raise refusal(self.builder.place(node.name), "ArgMax, whose result jumps,", "Export the scores alone.")
        if node.op == "Cast" and flowing[0] not in self.labels and node.attributes["to"] not in _FLOATS:
            raise self._refusal(node, "a cast to whole numbers")
        if node.op == "ArrayFeatureExtractor":
            if flowing != node.inputs[1:] or flowing[0] not in self.labels:
                raise self._refusal(node, node.op)
            names = self.constants[node.inputs[0]].ravel().tolist()
            self.classes = tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)
        if node.op == "ArgMax" or flowing[0] in self.labels:
            self.labels.update(node.outputs)
        self.derived.update(node.outputs)


def _data_read(node: Node) -> list[str]:
    """The inputs whose values matter to a node, and not only their shape or type."""
    return [] if node.op == "Shape" else list(filter(None, node.inputs[:1] if node.op == "CastLike" else node.inputs))
