"""From the files to the result."""

import math

from seatrial.commands.fair_centers import figures
from seatrial.commands.fair_centers.inputs import Inputs
from seatrial.commands.fair_centers.options import FairCentersOptions, parse_bounds
from seatrial.commands.fair_centers.service import Service, labels_of_centers, measure_service
from seatrial.core.estimate import Estimate
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.data.fair_centers import FairCenters
from seatrial.data.fair_centers.groups import SpellingError, label_of
from seatrial.data.fair_centers.space import SizeError

_OPTIMAL, _LOOSE, _DEAR = 1e-8, 0.2, 1.1


def choose(options: FairCentersOptions) -> Result:
    inputs = Inputs(options)
    try:
        fit = _fit(options, inputs)
    except SizeError as error:
        table = (inputs.clients if error.name == "clients" else inputs.suppliers).head
        raise SizeError(table.name, error.row, f'"{inputs.axes()[int(error.column)]}"', error.complaint) from error
    except SpellingError as error:
        raise SpellingError(f"{inputs.suppliers.head.name}, {error.finding}", "--exact-labels") from error
    service, cells = measure_service(fit, inputs), labels_of_centers(fit, inputs)
    groups = [
        ", ".join(map(label_of, each)) for each in zip(*map(cells.__getitem__, inputs.group_columns), strict=True)
    ]
    unit = "km" if options.metric == "haversine" else None
    gap = fit.radius_ / fit.lower_bound_ - 1 if fit.radius_ > fit.lower_bound_ * (1 + _OPTIMAL) else 0.0
    price = fit.price_of_fairness_
    metrics = {
        "radius": Metric.of(Estimate.exact(fit.radius_), better="lower", unit=unit),
        "lower_bound": Metric.of(fit.lower_bound_, unit=unit),
        "gap": Metric.of(gap, better="lower"),
        "price_of_fairness": Metric.of(price, better="lower")
        if math.isfinite(price.value)
        else Metric.undefined("without the bounds the radius is 0", better="lower"),
        "unconstrained_radius": Metric.of(fit.unconstrained_radius_, better="lower", unit=unit),
    }
    if options.stream:
        metrics["points_held"] = Metric.of(fit.points_held_, better="lower")
    return Result(
        headline=_headline(fit, int(service.served.sum()), gap, unit),
        metrics=metrics,
        tables=_tables(fit, inputs, service, cells, groups),
        figures=[
            figures.map_of_centers(fit, service, inputs.features, groups),
            figures.shares(fit.groups_, options.k),
            figures.distances(fit, service, unit),
        ],
        remedy=_remedy(options, gap, price),
    )


def _headline(fit: FairCenters, clients: int, gap: float, unit: str | None) -> str:
    centers = "1 center keeps" if fit.n_clusters == 1 else f"{fit.n_clusters:,} centers keep"
    radius = f"{number(fit.radius_)} {unit or ''}".strip()
    quality = f"at most {math.ceil(1000 * gap) / 10:g}% above the best possible" if gap else "the best possible"
    return f"With each group given its share, {centers} {count(clients, 'row')} within a radius of {radius}, {quality}."


def _fit(options: FairCentersOptions, inputs: Inputs) -> FairCenters:
    settings = options.model_dump(include={"slack", "exact_labels", "metric", "scale", "effort", "eps"})
    fit = FairCenters(options.k, bounds=parse_bounds(options.bounds), random_state=options.seed, **settings)
    if options.stream:
        return fit.fit_stream(
            lambda: ((inputs.points(table), inputs.groups(table)) for table in inputs.suppliers),
            clients=(lambda: map(inputs.points, inputs.clients)) if options.clients else None,
        )
    table = inputs.suppliers.head
    suppliers = inputs.points(table)
    clients = inputs.points(inputs.clients.head) if options.clients else None
    return fit.fit(suppliers, groups=inputs.groups(table), clients=clients)


def _tables(
    fit: FairCenters, inputs: Inputs, service: Service, cells: dict[str, list[str | None]], groups: list[str]
) -> dict[str, Table]:
    named = {"label": cells[inputs.label]} if inputs.label else {}
    radii = [service.group_radii.get(group) for group in zip(fit.groups_["column"], fit.groups_["group"], strict=True)]
    distances, rows, owners, _ = zip(*service.farthest, strict=True)
    features = inputs.features if len(inputs.features) == fit.n_features_in_ else inputs.axes()
    chosen = dict(zip(features, fit.cluster_centers_.T, strict=True))
    return {
        "centers": Table.of(
            row=fit.center_indices_, **named, group=groups, clients=service.served, radius=service.reaches
        ),
        "groups": Table.of(**fit.groups_, radius=radii).shared(),
        "farthest": Table.of(row=rows, distance=distances, center_row=fit.center_indices_[list(owners)]).shared(),
        "chosen": Table.of(**(chosen | cells)),
    }


def _remedy(options: FairCentersOptions, gap: float, price: Estimate) -> str | None:
    if price.low > _DEAR:
        looser = "Widen `--bounds`" if options.bounds else "Raise `--slack`"
        return (
            f"The bounds cost distance. {looser}, raise `--k`, or add suppliers near the rows of the table `farthest`."
        )
    if gap > _LOOSE and options.stream:
        return "If the table fits in memory, leave out `--stream` for a smaller radius and a tighter bound."
    return "Raise `--effort` to narrow the gap between the radius and its bound." if gap > _LOOSE else None
