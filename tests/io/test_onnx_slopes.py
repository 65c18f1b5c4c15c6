"""Random graphs of every kind of node that is read, held against onnxruntime's outputs and slopes."""

import math
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.special import expit, log_softmax, softmax

from seatrial import InputError
from seatrial.io import networks
from seatrial.models.lipschitz import certify, verify

HEADS = {
    None: lambda z: z,
    "softmax": lambda z: softmax(z, -1),
    "log-softmax": lambda z: log_softmax(z, -1),
    "sigmoid": lambda z: np.column_stack([expit(-z), expit(z)]),
}


class Graph:
    """A graph in the making. Each step is a method, which knows the shape of an item."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset, self.batch = self.pick(9, 11, 13, 18, 19, 20, 22, 24), self.pick(1, 2, "n")
        self.item = self.first_item = (self.pick(1, 2), *self.sizes(self.pick(0, 1, 1, 2), 3, 6))
        self.nodes, self.tensors, self.value, self.further_outputs = [], [], "x", []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def sizes(self, count, low, high):
        return self.random.integers(low, high + 1, count).tolist()

    def maybe(self, **attributes):
        return {key: value for key, value in attributes.items() if self.pick(True, False)}

    def constant(self, value):
        value = np.asarray(value)
        name = f"c{len(self.tensors)}"
        self.tensors.append(numpy_helper.from_array(value.astype("f4") if value.dtype.kind == "f" else value, name))
        return name

    def normal(self, *shape):
        return self.constant(self.random.normal(size=shape))

    def broadcast(self):
        """A constant of any shape that broadcasts over an item, away from zero."""
        shape = [self.pick(1, size) for size in self.item][self.random.integers(len(self.item) + 1) :]
        return self.constant(self.random.uniform(0.5, 2, shape) * self.random.choice([-1, 1], shape))

    def node(self, op, *inputs, **attributes):
        domain = "ai.onnx.ml" if op in ("Scaler", "ZipMap", "ArrayFeatureExtractor") else ""
        self.nodes.append(helper.make_node(op, inputs, [f"v{len(self.nodes)}"], domain=domain, **attributes))
        return self.nodes[-1].output[0]

    def then(self, op, *inputs, **attributes):
        self.value = self.node(op, self.value, *inputs, **attributes)

    def with_axes(self, op, value, axes):
        return self.node(op, value, self.constant(axes)) if self.opset >= 13 else self.node(op, value, axes=axes)

    def activation(self):
        alpha = self.maybe(alpha=self.pick(-1.5, 0.3, 2.0))
        kinds = {"Relu": {}, "Tanh": {}, "Sigmoid": {}, "Softplus": {}, "LeakyRelu": alpha, "Elu": alpha}
        op = self.pick(*kinds)
        self.then(op, **kinds[op])

    def new_activation(self):
        if self.opset >= 24 and self.pick(True, False):
            self.then("Swish")
        elif self.opset >= 20:
            self.then("Gelu", **self.maybe(approximate="tanh"))

    def prelu(self):
        self.then("PRelu", self.broadcast())

    def clip(self):
        ends = self.maybe(min=-0.5, max=self.pick(-1.0, 1.5))
        if self.opset < 11:
            self.then("Clip", **ends)
        else:
            self.then("Clip", *(self.constant(ends[end]) if end in ends else "" for end in ("min", "max")))

    def spelt_out(self):
        x, node, constant = self.value, self.node, self.constant
        if (kind := self.pick("silu", "erf", "tanh")) == "silu":
            return self.then("Mul", node("Sigmoid", x))
        if kind == "erf":
            gate = node("Erf", node("Div", x, node("Sqrt", constant(2.0))))
        else:
            cubic = node("Mul", node("Pow", x, constant(3.0)), constant(0.044715))
            gate = node("Tanh", node("Mul", node("Add", x, cubic), constant(math.sqrt(2 / math.pi))))
        self.then("Mul", node("Add", gate, constant(1.0)))
        return self.then("Mul", constant(0.5))

    def arithmetic(self):
        op, operand = self.pick("Add", "Sub", "Mul", "Div"), self.broadcast()
        self.value = self.node(op, *(self.value, operand)[:: 1 if op == "Div" else self.pick(1, -1)])

    def folded(self):
        value = self.node("Constant", value=numpy_helper.from_array(np.array([self.pick(-7, 7)])))
        value = self.node(self.pick("Add", "Sub", "Mul", "Div"), value, self.constant([2]))
        if self.opset >= 15:
            value = self.node("CastLike", value, self.value)
        else:
            value = self.node("Cast", value, to=TensorProto.FLOAT)
        self.then("Mul", self.node(self.pick("Neg", "Identity"), value))

    def unchanged(self):
        op = self.pick("Identity", "Dropout", "Neg", "Cast")
        self.then(op, **({"to": TensorProto.FLOAT} if op == "Cast" else {}))

    def scaler(self):
        size = self.pick(1, self.item[0], self.item[-1])
        self.then("Scaler", offset=self.random.normal(size=size).tolist(), scale=self.random.normal(size=size).tolist())

    def batch_norm(self):
        channels = self.item[0]
        variance = self.constant(self.random.uniform(0.01, 2, channels))
        self.then("BatchNormalization", *(self.normal(channels) for _ in "abc"), variance, **self.maybe(epsilon=0.1))

    def window(self, dilates):
        """The attributes of a sliding window, and the sizes that come out."""
        sizes, rank = np.array(self.item[1:]), len(self.item) - 1
        kernel = np.minimum(self.sizes(rank, 1, 3), sizes)
        given = self.maybe(strides=self.sizes(rank, 1, 4), auto_pad=self.pick("SAME_UPPER", "SAME_LOWER", "VALID"))
        if dilates:
            given |= self.maybe(dilations=np.where(2 * kernel <= sizes, self.sizes(rank, 1, 2), 1).tolist())
        if "auto_pad" not in given:
            given |= self.maybe(pads=np.minimum(self.sizes(2 * rank, 0, 2), [*kernel - 1] * 2).tolist())
        if "SAME" not in given.get("auto_pad", ""):
            padding = np.reshape(given.get("pads", [0] * 2 * rank), (2, rank)).sum(axis=0)
            sizes = sizes + padding - given.get("dilations", 1) * (kernel - 1)
        return given | {"kernel_shape": kernel.tolist()}, (-(-sizes // given.get("strides", 1))).tolist()

    def convolution(self):
        if len(self.item) > 1:
            (attributes, sizes), group = self.window(dilates=True), self.pick(1, self.item[0])
            filters = group * self.pick(1, 2)
            kernel = self.normal(filters, self.item[0] // group, *attributes["kernel_shape"])
            self.then("Conv", kernel, *[self.normal(filters)] * self.pick(0, 1), group=group, **attributes)
            self.item = (filters, *sizes)

    def pool(self):
        if len(self.item) > 1:
            attributes, sizes = self.window(dilates=self.opset >= 19)
            if self.pick(True, False):
                self.then("MaxPool", **attributes)
            else:
                self.then("AveragePool", count_include_pad=self.pick(0, 1), **attributes)
            self.item = (self.item[0], *sizes)

    def pad(self):
        pads = np.pad(np.reshape(self.sizes(2 * len(self.item) - 2, 0, 2), (2, -1)), ((0, 0), (2, 0))).astype(int)
        if self.opset < 11:
            self.then("Pad", pads=pads.ravel().tolist())
        else:
            self.then("Pad", self.constant(pads.ravel()))
        self.item = tuple((self.item + pads.sum(axis=0)[1:]).tolist())

    def reduce(self):
        if len(self.item) > 1:
            op, keeps = self.pick("ReduceMean", "ReduceMax"), self.pick(0, 1)
            if self.opset < 18:
                self.then(op, axes=[-1], keepdims=keeps)
            else:
                self.then(op, self.constant([-1]), keepdims=keeps)
            self.item = (*self.item[:-1], *[1] * keeps)

    def branch(self):
        before = self.value
        self.arithmetic()
        self.activation()
        if (op := self.pick("Add", "Sub", "Sum", "Concat")) == "Concat":
            self.then(op, before, axis=1)
            self.item = (2 * self.item[0], *self.item[1:])
        else:
            self.then(op, *[before] * (1 + (op == "Sum")))

    def filled(self):
        shape = self.constant(self.item[-1:])
        half = numpy_helper.from_array(np.array([0.5], "f4"))
        self.then("Mul", self.node("ConstantOfShape", shape, value=half))
        self.then("Add", self.node("Expand", self.normal(1), shape))

    def layer_norm(self):
        if self.opset >= 17:
            self.then("LayerNormalization", self.normal(self.item[-1]), self.normal(self.item[-1]), epsilon=0.1)

    def global_pool(self):
        if len(self.item) > 1:
            self.then(self.pick("GlobalAveragePool", "GlobalMaxPool"))
            self.item = (self.item[0], *[1] * (len(self.item) - 1))

    def reshape(self):
        item, shape = self.item[::-1], self.node("Shape", self.value)
        if self.opset >= 10 and self.pick(True, False):
            batch = self.node("Slice", shape, self.constant([0]), self.constant([1]))
        else:
            batch = self.with_axes("Unsqueeze", self.node("Gather", shape, self.constant(0)), [0])
        computed = self.node("Concat", batch, self.constant(item), axis=0)
        self.then("Reshape", self.pick(computed, self.constant([0, *item]), self.constant([-1, *item])))
        self.item = item

    def squeeze(self):
        axes = [self.pick(0, 1, len(self.item) + 1)]
        self.value = self.with_axes("Squeeze", self.with_axes("Unsqueeze", self.value, axes), axes)

    def dense(self, outputs=None):
        self.then("Flatten")
        inputs, self.item = math.prod(self.item), (outputs or self.pick(1, 3, 4),)
        if self.pick(True, False):
            return self.then("MatMul", self.node("Transpose", self.normal(*self.item, inputs)))
        attributes = self.maybe(transB=1, alpha=-1.5, beta=0.5)
        matrix = self.normal(*(inputs, *self.item)[:: -1 if "transB" in attributes else 1])
        return self.then("Gemm", matrix, self.broadcast(), **attributes)

    def head(self):
        if (op := self.pick("Softmax", "LogSoftmax", "Sigmoid")) == "Sigmoid":
            self.dense(1)
            self.then(op)
            self.value = self.node("Concat", self.node("Sub", self.constant(1.0), self.value), self.value, axis=1)
        else:
            self.dense(2)
            self.then(op, **self.maybe(axis=1))
        label = self.node("ArrayFeatureExtractor", self.constant([5, 8]), self.node("ArgMax", self.value, axis=1))
        zipped = self.node("ZipMap", self.value, classlabels_int64s=[5, 8])
        chances = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
        self.further_outputs = [
            helper.make_tensor_value_info(label, TensorProto.INT64, [None, None]),
            helper.make_value_info(zipped, helper.make_sequence_type_proto(chances)),
        ]

    def save(self, path):
        given = helper.make_tensor_value_info("x", TensorProto.FLOAT, [self.batch, *self.first_item])
        taken = helper.make_tensor_value_info(self.value, TensorProto.FLOAT, [None] * (1 + len(self.item)))
        graph = helper.make_graph(self.nodes, "random", [given], [taken, *self.further_outputs], self.tensors)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("ai.onnx.ml", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


STEPS = (
    *("activation", "activation", "new_activation", "prelu", "clip", "spelt_out", "arithmetic", "folded", "unchanged"),
    *("scaler", "batch_norm", "convolution", "convolution", "pool", "pool", "global_pool", "reshape", "squeeze"),
    *("dense", "pad", "reduce", "branch", "branch", "branch", "filled", "layer_norm"),
)


def random_graph(seed):
    graph = Graph(seed)
    for step in graph.random.choice(STEPS, graph.pick(1, 2, 4)):
        getattr(graph, step)()
    graph.pick(graph.unchanged, graph.unchanged, graph.dense, graph.head)()
    return graph


def compared_ops(seed, path):
    """The kinds of node in this graph, if both read it; and then they must agree."""
    graph = random_graph(seed)
    graph.save(path)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    batch = 3 if graph.batch == "n" else graph.batch

    def run(rows):
        fed = rows.astype("f4").reshape(batch, *graph.first_item)
        return session.run([graph.value], {"x": fed})[0].reshape(batch, -1).astype(float)

    try:
        network = networks.read_network(path, logits=graph.further_outputs != [])
    except InputError:
        return set()
    rows = 2 * graph.random.normal(size=(batch, network.inputs))
    try:
        session = onnxruntime.InferenceSession(path, settings)
        theirs = run(rows)
    except Exception:  # onnxruntime has no common error type for what it does not implement.
        return set()
    # Single precision errs in proportion to the largest value on the way.
    noise = 1e-4 * (1 + np.abs(theirs).max() + np.abs(network(rows)).max())
    assert HEADS[network.head](network(rows)) == pytest.approx(theirs, abs=noise), seed
    kinds = {node.op_type for node in graph.nodes}
    if "LayerNormalization" in kinds:
        return kinds
    certificate = certify(network, evaluations=4)
    assert verify(network, certificate), seed
    # Logarithms of two probabilities move up to √2 times as far as the logits, which are what is certified.
    bound = certificate.bound * (math.sqrt(2) if network.head == "log-softmax" else 1)
    step = 0.1
    jacobians = np.stack([run(rows + step * axis) - theirs for axis in np.eye(network.inputs)], axis=2)
    steepest = np.linalg.svd(jacobians)[2][:, 0]
    assert np.linalg.norm(run(rows + step * steepest) - theirs, axis=1).max() <= bound * step + noise, seed
    return kinds


def test_every_kind_of_node_gives_onnxruntimes_outputs_and_stays_under_the_bound(tmp_path):
    compared = [compared_ops(seed, tmp_path / "net.onnx") for seed in range(150)]
    assert sum(map(bool, compared)) > 120
    # So a kind of node that the reader learns must be added here too.
    source = "".join(path.read_text() for path in Path(networks.__file__).parent.glob("onnx_*.py"))
    named = set(re.findall(r'"(\w+)"', source)) & {schema.name for schema in onnx.defs.get_all_schemas()}
    only_refused_or_part_of_a_name = {"Attention", "Einsum", "Max"}
    assert named - set().union(*compared) == only_refused_or_part_of_a_name


@pytest.mark.slow
def test_many_more_graphs_agree_with_onnxruntime(tmp_path):
    assert sum(bool(compared_ops(seed, tmp_path / "net.onnx")) for seed in range(150, 1150)) > 850
