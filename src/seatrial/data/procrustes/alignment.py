"""From two clouds to the matching, the map and the verdict on both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seatrial.core.arguments import argument
from seatrial.core.arrays import FloatArray, as_matrix
from seatrial.core.errors import InputError, warn
from seatrial.core.parallel import blas_threads, worker_count
from seatrial.core.points import Gaps, PointPer, by_rows
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.data.procrustes.axes import Frame
from seatrial.data.procrustes.clouds import (
    FEWEST_UNEQUAL_DIMENSIONS,
    Cloud,
    checked_cloud,
    checked_pairs,
    may_be_two_encoders,
)
from seatrial.data.procrustes.confirmation import confirmed_pairs
from seatrial.data.procrustes.judging import is_clear, outlier_cutoff
from seatrial.data.procrustes.matching import best_matching
from seatrial.data.procrustes.neighbours import Neighbours
from seatrial.data.procrustes.search import Search
from seatrial.data.procrustes.transform import ANY_SCALE, Floats, Rows, Transform, fit_pairs, moved, squared_norms
from seatrial.data.procrustes.trust import Doubt, contradicted_pairs, find_doubt
from seatrial.engines.neighbours import Kernel, choose_backend

_THREADED_DIMENSIONS = 128


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Alignment(Reportable):
    """How the rows of x lie among those of y. Each array has one entry for each row of x."""

    matching: Rows
    """The partner's row in y. If x has more rows than y, those left over have -1."""
    transform: Transform
    """The map from x to y. Call it on new points."""
    rms_residual: float
    """The root mean squared distance of all pairs, outliers too, in the units of y."""
    clear_share: float
    """The share of pairs whose squared distance is under half the runner-up's."""
    contrast: float
    """How far a typical row's nearest leads its runner-up, as a multiple of chance. Trust needs 1.4 or more."""
    doubt: Doubt | None
    """Why the matching is not to be trusted, if it is not. `cautions` says it in full."""
    distances: Floats
    """From the mapped row to its partner; NaN without one."""
    runner_up: Floats
    """To the next best partner; NaN without a partner, or where it was so obvious that no other was looked for."""
    outliers: NDArray[np.bool_]
    """The rows whose partner is too far away, or in wide clouds not confirmed. The map is fitted without them."""
    cautions: list[str]
    """The warnings that `align` gave."""
    clouds: tuple[FloatArray, FloatArray]
    """x and y, for the report's pictures."""
    given: frozenset[str]
    """Which of `reflection`, `scale` and `pairs` differ from their defaults, so that the remedy skips them."""
    _open_axes: Floats
    """(d, k): the directions in y that the pairs leave empty, in units of the farthest that a partner may lie."""
    _centre: Floats

    @property
    def trusted(self) -> bool:
        """Whether there is no `doubt`."""
        return self.doubt is None

    def determines(self, points: ArrayLike) -> NDArray[np.bool_]:
        """Which of these `points` (n, d) lie in the dimensions that the pairs fill. Others map arbitrarily."""
        return squared_norms((self.transform(points) - self._centre) @ self._open_axes) <= 1

    def require_determined(self, points: ArrayLike) -> None:
        """Raise an `InputError` if any of these `points` would have an arbitrary image."""
        if len(beyond := np.flatnonzero(~self.determines(points))):
            raise InputError(
                f"points, row {beyond[0]}: {count(len(beyond), 'point')} in all lie outside the dimensions that the "
                "clouds fill, where any map fits as well as another.\n"
                "Match clouds that fill those dimensions too, or leave these points out."
            )

    def report(self, *, names: tuple[str, str] = ("x", "y"), gaps: Sequence[Gaps] = ()) -> Result:
        """The residual, the verdict on the matching, the pairs, and the clouds before and after.

        Args:
            names: What to call the two clouds.
            gaps: The rows that a reader left out of each cloud, so that rows keep their numbers in the file.
        """
        from seatrial.data.procrustes.report import report

        return report(self, names, gaps or (Gaps(), Gaps()))


def align(
    x: ArrayLike,
    y: ArrayLike,
    *,
    reflection: bool = True,
    scale: bool = False,
    pairs: ArrayLike | None = None,
    point_per: PointPer | None = None,
    device: Any = None,
    kernel: Kernel | None = None,
    seed: int = 0,
    jobs: int | None = None,
) -> Alignment:
    """Match the rows of one cloud to those of another, which may be rotated, shifted, shuffled and noisy.

    Seeks the least sum of |s x_i Q + t - y_m(i)|^2 over orthogonal Q, shifts t and one-to-one matchings m of the
    smaller cloud into the larger. A result not to be trusted comes with a `SeatrialWarning`.

    Args:
        x: The cloud to move, (n, d).
        y: The cloud to move it onto, (m, d). Embeddings may have another width, (m, e): Q is then (d, e), with
            orthonormal rows or columns.
        reflection: Allow a map that mirrors. Otherwise det Q = 1.
        scale: Also fit the factor s. Otherwise it is 1.
        pairs: (k, 2) rows of x and y that are known to be partners, to start from.
        point_per: "row", or "column" for clouds saved as d x N. Without it, clouds that short and wide are refused.
        device: Where to search for neighbours, such as "cuda" (default: where the tensors are). The fits and the
            assignment use a copy on the CPU.
        kernel: "torch", or "triton" on CUDA. By default a CPU runs compiled code, and other devices torch.
        seed: Decides which rows are sampled.
        jobs: How many threads to use (default: all cores). The result does not depend on it.

    >>> x = np.random.default_rng(0).normal(size=(6, 2))
    >>> fit = align(x, x[::-1] @ [[0, 1], [-1, 0]] + 5)
    >>> fit.matching.tolist(), fit.trusted, fit.transform([1, 0]).round(9).tolist()
    ([5, 4, 3, 2, 1, 0], True, [5.0, 6.0])
    """
    backend = choose_backend(device, kernel, x, y)
    x, y = by_rows({"x": as_matrix(x, "x"), "y": as_matrix(y, "y")}, point_per)
    x, y = checked_cloud(x, "x"), checked_cloud(y, "y")
    _require_widths(x.shape[1], y.shape[1], reflection)
    dimensions = min(x.shape[1], y.shape[1])
    known = None if pairs is None else checked_pairs(pairs, len(x), len(y), "pairs")
    swapped, workers = len(x) > len(y), worker_count(jobs)
    with blas_threads(1 if dimensions <= _THREADED_DIMENSIONS else jobs and workers):
        ours, theirs = Cloud.of(x), Cloud.of(y)
        if not scale:
            ours = replace(ours, radius=theirs.radius)
        small, large = (theirs, ours) if swapped else (ours, theirs)
        # With fewer rows than dimensions, each cloud fits in a smaller space, and a mirror there is a turn here.
        width = min(len(large.points), dimensions)
        search = Search(
            small.within(width),
            Neighbours(large.within(width), workers, backend),
            known[:, ::-1] if swapped and known is not None else known,
            reflection=reflection or width < dimensions,
            scaled=scale,
            seed=seed,
        )
        best, tied = best_matching(search)
        confirmed = confirmed_pairs(search, best)
        doubt = find_doubt(search, best, tied, confirmed, seed)
        if confirmed is not None and confirmed.mean() > 0.5:
            best = replace(best, kept=confirmed)
        filled, contradicted = len(search.directions.order), contradicted_pairs(search, best.start)
        # Most encoders leave a few dimensions empty, which is no cause for a caution.
        is_full = filled > 0.95 * dimensions and confirmed is not None
        del search
        rows, partners = (best.partners, np.arange(len(y))) if swapped else (np.arange(len(x)), best.partners)
        transform, distances = _final_fit(ours, theirs, rows, partners, best.kept, reflection, scale)
        runner_up = np.sqrt(best.runner_up) * theirs.radius / (best.scale if swapped else 1)
        if x.shape[1] != y.shape[1]:  # The search saw only the leading axes of the wider cloud.
            ours_next, theirs_next = (best.runners_up, partners) if swapped else (rows, best.runners_up)
            misses = (transform(x[ours_next]) - y[theirs_next]) / theirs.radius
            runner_up = np.where(best.runners_up < 0, np.nan, np.sqrt(squared_norms(misses)) * theirs.radius)
        open_axes = np.empty((y.shape[1], 0))
        if dimensions - filled > (not reflection):
            images = (transform(x[rows[best.kept]]) - theirs.centre) / theirs.radius
            reach = theirs.radius * np.sqrt(outlier_cutoff((distances / theirs.radius) ** 2))
            open_axes = Frame.of(images).axes[:, filled:] / reach

    cautions = []
    if far := int((~best.kept).sum()):
        fault = "lie too far apart to be the same point" if confirmed is None else "may be different items"
        cautions.append(f"In {far:,} of {count(len(rows), 'pair')} the rows {fault}.")
    if known is not None and contradicted:
        cautions.append(
            f"The map agrees with most known pairs, but contradicts {contradicted:,} of the {len(known):,}."
        )
    if open_axes.size and not is_full:
        cautions.append(f"The points fill {filled:,} of {dimensions:,} dimensions. In the rest, the map is arbitrary.")
    for caution in (cautions := [f"Do not trust this matching: {doubt[1]}"] if doubt else cautions):
        warn(caution)
    changed = {"reflection": not reflection, "scale": scale, "pairs": known is not None}

    def by_row(values: np.ndarray, missing: float) -> np.ndarray:
        spread = np.full(len(x), missing, values.dtype)
        spread[rows] = values
        return spread

    return Alignment(
        matching=by_row(partners, -1),
        transform=transform,
        rms_residual=float(np.sqrt(np.mean((distances / theirs.radius) ** 2)) * theirs.radius),
        clear_share=float((is_clear(best.squared, best.runner_up) | np.isnan(best.runner_up)).mean()),
        contrast=best.start.contrast,
        doubt=doubt[0] if doubt else None,
        distances=by_row(distances, np.nan),
        runner_up=by_row(runner_up, np.nan),
        outliers=by_row(~best.kept, False),
        cautions=cautions,
        clouds=(x.copy(), y.copy()),
        given=frozenset(filter(changed.get, changed)),
        _open_axes=open_axes,
        _centre=theirs.centre,
    )


def _require_widths(ours: int, theirs: int, reflection: bool) -> None:
    if ours == theirs:
        return
    found = f"x has {count(ours, 'dimension')}, and y has {theirs:,}."
    if not may_be_two_encoders(ours, theirs):
        raise InputError(
            f"{found}\nGive both the same. Only embeddings may differ: from {FEWEST_UNEQUAL_DIMENSIONS} dimensions, "
            "and by more than 2."
        )
    if not reflection:
        raise InputError(
            f"{found}\nIn the wider space, a mirror image is just a turn. Leave out {argument('reflection', False)}."
        )


def _final_fit(
    ours: Cloud, theirs: Cloud, rows: Rows, partners: Rows, kept: NDArray[np.bool_], reflection: bool, scale: bool
) -> tuple[Transform, Floats]:
    """The map from x to y in the user's own units and direction, and the distance of each pair under it."""
    x, y = ours.normalised(rows), theirs.normalised(partners)
    used = slice(None) if kept.all() else kept
    fit = fit_pairs(x[used], y[used], reflection=reflection, scale=ANY_SCALE if scale else 1.0)
    factor = fit.scale * theirs.radius / ours.radius
    shift = theirs.centre + theirs.radius * fit.shift - factor * ours.centre @ fit.rotation
    return Transform(fit.rotation, shift, factor), theirs.radius * np.sqrt(squared_norms(moved(x, fit) - y))
