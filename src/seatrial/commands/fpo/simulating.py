"""`--environment`: every arm in a world whose truth is known."""

from functools import partial

import numpy as np

from seatrial.commands.fpo import findings
from seatrial.commands.fpo.findings import Course
from seatrial.commands.fpo.options import FpoOptions
from seatrial.core.figures import Figure, Guide, Series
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
    if decomposed := _decomposition(runs["standard"]):
        tables["gradient"] = decomposed[0]
        figures.insert(2, decomposed[1])
    if options.sweep:
        gammas = sorted({own.gamma, *options.sweep})
        ends = [(own if each == own.gamma else play(options.variant, gamma=each)).true_reward for each in gammas]
        values, low, high = ([getattr(each, part) for each in ends] for part in ("value", "low", "high"))
        tables["sweep"] = Table.of(gamma=gammas, true_reward=values, low=low, high=high).shared()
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


def _decomposition(run: Trajectory) -> tuple[Table, Figure] | None:
    if run.policy_gradient is None or run.steering_gradient is None:
        return None
    # At the start, no direction leads further from it.
    rounds, policy, steering = run.rounds[1:], run.policy_gradient[1:], run.steering_gradient[1:]
    parts = {
        "policy": policy.mean(axis=1),
        "steering": steering.mean(axis=1),
        "total": (policy + steering).mean(axis=1),
    }
    return Table.of(round=rounds, **parts).shared(), Figure(
        kind="line",
        title="The gradient that the standard loop drops",
        series=[Series.of(name, rounds, each) for name, each in parts.items()],
        guides=[Guide(axis="y", value=0, label="flat")],
        x_label="round",
        y_label="slope away from the start",
        caption="Exact, for a reward model refitted where the policy stands. Where the total is below 0, the reward "
        "model pays for going further, and its refit takes more than that back.",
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
        score_range=run.score_range,
    )
