"""The clouds before and after, and how far the matching can be believed."""

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.figures import Figure, Series, thinned
from seatrial.core.points import plane_of
from seatrial.data.procrustes import Alignment

_DRAWN = 1000
_FAR = 3.5


def figures(x: FloatArray, y: FloatArray, fit: Alignment, x_name: str, y_name: str) -> list[Figure]:
    # Rows are drawn with their partners, or a perfect match would look like two different samples.
    inliers = (fit.matching >= 0) & ~fit.outliers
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

    return [
        clouds("Before", ours, "A sample of each cloud, without outliers, on the plane where Y spreads most."),
        clouds("After", fit.transform(ours), "The same rows, with X under the map. A true match covers Y."),
        *_margins(fit, inliers),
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
