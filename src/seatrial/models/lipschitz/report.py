"""A bound, a checked certificate or the rows' radii as a result."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from seatrial.core.arguments import as_code
from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Scale, Series
from seatrial.core.intervals import median_interval, share_interval
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number, outward
from seatrial.models.lipschitz.bound import LipschitzBound
from seatrial.models.lipschitz.meanings import METRICS, TABLES
from seatrial.models.lipschitz.network.layers import Network
from seatrial.models.lipschitz.radii import CertifiedRadii
from seatrial.models.lipschitz.verifier import VerifiedBound

_WIDE_GAP, _CURVE_POINTS, _MOST_BARS = 10, 101, 12
_HOPELESS_GAP = 1e6
_OPERATIONS_A_MINUTE = 2e12


def of_bound(bound: LipschitzBound, radius: float | None) -> Result:
    network, metrics, rows = bound.network, _bounds(bound), Result(headline="")
    claim = _claim(network, bound.upper) if bound.layers else "A network with a layer norm has only local bounds"
    headline = (
        f"{claim} (a real input reaches {'' if bound.layers else 'a slope of '}{outward(bound.lower, upper=False)})"
    )
    _require_labels(radius, bound.radii)
    if bound.radii:
        rows = of_radii(bound.radii, radius)
        first = next(iter(rows.metrics))
        metrics = {"upper_bound": metrics["upper_bound"], first: rows.metrics[first]} | metrics | rows.metrics
        if radius:
            headline += (
                f"; {bound.radii.accuracy(radius):.1%} of the rows are certified at {radius:g}{_in_norm(bound.radii)}"
            )
    witness = Table.of(input=network.features or range(network.inputs), value=bound.witness)
    if not bound.layers:
        return rows.replace(
            headline=f"{headline}.",
            metrics=metrics,
            tables={**rows.tables, "witness": witness},
            warnings=list(network.assumptions),
        ).described(METRICS, TABLES)
    return Result(
        headline=f"{headline}.",
        metrics=metrics,
        tables={"layers": _layers(bound).shared(), **rows.tables, "witness": witness},
        figures=[*rows.figures, _growth_figure(bound), _norms_figure(bound)],
        warnings=list(network.assumptions),
        remedy=" ".join(filter(None, [rows.remedy, _remedy(bound)])) or None,
    ).described(METRICS, TABLES)


def of_verified(bound: VerifiedBound) -> Result:
    claim = _claim(bound.network, bound.upper)
    return Result(
        headline=f"The certificate holds: {claim[0].lower()}{claim[1:]}.",
        metrics={"upper_bound": Metric.of(Estimate(bound.upper, 0.0, bound.upper, "certified"), better="lower")},
        warnings=list(bound.network.assumptions),
    ).described(METRICS, TABLES)


def of_radii(radii: CertifiedRadii, radius: float | None) -> Result:
    _require_labels(radius, radii)
    rows, predicted, correct = range(len(radii.radius)), np.array(radii.classes)[radii.predicted], radii.correct
    earned = radii.radius if correct is None else np.where(correct, radii.radius, 0.0)
    median = median_interval(earned, (0.0, np.inf))
    headline = f"keep their class under every move shorter than {number(median.value)}{_in_norm(radii)}."
    is_compared = radii.local_certificate is not None and radii._has_global
    columns = {"radius": radii.radius} | ({"global_radius": radii.global_radius} if is_compared else {})
    if correct is None:
        result = Result(
            headline=f"Half of the rows {headline}",
            metrics={"median_radius": Metric.of(median, better="higher")},
            tables={"radii": Table.of(row=rows, predicted=predicted, **columns)},
            remedy=_local_remedy(radii),
        )
        return result.described({"median_radius": "The median radius."}, {"radii": "Each row's certified radius."})

    def share(kept: Any) -> Metric:
        estimate = share_interval(int(kept.sum()), len(kept))
        return Metric.of(estimate, better="higher", items=dict(enumerate(kept)), order=radii._order)

    metrics = {"certified_accuracy": share(earned >= radius)} if radius else {}
    grid = np.linspace(0, 1.02 * max(earned[np.isfinite(earned)].max(initial=0), radius or 0) or 1.0, _CURVE_POINTS)
    curve = Table.of(radius=grid, certified_accuracy=[radii.accuracy(each) for each in grid]).shared()
    table = Table.of(row=rows, label=radii._labels, predicted=predicted, correct=correct, **columns)
    metrics["median_radius"] = Metric.of(median, better="higher")
    figures = [_accuracy_figure(radii, grid, radius, is_compared)]
    if is_compared:
        alone = median_interval(np.where(correct, radii.global_radius, 0.0), (0.0, np.inf))
        metrics["median_global_radius"] = Metric.of(alone, better="higher")
        figures += _gain_figures(radii, correct)
    return Result(
        headline=f"Half of the rows are right and {headline}" if median.value else "Half of the rows have no radius.",
        metrics=metrics | {"accuracy": share(correct)},
        tables={"radii": table, "curve": curve},
        figures=figures,
        remedy=_local_remedy(radii),
    ).described(METRICS, TABLES)


def _in_norm(radii: CertifiedRadii) -> str:
    return " in the maximum norm" * (radii.norm == "max")


def _local_remedy(radii: CertifiedRadii) -> str | None:
    if radii._skipped_cost is None:
        return None
    minutes = count(math.ceil(radii._skipped_cost / _OPERATIONS_A_MINUTE), "minute")
    return (
        f"The radii come from the global bound alone. For larger ones, give {as_code('local', True)}, which may take "
        f"about {minutes}, or give fewer rows."
    )


def _require_labels(radius: float | None, radii: CertifiedRadii | None) -> None:
    if radius is not None and (radii is None or radii.correct is None or not radius > 0):
        raise InputError("certified accuracy needs labelled rows and a radius above 0.\nGive `data` and `labels`.")


def _claim(network: Network, upper: float) -> str:
    moves = f"logits (before the {network.head}) move" if network.head else "output moves"
    kinds = " and ".join(dict.fromkeys(str(layer.activation or "") for layer in network.layers if layer.activation))
    start = f"As the stated chain of {kinds or 'linear'} layers, the" if network.stated else "The"
    source = "input" if network.scaler is None else "scaled input"
    return f"{start} network's {moves} at most {outward(upper, upper=True)} times as far as its {source}"


def _bounds(bound: LipschitzBound) -> dict[str, Metric]:
    why = "it is above 1e308" if bound.layers else "a layer norm is bounded only near each row"
    defined = partial(Metric.of, better="lower", reason=why)

    gap = bound.upper / bound.lower if bound.lower else math.inf if bound.upper else 1.0
    return {
        "upper_bound": defined(Estimate(bound.upper, bound.lower, bound.upper, "certified")),
        "lower_bound": defined(bound.lower),
        "product_bound": defined(bound.product),
        "bound_ratio": defined(gap, reason="no slope near the bound's size was found" if bound.layers else why),
    }


def _layers(bound: LipschitzBound) -> Table:
    return Table.of(
        layer=[each.name for each in bound.layers],
        inputs=[each.inputs for each in bound.layers],
        outputs=[each.outputs for each in bound.layers],
        activation=[each.activation for each in bound.layers],
        spectral_norm=[each.spectral_norm for each in bound.layers],
        bound_so_far=[each.bound for each in bound.layers],
        product_so_far=[each.product for each in bound.layers],
    )


def _remedy(bound: LipschitzBound) -> str | None:
    if bound.upper <= 1.1 * bound.lower or not bound.certificate.multipliers:
        return None
    if not bound._refined:
        return f"Leave out {as_code('refine', False)} for a tighter bound."
    if not bound.converged and not bound.upper > _HOPELESS_GAP * bound.lower > 0:
        more = max(10, 4 * bound.evaluations)
        return f"Refinement stopped at its budget. For a tighter bound, give {as_code('evaluations', more)}."
    if bound.upper > _WIDE_GAP * bound.lower:
        return (
            "More refinement will not close the gap, which grows with depth. To lower the bound, retrain with weight "
            "decay or spectral normalisation on the layers at which it grows most."
        )
    return None


def _growth_figure(bound: LipschitzBound) -> Figure:
    depths = list(range(len(bound.layers) + 1))
    products, bounds = ([1.0, *(getattr(layer, part) for layer in bound.layers)] for part in ("product", "bound"))
    if bound.layers[-1].activation != "none":
        depths, products, bounds = [*depths, len(depths)], [*products, bound.product], [*bounds, bound.upper]
    return Figure(
        kind="line",
        title="How the bound grows through the network",
        series=[
            Series.of("product of norms", depths, products, muted=True),
            Series.of("upper bound", depths, bounds),
            Series.of("steepest slope found", depths[-1:], [bound.lower], mark="points"),
        ],
        x_label="layers passed",
        y_label="stretch of a move of the input",
        y_scale="log" if bound.lower > 0 and max(products) > 100 * min(*bounds, bound.lower) else "linear",
        caption="At the output, the true constant lies between the point and the upper bound.",
    )


def _norms_figure(bound: LipschitzBound) -> Figure:
    so_far = pairwise([1.0, *(layer.bound for layer in bound.layers)])
    growth = [after / before if 0 < before < math.inf > after else 1.0 for before, after in so_far]
    largest = sorted(sorted(range(len(growth)), key=growth.__getitem__)[-_MOST_BARS:])
    # A name can repeat, and the number is that in the figure before.
    names = [f"{index + 1}: {bound.layers[index].name}" for index in largest]
    return Figure(
        kind="bar",
        title="What each layer adds" if len(growth) <= _MOST_BARS else "The layers at which the bound grows most",
        series=[
            Series(label="growth of the bound", x=names, y=[growth[index] for index in largest]),
            Series(label="spectral norm", x=names, y=[bound.layers[k].spectral_norm for k in largest], muted=True),
        ],
        y_label="factor",
        caption="The bound after a layer and any sum that it enters, over the bound before; and the layer's own norm.",
    )


def _accuracy_figure(radii: CertifiedRadii, grid: Any, radius: float | None, is_compared: bool) -> Figure:
    name = "with local bounds" if is_compared else "certified accuracy"
    series = [Series.of(name, grid, [radii.accuracy(each) for each in grid])]
    if is_compared:
        alone = replace(radii, radius=radii.global_radius)
        series.append(Series.of("global bound alone", grid, [alone.accuracy(each) for each in grid], muted=True))
    return Figure(
        kind="line",
        title="Certified accuracy",
        series=series,
        x_label=f"radius{_in_norm(radii)}, in the {'scaled ' * radii._is_scaled}input's units",
        y_label="share of rows",
        guides=[Guide(axis="x", value=radius, label=f"radius {radius:g}")] if radius else [],
        caption="The share of rows that are right, and stay so under every move shorter than the radius.",
    )


def _gain_figures(radii: CertifiedRadii, correct: Any) -> list[Figure]:
    shown = correct & (radii.global_radius > 0) & np.isfinite(radii.radius)
    before, after = radii.global_radius[shown], radii.radius[shown]
    if not (after > before).any():
        return []
    ends = [before.min(), before.max()]
    scale: Scale = "log" if after.max() > 100 * before.min() else "linear"
    return [
        Figure(
            kind="scatter",
            title="What local bounds add to each row's radius",
            series=[Series.of("a row", before, after), Series.of("no gain", ends, ends, mark="dashed", muted=True)],
            x_label="radius by the global bound",
            y_label="radius with local bounds",
            x_scale=scale,
            y_scale=scale,
            caption="One point for each row that is classified correctly.",
        )
    ]
