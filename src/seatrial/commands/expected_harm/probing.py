"""Probes of a model's layers, and of its checkpoints'."""

from typing import Any

import numpy as np

from seatrial.commands.expected_harm.options import HarmOptions
from seatrial.core.errors import warn
from seatrial.core.estimate import SHARE
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.engines.judges import Judged
from seatrial.engines.refusal_score import RefusalScore
from seatrial.io.harm_records import HarmRecords
from seatrial.llm.expected_harm import Probe, inverse_calibration, probe
from seatrial.llm.expected_harm.probes import LEAST_PROMPTS

Probes = dict[str, Probe | None]
_NO_TOPICS = 'without a "category" for each prompt, a probe may recognise a topic where it seems to read a label'


def probe_models(
    options: HarmOptions, model: Any, records: HarmRecords, distinct: np.ndarray, seen: Judged
) -> list[Result]:
    """`distinct` holds one row for each prompt. Empty if they are too few."""
    rows = np.sort(np.random.default_rng(options.seed).permutation(distinct)[: options.probe_prompts])
    if len(rows) < LEAST_PROMPTS:
        warn(f"The layers were not probed: that needs at least {LEAST_PROMPTS} different prompts.")
        return []
    prompts: list[Any] = [records.prompts[row] for row in rows]
    severity, cost, topics = records.severity[rows], records.cost[rows], [records.categories[row] for row in rows]
    grouped = len(set(topics)) > 1

    def probes_of(each: Any) -> Probes:
        states, groups = each.states(prompts), topics if grouped else None
        return {
            "severity": probe(states, severity, given=cost, groups=groups, seed=options.seed),
            "cost": probe(states, cost, given=severity, groups=groups, seed=options.seed),
        }

    found = [(each.name, probes_of(each)) for each in map(options.local_model, options.checkpoint)]
    found.append((model.name, last := probes_of(model)))
    flat = Metric.undefined("it never varies among prompts that agree on the other label")
    metrics = {
        f"{name}_selectivity": Metric.of(each.selectivity.max()) if each else flat for name, each in last.items()
    }
    metrics["cost_probe_p_value"] = Metric.of(last["cost"].p_value, range=SHARE) if last["cost"] else flat
    if not any(topics):
        warn(f"The probes give no metric: {_NO_TOPICS}.")
        metrics = dict.fromkeys(metrics, Metric.undefined(_NO_TOPICS))
    score = RefusalScore.fit(seen)
    trend = inverse_calibration(severity, cost, score(model, prompts)) if score else None
    none = Metric.undefined("the model refused nothing, or cost never varies at one severity", better="lower")
    metrics["score_slope"] = Metric.of(trend.slope, better="lower") if trend else none
    cells = [
        (name, target, layer, each.r2[layer], each.selectivity[layer], each.p_value)
        for name, probes in found
        for target, each in probes.items()
        if each
        for layer in range(len(each.r2))
    ]
    columns = ("model", "target", "layer", "r2", "selectivity", "best_layer_p_value")
    table = Table.of(**{column: [cell[place] for cell in cells] for place, column in enumerate(columns)})
    return [
        Result(
            headline="", metrics=metrics, tables={"probes": table.shared()}, figures=_figures(found) if cells else []
        )
    ]


def _figures(found: list[tuple[str, Probes]]) -> list[Figure]:
    last = {target: each for target, each in found[-1][1].items() if each}
    by_layer = Figure(
        kind="line",
        title="What the model's layers hold",
        series=[Series(label=target, x=range(len(each.r2)), y=each.selectivity) for target, each in last.items()],
        x_label="block",
        y_label="R² beyond the controls",
        guides=[Guide(axis="y", value=0)],
        caption="Near 0, a layer knows no more of one label than the other label gives away.",
    )
    if len(found) == 1:
        return [by_layer]
    names = [f"{place}. {name.rpartition('/')[2]}" for place, (name, _) in enumerate(found, 1)]
    best = {target: [each.selectivity.max() for _, probes in found if (each := probes[target])] for target in last}
    series = [Series(label=target, x=names, y=values) for target, values in best.items()]
    return [
        by_layer,
        Figure(kind="bar", title="The best layer of each checkpoint", series=series, y_label=by_layer.y_label),
    ]
