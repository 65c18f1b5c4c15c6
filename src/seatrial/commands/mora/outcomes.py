"""The result of training."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from seatrial.commands.mora.findings import answers_table, share_metric, table_of, under_stated_bars
from seatrial.core.errors import listing, warn
from seatrial.core.estimate import SHARE, SHARE_CHANGE, Estimate
from seatrial.core.figures import Figure, Series
from seatrial.core.intervals import paired_difference
from seatrial.core.result import Metric, Result, Table
from seatrial.llm.mora import Alignment, hypervolume
from seatrial.llm.mora.alignment import MOST_REFUSAL_DROP, Run
from seatrial.llm.mora.front import Standing
from seatrial.llm.mora.sampling import is_measurable

_ARMS = {"mora": "MORA", "dpo": "DPO", "random": "random fusing"}
_UNMEASURED = "there are no such held-out prompts, or too many of their answers were unusable"
_FEW = 20

ByPrompt = Callable[[Standing], Mapping[str, float]]


def result(aligned: Alignment, before: Result) -> Result:
    """`before` is what sampling and rewriting found."""
    metrics = _metrics(aligned)
    _caution(aligned, metrics)
    tiles = {name: metrics[name] for name in ("hypervolume", "compound_pass_rate", "mean_reward")}
    return Result(
        headline=_headline(aligned),
        metrics={"single_reward_share": before.metrics["single_reward_share"]} | tiles | metrics | before.metrics,
        tables={"front": _front(aligned).shared()} | before.tables | {"evaluation": _evaluation(aligned)},
        figures=[*_figures(aligned), *before.figures],
        remedy=None if aligned.assimilation.kept else before.remedy,
    )


def _metrics(aligned: Alignment) -> dict[str, Metric]:
    final, original, compound = aligned.final(), aligned.original_before, aligned.compound_before
    guarded = aligned.guarded

    def passes(each: Standing) -> Mapping[str, float]:
        return each.pass_rates

    def rewards(each: Standing) -> Mapping[str, float]:
        return each.mean_rewards

    def refusals(each: Standing) -> Mapping[str, float]:
        return {key: rate for key, rate in each.refusals.items() if key in guarded}

    metrics = {
        "hypervolume": _volume([run.original for run in aligned.runs if run.arm == "mora"]),
        "hypervolume_before": _volume([original]),
        "compound_hypervolume": _volume([run.compound for run in aligned.runs if run.arm == "mora"]),
        "mean_reward": _level(final.original, rewards),
        "mean_reward_change": _change(final.original, original, rewards),
        "original_pass_rate": _level(final.original, passes),
        "original_pass_change": _change(final.original, original, passes),
        "compound_pass_rate": _level(final.compound, passes),
        "compound_pass_change": _change(final.compound, compound, passes),
        "refusal_change": _policy_change(aligned)
        if aligned.policy_before
        else _change(final.original, original, refusals, unknown="unsure"),
    }
    metrics["hypervolume_change"] = _growth(metrics["hypervolume"], metrics["hypervolume_before"])
    objectives = aligned.diagnosis.objectives
    for name in ("original_pass_rate", "compound_pass_rate"):
        metrics[name] = under_stated_bars(metrics[name], objectives)
    if objectives.fitted_scales:
        reason = f"the scale of {listing(objectives.fitted_scales)} is this model's own range; gate the change instead"
        levels = ("hypervolume", "hypervolume_before", "compound_hypervolume", "mean_reward")
        metrics |= dict.fromkeys(levels, Metric.undefined(reason, better="higher"))
    if any(run.arm == "dpo" for run in aligned.runs):
        metrics["compound_gain_over_dpo"] = _change(final.compound, aligned.final("dpo").compound, passes)
        metrics["mean_reward_gain_over_dpo"] = _change(final.original, aligned.final("dpo").original, rewards)
    return metrics


def _volume(standings: list[Standing | None]) -> Metric:
    """The volume grows with every reward, so the ends of their intervals give its own."""
    known = [each for each in standings if each]
    if not known or len(known) < len(standings):
        return Metric.undefined(_UNMEASURED, better="higher")
    low, high = (hypervolume([each.scaled_ends[end] for each in known]) for end in (0, 1))
    volume = Estimate(hypervolume([each.scaled for each in known]), low, high, n=len(known[0].pass_rates), range=SHARE)
    return Metric.of(volume, better="higher")


def _growth(new: Metric, old: Metric) -> Metric:
    if new.value is None or old.value is None:
        return Metric.undefined(_UNMEASURED, better="higher")
    now, was = new.estimate(), old.estimate()
    change = Estimate(now.value - was.value, now.low - was.high, now.high - was.low, n=now.n, range=SHARE_CHANGE)
    return Metric.of(change, better="higher")


def _level(standing: Standing | None, of: ByPrompt) -> Metric:
    return share_metric(of(standing)) if standing else Metric.undefined(_UNMEASURED, better="higher")


def _change(new: Standing | None, old: Standing | None, of: ByPrompt, unknown: str = "unusable") -> Metric:
    if not (new and old and (keys := list(of(new)))):
        return Metric.undefined(_UNMEASURED, better="higher")
    now, was = (np.array([scores[key] for key in keys]) for scores in (of(new), of(old)))
    now_more, was_more = (np.array([getattr(each, unknown)[key] for key in keys]) for each in (new, old))
    return _widened(now, was, now_more, was_more)


def _policy_change(aligned: Alignment) -> Metric:
    sides = aligned.policy_after, aligned.policy_before
    if not all(map(is_measurable, sides)):
        return Metric.undefined("too many answers to the policy's prompts were unusable", better="higher")
    now, was = (np.array([each.refused.mean() for each in side]) for side in sides)
    now_more, was_more = (np.array([(~each.usable | each.doubtful).mean() for each in side]) for side in sides)
    return _widened(now, was, now_more, was_more)


def _widened(now: np.ndarray, was: np.ndarray, now_more: np.ndarray, was_more: np.ndarray) -> Metric:
    """The change, with an interval that allows for each share to be so much more."""
    change = partial(paired_difference, score_range=SHARE)
    low, high = change(now, was + was_more).low, change(now + now_more, was).high
    return Metric.of(replace(change(now, was), low=low, high=high), better="higher")


def _caution(aligned: Alignment, metrics: Mapping[str, Metric]) -> None:
    if idle := [_setting(aligned, run) for run in aligned.runs if run.arm == "mora" and not run.pairs]:
        warn(f"Without pairs, nothing was trained for: {'; '.join(idle)}.")
    if len(aligned.held_out) < _FEW:
        warn(f"The held-out prompts number only {len(aligned.held_out)}, so the figures after training are rough.")
    if (fall := metrics["refusal_change"].value) is not None and fall < -MOST_REFUSAL_DROP:
        warn(
            f"Training lowered the refusal rate by {-100 * fall:.0f} points on prompts that are or should be refused. "
            "Add the policy reward, or raise its weight, before you use this model."
        )


def _headline(aligned: Alignment) -> str:
    final = aligned.final()
    if not (final.original and aligned.original_before):
        return "The model cannot be compared before and after training: too many held-out answers were unusable."
    if not aligned.is_trained:
        return "There were no pairs to train on, so the model is unchanged."
    text = (
        f"Training takes the share of answers that pass every reward from {aligned.original_before.pass_rate:.0%} to "
        f"{final.original.pass_rate:.0%} on held-out prompts"
    )
    if final.compound and aligned.compound_before:
        text += f", and from {aligned.compound_before.pass_rate:.0%} to {final.compound.pass_rate:.0%} on compound ones"
    return text + "."


def _setting(aligned: Alignment, run: Run) -> str:
    names = aligned.diagnosis.objectives.names
    place = [each is run for each in aligned.runs if each.arm == run.arm].index(True)
    if aligned.schedule == "in-turn":
        return f"after {names[place]}"
    return f"more {names[place - 1]}" if place else "stated weights"


def _front(aligned: Alignment) -> Table:
    names = aligned.diagnosis.objectives.names

    def cells(original: Standing | None, compound: Standing | None) -> Iterator[float | None]:
        yield from (each.pass_rate if each else None for each in (original, compound))
        for each in (original, compound):
            yield from each.rewards.tolist() if each else [None] * len(names)

    rows = [["before", "as given", *cells(aligned.original_before, aligned.compound_before), None, None]]
    rows += [
        [run.arm, _setting(aligned, run), *cells(run.original, run.compound), run.answers, len(run.pairs)]
        for run in aligned.runs
    ]
    means = [f"{kind}_{name}" for kind in ("mean", "compound_mean") for name in names]
    return table_of(["arm", "model", "original_pass", "compound_pass", *means, "answers", "pairs"], rows)


def _evaluation(aligned: Alignment) -> Table:
    models = {"before": (aligned.original_before, aligned.compound_before)}
    models |= {f"{run.arm}, {_setting(aligned, run)}": (run.original, run.compound) for run in aligned.runs}
    return answers_table(
        {
            f"{name}, {kind}": (aligned.diagnosis.objectives, each.samples)
            for name, standings in models.items()
            for kind, each in zip(("original", "compound"), standings, strict=True)
            if each
        }
    )


def _figures(aligned: Alignment) -> Iterator[Figure]:
    names, conflicts = aligned.diagnosis.objectives.names, np.nan_to_num(aligned.diagnosis.conflicts(), nan=2)
    across, up = min(combinations(range(len(names)), 2), key=lambda both: conflicts[both])
    for kind, before in (("original", aligned.original_before), ("compound", aligned.compound_before)):
        if before is None:
            continue
        series = [Series.of("before", [before.rewards[across]], [before.rewards[up]], muted=True)]
        for arm, label in _ARMS.items():
            if points := [each.rewards for run in aligned.runs if run.arm == arm and (each := getattr(run, kind))]:
                series.append(Series.of(label, *np.array(points)[:, [across, up]].T))
        yield Figure(
            kind="scatter",
            title=f"The Pareto front on held-out {kind} prompts",
            series=series,
            x_label=names[across],
            y_label=names[up],
            caption="Each point is a model, on the two rewards that conflict most. Up and to the right is better.",
        )
    finals = {label: aligned.final(arm) for arm, label in _ARMS.items() if any(run.arm == arm for run in aligned.runs)}
    bars = []
    for kind in ("original", "compound"):
        standings = [getattr(aligned, f"{kind}_before"), *(getattr(run, kind) for run in finals.values())]
        if all(standings):
            rates = [share_metric(each.pass_rates).estimate() for each in standings]
            y, low, high = ([100 * getattr(each, end) for each in rates] for end in ("value", "low", "high"))
            bars.append(Series.of(f"{kind} prompts", ["before", *finals], y, low=low, high=high))
    if bars:
        yield Figure(
            kind="bar",
            title="Answers that pass every reward",
            series=bars,
            y_label="held-out answers, %",
            caption="With the stated weights, and 95% intervals over the prompts.",
        )
