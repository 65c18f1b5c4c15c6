"""Whether a batch of rows could come from the source of a reference set: an exact permutation test."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist, squareform

from seatrial.core.checks import require_choice, require_positive, require_whole
from seatrial.core.estimate import Estimate
from seatrial.core.result import Reportable, Result
from seatrial.data.chamfer.drift_columns import ColumnDrift, Columns, Singles
from seatrial.data.chamfer.drift_inputs import pooled
from seatrial.data.chamfer.drift_statistics import Geometry, ranked
from seatrial.data.chamfer.meanings import SIGNS

_SPLITS = 1000
_MOST_ROWS = 50_000
_SPACED_ROWS = 200
# The normal quantiles for a two-sided level of 0.05 / 5 and for a power of 0.8, added and rounded up.
_DETECTED_ERRORS = 3.5


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Drift(Reportable):
    """What `drift_test` found."""

    p_value: float
    """If all rows are drawn independently from one source, it is at most a with probability at most a. From 0.001."""
    effect_size: Estimate
    """The distance between the two distributions, in units of the reference's spread. NaN if it has no spread."""
    detectable: float
    """The effect size that samples this large reveal about 4 times in 5, even in one column."""
    tolerance: float
    """The effect size that was not to be missed."""
    spacing: float
    """How far batch rows lie from their nearest, over the same in as many reference rows. A collapse gives 0."""
    sizes: tuple[int, int]
    """How many rows of the batch, and of the reference, were tested."""
    signs: dict[str, float]
    """The p-value of each statistic that the test combines, taken alone."""
    columns: list[ColumnDrift]
    """Every column, the one that moved most clearly first."""
    rows: NDArray[np.intp] = field(repr=False)
    """The batch's rows that were tested, the farthest from the reference first."""
    distances: NDArray[np.float64] = field(repr=False)
    """For each of `rows`, the distance to the nearest reference row, with the columns on one scale."""
    reference_distances: NDArray[np.float64] = field(repr=False)
    """The same for each reference row, among the others."""

    @property
    def large_enough(self) -> bool:
        """Whether a high `p_value` means anything: the samples could have shown an effect of `tolerance`."""
        return self.detectable <= self.tolerance

    @property
    def rows_needed(self) -> int:
        """How many rows each of two equal samples needs to be `large_enough`."""
        return math.ceil(2 * (_DETECTED_ERRORS / self.tolerance) ** 2)

    def report(self, *, top: int = 10, names: tuple[str, str] = ("the batch", "the reference")) -> Result:
        """The p-value, the effect size, the columns that moved and the farthest rows.

        Args:
            top: How many of the farthest rows to list.
            names: What to call the two samples.
        """
        from seatrial.data.chamfer.drift_report import report

        return report(self, top, names)


def drift_test(
    batch: Any,
    reference: Any,
    *,
    metric: Literal["l2", "angular"] = "l2",
    tolerance: float = 0.4,
    max_rows: int = 10_000,
    seed: int = 0,
) -> Drift:
    """Test whether the rows of `batch` (n, d) and of `reference` (m, d) come from one distribution.

    It looks for rows far from the reference, for new clusters, for a batch that crowds onto a few points, and for a
    move of the whole set or of one column. Columns are put on one scale, so their units do not matter.

    Args:
        batch: The new rows: an array, a tensor, or a data frame, which may have text columns. NaN is a gap.
        reference: The rows that it should resemble. Data frames are paired by their columns' names.
        metric: "l2", or "angular" to ignore the lengths of the rows.
        tolerance: The effect size that must not be missed. With too few rows for that, the report has no `p_value`.
        max_rows: A larger sample is cut to this many rows, drawn at random. Time grows with its square.
        seed: Decides the permutations, and the rows that are drawn.

    >>> batch, reference = np.random.default_rng(0).normal(size=(2, 200, 3))
    >>> drift_test(batch, reference).p_value > 0.05
    True
    >>> moved = drift_test(batch + [0, 1, 0], reference)
    >>> moved.p_value < 0.01, moved.columns[0].name
    (True, '1')
    """
    require_choice(("l2", "angular"), metric=metric)
    require_positive(1, tolerance=tolerance)
    require_whole(100, _MOST_ROWS, max_rows=max_rows)
    rng = np.random.default_rng(seed)
    pool = pooled(batch, reference, angular=metric == "angular", max_rows=max_rows, rng=rng)
    in_batch, columns = pool.in_batch, Columns(pool)
    n, m, points = int(in_batch.sum()), int((~in_batch).sum()), columns.points()

    # The true split hides among the random ones, so that not even rounding can treat it differently.
    splits, true = np.zeros((_SPLITS, n + m), bool), int(rng.integers(_SPLITS))
    for index, split in enumerate(splits):
        split[in_batch if index == true else rng.choice(n + m, n, replace=False, shuffle=False)] = True
    contrasts = np.subtract(splits.T, np.float32(n / (n + m)), order="C")
    geometry, evidence = Geometry.of(points, contrasts, in_batch), columns.evidence(contrasts)
    strongest = evidence.max(axis=0)
    alone, combined = ranked(np.vstack([geometry.local_statistics(splits), geometry.discrepancies, strongest]))

    farthest = np.flatnonzero(in_batch)[np.argsort(-geometry.to_reference[in_batch], kind="stable")]
    return Drift(
        p_value=float((combined >= combined[true]).mean()),
        effect_size=geometry.effect_size(in_batch),
        detectable=_DETECTED_ERRORS * math.sqrt(1 / n + 1 / m),
        tolerance=tolerance,
        spacing=_spacing(points[in_batch], points[~in_batch]),
        sizes=(n, m),
        signs=dict(zip(SIGNS, alone[:, true].round(9).tolist(), strict=True)),
        # Westfall and Young's adjustment: each column is compared with the strongest of every split.
        columns=columns.drifts((strongest >= evidence[:, true, None]).mean(axis=1)),
        rows=pool.source_rows[farthest],
        distances=geometry.to_reference[farthest],
        reference_distances=geometry.to_reference[~in_batch],
    )


def _spacing(batch: Singles, reference: Singles) -> float:
    rows = min(len(batch), len(reference), _SPACED_ROWS)
    ours, theirs = (np.partition(squareform(pdist(each[:rows])), 1)[:, 1].mean() for each in (batch, reference))
    return float(ours / theirs) if theirs else math.nan
