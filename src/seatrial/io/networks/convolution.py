"""A convolution as the matrix that it is. The norm of its reshaped kernel would not bound it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.models.lipschitz.network.builder import MAX_WIDTH, refusal

MAX_ENTRIES = 1 << 26


def unrolled(
    kernel: NDArray[Any], shape: tuple[int, ...], attributes: dict[str, Any], where: str
) -> tuple[NDArray[Any], tuple[int, ...]]:
    """The matrix of an ONNX Conv on an item of `shape` (channels first), and the shape of its output."""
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
    if rows > MAX_WIDTH or rows * columns > MAX_ENTRIES:
        advice = f"Convolutions are unrolled up to {MAX_WIDTH:,} outputs and {MAX_ENTRIES:,} entries."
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
