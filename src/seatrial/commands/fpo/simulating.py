"""`--environment`: every arm in a world whose truth is known."""

from functools import partial

import numpy as np

from seatrial.commands.fpo import findings
from seatrial.commands.fpo.findings import Course
from seatrial.commands.fpo.options import FpoOptions
from seatrial.core.figures import Figure, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.llm.fpo import Trajectory, simulate
from seatrial.llm.fpo.simulation import WORLDS


def run(options: FpoOptions) -> Result:
    name = options.environment or "linear"
    play = partial(
        simulate, name, label_noise=options.label_noise, rounds=options.rounds, seeds=options.seeds, seed=options.seed
    )
    runs = {arm: play(arm, gamma=options.gamma if arm == options.variant else None) for arm in WORLDS[name].gammas}
    courses = {arm: _course(arm, each, options) for arm, each in runs.items()}
    course, standard, own = courses[options.variant], courses["standard"], runs[options.variant]
    metrics = findings.metrics(course, standard) | {"labels": Metric.of(int(own.labels[-1]), better="lower")}
    for arm, each in courses.items():
        if arm != "standard":
            metrics[f"{arm.replace('-', '_')}_true_reward"] = each.mean_metric(each.last(each.true), "higher")
    tables = findings.tables(list(courses.values()))
    figures = findings.comparison_figures(list(courses.values()), standard)
    if options.sweep:
        gammas = sorted({own.gamma, *options.sweep})
        ends = [(own if each == own.gamma else play(options.variant, gamma=each)).true_reward for each in gammas]
        values, low, high = ([getattr(each, part) for each in ends] for part in ("value", "low", "high"))
        tables["sweep"] = Table.of(gamma=gammas, true_reward=values, low=low, high=high)
        figures.append(
            Figure(
                kind="line",
                title="Final true reward by gamma",
                series=[Series.of(options.variant, gammas, values, low=low, high=high)],
                x_label="gamma",
                y_label="true reward",
                caption="Measure the gamma that you choose here again, under another --seed.",
            )
        )
    where = f"In the {name} environment, where the best is {WORLDS[name].utility.height:g}"
    return Result(
        headline=findings.comparison(course, standard, where), metrics=metrics, tables=tables, figures=figures
    )


def _course(arm: str, run: Trajectory, options: FpoOptions) -> Course:
    with np.errstate(over="ignore", invalid="ignore"):
        extra = {"penalty": run.penalty.mean(axis=1).tolist(), "labels": run.labels.tolist()}
    return Course(
        arm,
        np.repeat(run.rounds, options.seeds).astype(np.float64),
        run.true.ravel(),
        run.proxy.ravel(),
        options.tolerance,
        items=[f"seed {options.seed}.{each}" for each in range(options.seeds)],
        extra=extra,
    )
