"""The report's pictures."""

from typing import TYPE_CHECKING

from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Table

if TYPE_CHECKING:
    from seatrial.models.lipschitz import LipschitzBound

_MOST_BARS = 12


def growth_figure(bound: "LipschitzBound") -> Figure:
    places = list(range(len(bound.layers) + 1))
    products, bounds = ([1.0, *(getattr(layer, part) for layer in bound.layers)] for part in ("product", "bound"))
    if bound.network.layers[-1].activation:
        places, products, bounds = [*places, len(places)], [*products, bound.product], [*bounds, bound.upper]
    return Figure(
        kind="line",
        title="How the bound grows through the network",
        series=[
            Series.of("product of norms", places, products, muted=True),
            Series.of("upper bound", places, bounds),
            Series.of("steepest slope found", places[-1:], [bound.lower], mark="points"),
        ],
        x_label="layers passed",
        y_label="stretch of a move of the input",
        y_scale="log" if bound.lower > 0 and max(products) > 100 * min(*bounds, bound.lower) else "linear",
        caption="At the output, the true constant lies between the point and the upper bound.",
    )


def norms_figure(bound: "LipschitzBound") -> Figure:
    norms = [layer.spectral_norm for layer in bound.layers]
    largest = sorted(sorted(range(len(norms)), key=norms.__getitem__)[-_MOST_BARS:])
    names = [bound.network.layers[place].name for place in largest]
    return Figure(
        kind="bar",
        title="Each layer's spectral norm" if len(norms) <= _MOST_BARS else "The largest spectral norms",
        series=[Series(x=names, y=[norms[place] for place in largest])],
        y_label="spectral norm",
        caption="The most that a layer stretches a move by itself, with any scaler or batch norm folded in.",
    )


def accuracy_figure(curve: Table, radius: float | None, after_scaler: bool) -> Figure:
    return Figure(
        kind="line",
        title="Certified accuracy",
        series=[Series.of("certified accuracy", curve.column("radius"), curve.column("certified_accuracy"))],
        x_label=f"radius, in the {'scaled ' * after_scaler}input's units",
        y_label="share of rows",
        guides=[Guide(axis="x", value=radius, label=f"radius {radius:g}")] if radius else [],
        caption="The share of rows that are right, and stay so under every move shorter than the radius.",
    )
