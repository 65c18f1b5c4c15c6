"""Reading the files, calling the method, and putting what it found into words."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from seatrial.commands.lipschitz.figures import accuracy_figure, growth_figure, norms_figure
from seatrial.commands.lipschitz.options import LipschitzOptions
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.estimate import Estimate
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Metric, Result, Table
from seatrial.core.wording import number, outward

if TYPE_CHECKING:
    from seatrial.models.lipschitz import Certificate, CertifiedRadii, LipschitzBound, Network

_WIDE_GAP = 10
_CURVE_POINTS = 101


def run(options: LipschitzOptions) -> Result:
    from seatrial.io.certificates import read_certificate, write_certificate
    from seatrial.models.lipschitz import certified_radii, lipschitz_bound

    saved = read_certificate(options.verify) if options.verify else None
    network = _read_network(options, saved)
    for assumption in network.assumptions:
        warn(assumption)
    if saved:
        return _verified(network, saved, options)
    rows, labels = _read_data(network, options)
    bound = lipschitz_bound(network, rows, refine=options.refine, evaluations=options.evaluations, seed=options.seed)
    metrics, tables, figures = (
        _bounds(bound),
        {"layers": _layers(bound).shared()},
        [growth_figure(bound), norms_figure(bound)],
    )
    headline = _headline(network, bound.upper, options) + f" (a real input reaches {outward(bound.lower, upper=False)})"

    if labels is not None:
        try:
            radii = certified_radii(
                network, rows, labels, certificate=bound.certificate, classes=options.classes or None
            )
        except InputError as error:
            raise InputError(f'{options.data and shown(options.data)}, column "{options.target}": {error}') from error
        of_rows, more_tables = _of_rows(radii, rows, labels, options.radius)
        first = next(iter(of_rows))
        metrics = {"upper_bound": metrics["upper_bound"], first: of_rows[first]} | metrics | of_rows
        tables |= more_tables
        figures.insert(0, accuracy_figure(tables["curve"], options.radius, options.after_scaler))
        if options.radius:
            headline += f"; {radii.accuracy(options.radius):.1%} of the rows are certified at {options.radius:g}"
    tables["witness"] = Table.of(input=network.features or range(network.inputs), value=bound.witness)
    certificate = Artifact("certificate.json", lambda path: write_certificate(bound.certificate, path))
    return Result(
        headline=f"{headline}.",
        metrics=metrics,
        tables=tables,
        figures=figures,
        remedy=_remedy(bound, options),
        artifacts={"certificate": certificate} if math.isfinite(bound.upper) else {},
    )


def _read_network(options: LipschitzOptions, saved: "Certificate | None") -> "Network":
    from seatrial.core.network.layers import Architecture
    from seatrial.io.networks.read import holds_weights_alone, read_network

    stated = Architecture(
        tuple(options.activation),
        tuple(options.layer),
        options.transposed,
        options.batch_norm,
        options.batch_norm_epsilon,
    )
    if saved and saved.stated and stated == Architecture() and holds_weights_alone(options.network):
        stated = saved.stated
    reading = options.model_dump(include={"logits", "after_scaler", "allow_pickle", "trust"})
    return read_network(options.network, **asdict(stated), **reading)


def _verified(network: "Network", certificate: "Certificate", options: LipschitzOptions) -> Result:
    from seatrial.models.lipschitz import verify

    assert options.verify
    if not verify(network, certificate):
        raise InputError(
            f"{shown(options.verify)} does not prove its bound of {number(certificate.bound)} for "
            f"{shown(options.network)}.\nRead the network with the options that the certificate was made with. If "
            "its weights have changed, leave out --verify to make a new one."
        )
    upper = Metric.of(Estimate(certificate.bound, 0.0, certificate.bound, "certified"), better="lower")
    claim = _headline(network, certificate.bound, options)
    return Result(headline=f"The certificate holds: {claim[0].lower()}{claim[1:]}.", metrics={"upper_bound": upper})


def _read_data(network: "Network", options: LipschitzOptions) -> tuple[Any, Any]:
    from seatrial.io.tables import read_table

    if options.data is None:
        return None, None
    table = read_table(options.data, options.table_format())
    columns = table.without([*options.drop, *([] if options.target is None else [options.target])])
    rows = table.numbers(network.features if network.features and table.named else columns)
    if rows.shape[1] != network.inputs:
        raise InputError(
            f"{table.name} has {rows.shape[1]:,} input columns ({listing(columns, 6)}), and the network takes "
            f"{network.inputs:,}.\nName the labels' column with --target, and leave others out with --drop."
        )
    return rows, None if options.target is None else table.labels(options.target)


def _headline(network: "Network", upper: float, options: LipschitzOptions) -> str:
    moves = f"logits (before the {network.head}) move" if network.head else "output moves"
    kinds = " and ".join(dict.fromkeys(str(layer.activation or "") for layer in network.layers if layer.activation))
    start = f"As the stated chain of {kinds or 'linear'} layers, the" if network.stated else "The"
    source = "scaled input" if options.after_scaler else "input"
    return f"{start} network's {moves} at most {outward(upper, upper=True)} times as far as its {source}"


def _bounds(bound: "LipschitzBound") -> dict[str, Metric]:
    def defined(figure: Estimate | float, reason: str = "it is above 1e308") -> Metric:
        if math.isfinite(float(figure)):
            return Metric.of(figure, better="lower")
        return Metric.undefined(reason, better="lower")

    gap = bound.upper / bound.lower if bound.lower else math.inf if bound.upper else 1.0
    return {
        "upper_bound": defined(Estimate(bound.upper, bound.lower, bound.upper, "certified")),
        "lower_bound": defined(bound.lower),
        "product_bound": defined(bound.product),
        "bound_ratio": defined(gap, "no slope near the bound's size was found"),
    }


def _layers(bound: "LipschitzBound") -> Table:
    layers = bound.network.layers
    return Table.of(
        layer=[layer.name for layer in layers],
        inputs=[layer.weight.shape[1] for layer in layers],
        outputs=[layer.weight.shape[0] for layer in layers],
        activation=[str(layer.activation or "none") for layer in layers],
        spectral_norm=[each.spectral_norm for each in bound.layers],
        bound_so_far=[each.bound for each in bound.layers],
        product_so_far=[each.product for each in bound.layers],
    )


def _of_rows(
    radii: "CertifiedRadii", rows: Any, labels: Any, radius: float | None
) -> tuple[dict[str, Metric], dict[str, Table]]:
    import numpy as np

    from seatrial.core.intervals import median_interval, share_interval
    from seatrial.core.order import order_digest

    assert radii.correct is not None
    correct, earned = radii.correct, np.where(radii.correct, radii.radius, 0.0)
    order = order_digest(rows, labels)

    def share(kept: Any) -> Metric:
        return Metric.of(
            share_interval(int(kept.sum()), len(kept)), better="higher", items=dict(enumerate(kept)), order=order
        )

    metrics = {"certified_accuracy": share(earned >= radius)} if radius else {}
    median = median_interval(earned, (0.0, np.inf))
    metrics |= {"median_radius": Metric.of(median, better="higher"), "accuracy": share(correct)}
    grid = np.linspace(0, 1.02 * max(earned[np.isfinite(earned)].max(initial=0), radius or 0) or 1.0, _CURVE_POINTS)
    predicted = [radii.classes[place] for place in radii.predicted]
    return metrics, {
        "radii": Table.of(
            row=range(len(earned)), label=labels, predicted=predicted, correct=correct, radius=radii.radius
        ),
        "curve": Table.of(radius=grid, certified_accuracy=[radii.accuracy(each) for each in grid]).shared(),
    }


def _remedy(bound: "LipschitzBound", options: LipschitzOptions) -> str | None:
    if bound.upper <= 1.1 * bound.lower or not bound.certificate.multipliers:
        return None
    if not options.refine:
        return "Leave out `--no-refine` for a tighter bound."
    if not bound.converged:
        more = max(10, 4 * bound.evaluations)
        return f"Refinement stopped at its budget. For a tighter bound, give `--evaluations {more}`."
    if bound.upper > _WIDE_GAP * bound.lower:
        return (
            "More refinement will not close the gap, which grows with depth. To lower the bound, retrain with weight "
            "decay or spectral normalisation on the layers with the largest norms."
        )
    return None
