"""An ONNX file as a checked list of nodes, with the values of its constants."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, inliner, numpy_helper

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped
from seatrial.core.files import shown
from seatrial.io.containers import MAX_BYTES
from seatrial.io.networks.weights import FORMATS, TOO_LARGE

Array = NDArray[Any]
# Before this, Add broadcast by other rules and Dropout was on by default.
_OLDEST_OPSET = 7
_MOST_FILLED = 1 << 16


@dataclass(frozen=True, slots=True)
class Node:
    op: str
    """With its domain in front, unless that is one of ONNX's own."""
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def parse(path: Path) -> onnx.ModelProto:
    """The file without its external weights."""
    content = path.read_bytes()
    try:
        model = onnx.load_model_from_string(content)
        if model.graph.output:
            return model
    except Exception:  # Each protobuf back end has errors of its own.
        pass
    raise InputError(f"{shown(path)} is not a network that can be read, or is cut short.\n{FORMATS}")


def external_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    locations = {entry.value for tensor in _tensors(model) for entry in tensor.external_data if entry.key == "location"}
    files = [path.parent / location for location in sorted(locations)]
    if any(Path(location).is_absolute() or ".." in Path(location).parts or "\0" in location for location in locations):
        raise InputError(f"{shown(path)} keeps weights outside its own folder.\nSave them beside it.")
    return files


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        yield from (attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t"))


def load(path: Path) -> tuple[onnx.GraphProto, list[Node], dict[str, Array]]:
    """The graph, the nodes that its outputs depend on in order, and its initializers."""
    model, name = parse(path), shown(path)
    files = external_files(model, path)
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(
            f"{name} keeps its weights in {shown(missing[0])}, which is missing.\nPut it beside the model."
        )
    if linked := [file for file in files if file.is_symlink() or file.stat().st_nlink > 1]:
        raise InputError(
            f"{name} keeps its weights in {shown(linked[0])}, which is a link, and ONNX opens none.\n"
            "Copy the model and its weights to a folder of their own, as with cp -L."
        )
    require_within(sum(file.stat().st_size for file in files), MAX_BYTES, where=name, unit="bytes", remedy=TOO_LARGE)
    _require_known_version(model, name)
    try:
        onnx.checker.check_model(path)
        onnx.load_external_data_for_model(model, str(path.parent))
        if model.functions:
            _spell_out_defaults(model)
            model = inliner.inline_local_functions(model)
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        nodes = [_node(node) for node in model.graph.node]
    except Exception as error:  # The checker, the inliner and the decoder share no error type.
        problem = clipped(" ".join(str(error).split()), 300)
        raise InputError(f"{name} is not a valid ONNX model ({problem}).\nExport it again.") from error
    needed, live = {output.name for output in model.graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            live.append(node)
    return model.graph, live[::-1], constants


def _require_known_version(model: onnx.ModelProto, name: str) -> None:
    """The checker takes a later opset for the last that it knows, though an operator's meaning may have changed."""
    opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if any(version < _OLDEST_OPSET for version in opsets):
        raise InputError(f"{name} has an opset older than {_OLDEST_OPSET}.\nUpgrade it with onnx.version_converter.")
    if model.ir_version > onnx.IR_VERSION or any(version > onnx.defs.onnx_opset_version() for version in opsets):
        raise InputError(
            f"{name} is of a later ONNX than the installed {onnx.__version__}.\n"
            f"Upgrade the onnx package, or export to opset {onnx.defs.onnx_opset_version()} or lower."
        )


def _spell_out_defaults(model: onnx.ModelProto) -> None:
    """The inliner drops a function's default attributes, so each call is given them first."""
    defaults = {(each.domain, each.name, each.overload): each.attribute_proto for each in model.functions}
    for caller in (model.graph, *model.functions):
        always = {each.name for each in getattr(caller, "attribute_proto", ())}
        for node in caller.node:
            given = {each.name: each.ref_attr_name for each in node.attribute}
            for default in defaults.get((node.domain, node.op_type, node.overload), ()):
                if default.name not in given:
                    node.attribute.append(default)
                elif given[default.name] and given[default.name] not in always:
                    raise ValueError(f"{node.op_type} is passed an attribute that may be absent; inline its functions")


def _node(node: onnx.NodeProto) -> Node:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(each) for each in value]
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value

    op = node.op_type if node.domain in ("", "ai.onnx", "ai.onnx.ml") else f"{node.domain}.{node.op_type}"
    attributes = {each.name: plain(helper.get_attribute_value(each)) for each in node.attribute}
    return Node(op, node.name or node.output[0], list(node.input), list(node.output), attributes)


def reshaped(node: Node, value: Array, *arguments: Array | None) -> Array:
    """What Reshape, Flatten, Squeeze or Unsqueeze makes of a value."""
    given = arguments[0] if arguments and arguments[0] is not None else node.attributes.get("axes")
    numbers = None if given is None else tuple(int(each) for each in np.ravel(given))
    if node.op == "Flatten":
        return value.reshape(int(np.prod(value.shape[: node.attributes.get("axis", 1)])), -1)
    if node.op == "Squeeze":
        return value.squeeze(numbers or None)
    if node.op == "Unsqueeze":
        return np.expand_dims(value, numbers or ())
    copies = not node.attributes.get("allowzero")
    return value.reshape([value.shape[k] if size == 0 and copies else size for k, size in enumerate(numbers or ())])


def _sliced(_: Node, value: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Array:
    axes, steps = range(len(starts)) if axes is None else axes, [1] * len(starts) if steps is None else steps
    spans = [slice(None)] * value.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        spans[axis] = slice(int(start), int(end), int(step))
    return value[*spans]


def _expanded(_: Node, value: Array, shape: Array) -> Array:
    whole = np.broadcast_shapes(value.shape, tuple(shape.tolist()))
    if math.prod(whole) > _MOST_FILLED:
        raise ValueError(f"it fills over {_MOST_FILLED:,} entries")
    return np.broadcast_to(value, whole)


def _filled(node: Node, shape: Array) -> Array:
    return _expanded(node, node.attributes.get("value", np.zeros(1, np.float32)).reshape(()), shape)


def _constant(node: Node) -> Array:
    ((kind, value),) = node.attributes.items()
    return np.asarray(value, np.float32 if kind.startswith("value_float") else None)


def _with_scalar(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(_: Node, left: Array, right: Array) -> Array:
        if np.broadcast(left, right).size > max(left.size, right.size):
            raise ValueError("its constants broadcast to a larger array")
        return function(left, right)

    return apply


def _divide(left: Array, right: Array) -> Array:
    return (np.trunc(left / right) if left.dtype.kind in "iu" else left / right).astype(left.dtype)


RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# Operations on constants whose results are the same, to the bit, in every runtime.
FOLDS: dict[str, Callable[..., Array]] = {
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Expand": _expanded,
    "Identity": lambda _, value: value,
    "Cast": lambda node, value: value.astype(helper.tensor_dtype_to_np_dtype(node.attributes["to"])),
    "CastLike": lambda _, value, like: value.astype(like.dtype),
    "Transpose": lambda node, value: value.transpose(node.attributes.get("perm")),
    "Concat": lambda node, *values: np.concatenate(values, node.attributes["axis"]),
    "Gather": lambda node, value, indices: value.take(indices, node.attributes.get("axis", 0)),
    "Slice": _sliced,
    "Shape": lambda node, value: np.array(value.shape[node.attributes.get("start") : node.attributes.get("end")]),
    "Neg": lambda _, value: -value,
    "Sqrt": lambda _, value: np.sqrt(value),
    "Add": _with_scalar(np.add),
    "Sub": _with_scalar(np.subtract),
    "Mul": _with_scalar(np.multiply),
    "Div": _with_scalar(_divide),
    **dict.fromkeys(RESHAPES, reshaped),
}
