import json

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file
from scipy.special import expit, log_softmax, softmax

from seatrial import InputError
from seatrial.io.certificates import read_certificate, write_certificate
from seatrial.io.networks import read_network
from seatrial.io.networks.read import side_files
from seatrial.models.lipschitz import as_network, certify, verify

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{name: RANDOM.normal(size=(4, 4)) for name in "WV"},
    **{name: RANDOM.normal(size=4) for name in "bcm"},
    **{"positive": RANDOM.uniform(0.1, 2, 4), "column": RANDOM.normal(size=(4, 1))},
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "cubic": 0.044715, "gain": (2 / np.pi) ** 0.5},
    **{"yes": True, "no": False, "flat": [-1], "rows": [0, -1], "square": [-1, 2, 2], "first": [0]},
}
HEADS = {None: lambda z: z, "softmax": lambda z: softmax(z, -1), "log-softmax": lambda z: log_softmax(z, -1)}


def graph(path, text, shape=("n", 4), opset=20, outputs="y", **more):
    """An ONNX file from lines such as "y = Gemm x W transB=1"."""
    nodes = []
    for line in text.split(";"):
        output, _, op, *words = line.split()
        attributes = {word.split("=")[0]: json.loads(word.split("=")[1]) for word in words if "=" in word}
        domain, _, op = op.rpartition(".")
        inputs = [word for word in words if "=" not in word]
        nodes.append(helper.make_node(op, inputs, [output], f"node_{output}", domain=domain, **attributes))
    used = {
        name: np.asarray(value) for name, value in (CONSTANTS | more).items() if name in text.replace(";", " ").split()
    }
    tensors = [numpy_helper.from_array(a.astype("f4") if a.dtype.kind == "f" else a, name) for name, a in used.items()]
    given, taken = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)], []
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("custom", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "test", given, taken, tensors), opset_imports=opsets, ir_version=9
    )
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["a", "b"]) for name in outputs)
    onnx.save(model, path)
    return path


def assert_runs_alike(path, shape=(1, 4), **options):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session, network = onnxruntime.InferenceSession(path, settings), read_network(path, **options)
    for batch in 2 * np.random.default_rng(1).normal(size=(8, *shape)).astype("f4"):
        ours = HEADS[network.head](network(batch.reshape(-1, network.inputs)))
        theirs = session.run(None, {session.get_inputs()[0].name: batch})[0]
        assert ours.ravel() == pytest.approx(theirs.ravel(), rel=1e-4, abs=1e-4)
    return network


@pytest.mark.parametrize(
    "text",
    [
        "a = Gemm x W b; r = Relu a; y = Gemm r V c transB=1 alpha=2.5 beta=-0.5",
        "a = MatMul x W; s = Add b a; r = Tanh s; y = MatMul r c",
        "t = Transpose W; a = MatMul x t; r = Sigmoid a; y = MatMul r V",
        "a = Sub x m; d = Div a positive; e = Gemm d W; f = Sub c e; g = Mul b f; y = Neg g",
        "a = Gemm x W; n = BatchNormalization a b c m positive epsilon=0.1; r = Relu n; y = Gemm r V",
        "r = Relu x; n = BatchNormalization r b c m positive; y = Softplus n",
        "a = Gemm x W; d = Dropout a half no; i = Identity d; e = Gemm i V; y = Softmax e",
        "a = LeakyRelu x; d = LeakyRelu a alpha=2.0; e = PRelu d b; f = Elu e alpha=0.5; y = Clip f zero two",
        'a = Gelu x; d = Gemm a W; y = Gelu d approximate="tanh"',
        "a = Gemm x W; s = Sigmoid a; g = Mul s a; y = Gemm g V",
        "q = Sqrt two; d = Div x q; e = Erf d; p = Add e one; g = Mul x p; y = Mul g half",
        "h = Mul half x; p = Pow x three; k = Mul p cubic; s = Add x k; g = Mul s gain; t = Tanh g;"
        "u = Add t one; y = Mul h u",
        "s = Reshape x square; d = Mul s two; f = Flatten d; y = Gemm f W",
        "s = Shape x; n = Gather s first; z = Concat n flat axis=0; r = Reshape x z; y = Gemm r W",
        "a = Gemm x W; r = Relu a; s = Add r x; d = Sub x s; y = Sum d s s",
        "s = Sigmoid x; other = Gemm x W; g = Mul s x; t = Add g s; y = Add t other",
        "a = Add x x; r = Tanh a; y = Concat r x a axis=-1",
        "r = Reshape x rows; u = Unsqueeze r first; q = Squeeze u first; unused = Exp q; y = Gemm q W",
    ],
)
def test_onnx_is_read_as_onnxruntime_runs_it(tmp_path, text):
    network = assert_runs_alike(graph(tmp_path / "net.onnx", text))
    assert verify(network, certify(network, refine=False))


@pytest.mark.parametrize("shape", [(3, 4), (4,), (1, 1, 4)])
def test_onnx_input_may_have_a_fixed_batch_or_none(tmp_path, shape):
    path = graph(tmp_path / "net.onnx", "a = MatMul x W; s = Add a b; r = Relu s; y = MatMul r V", shape)
    assert assert_runs_alike(path, shape).inputs == 4


@given(st.data())
def test_convolutions_are_read_as_onnxruntime_runs_them(tmp_path_factory, data):
    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))

    def draw(low, high, count=rank):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    shape, window = (1, 2 * groups, *draw(6, 7)), draw(1, 3)
    modes = [f"pads={draw(0, 2, 2 * rank)}|dilations={draw(1, 2)}", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"']
    padding = data.draw(st.sampled_from([*modes, 'auto_pad="VALID"']))
    strides = [min(pair) for pair in zip(draw(1, 2), window, strict=True)]
    attributes = f"group={groups}|strides={strides}|{padding}".replace(" ", "").replace("|", " ")
    ones = str([1] * rank).replace(" ", "")
    pool = data.draw(st.sampled_from(["GlobalAveragePool r", "Identity r", f"AveragePool r kernel_shape={ones}"]))
    text = f"a = Conv x K b {attributes}; n = BatchNormalization a b c m positive; r = Relu n; p = {pool}"
    path = tmp_path_factory.getbasetemp() / "convolution.onnx"
    kernel = np.random.default_rng(0).normal(size=(4, 2, *window))
    assert_runs_alike(graph(path, f"{text}; y = Flatten p", shape, K=kernel), shape)


def test_bound_of_a_convolution_is_above_its_kernel_norm(tmp_path):
    path = graph(tmp_path / "net.onnx", "y = Conv x K", (1, 1, 50), K=np.ones((1, 1, 3)))
    assert 2.99 < certify(read_network(path)).bound < 3
    pooled = "p = AveragePool x kernel_shape=[2,3] strides=[2,1] pads=[1,0,0,1] count_include_pad=1; y = Flatten p"
    assert_runs_alike(graph(path, pooled, (2, 2, 5, 4)), (2, 2, 5, 4))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a = Gemm x W; d = Gemm x V; y = Mul a d", {}, '"node_y": a product of two tensors'),
        ("y = Mul x x", {}, "product of two tensors"),
        ("d = Mul x two; s = Sigmoid d; y = Mul s x", {}, "product of two tensors"),
        ("e = Erf x; y = Add e x", {}, '"node_e": Erf'),
        ("t = Transpose x; a = MatMul x t; s = Softmax a; y = MatMul s x", {}, '"node_y": attention'),
        ("g = GlobalAveragePool x; y = Add x g", {"shape": (1, 2, 4)}, "repeats one branch"),
        ("y = Concat x x axis=2", {"shape": (1, 2, 4)}, "another axis than the channels"),
        ("y = Concat x x axis=0", {}, "fixed batch size of 1"),
        ('y = Pad x K mode="reflect"', {"shape": (1, 2, 4), "K": [0, 0, 1, 0, 0, 1]}, "reflect padding"),
        ("y = Pad x K two", {"shape": (1, 2, 4), "K": [0, 0, 1, 0, 0, 1]}, "non-zero padding"),
        ("y = Pad x K", {"shape": (1, 2, 4), "K": [0, 1, 0, 0, 0, 0]}, "padding of the channels"),
        ("y = ReduceMean x K", {"shape": (1, 2, 4), "K": [1]}, "over the channels"),
        ("y = MaxPool x kernel_shape=[2] pads=[2,0]", {"shape": (1, 1, 4)}, "only padding"),
        ("y = Exp x", {}, '"node_y": Exp'),
        ("y = custom.Relu x", {}, "custom.Relu"),
        ("y = Div b x", {}, "later operand"),
        ("y = Div x zero", {}, "division by zero"),
        ("y = Add x column", {}, "repeats data"),
        ("y = Gemm x W transA=1", {"shape": (4, 4)}, "each item as one vector"),
        ("y = MatMul x W", {"shape": (1, 3, 4)}, "each item as one vector"),
        ("r = Reshape x flat; y = Softmax r", {"shape": (3, 4)}, "mixes the items"),
        ("s = Shape x; n = Gather s first; f = Cast n to=1; y = Mul x f", {}, "fixed batch size of 1"),
        ("r = Reshape x K; y = GlobalAveragePool r", {"K": [1, 1, -1]}, "fixed batch size of 1"),
        (
            'y = AveragePool x kernel_shape=[2] dilations=[2] strides=[3] auto_pad="SAME_UPPER" count_include_pad=1',
            {"shape": (1, 1, 6)},
            "dilated average with SAME padding",
        ),
        ("y = Cast x to=6", {}, "Cast"),
        ("y = Dropout x half yes", {}, "training mode"),
        ("y = BatchNormalization x b c m positive training_mode=1", {}, "training mode"),
        ("y = BatchNormalization x b c m b", {}, "variance"),
        ("n = RandomNormal shape=[4]; y = Mul x n", {}, "RandomNormal"),
        ("s = Softmax x; y = Mul s two", {}, "after the class scores"),
        ("s = Softmax x; y = Cast s to=6", {}, "whole numbers"),
        ("y = Softmax x axis=0", {}, "Softmax"),
        ("y = LogSoftmax x", {}, "logits=True"),
        ("y = ArgMax x axis=1", {}, "ArgMax"),
        ("a = Gemm x W; y = Relu a", {"outputs": "ay"}, 'further output "a"'),
        ("a = Gemm x W; s = Softmax a; y = Flatten x", {"outputs": "sy"}, 'further output "s"'),
        ("y = Gemm x W", {"shape": ("n", "d")}, "not fixed"),
        ("y = Gemm x W", {"shape": (1, 5)}, "takes 5 inputs"),
        ("y = Gemm x W", {"W": np.full((4, 4), np.inf)}, "found inf"),
        ("y = Relu x slope=2.0", {}, "not a valid ONNX model"),
        ("y = Relu x", {"opset": 6}, "opset"),
    ],
)
def test_onnx_steps_without_a_bound_are_refused_by_name(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        read_network(graph(tmp_path / "net.onnx", text, **options))


def test_default_attributes_of_a_function_count(tmp_path):
    text = """
        <ir_version: 9, opset_import: ["": 20, "local": 1]>
        net (float[n, 4] x) => (float[n, 4] y) { y = local.Outer(x) }
        <domain: "local", opset_import: ["local": 1]> Outer <%s> (u) => (v) { v = local.Leak <a: float = @b> (u) }
        <domain: "local", opset_import: ["": 20]>
        Leak <a: float = 3.0> (u) => (v) { v = LeakyRelu <alpha: float = @a> (u) }
    """
    onnx.save(onnx.parser.parse_model(text % "b: float = 5.0"), tmp_path / "net.onnx")
    assert certify(assert_runs_alike(tmp_path / "net.onnx")).bound == pytest.approx(5)
    onnx.save(onnx.parser.parse_model(text % "b"), tmp_path / "net.onnx")
    with pytest.raises(InputError, match="may be absent"):
        read_network(tmp_path / "net.onnx")


def test_a_graph_that_depends_on_the_batch_is_read_once_that_is_fixed(tmp_path):
    path = graph(tmp_path / "net.onnx", "r = Reshape x K; y = GlobalAveragePool r", (1, 4), K=[1, 1, -1])
    assert certify(assert_runs_alike(path)).bound == pytest.approx(0.5)


def test_external_weights_are_read_and_listed(tmp_path):
    path = graph(tmp_path / "net.onnx", "a = Gemm x W; y = LogSoftmax a")
    assert side_files(path) == []
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="net.data", size_threshold=0)
    assert_runs_alike(path, logits=True)
    assert side_files(path) == [tmp_path / "net.data"]
    (tmp_path / "net.data").write_bytes(b"short")
    with pytest.raises(InputError, match="not a valid"):
        read_network(path)
    (tmp_path / "net.data").rename(tmp_path / "blob")
    with pytest.raises(InputError, match=r"net\.data, which is missing"):
        read_network(path)
    (tmp_path / "net.data").symlink_to("blob")  # As in the hub's cache.
    with pytest.raises(InputError, match="cp -L"):
        read_network(path)


def test_a_model_of_a_later_onnx_is_not_read_by_older_rules(tmp_path):
    with pytest.raises(InputError, match="Upgrade the onnx package"):
        read_network(graph(tmp_path / "net.onnx", "y = Gemm x W", opset=onnx.defs.onnx_opset_version() + 1))


def test_bfloat16_weights_are_read_as_numbers_and_not_as_their_bits(tmp_path):
    weights = np.diag([1.5, -2, 0.25, 3]).astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    text = f"a = Cast x to={TensorProto.BFLOAT16}; z = MatMul a B; y = Cast z to={TensorProto.FLOAT}"
    network = read_network(graph(tmp_path / "net.onnx", text, B=weights))
    assert np.diag(network.layers[0].weight).tolist() == [1.5, -2, 0.25, 3]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 17), (False, 20), (True, 18), (True, 20)])
def test_exports_of_torch_are_read(tmp_path, dynamo, opset):
    import torch
    from torch import nn

    if dynamo:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    front = [nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Dropout()]
    kinds = [
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.LeakyReLU(0.2),
        nn.PReLU(),
        nn.ReLU6(),
        nn.Tanh(),
        nn.BatchNorm1d(8),
    ]
    module = nn.Sequential(*front, *(part for kind in kinds for part in (nn.Linear(8, 8), kind)), nn.Softmax(1)).eval()
    torch.onnx.export(module, (torch.zeros(2, 1, 4, 4),), tmp_path / "net.onnx", dynamo=dynamo, opset_version=opset)
    assert_runs_alike(tmp_path / "net.onnx", (2, 1, 4, 4))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("labels", [["no", "yes"], [3, 5, 8], [0.5, 1.5, 2.5, 4.0]])
@pytest.mark.parametrize("zipmap", [True, False])
def test_exports_of_scikit_learn_are_read(tmp_path, labels, zipmap):
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    skl2onnx = pytest.importorskip("skl2onnx")
    rows, classifies = np.random.default_rng(0).normal(3, 2, size=(24, 4)).astype("f4"), len(labels) < 4
    mlp = (MLPClassifier if classifies else MLPRegressor)(hidden_layer_sizes=(6, 5), max_iter=5, random_state=0)
    model = make_pipeline(StandardScaler(), mlp).fit(rows, np.resize(labels, 24))
    onnx.save(
        skl2onnx.to_onnx(model, rows[:1], options={"zipmap": zipmap} if classifies else None), tmp_path / "m.onnx"
    )
    network = read_network(tmp_path / "m.onnx", after_scaler=True)
    scores = network(rows)
    if not classifies:
        assert scores[:, 0] == pytest.approx(model.predict(rows), abs=1e-5)
        return
    last = expit(scores[:, 0]) if len(labels) == 2 else softmax(scores, 1)[:, -1]
    assert last == pytest.approx(model.predict_proba(rows)[:, -1], abs=1e-5)
    assert network.classes == tuple(map(str, labels))


A, B, C = (RANDOM.normal(size=shape) for shape in [(5, 4), (5, 5), (2, 5)])
a, b, c = (RANDOM.normal(size=len(matrix)) for matrix in (A, B, C))
ROWS = RANDOM.normal(size=(9, 4))


def saved(folder, tensors, suffix=".npz"):
    path = folder / f"net{suffix}"
    if suffix == ".npz":
        np.savez(path, **tensors)
    else:
        save_file({key: np.ascontiguousarray(array) for key, array in tensors.items()}, path)
    return path


def named(weight, bias, names, transposed=False):
    weights = {weight.format(name): each.T if transposed else each for name, each in zip(names, (A, B, C), strict=True)}
    return dict(
        reversed((weights | {bias.format(name): each for name, each in zip(names, (a, b, c), strict=True)}).items())
    )


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize(
    ("tensors", "options"),
    [
        (named("{}.weight", "{}.bias", [0, 2, 10]), {}),
        (named("W{}", "b{}", [1, 2, 3]), {}),
        (named("layer{}_weights", "layer{}_biases", [9, 10, 11]), {}),
        (named("{}.weight", "{}.bias", ["input", "hidden", "output"]), {}),
        (named("{}.weight", "{}.bias", ["trunk.0", "trunk.3", "head"]), {}),
        (named("{}.weight", "{}.bias", ["fc3", "fc1", "fc2"]), {"layers": ["fc3", "fc1.weight", "fc2"]}),
        (named("{}/kernel:0", "{}/bias:0", ["dense", "dense_1", "dense_2"], True), {}),
        (named("coefs_{}", "intercepts_{}", [0, 1, 2], True), {"transposed": True}),
        ({f"arr_{place}": array for place, array in enumerate([A, a, B, b, C, c])}, {}),
    ],
)
def test_weights_are_put_in_order_whatever_their_names(tmp_path, suffix, tensors, options):
    network = read_network(saved(tmp_path, tensors, suffix), activation=["relu", "tanh"], **options)
    assert network(ROWS) == pytest.approx(np.tanh(np.maximum(ROWS @ A.T + a, 0) @ B.T + b) @ C.T + c)
    assert "→ relu →" in network.assumptions[0]


def test_weights_that_fit_both_ways_are_read_as_stated(tmp_path):
    kernels = {"dense/kernel": np.array([[0, 10], [0.1, 0]]), "dense_1/kernel": np.array([[0.1, 0], [0, 10]])}
    path = saved(tmp_path, kernels)
    with pytest.raises(InputError, match=r"--activation.*--transposed.*--no-transposed"):
        read_network(path)
    with pytest.raises(InputError, match="with: --transposed"):
        read_network(path, activation="relu")
    bounds = [certify(read_network(path, activation="relu", transposed=way)).bound for way in (True, False)]
    assert bounds == pytest.approx([100, 1], rel=1e-3)
    # Turned over, these chain from the last to the first.
    with pytest.raises(InputError, match="--no-transposed"):
        read_network(saved(tmp_path, {"input.weight": A, "output.weight": C}), activation="relu")


@pytest.mark.parametrize(("activation", "slope"), [("none", 5), ("gelu", 5 * 1.129)])
def test_the_activation_of_a_lone_layer_follows_it(tmp_path, activation, slope):
    path = saved(tmp_path, {"weight": np.array([[3.0, 4.0]]), "bias": np.zeros(1)})
    assert certify(read_network(path, activation=activation)).bound == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize(("linear", "norm"), [("0", "2"), ("fc1", "bn1")])
def test_batch_norm_in_a_state_dict_is_read_as_stated(tmp_path, linear, norm, before):
    statistics = {
        "weight": a,
        "bias": b,
        "running_mean": B[0],
        "running_var": B[1] ** 2,
        "num_batches_tracked": np.array(7),
    }
    tensors = {f"{linear}.weight": A, f"{linear[:-1]}3.weight": C} | {
        f"{norm}.{key}": v for key, v in statistics.items()
    }

    def normalised(values):
        return (values - B[0]) / np.sqrt(B[1] ** 2 + 1e-3) * a + b

    hidden = np.maximum(normalised(ROWS @ A.T), 0) if before else normalised(np.maximum(ROWS @ A.T, 0))
    path = saved(tmp_path, tensors, ".safetensors")
    with pytest.raises(InputError, match=r"--batch-norm before.*--batch-norm-epsilon"):
        read_network(path, activation="relu")
    network = read_network(path, activation="relu", batch_norm="before" if before else "after", batch_norm_epsilon=1e-3)
    assert network(ROWS) == pytest.approx(hidden @ C.T)


def test_tied_layers_that_safetensors_saves_once_are_all_read(tmp_path):
    tied = {"2.weight": "0.weight", "format": "pt"}
    save_file({"0.weight": B, "4.weight": C}, tmp_path / "net.safetensors", metadata=tied)
    assert np.array_equal(
        [layer.weight for layer in read_network(tmp_path / "net.safetensors", activation="relu").layers[:-1]], [B, B]
    )


def test_half_precision_weights_are_read_exactly(tmp_path):
    import torch
    from safetensors.torch import save_file

    tensors = {"0.weight": torch.tensor(A).bfloat16(), "2.weight": torch.tensor(C).half()}
    save_file(tensors, tmp_path / "net.bin")
    for layer, tensor in zip(
        read_network(tmp_path / "net.bin", activation="relu").layers, tensors.values(), strict=True
    ):
        assert layer.weight.tolist() == tensor.tolist()


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"0.weight": A, "1.weight": a, "1.bias": b, "3.weight": C}, {}, 'layer "1": an array of shape .* layer norm'),
        ({"conv.weight": np.ones((2, 1, 3, 3))}, {}, 'tensor "conv.weight": a convolution'),
        ({"W1": A, "W2": C, "temperature": np.array(2.0)}, {}, 'layer "temperature"'),
        ({"0.weight": B, "0.weight_mask": B[:2]}, {}, 'tensor "0.weight_mask"'),
        ({"0.weight": B, "ema.0.weight": B[:2]}, {}, 'tensor "ema.0.weight"'),
        ({"W1": A, "W2": C, "X_test": np.ones((30, 2))}, {}, 'tensor "X_test"'),
        ({"W1": np.ones((2, 2), np.int8)}, {}, "int8 values may be quantised"),
        ({"W1": A, "b2": a}, {}, 'only "bias"'),
        ({"embed.weight": A, "out.weight": C}, {}, "embed.weight"),
        ({"0.weight_orig": A, "0.weight_u": a}, {}, "cannot be bounded"),
        ({"W1": A.T, "W2": C.T}, {"transposed": False}, "Give --transposed"),
        ({"W1": A, "W2": C}, {"transposed": True}, "Give --no-transposed"),
        ({"W1": A, "W2": C}, {"activation": None}, 'plain chain "1", "2", with no skip .* --activation'),
        ({"W1": A, "W2": A}, {}, 'layer "1" gives 5 values, and the next, "2", takes 4'),
        ({"up": A, "down": A.T}, {}, "more than one order"),
        ({"W1": A, "W2": B, "W3": C}, {"layers": ["1", "3"]}, 'leaves out "2"'),
        ({"W1": A, "b1": c}, {}, "bias: expected 5 values"),
        ({"W1": np.array([{}])}, {}, "pickled"),
        ({"W1": np.array([["x"]])}, {"transposed": False}, "real numbers"),
        ({}, {}, "no weight matrix"),
    ],
)
def test_weights_that_are_no_plain_chain_are_refused(tmp_path, tensors, options, message):
    with pytest.raises(InputError, match=message):
        read_network(saved(tmp_path, tensors), **{"activation": "relu"} | options)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".onnx"])
def test_damaged_files_get_a_message_and_never_a_traceback(tmp_path, suffix):
    text = "a = Gemm x W b; s = Sigmoid a; g = Mul s a; f = Flatten g; y = Gemm f V"
    path = graph(tmp_path / "net.onnx", text) if suffix == ".onnx" else saved(tmp_path, {"W1": A, "W2": C}, suffix)
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for length in range(0, len(whole) - 30, 37):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="net"):
            read_network(path)
    for place in random.integers(len(whole), size=300):
        path.write_bytes(whole[:place] + random.bytes(1) + whole[place + 1 :])
        try:
            side_files(path)
            read_network(path, activation=None if suffix == ".onnx" else "relu")
        except InputError:
            refused += 1
    assert refused > 30


def test_certificate_comes_back_to_the_last_bit(tmp_path):
    made = certify(as_network([1e-30 * A, B, C], activation="relu"))
    write_certificate(made, tmp_path / "proof.json")
    read = read_certificate(tmp_path / "proof.json")
    assert (read.bound, read.exponents, read.stated) == (made.bound, made.exponents, made.stated)
    assert np.array_equal(read.multipliers, made.multipliers)


def test_certificate_of_format_1_stays_readable(tmp_path):
    layers = [{"exponent": 1, "multipliers": [1.0, 1.0]}]
    stored = {"format": "seatrial.lipschitz-certificate/1", "bound": 2.001, "layers": layers}
    (tmp_path / "proof.json").write_text(json.dumps(stored))
    assert verify(
        as_network([[[1.0], [1.0]], [[1.0, 1.0]]], activation="relu"), read_certificate(tmp_path / "proof.json")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "as JSON"),
        ("[]", "not a Lipschitz certificate"),
        ('{"format": "seatrial.lipschitz-certificate/3"}', "Upgrade"),
        ('{"format": "seatrial.lipschitz-certificate/1", "bound": NaN, "layers": []}', "damaged at bound"),
    ],
)
def test_bad_certificate_files_are_named(tmp_path, content, message):
    (tmp_path / "proof.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read_certificate(tmp_path / "proof.json")
