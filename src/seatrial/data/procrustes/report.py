"""An alignment as a result: how far the matching can be believed, the pairs, and the clouds before and after."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import norm  # Unlike NumPy's, it does not overflow.

from seatrial.core.arguments import as_code
from seatrial.core.arrays import FloatArray
from seatrial.core.estimate import SHARE
from seatrial.core.figures import Figure, Series, thinned
from seatrial.core.points import Gaps, plane_of
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.data.procrustes.alignment import Alignment
from seatrial.data.procrustes.meanings import METRICS, TABLES

_DRAWN, _FAR = 1000, 3.5
_DOUBTS = {
    "unclear": "No trustworthy match was found",
    "symmetric": "The shape is symmetric, so several matchings fit equally well",
    "few_rows": "There are too few rows to tell a match from chance",
    "misfit": "The clouds repeat themselves, and may be laid on each other wrongly",
    "contradicted": "The clouds and the known pairs disagree",
}


def report(fit: Alignment, names: tuple[str, str], gaps: Sequence[Gaps]) -> Result:
    rows, inliers = np.flatnonzero(fit.matching >= 0), (fit.matching >= 0) & ~fit.outliers
    partners = fit.clouds[1][fit.matching[inliers]].astype(np.float64, copy=False)
    spread = norm((partners - partners.mean(axis=0)).ravel())
    relative = Metric.of(norm(fit.distances[inliers]) / spread if spread else np.nan, better="lower")
    matching = Table.of(
        x_row=gaps[0].file_rows(rows),
        y_row=gaps[1].file_rows(fit.matching[rows]),
        distance=fit.distances[rows],
        runner_up=fit.runner_up[rows],
        outlier=fit.outliers[rows],
    )
    return Result(
        headline=_headline(fit, *names, int(inliers.sum()), relative.value),
        metrics={
            "rms_residual": Metric.of(fit.rms_residual, better="lower"),
            "relative_residual": relative,
            "trusted": Metric.of(float(fit.trusted), better="higher", range=SHARE),
            "clear_share": Metric.of(fit.clear_share, better="higher", range=SHARE),
            "contrast": Metric.of(fit.contrast, better="higher"),
            "outlier_share": Metric.of(fit.outliers[rows].mean(), better="lower", range=SHARE),
            "scale": Metric.of(fit.transform.scale),
        },
        tables={"matching": matching.shared()},
        figures=[*_before_and_after(fit, *names, inliers), *_margins(fit, inliers)],
        warnings=fit.cautions,
        remedy=_remedy(fit) if fit.doubt else None,
    ).described(METRICS, TABLES)


def _headline(fit: Alignment, x_name: str, y_name: str, inliers: int, relative: float | None) -> str:
    if fit.doubt:
        return f"{_DOUBTS[fit.doubt]}: the best map found leaves a residual of {number(fit.rms_residual, 3)}."
    ours, theirs = fit.transform.rotation.shape
    if ours == theirs:
        moves = "mirrored" if np.linalg.det(fit.transform.rotation) < 0 else "turned"
    else:
        moves = f"carried from {ours:,} to {theirs:,} dimensions"
    moves += f" and scaled by {number(fit.transform.scale, 3)}" if "scale" in fit.given else ""
    residual = "" if relative is None else f" with a residual of {number(round(100 * relative, 4), 3)}% of its radius"
    return f"{count(inliers, 'row')} of {x_name}, {moves}, match {y_name}{residual}."


def _remedy(fit: Alignment) -> str:
    """Only what the user has not tried yet."""
    pairs, no_mirror = as_code("pairs"), as_code("reflection", False)
    if fit.doubt == "few_rows":
        return "Match more rows, or keep only the leading dimensions of each cloud. Both must hold the same items."
    if fit.doubt == "contradicted":
        return f"Check that the rows in {pairs} count from 0, with the row of X first. If they do, give more of them."
    by_pairs = f"give {'more ' * ('pairs' in fit.given)}rows that you know to be partners with {pairs}."
    if fit.doubt == "symmetric":
        mirrors = f"rule out mirror images with {no_mirror}, or " * ("reflection" not in fit.given)
        return f"To choose among the answers, {mirrors}{by_pairs}"
    units = f"If the units differ, add {as_code('scale', True)}. " * ("scale" not in fit.given)
    mirrors = f"If one cloud may be a mirror image, leave out {no_mirror}. " * ("reflection" in fit.given)
    return f"{units}{mirrors}If the clouds hold the same points, {by_pairs}"


def _before_and_after(fit: Alignment, x_name: str, y_name: str, inliers: NDArray[np.bool_]) -> list[Figure]:
    x, y = fit.clouds
    # Rows are drawn with their partners, or a perfect match would look like two different samples.
    paired = thinned(np.flatnonzero(inliers), _DRAWN)
    spare = np.flatnonzero(fit.matching < 0), np.flatnonzero(~np.isin(np.arange(len(y)), fit.matching))
    x_alone, y_alone = (thinned(rows, min(_DRAWN, len(rows) * len(paired) // min(len(x), len(y)))) for rows in spare)
    ours, theirs = _without_far(x[np.r_[paired, x_alone]]), _without_far(y[np.r_[fit.matching[paired], y_alone]])
    flatten, (across, up) = plane_of(theirs)

    def clouds(title: str, points: FloatArray, caption: str) -> Figure:
        series = [Series.of(f"Y: {y_name}", *flatten(theirs).T), Series.of(f"X: {x_name}", *flatten(points).T)]
        return Figure(
            kind="scatter",
            title=title,
            series=series,
            x_label=across,
            y_label=up,
            equal_axes=True,
            caption=caption,
            raw=True,
        )

    if x.shape[1] != y.shape[1]:
        caption = "A sample of each cloud, with X under the map, on the plane where Y spreads most."
        return [clouds("After", fit.transform(ours), caption)]
    return [
        clouds("Before", ours, "A sample of each cloud, without outliers, on the plane where Y spreads most."),
        clouds("After", fit.transform(ours), "The same rows, with X under the map. A true match covers Y."),
    ]


def _without_far(points: FloatArray) -> FloatArray:
    radii = np.abs(points - np.median(points, axis=0)).sum(axis=1)
    return points[radii <= (_FAR * np.median(radii) or np.inf)]


def _margins(fit: Alignment, inliers: NDArray[np.bool_]) -> list[Figure]:
    distances = {"partner": fit.distances[inliers], "runner-up": fit.runner_up[inliers & ~np.isnan(fit.runner_up)]}
    distances = {label: values for label, values in distances.items() if len(values)}
    reach = max(np.quantile(values, 0.98) for values in distances.values())
    if reach == 0:
        return []
    edges = np.linspace(0, reach, 61)
    return [
        Figure(
            kind="histogram",
            title="Partners beside their runners-up",
            series=[
                Series.of(label, edges, np.histogram(values, edges)[0] / len(values))
                for label, values in distances.items()
            ],
            x_label="distance from the mapped row",
            y_label="share of rows",
            caption="Where the two overlap, rows may have swapped partners.",
        )
    ]
