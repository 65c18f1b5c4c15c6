"""The sweep's pictures."""

from collections.abc import Mapping

from seatrial.commands.foam.curves import mean_curve
from seatrial.commands.foam.sweep import ADAMW, Trial
from seatrial.core.figures import Figure, Guide, Series


def draw(trials: Mapping[str, Trial], unit: str) -> list[Figure]:
    curves = {name: mean_curve(trial) for name, trial in trials.items()}
    loss = f"held-out loss ({unit})"

    def against(place: int, what: str, caption: str) -> Figure:
        series = [
            Series.of(f"{name} at {trials[name].rate:g}", [at[place] for at in curve], [at[2] for at in curve])
            for name, curve in curves.items()
            if curve
        ]
        goal = [Guide(axis="y", value=trials[ADAMW].loss, label="AdamW's final loss")] if curves[ADAMW] else []
        title = f"Loss against {what}"
        return Figure(kind="line", title=title, series=series, x_label=what, y_label=loss, caption=caption, guides=goal)

    by_rate = Figure(
        kind="line",
        title="Final loss at each learning rate",
        series=[
            Series.of(name, [run.rate for run in trial.grid], [run.loss for run in trial.grid])
            for name, trial in trials.items()
        ],
        x_label="learning rate",
        y_label=loss,
        x_scale="log",
        caption="One seed. A flatter curve forgives a worse choice of rate. A missing point is a run that diverged.",
    )
    state = Figure(
        kind="bar",
        title="Optimizer state",
        series=[Series.of("", list(trials), [trial.best[0].state_bytes / 1e6 for trial in trials.values()])],
        y_label="megabytes",
        caption="For the whole model, beside its weights and gradients.",
    )
    figures = [
        against(0, "steps", "Each optimizer at its best rate, as the mean over the seeds."),
        against(1, "seconds", "The same runs, in median training time on this machine, without evaluation."),
    ]
    return [figure for figure in figures if figure.series] + [by_rate] * (len(trials[ADAMW].grid) > 1) + [state]
