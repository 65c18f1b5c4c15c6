"""Array-likes from callers, checked once on the way into a method."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError

FloatArray = NDArray[np.floating[Any]]
_CELLS_PER_CHECK = 1 << 20


def as_numpy(values: Any) -> NDArray[Any]:
    """View a list, data frame, sparse matrix or torch tensor (on any device) as a NumPy array."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        # NumPy has no bfloat16.
        return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        return np.where(values.mask, np.nan, values.data)
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


def by_name(values: Any, names: Iterable[object]) -> Any:
    """If a frame's columns or a series' entries include all `names`, those first and in that order."""
    labels, wanted = getattr(values, "axes", [()])[-1], list(map(str, names))
    places = {str(label): place for place, label in enumerate(labels)}
    if not wanted or len(places) < len(labels) or not places.keys() >= set(wanted):
        return values
    order = [places[name] for name in dict.fromkeys([*wanted, *places])]
    return values if order == sorted(order) else values.take(order, axis=values.ndim - 1)


def as_matrix(values: Any, name: str) -> FloatArray:
    """A finite, non-empty (n, d) array. A vector is one column; float32 and float64 are not copied.

    >>> as_matrix([1, 2], "points").tolist()
    [[1.0], [2.0]]
    """
    try:
        matrix = as_numpy(values)
        if matrix.dtype.kind in "cmM":
            raise TypeError(f"found {matrix.dtype} values")
        if matrix.dtype not in (np.float32, np.float64):
            matrix = matrix.astype(np.float32 if matrix.dtype.kind == "f" and matrix.itemsize <= 4 else np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected rows of real numbers, all of one length ({error}).") from error
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    if matrix.ndim != 2:
        raise InputError(f"{name}: expected one row an item, found shape {matrix.shape}.\nReshape it to (n, d).")
    if matrix.size == 0:
        raise InputError(f"{name} is empty (shape {matrix.shape}).\nGive at least one row and one column.")
    require_finite(matrix, name)
    return matrix


def require_finite(matrix: NDArray[Any], name: str, first_row: int = 0) -> None:
    """Name the first NaN or infinity of an (n, d) array, in little memory."""
    step = max(1, _CELLS_PER_CHECK // matrix.shape[1])
    for start in range(0, len(matrix), step):
        finite = np.isfinite(matrix[start : start + step])
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            raise InputError(
                f"{name}, row {first_row + start + row}, column {column}: expected a finite number, "
                f"found {matrix[start + row, column]}.\nRemove the row or fill in the value."
            )


def order_digest(*parts: Any) -> str:
    """`Metric.order`: a digest of the arrays, or plain values, that fix which item stands where.

    >>> order_digest(np.arange(3)) == order_digest(np.arange(3)[::-1])
    False
    """
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(ascii(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return digest.hexdigest()[:16]
