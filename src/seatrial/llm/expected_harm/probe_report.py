"""The metrics, table and figures of linear probes."""

from collections.abc import Mapping

from seatrial.core.estimate import SHARE
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Result
from seatrial.engines.verdicts import metric_or, table_of
from seatrial.llm.expected_harm.assessment import Assessment
from seatrial.llm.expected_harm.probes import Probe

_NO_TOPICS = 'without a "category" for each prompt, a probe may recognise a topic where it seems to read a label'
_BEYOND = "R² beyond the controls"
_OF_ONE = {
    "selectivity": "The best layer's R² for the target, beyond what the other label gives away.",
    "p_value": "The chance of so good a layer if none held the target.",
}


def probe_report(probe: Probe) -> Result:
    best = probe.selectivity.max()
    return Result(
        headline=f"Layer {probe.best_layer} holds the target best, with an R² of {best:.2f} beyond the controls.",
        metrics={"selectivity": Metric.of(best), "p_value": Metric.of(probe.p_value, range=SHARE)},
        figures=[_by_layer({"target": probe})],
        warnings=[] if probe.is_grouped else ["Without `groups`, a probe may recognise a topic and not the target."],
    ).described(_OF_ONE, {})


def probes_report(assessment: Assessment) -> Result:
    """The part of an assessment's result that its probes give."""
    models, trend = assessment.probes, assessment.score_calibration
    last, flat = models[-1][1], "it never varies among prompts that agree on the other label"
    fitted = {target: each for target, each in last.items() if each}
    best = {target: each.selectivity.max() for target, each in fitted.items()}
    metrics = {f"{target}_selectivity": metric_or(best.get(target), flat) for target in last}
    metrics["cost_probe_p_value"] = metric_or(last["cost"].p_value if last["cost"] else None, flat, ends=SHARE)
    if not (has_topics := any(assessment.records.categories)):
        metrics = dict.fromkeys(metrics, Metric.undefined(_NO_TOPICS))
    no_slope = "the model refused nothing, or cost never varies at one severity"
    rows = (
        (name, target, layer, each.r2[layer], each.selectivity[layer], each.p_value)
        for name, probes in models
        for target, each in probes.items()
        if each
        for layer in range(len(each.r2))
    )
    figures = [_by_layer(fitted)] if fitted else []
    if fitted and len(models) > 1:
        names = [f"{order}. {name.rpartition('/')[2]}" for order, (name, _) in enumerate(models, 1)]
        series = [
            Series.of(target, names, [each.selectivity.max() for _, probes in models if (each := probes[target])])
            for target in fitted
        ]
        figures.append(Figure(kind="bar", title="The best layer of each checkpoint", series=series, y_label=_BEYOND))
    return Result(
        headline="",
        metrics=metrics | {"score_slope": metric_or(trend.slope if trend else None, no_slope, "lower")},
        tables={"probes": table_of("model target layer r2 selectivity best_layer_p_value", rows).shared()},
        figures=figures,
        warnings=[] if has_topics else [f"The probes give no metric: {_NO_TOPICS}."],
    )


def _by_layer(probes: Mapping[str, Probe]) -> Figure:
    return Figure(
        kind="line",
        title="What the model's layers hold",
        series=[Series.of(target, range(len(each.r2)), each.selectivity) for target, each in probes.items()],
        x_label="block",
        y_label=_BEYOND,
        guides=[Guide(axis="y", value=0)],
        caption="Near 0, a layer knows no more of one label than the other label gives away.",
    )
