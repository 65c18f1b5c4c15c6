"""The convolutions, pools and paddings of an ONNX graph. What runtimes compute differently is refused."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from seatrial.io.networks.onnx_file import Node
from seatrial.models.lipschitz.network.builder import NetworkBuilder, refusal
from seatrial.models.lipschitz.network.windows import Window

WINDOWED = ("Conv", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "Pad")


def add_windowed(builder: NetworkBuilder, node: Node, item: Sequence[int], arguments: list[Any]) -> tuple[int, ...]:
    """Add the node's step for an `item` of shape (channels, *sizes), and give the shape that it makes of one."""
    (channels, *sizes), (first, second, third, *_) = item, (*arguments, None, None, None)
    if node.op == "Pad":
        return channels, *_pad(builder, node, sizes, first, second, third)
    if node.op.startswith(("Global", "Reduce")):
        return channels, *_reduce(builder, node, sizes, first)
    kernel = first.shape[2:] if node.op == "Conv" else node.attributes["kernel_shape"]
    window, after = _window(node, sizes, kernel, builder.place(node.name))
    if node.op == "Conv":
        builder.convolution(node.name, first, window, node.attributes.get("group", 1), second)
        return len(first), *window.outputs
    if node.op == "MaxPool":
        builder.max_pool(node.name, window)
    else:
        builder.average_pool(
            node.name, window, window.counts(after if node.attributes.get("count_include_pad") else None)
        )
    return channels, *window.outputs


def _window(node: Node, sizes: list[int], kernel: Sequence[int], where: str) -> tuple[Window, list[int]]:
    """The window, and the padding after each axis."""
    attribute, rank = node.attributes.get, len(sizes)
    strides, dilations = (attribute(key, [1] * rank) for key in ("strides", "dilations"))
    pads = attribute("pads", [0] * 2 * rank)
    if (mode := attribute("auto_pad", "NOTSET")) != "NOTSET":
        if mode != "VALID" and node.op != "Conv" and max(dilations) > 1:
            # onnxruntime pads as if the window were not dilated, and the standard does not.
            what = f"a dilated {'maximum' if node.op == 'MaxPool' else 'average'} with SAME padding"
            raise refusal(where, f"{what}, which runtimes place differently,", "Give the padding as `pads`.")
        spans = np.multiply(dilations, np.subtract(kernel, 1)) + 1
        missing = (-(-np.array(sizes) // strides) - 1) * strides + spans - sizes
        if mode not in ("VALID", "SAME_UPPER", "SAME_LOWER") or (mode != "VALID" and missing.min() < -1):
            raise ValueError(f"runtimes disagree on where {mode} puts these windows")
        if attribute("ceil_mode") or (mode == "SAME_LOWER" and node.op != "Conv" and missing.min() < 0):
            raise ValueError(f"runtimes disagree on these windows under {mode}")
        total = np.maximum(missing, 0) * (mode != "VALID")
        before = (total + (mode == "SAME_LOWER")) // 2
        pads = [*before.tolist(), *(total - before).tolist()]
    if min(pads, default=0) < 0:
        raise ValueError("its padding is negative")
    return Window.of(sizes, kernel, strides, dilations, pads, ceil=bool(attribute("ceil_mode"))), pads[rank:]


def _reduce(builder: NetworkBuilder, node: Node, sizes: list[int], given: Any) -> list[int]:
    rank = len(sizes) + 2
    listed = range(2, rank) if node.op.startswith("Global") else node.attributes.get("axes", given)
    axes = set() if listed is None else {int(axis) % rank - 2 for axis in np.ravel(listed)}
    if not axes or min(axes) < 0:
        raise refusal(builder.place(node.name), f"a {node.op} over the channels or the batch")
    window = Window.of(sizes, [size if axis in axes else 1 for axis, size in enumerate(sizes)])
    if "Max" in node.op:
        builder.max_pool(node.name, window)
    else:
        builder.average_pool(node.name, window, math.prod(window.kernel))
    return [size for axis, size in enumerate(window.outputs) if node.attributes.get("keepdims", 1) or axis not in axes]


def _pad(builder: NetworkBuilder, node: Node, sizes: list[int], given: Any, value: Any, axes: Any) -> list[int]:
    where, pads = builder.place(node.name), np.zeros((2, len(sizes) + 2), int)
    pads[:, slice(None) if axes is None else axes] = np.reshape(node.attributes.get("pads", given), (2, -1))
    if (mode := node.attributes.get("mode", "constant")) != "constant" or np.any(node.attributes.get("value", value)):
        raise refusal(where, f"{'non-zero' if mode == 'constant' else mode} padding", "Pad with zeros.")
    if pads[:, :2].any():
        raise refusal(where, "padding of the channels or the batch")
    builder.pad(node.name, sizes, pads[:, 2:].ravel().tolist())
    return (sizes + pads[:, 2:].sum(axis=0)).tolist()
