"""Following an ONNX graph from its input to its output. Each node must be understood, or the network is refused."""

import math
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing
from seatrial.core.files import shown
from seatrial.io.networks import onnx_gates
from seatrial.io.networks.onnx_file import FOLDS, RESHAPES, Array, Node, load, reshaped
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.builder import MAX_WIDTH, NetworkBuilder, real_array, refusal
from seatrial.models.lipschitz.network.layers import Network

_MAX_INPUTS, _OTHER_BATCH = 1 << 24, 7
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PLAIN = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "Softplus": "softplus"}
# What a classifier does with its scores: pick the label, and lay out the probabilities.
_AFTER_SCORES = ("ArgMax", "ArrayFeatureExtractor", "ZipMap", "Cast", "Identity", "Reshape")
_BRANCH = "a residual connection or other branch"
_MAX_ENTRIES = 1 << 26


def read_onnx(path: Path, *, logits: bool, after_scaler: bool) -> Network:
    graph, nodes, constants = load(path)
    name = shown(path)
    inputs = [each for each in graph.input if each.name not in constants]
    if len(inputs) != 1:
        raise refusal(name, f"a graph with {len(inputs)} inputs ({listing(each.name for each in inputs)})")
    shape = [max(dimension.dim_value, 0) for dimension in inputs[0].type.tensor_type.shape.dim]
    if not shape or 0 in shape[len(shape) > 1 :]:
        raise InputError(
            f'{name}: the size of input "{inputs[0].name}" is not fixed.\n'
            "Export it with a fixed shape. Only the first of several axes, the batch, may be free."
        )
    width = math.prod(shape[len(shape) > 1 :])
    require_within(width, _MAX_INPUTS, where=name, unit="inputs", remedy="Bound a smaller network.")

    def read(first: int) -> Network:
        builder = NetworkBuilder(name, width, logits=logits, after_scaler=after_scaler)
        return _Walk(builder, nodes, constants, inputs[0], first).finish([each.name for each in graph.output])

    network = read(shape[0] or 1)
    if shape[0] or not any(node.op in ("Shape", *RESHAPES) for node in nodes):
        return network
    # A free batch can be mixed by a reshape, or its size can enter the arithmetic.
    with suppress(InputError):
        if _alike(network, read(_OTHER_BATCH)):
            return network
    advice = "Export it with a fixed batch size of 1, if that is how it runs."
    raise refusal(name, "a graph that may treat a batch otherwise than each of its items", advice)


def _alike(first: Network, second: Network) -> bool:
    return len(first.layers) == len(second.layers) and all(
        np.array_equal(one.weight, other.weight)
        and np.array_equal(one.bias, other.bias)
        and one.activation == other.activation
        for one, other in zip(first.layers, second.layers, strict=True)
    )


class _Walk:
    """The graph has one value in flight, `current`. A node that reads any earlier one is a branch."""

    def __init__(
        self, builder: NetworkBuilder, nodes: list[Node], constants: dict[str, Array], start: Any, first_axis: int
    ):
        self.builder, self.nodes, self.constants = builder, deque(nodes), dict(constants)
        self.current, self.element = start.name, start.type.tensor_type.elem_type
        self.shape = (first_axis, *(each.dim_value for each in start.type.tensor_type.shape.dim[1:]))
        self.batch = first_axis if len(self.shape) > 1 else 1
        self.shapes = {self.current: self.shape}
        self.readers = Counter(name for node in nodes for name in _data_read(node))
        self.derived: set[str] = set()
        """The labels and probabilities that come from the scores."""
        self.labels: set[str] = set()
        self.classes: tuple[str, ...] | None = None
        self.node: Node | None = None

    def finish(self, outputs: list[str]) -> Network:
        try:
            while node := self._next():
                self._step(node)
                self.shapes[self.current] = self.shape
        except InputError:
            raise
        except (ValueError, TypeError, IndexError, KeyError, ZeroDivisionError) as error:
            # The checker does not look at shapes or values, so an inconsistent graph surfaces here.
            assert self.node
            raise self._refusal(self.node, f"this {self.node.op} ({error})") from error
        if stray := [name for name in outputs if name != self.current and name not in self.derived]:
            raise refusal(self.builder.source, f"the further output {listing(stray)}", "Export one output.")
        return self.builder.finish(classes=self.classes)

    def _refusal(self, node: Node, what: str) -> InputError:
        return refusal(self.builder.place(node.name), what)

    def _next(self) -> Node | None:
        """The next node that depends on the input's values. Those before it are folded into the constants."""
        while self.nodes:
            node = self.node = self.nodes.popleft()
            arguments = [self.constants.get(name) for name in node.inputs]
            if node.op == "Shape" and node.inputs[0] in self.shapes:
                span = slice(node.attributes.get("start"), node.attributes.get("end"))
                self.constants[node.outputs[0]] = np.array(self.shapes[node.inputs[0]][span], np.int64)
            elif any(name not in self.constants for name in _data_read(node)):
                return node
            elif node.op in FOLDS:
                if node.op == "CastLike" and arguments[1] is None:
                    arguments[1] = np.empty(0, helper.tensor_dtype_to_np_dtype(self.element))
                with np.errstate(all="ignore"):
                    self.constants[node.outputs[0]] = np.asarray(FOLDS[node.op](node, *arguments))
            else:
                raise self._refusal(node, node.op)
        return None

    def _step(self, node: Node) -> None:
        flowing = [name for name in node.inputs if name and name not in self.constants]
        if node.op == "ArgMax" or self.derived.intersection(flowing):
            self._after_scores(node, flowing)
            return
        if self.readers[self.current] > 1 and self._gated(node):
            return
        if flowing != [self.current]:
            raise self._refusal(node, f"{_BRANCH} ({node.op})")
        if self.element not in _FLOATS and node.op not in ("Cast", *RESHAPES):
            raise self._refusal(node, f"{node.op} on whole numbers")
        if node.inputs[0] != self.current and node.op not in ("Add", "Sub", "Mul"):
            raise self._refusal(node, f"{node.op} with the data as a later operand")
        # Reshapes keep the values in order, so a batch may lose its axis for as long as nothing is computed.
        if self.batch > 1 and self.shape[:1] != (self.batch,) and node.op not in (*RESHAPES, "Identity", "Cast"):
            raise self._refusal(node, f"{node.op} after a reshape that mixes the items of a batch")
        arguments = [self.constants.get(name) for name in node.inputs if name != self.current]
        if self._two_class_head(node):
            return
        self._apply(node, arguments)
        self.current = node.outputs[0]
        if node.op in ("Softmax", "LogSoftmax"):
            self.derived.add(self.current)

    def _apply(self, node: Node, arguments: list[Any]) -> None:
        op, name, attribute = node.op, node.name, node.attributes.get
        first, second, *_ = *arguments, None, None
        if activation := self._activation(node, first, second):
            self.builder.activation(name, activation)
        elif op in ("Gemm", "MatMul"):
            self._matrix_product(node, first, second)
        elif op in ("Conv", "AveragePool", "GlobalAveragePool"):
            self._convolution(node, first, second)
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

    def _convolution(self, node: Node, kernel: Array, offset: Array | None) -> None:
        attributes, where, item = node.attributes, self.builder.place(node.name), self.shape[1:]
        if self.shape[0] != self.batch:
            raise self._refusal(node, "a convolution over parts of an item")
        if node.op != "Conv":
            same = attributes.get("auto_pad", "NOTSET").startswith("SAME")
            if same and max(attributes.get("dilations", [1])) > 1:
                # onnxruntime pads as if the window were not dilated, and the standard does not.
                advice = "Give the padding as `pads`, not as `auto_pad`."
                raise refusal(where, "a dilated average with SAME padding, which runtimes place differently,", advice)
            padded = same or any(attributes.get("pads", ()))
            if attributes.get("ceil_mode") or (padded and not attributes.get("count_include_pad")):
                raise self._refusal(node, "an average over windows of unequal size")
            kernel = np.ones((item[0], 1, *attributes.get("kernel_shape", item[1:])), np.float32)
            attributes = attributes | {"group": item[0]}
        matrix, item = _unrolled(real_array(kernel, where), item, attributes, where)
        self.builder.linear(node.name, matrix)
        self.shape = (self.batch, *item)
        if node.op != "Conv":
            self.builder.divide(node.name, kernel[0].size)
        elif offset is not None:
            self.builder.shift(node.name, self._per_channel(offset))

    def _gated(self, node: Node) -> bool:
        """Take the nodes of a spelt-out GELU or SiLU, if this is the first of them."""
        values, untouched = {self.current: onnx_gates.INPUT}, self.nodes.copy()
        step: Node | None = node
        while step and self.element in _FLOATS:
            scalars = {name: self.constants[name] for name in step.inputs if name in self.constants}
            if any(each.size != 1 or each.ndim > len(self.shape) for each in scalars.values()):
                break
            known = values | {name: onnx_gates.constant(float(each.item())) for name, each in scalars.items()}
            if not known.keys() >= set(step.inputs):
                break
            if (value := onnx_gates.apply(step.op, [known[name] for name in step.inputs])) is None:
                break
            if activation := onnx_gates.recognise(value):
                self.builder.activation(step.name, activation)
                self.current = step.outputs[0]
                return True
            values[step.outputs[0]] = value
            step = self._next()
        self.nodes, self.node = untouched, node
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


def _unrolled(
    kernel: Array, shape: tuple[int, ...], attributes: dict[str, Any], where: str
) -> tuple[Array, tuple[int, ...]]:
    """The matrix of an ONNX Conv on an item of `shape` (channels first), and the shape of its output.

    The norm of the reshaped kernel would not bound it.
    """
    channels, *sizes = shape
    filters, group_channels, *window = kernel.shape
    rank, groups = len(sizes), attributes.get("group", 1)
    if len(window) != rank or not rank or group_channels * groups != channels or filters % groups:
        raise ValueError(f"a kernel of shape {kernel.shape} does not fit an input of shape {shape}")
    strides, dilations = (np.array(attributes.get(key, [1] * rank)) for key in ("strides", "dilations"))
    spans = dilations * (np.array(window) - 1) + 1
    before, after = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank))
    if (mode := attributes.get("auto_pad", "NOTSET")) != "NOTSET":
        missing = (-(-np.array(sizes) // strides) - 1) * strides + spans - sizes
        if mode not in ("VALID", "SAME_UPPER", "SAME_LOWER") or (mode != "VALID" and missing.min() < -1):
            raise ValueError(f"runtimes disagree on where {mode} puts these windows")
        total = np.maximum(missing, 0) * (mode != "VALID")
        before = (total + (mode == "SAME_LOWER")) // 2
        after = total - before
    outputs = ((sizes + before + after - spans) // strides + 1).tolist()
    rows, columns = filters * math.prod(outputs), math.prod(shape)
    if rows > MAX_WIDTH or rows * columns > _MAX_ENTRIES:
        advice = f"Convolutions are unrolled up to {MAX_WIDTH:,} outputs and {_MAX_ENTRIES:,} entries."
        raise refusal(where, f"a convolution of {columns:,} inputs and {rows:,} outputs", advice)

    matrix = np.zeros(
        (groups, filters // groups, math.prod(outputs), groups, group_channels, math.prod(sizes)), kernel.dtype
    )
    corners = np.indices(outputs).reshape(rank, -1).T * strides - before
    by_group = kernel.reshape(groups, filters // groups, group_channels, *window)
    for offset in np.ndindex(*window):
        positions = corners + dilations * offset
        inside = np.flatnonzero(((positions >= 0) & (positions < sizes)).all(axis=1))
        read = np.ravel_multi_index(tuple(positions[inside].T), sizes)
        for group in range(groups):
            matrix[group, :, inside, group, :, read] = by_group[group][:, :, *offset]
    return matrix.reshape(rows, columns), (filters, *outputs)
