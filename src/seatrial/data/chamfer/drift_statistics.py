"""What the drift test measures on the pooled rows, for many splits of them into a batch and a reference at once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seatrial.core.estimate import Estimate
from seatrial.core.intervals import Z_95, share_interval
from seatrial.core.points import Rows
from seatrial.core.progress import track
from seatrial.data.chamfer.drift_columns import Singles

Floats = NDArray[np.float64]
_NEIGHBOURS, _CLOSE = 16, 8
_BLOCK_ROWS, _BLOCK_CELLS, _CACHED_CELLS = 256, 4_000_000, 100_000
# Powers of a quantile: 12 leaves weight on about the farthest tenth of the rows.
_FAR_POWER, _CLUSTER_POWER = 12, 8


@dataclass(frozen=True, slots=True)
class Geometry:
    """From one pass over all pairs of rows."""

    neighbours: Rows
    """(rows, k): each row's nearest others, nearest first."""
    squared: Singles
    """Their squared distances."""
    discrepancies: Floats
    """For each split, the sum over pairs of the kernel times both rows' contrasts."""
    kernel_sums: Floats
    """(rows, 2): each row's kernel summed over the other rows of the true batch, and over those of the reference."""
    to_reference: Floats
    """Each row's distance to the nearest other row of the true reference."""

    @classmethod
    def of(cls, points: Singles, contrasts: Singles, in_batch: NDArray[np.bool_]) -> "Geometry":
        rows, lengths = len(points), np.einsum("ij,ij->i", points, points)
        k, step = min(_NEIGHBOURS, rows - 1), max(1, min(_BLOCK_ROWS, _BLOCK_CELLS // rows))
        bandwidth = 2 * float(lengths.mean()) or 1.0  # The mean squared distance between two rows.
        sides = np.column_stack([in_batch, ~in_batch]).astype(np.float64)
        found = cls(
            np.empty((rows, k), np.intp),
            np.empty((rows, k), np.float32),
            np.zeros(contrasts.shape[1]),
            np.empty((rows, 2)),
            np.empty(rows),
        )
        for start in track(range(0, rows, step), "Comparing rows"):
            block = slice(start, start + step)
            squared = (-2 * points[block]) @ points.T
            squared += lengths
            squared += lengths[block, None]
            np.maximum(squared, 0, out=squared)
            np.fill_diagonal(squared[:, start:], np.inf)
            nearest = squared.argpartition(k - 1, axis=1)[:, :k]
            nearest = np.take_along_axis(nearest, np.take_along_axis(squared, nearest, 1).argsort(axis=1), 1)
            found.neighbours[block], found.squared[block] = nearest, np.take_along_axis(squared, nearest, 1)
            found.to_reference[block] = np.sqrt(squared[:, ~in_batch].min(axis=1))
            squared *= -1 / bandwidth
            kernel = np.exp(squared, out=squared)
            found.kernel_sums[block] = kernel @ sides
            # The kernel is symmetric, so pairs with later rows count twice, and those with earlier ones not at all.
            kernel[:, start + step :] *= 2
            products = kernel[:, start:] @ contrasts[start:]
            found.discrepancies[:] += np.einsum("ij,ij->j", contrasts[block], products, dtype=np.float64)
        return found

    def local_statistics(self, splits: NDArray[np.bool_]) -> Floats:
        """(3, splits): far rows, clusters of far rows, and crowding. Each row of `splits` marks a batch."""
        rows, k = self.neighbours.shape
        size = int(splits[0].sum())
        share, close = size / rows, min(_CLOSE, k)
        # Where a row's nearest reference row is likely to stand among its neighbours.
        usual = np.sort(self.squared[:, min(round(1 / (1 - share)), k) - 1])
        quantiles = np.searchsorted(usual, self.squared).astype(np.float32) / rows
        far, novel = quantiles**_FAR_POWER, quantiles**_CLUSTER_POWER
        # The likelihood ratio of a neighbourhood with so many batch rows, if half its reference rows were replaced.
        crowded = ((1 + share) / share) ** np.arange(close + 1.0)
        statistics = np.empty((3, len(splits)))
        step = max(1, _CACHED_CELLS // (size * k))
        for start in range(0, len(splits), step):
            block = splits[start : start + step]
            places = np.flatnonzero(block).reshape(len(block), size)
            members = places % rows
            around = self.neighbours.take(members, axis=0)
            around += (places - members)[..., None]
            is_batch = block.take(around)
            is_batch[..., -1] = False  # With no reference row among the neighbours, the last stands in.
            nearest = is_batch.argmin(axis=2)
            novelty = np.zeros(block.size, np.float32)
            novelty[places] = novel[members, nearest]
            statistics[:, start : start + step] = (
                far[members, nearest].sum(axis=1),
                np.einsum("ij,ijk->i", novelty[places], novelty.take(around[..., :close])),
                crowded[np.einsum("ijk->ij", is_batch[..., :close].view(np.uint8))].sum(axis=1),
            )
        return statistics

    def effect_size(self, in_batch: NDArray[np.bool_]) -> Estimate:
        """The distance between the two samples' kernel means, over the reference's root mean distance from its own."""
        n, m = int(in_batch.sum()), int((~in_batch).sum())
        ours, theirs = self.kernel_sums[in_batch] / [n - 1, m], self.kernel_sums[~in_batch] / [n, m - 1]
        ours_witness, theirs_witness = ours[:, 0] - ours[:, 1], theirs[:, 0] - theirs[:, 1]
        unbiased, variance = ours_witness.mean() - theirs_witness.mean(), 1 - theirs[:, 1].mean()
        if variance < 1e-5:
            return Estimate(np.nan, np.nan, np.nan)
        # An estimate of the squared distance t has the variance 4 t `along` + `floor`. The interval holds each t that
        # lies within reach of the estimate by its own variance, since the variance at the estimate is too small near 0.
        biased = max(unbiased + (1 - ours[:, 0].mean()) / n + variance / m, 1e-12)
        along = (ours_witness.var(ddof=1) / n + theirs_witness.var(ddof=1) / m) / biased
        floor = self.discrepancies.var() * (1 / n + 1 / m) ** 4 * (1 + 1 / min(n, m))
        estimate = max(float(unbiased), 0.0)
        centre = estimate + 2 * Z_95**2 * along
        reach = np.sqrt(centre**2 - estimate**2 + Z_95**2 * floor)
        value, low, high = np.sqrt(np.maximum([estimate, centre - reach, centre + reach], 0) / variance)
        # The unit is an estimate too.
        unit_error = Z_95 * theirs[:, 1].std(ddof=1) / np.sqrt(m) / variance
        low, high = (
            value - np.hypot(value - low, value * unit_error),
            value + np.hypot(high - value, value * unit_error),
        )
        # A rare kind of row, as far away as the kernel allows, may be in neither sample.
        unseen = share_interval(0, min(n, m)).high * np.sqrt(2 / variance)
        return Estimate(float(value), float(max(low, 0)), float(max(high, value + unseen)), n=n, range=(0, np.inf))


def ranked(statistics: Floats) -> tuple[Floats, Floats]:
    """From (statistics, splits): each value's permutation p-value, and each split's sum of their reciprocals."""
    ordered = np.sort(statistics, axis=1)
    alone = np.array([1 - np.searchsorted(*rows) / ordered.shape[1] for rows in zip(ordered, statistics, strict=True)])
    # A rank cannot say by how far the largest value leads, so an exponential tail is fitted to those below it.
    tail = np.maximum(ordered[:, -20:-1].mean(axis=1) - ordered[:, -21], 1e-9)
    lead = np.clip((statistics - ordered[:, -2:-1]) / tail[:, None] - 1, 0, 20)
    return alone, (np.exp(lead) / alone).sum(axis=0)
