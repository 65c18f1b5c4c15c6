"""The test of a radius: can each pivot have a center of its own nearby, as part of a fair set?"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from seatrial.data.fair_centers.quotas import Quotas, type_counts
from seatrial.data.fair_centers.scans import Rows


@dataclass(frozen=True, slots=True)
class Matching:
    types: Rows
    """The type given to each pivot."""
    low: Rows
    """With `high`, limits for each type. Any k suppliers within them meet the quotas."""
    high: Rows


def match(reach: NDArray[np.bool_], quotas: Quotas, earlier: Matching | None = None) -> Matching | None:
    """Give each pivot a type that it can `reach` (pivots, types). `None` proves that no fair set does."""
    if len(reach) > quotas.k or not reach.any(axis=1).all():
        return None
    if not quotas.overlap:
        return _flow(reach, quotas.low, quotas.high, quotas.k)
    # The counts that served another radius often serve this one, and a flow is far cheaper than the search.
    if earlier and (found := _flow(reach, earlier.low, earlier.high, quotas.k)):
        return found
    if (counts := type_counts(quotas, reach)) is None:
        return None
    found = _flow(reach, counts, counts, quotas.k)
    assert found, "whole counts that admit a fractional matching admit a whole one"
    return found


def _flow(reach: NDArray[np.bool_], low: Rows, high: Rows, k: int) -> Matching | None:
    """Places beyond a type's lower bound come from one pool, so that pivots leave the places that others need."""
    pivots, types = np.arange(len(reach)), len(reach) + np.arange(len(low))
    source, pool, sink = types[-1] + 1 + np.arange(3)
    pivot, kind = np.nonzero(reach)
    edges: list[tuple[ArrayLike, ArrayLike, ArrayLike]] = [
        (source, pivots, 1),
        (pivot, types[kind], 1),
        (types, sink, low),
        (types, pool, high - low),
        ([pool], sink, k - low.sum()),
    ]
    tails, heads, capacities = np.hstack([np.broadcast_arrays(*edge) for edge in edges]).astype(np.int32)
    answer = maximum_flow(csr_array((capacities, (tails, heads)), shape=(sink + 1, sink + 1)), source, sink)
    if answer.flow_value < len(reach):
        return None
    return Matching(answer.flow[: len(reach), len(reach) : source].toarray().argmax(axis=1), low, high)
