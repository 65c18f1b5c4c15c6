"""A comparison of optimizers as a result: whether it was fair, the gain, and the loss curves."""

import math
from collections.abc import Iterator, Mapping
from statistics import median

from seatrial.core.arguments import argument, as_code
from seatrial.core.estimate import SHARE, Estimate, Range
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import mean_interval
from seatrial.core.record import plain_list
from seatrial.core.result import Better, Metric, Result, Table
from seatrial.optim.comparison import ADAMW, FOAM, MUON, Comparison, Trial, mean_curve, reaching, winning_rates
from seatrial.optim.meanings import METRICS, TABLES

_RIVALS = dict.fromkeys(("gain", "step_share", "time_share", "rate_range"), ADAMW) | {"gain_over_muon": MUON}
_MOST_RELAPSE = 0.1
"""The share of a gap in the final losses that may come from a loss which rose again."""


def report(comparison: Comparison) -> Result:
    trials, steps, unit = comparison.trials, comparison.steps, comparison.unit
    ours, adamw = trials[FOAM], trials[ADAMW]
    flaws = {rival: _flaw(comparison, rival) for rival in trials if rival != FOAM}
    metrics = {"validation_loss": _over_seeds(FOAM, {run.seed: run.loss for run in ours.best}, "lower", unit)}
    metrics["gain"] = _gain(ours, adamw, ADAMW, unit)
    metrics["step_share"], time_share = _shares(ours, adamw, steps)
    metrics["state_bytes"] = Metric.of(ours.best[0].state_bytes, better="lower")
    metrics["time_share"] = time_share
    ratio = ours.best[0].state_bytes / (adamw.best[0].state_bytes or math.nan)
    metrics["state_ratio"] = Metric.of(ratio, better="lower")
    metrics["best_rate"] = Metric.of(ours.rate) if math.isfinite(ours.loss) else Metric.undefined("FOAM diverged")
    winning = winning_rates(ours, adamw.best[0].loss)
    metrics["rate_range"] = Metric.of(winning[-1] / winning[0] if winning else 0, better="higher")
    if MUON in trials:
        metrics["gain_over_muon"] = _gain(ours, trials[MUON], MUON, unit)
    for name, metric in metrics.items():
        if name in _RIVALS and (flaw := flaws[_RIVALS[name]]):
            metrics[name] = Metric.undefined(flaw[0], better=metric.better, unit=metric.unit)
    unfair, remedy = flaws[ADAMW] or (None, _remedy(metrics, comparison))
    return Result(
        headline=f"There is no fair comparison: {unfair}." if unfair else _headline(metrics, trials, steps, unit),
        metrics=metrics,
        tables=_tables(trials),
        figures=_figures(trials, unit),
        warnings=list(_cautions(trials)),
        remedy=remedy,
    ).described(METRICS, TABLES)


def _flaw(comparison: Comparison, rival: str) -> tuple[str, str] | None:
    """Why the gap between the final losses does not say which optimizer is better, and the remedy."""
    trials, untrained_loss = comparison.trials, comparison.untrained_loss
    ahead, behind = sorted((FOAM, rival), key=lambda name: trials[name].loss)
    loser = trials[behind]
    if not math.isfinite(loser.loss):
        return None
    if loser.loss >= untrained_loss:
        who = f"{behind} did not beat" if trials[ahead].loss < untrained_loss else f"neither FOAM nor {rival} beat"
        return (
            f"{who} the model's loss before training, {untrained_loss:.3f}",
            f"Give more text, like the held-out one, or lower rates with {as_code('learning_rates')}.",
        )
    step, _, lowest = min(mean_curve(loser), key=lambda point: point[2])
    if loser.loss - lowest > max(1e-9, _MOST_RELAPSE * (loser.loss - trials[ahead].loss)):
        return (
            f"{behind}'s held-out loss rose from {lowest:.3f} at step {step:,} to {loser.loss:.3f}, as in overfitting",
            f"Give more text, or lower {as_code('steps')} to about {step:,}.",
        )
    if not (loser.is_tuned or comparison.has_given_rates):
        return (
            f"{behind} did best at {loser.rate:g}, the end of the rates tried",
            f"Give rates on both sides of that one with {as_code('learning_rates')}.",
        )
    return None


def _over_seeds(name: str, scores: Mapping[int, float], better: Better, unit: str) -> Metric:
    if not all(map(math.isfinite, scores.values())):
        return Metric.undefined(f"{name} diverged", better=better, unit=unit)
    items = {f"seed {seed}": score for seed, score in scores.items()}
    return Metric.of(mean_interval(list(scores.values())), better=better, unit=unit, items=items)


def _gain(ours: Trial, theirs: Trial, name: str, unit: str) -> Metric:
    """Runs with one seed share their first weights and their batches, so they are compared in pairs."""
    gaps = {mine.seed: other.loss - mine.loss for mine, other in zip(ours.best, theirs.best, strict=False)}
    return _over_seeds(name if math.isfinite(ours.loss) else FOAM, gaps, "higher", unit)


def _shares(ours: Trial, adamw: Trial, steps: int) -> tuple[Metric, Metric]:
    reached = reaching(mean_curve(ours), adamw.loss)
    if reached is None:
        reason = "FOAM did not reach AdamW's final loss" if math.isfinite(adamw.loss) else "AdamW diverged"
        return Metric.undefined(reason, better="lower"), Metric.undefined(reason, better="lower")
    seconds = median(run.seconds for run in adamw.best)
    pairs = zip(ours.best, adamw.best, strict=False)
    by_seed = [(reaching(mine.curve, other.loss) or (math.inf, math.inf)) for mine, other in pairs]
    return (
        _share(reached[0] / steps, [each[0] / steps for each in by_seed], SHARE),
        _share(reached[1] / seconds, [each[1] / seconds for each in by_seed], (0.0, math.inf)),
    )


def _share(value: float, by_seed: list[float], ends: Range) -> Metric:
    """The value is read off the mean curves, and its interval off each seed's."""
    spread = mean_interval(by_seed, score_range=(-math.inf, math.inf))
    low, high = max(0.0, min(value, spread.low)), min(ends[1], max(value, spread.high))
    return Metric.of(Estimate(value, low, high, n=len(by_seed), range=ends), better="lower")


def _headline(metrics: Mapping[str, Metric], trials: Mapping[str, Trial], steps: int, unit: str) -> str:
    gain, share = metrics["gain"], metrics["step_share"].value
    if gain.value is None:
        failed = " and ".join(name for name in (FOAM, ADAMW) if not math.isfinite(trials[name].loss))
        return f"{failed} diverged even at the best of the rates tried, so there is nothing to compare."
    side = "below" if gain.value > 0 else "above"
    rival = "tuned AdamW" if trials[ADAMW].is_tuned else f"AdamW, which is untuned at {trials[ADAMW].rate:g}"
    opening = f"After {steps:,} steps FOAM ends {abs(gain.value):.3f} {unit} {side} {rival}"
    if gain.n == 1:
        return f"{opening}, on one seed."
    if gain.estimate().low <= 0 <= gain.estimate().high:
        return f"{opening}, which is within the noise of {gain.n} seeds."
    if gain.value < 0 or share is None:
        return f"{opening}, so it does not help here."
    return f"{opening}, and reaches AdamW's final loss in {share:.0%} of the steps."


def _remedy(metrics: Mapping[str, Metric], comparison: Comparison) -> str | None:
    gain = metrics["gain"]
    if gain.value is None:
        return f"Try lower learning rates with {as_code('learning_rates')}."
    if gain.value <= 0:
        return None
    if gain.estimate().low <= 0:
        return f"Raise {as_code('seeds')} to tell the gain from noise."
    settings = f"lr={metrics['best_rate'].value:g}, weight_decay={comparison.weight_decay:g}"
    if comparison.max_block is not None:
        settings += f", max_block={comparison.max_block}"
    larger = (
        "" if comparison.has_given_model else " A larger model needs a lower rate: start from the one you give AdamW."
    )
    rival = metrics.get("gain_over_muon")
    beaten = rival is not None and rival.high is not None and rival.high < 0
    muon = " Here `torch.optim.Muon` did better still, with less state." if beaten else ""
    return f"Replace AdamW with `seatrial.optim.FOAM(model, {settings})`.{larger}{muon}"


def _cautions(trials: Mapping[str, Trial]) -> Iterator[str]:
    for name, trial in trials.items():
        if failed := sorted({run.rate for run in trial.grid + trial.best if not math.isfinite(run.loss)}):
            yield f"{name} diverged at {', '.join(f'{rate:g}' for rate in failed)}."
    if len(trials[FOAM].grid) == 1:
        yield "Only one learning rate was tried, and it may suit one optimizer better than another."
        return
    for end, word, beyond in ((0, "lowest", "lower"), (-1, "highest", "higher")):
        at_end = {name: each.rate for name, each in trials.items() if each.rate == each.grid[end].rate}
        for edge in sorted({rate for name, rate in at_end.items() if math.isfinite(trials[name].loss)}):
            names = [name for name, rate in at_end.items() if rate == edge and math.isfinite(trials[name].loss)]
            who = "Every optimizer" if len(names) == len(trials) else " and ".join(names)
            yield f"{who} did best at the {word} rate, {edge:g}. Add a {beyond} one with {argument('learning_rates')}."


def _tables(trials: Mapping[str, Trial]) -> dict[str, Table]:
    reached = [reaching(mean_curve(trial), trials[ADAMW].loss) or (math.nan, math.nan) for trial in trials.values()]
    optimizers = Table.of(
        optimizer=list(trials),
        rate=[trial.rate for trial in trials.values()],
        loss=[trial.loss for trial in trials.values()],
        steps_to_match=[round(steps) if math.isfinite(steps) else None for steps, _ in reached],
        seconds_to_match=[seconds for _, seconds in reached],
        state_bytes=[trial.best[0].state_bytes for trial in trials.values()],
    )
    every = [([name, run.rate, run.seed], run) for name, trial in trials.items() for run in trial.grid + trial.best[1:]]
    runs = Table(
        columns=["optimizer", "rate", "seed", "validation_loss", "choosing_loss", "seconds", "state_bytes"],
        rows=[key + plain_list([run.loss, run.choosing_loss, run.seconds, run.state_bytes]) for key, run in every],
    )
    curves = Table(
        columns=["optimizer", "rate", "seed", "step", "seconds", "validation_loss"],
        rows=[key + plain_list(point) for key, run in every for point in run.curve],
    )
    return {"optimizers": optimizers.shared(), "runs": runs.shared(), "curves": curves.shared()}


def _figures(trials: Mapping[str, Trial], unit: str) -> list[Figure]:
    curves = {name: mean_curve(trial) for name, trial in trials.items()}
    loss = f"held-out loss ({unit})"

    def against(column: int, what: str, caption: str) -> Figure:
        series = [
            Series.of(f"{name} at {trials[name].rate:g}", [at[column] for at in curve], [at[2] for at in curve])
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
