"""`Metric.order` for items that are named by their position."""

import hashlib
from typing import Any

import numpy as np


def order_digest(*parts: Any) -> str:
    """A digest of the arrays, or of the plain values, that fix which item stands where.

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
