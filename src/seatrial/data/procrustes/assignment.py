"""A least-cost one-to-one matching of n rows into m >= n, with no n-by-m matrix unless it is small."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from seatrial.data.procrustes.neighbours import Neighbours, obvious_partners
from seatrial.data.procrustes.transform import Floats, Rows, squared_norms

DENSE_PAIRS = 4_000_000
_SHORTCUT_PAIRS = 100_000_000
_DEVICE_LEAD = 1000
"""About how many times as many pairs a GPU scores in the same time. The shortcut runs on the host."""
_MOST_CANDIDATES = 128
_EDGES_PER_ROW, _SPARE_EDGES = 32, 2_000_000
_BLOCK_PAIRS = 250_000


def assign(
    x: Floats, targets: Neighbours, *, cutoff: float = np.inf, obvious: float = 0.0, thorough: bool = True
) -> tuple[Rows, Rows]:
    """Match every row of `x`, for the least sum of min(squared distance, `cutoff`).

    The cutoff keeps a row without a true partner from pushing a chain of others off theirs; such rows then share out
    the free columns. A column at a squared distance under `obvious` is taken to be the nearest. Without `thorough`,
    a large problem is given up on sooner, for a somewhat higher cost.

    Returns the partners (n,), and each row's two nearest columns (n, 2), which are -1 where it needed no search.
    """
    y = targets.points
    if len(x) * len(y) <= DENSE_PAIRS:
        costs = _cost_matrix(x, y)
        partners = _solved(np.minimum(costs, cutoff))
        everyone, first = np.arange(len(x)), costs.argmin(axis=1)
        partners[costs[everyone, partners] >= cutoff] = -1
        costs[everyone, first] = np.inf
        nearest = np.column_stack([first, costs.argmin(axis=1)])
    else:
        partners, nearest = _sparse(x, targets, cutoff, obvious, thorough)
    return _completed(x, targets, partners), nearest


def dense_partners(x: Floats, y: Floats) -> Rows:
    return _solved(_cost_matrix(x, y))


def _cost_matrix(x: Floats, y: Floats) -> Floats:
    costs = x @ (-2 * y.T)
    costs += squared_norms(y)
    costs += squared_norms(x)[:, None]
    return costs


def _solved(costs: Floats) -> Rows:
    nearest = costs.argmin(axis=1)
    if np.bincount(nearest).max() == 1:
        return nearest
    if len(costs) == costs.shape[1]:
        # Prices that every column starts from. They change no optimum, and spare SciPy most of its search.
        costs = costs - costs.min(axis=0)
    return linear_sum_assignment(costs)[1]


class _Graph:
    """Each row's candidate columns, which grow on demand, and the optimal matching among them."""

    def __init__(self, n: int, m: int):
        self.spans, self.skip_costs = np.zeros((n, 2), np.intp), np.zeros(n)
        self.columns, self.costs, self.size = np.empty(0, np.int32), np.empty(0), 0
        self.held, self.owners, self.prices = np.full(n, -1), np.full(m, -1), np.zeros(m)

    def offer(self, rows: Rows, costs: Floats, columns: Rows, skip_costs: Floats | float) -> None:
        """Replace these rows' candidates with more. A row keeps the column that it holds."""
        end = self.size + costs.size
        if end > len(self.costs):
            room = end + end // 2 - len(self.costs)
            self.columns, self.costs = np.pad(self.columns, (0, room)), np.pad(self.costs, (0, room))
        self.columns[self.size : end], self.costs[self.size : end] = columns.ravel(), costs.ravel()
        # A held edge stays where it is in the arrays, outside the row's new span.
        self.spans[rows] = self.size + costs.shape[1] * (np.arange(len(rows))[:, None] + [0, 1])
        self.skip_costs[rows], self.size = skip_costs, end

    def strained(self) -> NDArray[np.bool_]:
        """The rows that are close to taking their way out."""
        paid = self.costs[self.held] + self.prices[self.columns[self.held]]
        return (self.held >= 0) & (paid > 0.7 * self.skip_costs)

    def add(self, rows: Rows) -> None:
        from seatrial.data.procrustes.kernels import augment  # Late: small clouds never wait for numba.

        augment(rows, self.spans, self.columns, self.costs, self.skip_costs, self.held, self.owners, self.prices)


def _sparse(x: Floats, targets: Neighbours, cutoff: float, obvious: float, thorough: bool) -> tuple[Rows, Rows]:
    """Offer each row a few nearest columns, and a way out that costs as much as the farthest of them.

    No column that a row has not seen is cheaper than its way out. So a matching in which no row takes it is optimal
    among all, and only the rows that do take it need more candidates.
    """
    n, y = len(x), targets.points
    graph, nearest = _Graph(n, len(y)), np.full((n, 2), -1)
    offered, final = np.zeros(n, np.intp), np.zeros(n, bool)
    waiting = np.arange(n)
    if obvious and not targets.is_narrow and n * len(y) > _SHORTCUT_PAIRS * (_DEVICE_LEAD if targets.backend else 1):
        partner = obvious_partners(x, y, obvious, targets.jobs)
        if len(rows := np.flatnonzero(partner >= 0)):
            graph.offer(rows, squared_norms(x[rows] - y[partner[rows]])[:, None], partner[rows], obvious)
            graph.add(rows)
        waiting = np.flatnonzero(graph.held < 0)
    fewest, widening, phase = 2 if targets.is_narrow and thorough else 16, waiting, 0
    while len(waiting):
        wanted = np.maximum(4 * offered[widening], fewest).clip(max=_MOST_CANDIDATES)
        spent = graph.size + wanted.sum() > _EDGES_PER_ROW * n + _SPARE_EDGES
        for k in np.unique(wanted):
            rows = widening[wanted == k]
            costs, columns = targets.nearest(x[rows], max(fewest, k // 4) if spent else k)
            last = spent or k == _MOST_CANDIDATES
            graph.offer(rows, costs, columns, np.minimum(costs[:, -1] * (4 if last else 1), cutoff))
            offered[rows], nearest[rows] = k, columns[:, :2]
            final[rows] = last or not thorough or costs[:, -1] >= cutoff
        graph.add(waiting)
        widening = waiting = np.flatnonzero((graph.held < 0) & ~final)
        if (phase := phase + 1) > 2:  # Else each row let in pushes the next one out, a phase at a time.
            widening = np.union1d(waiting, np.flatnonzero(graph.strained() & (offered > 0) & ~final))
    return np.where(graph.held < 0, -1, graph.columns[graph.held]).astype(np.intp), nearest


def _completed(x: Floats, targets: Neighbours, partners: Rows) -> Rows:
    """Match the rows that have no column to the columns that have no row."""
    y, stalled = targets.points, False
    while len(rows := np.flatnonzero(partners < 0)):
        free = np.flatnonzero(np.bincount(partners[partners >= 0], minlength=len(y)) == 0)
        if stalled or len(rows) * len(free) <= _BLOCK_PAIRS:
            partner = _in_blocks(x[rows], y[free])
        else:
            partner, _ = _sparse(x[rows], targets.among(y[free]), np.inf, 0.0, thorough=False)
            stalled = bool((partner >= 0).mean() < 0.2)  # Copies of one point all ask for the same few columns.
        partners[rows[partner >= 0]] = free[partner[partner >= 0]]
    return partners


def _in_blocks(x: Floats, y: Floats) -> Rows:
    """Halve both clouds across their widest direction until the parts are small enough to solve."""
    if len(x) == 1 or len(x) * len(y) <= _BLOCK_PAIRS:
        return dense_partners(x, y)
    # Not a coordinate axis, along which different points often tie.
    direction = x.std(axis=0) ** 2 * np.random.default_rng(len(x)).uniform(0.5, 1, x.shape[1])
    rows, columns, half = np.argsort(x @ direction), np.argsort(y @ direction), len(x) // 2
    cut = np.clip((y @ direction < x[rows[half]] @ direction).sum(), half, len(y) - (len(x) - half))
    partners = np.empty(len(x), np.intp)
    for ours, theirs in ((rows[:half], columns[:cut]), (rows[half:], columns[cut:])):
        partners[ours] = theirs[_in_blocks(x[ours], y[theirs])]
    return partners
