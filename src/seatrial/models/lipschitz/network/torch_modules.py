"""A torch module as a `Network`. Its `forward` is traced, since the list of its children does not say what it does."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seatrial.core.errors import InputError
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.builder import NetworkBuilder, real_array, refusal
from seatrial.models.lipschitz.network.layers import Network

# Each takes what follows the tensor in a call of torch's function of that name.
_ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    "relu": lambda inplace=False: Activation("relu"),
    "relu6": lambda inplace=False: Activation("clip", (0, 6)),
    "leaky_relu": lambda negative_slope=0.01, inplace=False: Activation("leaky_relu", (negative_slope,)),
    "tanh": lambda: Activation("tanh"),
    "sigmoid": lambda: Activation("sigmoid"),
    "gelu": lambda approximate="none": Activation("gelu" if approximate == "none" else "gelu_tanh"),
    "silu": lambda inplace=False: Activation("silu"),
    "elu": lambda alpha=1.0, inplace=False: Activation("elu", (alpha,)),
    "hardtanh": lambda min_val=-1.0, max_val=1.0, inplace=False: Activation("clip", (min_val, max_val)),
}
# The function that each module calls, and the attributes that it passes.
_MODULES: dict[Any, tuple[str, ...]] = {
    nn.ReLU: ("relu",),
    nn.ReLU6: ("hardtanh", "min_val", "max_val"),
    nn.Hardtanh: ("hardtanh", "min_val", "max_val"),
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.Tanh: ("tanh",),
    nn.Sigmoid: ("sigmoid",),
    nn.GELU: ("gelu", "approximate"),
    nn.SiLU: ("silu",),
    nn.ELU: ("elu", "alpha"),
    nn.Softmax: ("softmax", "dim"),
    nn.LogSoftmax: ("log_softmax", "dim"),
    nn.Flatten: ("flatten",),
    nn.Identity: ("contiguous",),
    nn.Dropout: ("contiguous",),
    nn.AlphaDropout: ("contiguous",),
}
_RESHAPES = ("flatten", "view", "reshape", "squeeze", "contiguous")
_ARITHMETIC = ("add", "sub", "mul", "truediv")
_FUNCTIONS = {
    getattr(home, name): name
    for home in (torch, functional)
    for name in (*_ACTIVATIONS, *_RESHAPES, "softmax", "log_softmax")
    if hasattr(home, name)
} | {getattr(operator, name): name for name in _ARITHMETIC}
_HEADS = {"softmax": lambda z: z.softmax(1), "log-softmax": lambda z: z.log_softmax(1), "sigmoid": torch.sigmoid}


def from_torch(module: Any, *, logits: bool = False, after_scaler: bool = False) -> Network:
    """The module as it runs in evaluation mode on rows (n, inputs). It is left as it was."""
    source = type(module).__name__
    modes = {part: part.training for part in module.modules()}
    _require_plain(module, source)
    # The wrapper makes a lone layer a call like any other.
    root = nn.Sequential(module)
    try:
        root.eval()
        with torch.no_grad():
            graph = _trace(root, source)
            network = _read(root, graph, source, logits=logits, after_scaler=after_scaler)
            _require_same_runs(root, graph, network, source)
    finally:
        # A module's own `train` may do more than set the flag, as LoRA's does when it merges weights.
        module.train(modes[module])
        for part, training in modes.items():
            part.training = training
    return network


def _require_plain(module: Any, source: str) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise refusal(source, "a TorchScript module", "Give the module that it was made from, or export it to ONNX.")
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in (*module.parameters(), *module.buffers())):
        raise InputError(f"{source} has weights without values.\nLoad them, or run a lazy module once.")
    registry = nn.modules.module
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        raise refusal(source, "a global forward hook", "Remove the hook.")
    for name, part in module.named_modules():
        if part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part):
            advice = "Remove it. For spectral or weight norm, use torch.nn.utils.parametrizations."
            raise refusal(f'{source}, layer "{name}"', "a forward hook or a replaced forward", advice)


def _trace(root: Any, source: str) -> Any:
    try:
        return fx.Tracer().trace(root)
    except Exception as error:  # Tracing runs the user's own forward.
        advice = "Give a module of one input whose forward does not branch on it, or export it to ONNX."
        raise refusal(source, f"a forward that torch.fx does not trace ({error})", advice) from error


def _read(root: Any, graph: Any, source: str, **reading: bool) -> Network:
    first, *nodes, output = graph.nodes
    called = [root.get_submodule(node.target) for node in nodes if node.op == "call_module"]
    widths = [getattr(part, "in_features", None) or getattr(part, "num_features", None) for part in called]
    builder = NetworkBuilder(source, next(filter(None, widths), 1), **reading)
    current, passive = first, set()
    for node in nodes:
        used = [each for each in node.all_input_nodes if each not in passive]
        if node.op == "get_attr" or _asks_for_shape(node) or (node.target is operator.getitem and not used):
            passive.add(node)
            continue
        name = node.target.removeprefix("0.") if node.op == "call_module" else node.name
        if used != [current] or [*node.args, *node.kwargs.values()].count(current) != 1:
            raise refusal(builder.place(name), "a residual connection or other branch")
        if node.op == "call_module":
            _add_module(builder, name, root.get_submodule(node.target))
        else:
            _add_call(builder, root, node, current)
        current = node
    if output.args[0] is not current:
        raise refusal(source, "an output other than the last step's", "Return that one tensor.")
    if not any(widths):
        raise InputError(f"{source} has no linear layer.\nGive a module with at least one.")
    # Any forward can ask which mode it is in.
    return builder.finish(assumptions=("The module runs in evaluation mode, on rows (n, inputs).",))


def _asks_for_shape(node: Any) -> bool:
    return (node.op, node.target) == ("call_method", "size") or (node.target is getattr and node.args[1] == "shape")


def _add_module(builder: NetworkBuilder, name: str, part: Any) -> None:
    kind = nn.utils.parametrize.type_before_parametrizations(part)
    if kind is nn.Linear:
        builder.linear(name, part.weight.clone(), part.bias)
    elif kind is nn.BatchNorm1d:
        if part.running_var is None or part.training:
            raise refusal(builder.place(name), "a batch norm that uses each batch's own statistics")
        builder.batch_norm(name, part.running_mean, part.running_var, part.eps, part.weight, part.bias)
    elif kind is nn.PReLU:
        builder.activation(name, Activation("leaky_relu", tuple(part.weight.tolist())))
    elif kind in (nn.Dropout, nn.AlphaDropout) and part.training:
        raise refusal(builder.place(name), "dropout that stays on in evaluation mode")
    elif kind in _MODULES:
        function, *attributes = _MODULES[kind]
        _add_function(builder, name, function, *(getattr(part, attribute) for attribute in attributes))
    elif kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        advice = "A module does not show its input's size. Export it to ONNX, where small convolutions are unrolled."
        raise refusal(builder.place(name), kind.__name__, advice)
    else:
        raise refusal(builder.place(name), kind.__name__)


def _add_call(builder: NetworkBuilder, root: Any, node: Any, current: Any) -> None:
    if node.target is functional.dropout:
        if node.kwargs.get("training", True):
            raise refusal(builder.place(node.name), "dropout that stays on in evaluation mode")
        return
    function = node.target if node.op == "call_method" else _FUNCTIONS.get(node.target)
    arguments = list(node.args)
    if function in ("add", "mul") and len(arguments) == 2 and arguments[1] is current:
        arguments.reverse()
    if function is None or not arguments or arguments[0] is not current:
        raise refusal(builder.place(node.name), f"this use of {getattr(node.target, '__name__', node.target)}")
    if function not in _ARITHMETIC:
        _add_function(builder, node.name, function, *arguments[1:], **node.kwargs)
        return
    other = arguments[-1]
    if isinstance(other, fx.Node) and other.op == "get_attr":
        other = operator.attrgetter(other.target)(root)
    if (
        isinstance(other, fx.Node)
        or node.kwargs
        or len(arguments) != 2
        or any(size != 1 for size in getattr(other, "shape", ())[:-1])
    ):
        raise refusal(builder.place(node.name), f"this use of {function}")
    step = {"add": builder.shift, "sub": builder.shift, "mul": builder.scale, "truediv": builder.divide}[function]
    other = real_array(other, builder.place(node.name))
    step(node.name, -other if function == "sub" else other)


def _add_function(builder: NetworkBuilder, name: str, function: str, /, *arguments: Any, **keywords: Any) -> None:
    given = [*arguments, *keywords.values()]
    if function in _ACTIVATIONS and not any(isinstance(each, fx.Node) for each in given):
        builder.activation(name, _ACTIVATIONS[function](*arguments, **keywords))
    elif function in ("softmax", "log_softmax") and (*arguments, keywords.get("dim"))[0] in (None, 1, -1):
        builder.head(name, function.replace("_", "-"))
    # A reshape keeps distances, and one that changes a row's length fails the next layer's check of its width.
    elif function not in _RESHAPES or any(isinstance(each, torch.dtype) for each in given):
        raise refusal(builder.place(name), f"this use of {function}")


class _Steps(TorchFunctionMode):
    """Counts the calls that take the input, or anything made from it."""

    def __init__(self, rows: Any):
        super().__init__()
        self.count, self._made = 0, {id(rows): rows}

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        taken: list[int] = []
        fx.node.map_aggregate((arguments, keywords), lambda each: taken.append(id(each)))
        # A trace leaves out a look at an attribute, such as the shape, that nothing uses.
        if not self._made.keys().isdisjoint(taken) and (torch.is_tensor(result) or function.__name__ != "__get__"):
            self.count += 1
            if torch.is_tensor(result):
                self._made[id(result)] = result
        return result


def _run(module: Callable[[Any], Any], rows: Any) -> tuple[Any, int]:
    rows = rows.clone()
    with _Steps(rows) as steps:
        outputs = module(rows)
    return outputs.cpu().double().reshape(len(rows), -1), steps.count


def _require_same_runs(root: Any, graph: Any, network: Network, source: str) -> None:
    """The module must match its trace step for step and bit for bit, and the trace must match `network`.

    Real runs show what tracing misses, such as a branch on the input's type, or randomness.
    """
    like = next(each for each in (*root.parameters(), *root.buffers()) if each.is_floating_point())
    rows = torch.as_tensor(np.random.default_rng(0).normal(size=(5, network.inputs))).to(like)
    try:
        (theirs, steps), (traced, traced_steps) = _run(root, rows), _run(fx.GraphModule(root, graph), rows)
    except Exception as error:  # The user's own forward.
        advice = "Give a module that takes rows, or export it to ONNX."
        raise refusal(source, f"a module that fails on rows of {network.inputs:,} numbers ({error})", advice) from error
    if steps != traced_steps or not np.array_equal(theirs.numpy(), traced.numpy(), equal_nan=True):
        advice = "Give a forward that does not test its input's type, draw random numbers or change its own state."
        raise refusal(source, "a module whose real run differs from its trace", advice)
    ours = torch.as_tensor(network(rows))
    ours = _HEADS[network.head](ours) if network.head else ours
    precision = torch.finfo(like.dtype)
    allowed = max(precision.eps**0.5, 1e-2) * float(ours.abs().max()) + precision.tiny
    # Where the module itself overflows, it shows nothing.
    if theirs.shape != ours.shape or bool(((theirs - ours).abs()[theirs.isfinite()] > allowed).any()):
        raise refusal(source, "a module whose outputs differ from those of its traced layers")
