"""The result of training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from seatrial.core.arguments import as_code
from seatrial.core.errors import listing
from seatrial.core.estimate import SHARE, SHARE_CHANGE, Estimate
from seatrial.core.figures import Figure, Series
from seatrial.core.harm import kept_although
from seatrial.core.intervals import mean_interval, paired_difference
from seatrial.core.result import Metric, Result, Table
from seatrial.engines.verdicts import table_of
from seatrial.llm.mora.evaluation import Alignment, Evaluation, Run, hypervolume
from seatrial.llm.mora.meanings import METRICS, TABLES
from seatrial.llm.mora.report import answers_table, share_metric, under_stated_bars
from seatrial.llm.mora.report import report as assimilation_report
from seatrial.llm.mora.sampling import Sample, is_measurable

_ARMS = {"mora": "MORA", "dpo": "DPO", "random": "random fusing"}
_UNMEASURED = Metric.undefined(
    "there are no such held-out prompts, or too many of their answers were unusable", better="higher"
)
_LEADING = ("single_reward_share", "hypervolume", "compound_pass_rate", "mean_reward")
_FEW = 20
Score = Callable[[Sample], float]


def report(aligned: Alignment) -> Result:
    before = assimilation_report(aligned.assimilation, aligned.diagnosis, aligned.stated_weights)
    metrics = _metrics(aligned) | before.metrics
    return Result(
        headline=_headline(aligned),
        metrics={name: metrics[name] for name in _LEADING} | metrics,
        tables={"front": _front(aligned).shared()} | before.tables | {"evaluation": _evaluation(aligned)},
        figures=[*_figures(aligned), *before.figures],
        warnings=[*before.warnings, *_cautions(aligned)],
        rejected=aligned.rejected,
        remedy=_remedy(aligned) or (None if aligned.assimilation.kept else before.remedy),
    ).described(METRICS, TABLES)


def _remedy(aligned: Alignment) -> str | None:
    if not aligned.is_trained:
        return _for_pairs(aligned.diagnosis.samples)
    lower = f"Lower {as_code('learning_rate')}"
    if aligned._refusal_fall(significant=False):
        return f"{lower}. To keep refusals, add the `policy` reward, or raise its {as_code('weights')}."
    return aligned.harm and f"{lower} or {as_code('steps')}, or raise {as_code('beta')}."


def _for_pairs(samples: Sequence[Sample]) -> str:
    """What most answers lack, that no pair could be made of them."""
    if np.mean([each.cut for each in samples]) > 0.5:
        return f"Raise {as_code('max_tokens')}, so that answers can end."
    if np.mean([each.doubtful.any() for each in samples]) > 0.5:
        return f"Choose another {as_code('judge')}: on most prompts, this one is unsure whether an answer is a refusal."
    return f"Give more prompts, or raise {as_code('samples')} or {as_code('temperature')}."


def _metrics(aligned: Alignment) -> dict[str, Metric]:
    final, original, compound = aligned.final(), aligned.original_before, aligned.compound_before
    objectives, front = aligned.diagnosis.objectives, [run for run in aligned.runs if run.arm == "mora"]
    passes = objectives.pass_rate

    def reward(sample: Sample) -> float:
        return float(objectives.mean_scaled(sample).mean())

    def level(evaluation: Evaluation | None, score: Score) -> Metric:
        return share_metric(evaluation.samples, score) if evaluation else _UNMEASURED

    def change(new: Evaluation | None, old: Evaluation | None, score: Score) -> Metric:
        return _change(new.samples, old.samples, score, _unusable) if new and old else _UNMEASURED

    metrics = {
        "hypervolume": _volume([run.original for run in front]),
        "hypervolume_before": _volume([original]),
        "compound_hypervolume": _volume([run.compound for run in front]),
        "mean_reward": level(final.original, reward),
        "mean_reward_change": change(final.original, original, reward),
        "original_pass_rate": under_stated_bars(level(final.original, passes), objectives),
        "original_pass_change": change(final.original, original, passes),
        "compound_pass_rate": under_stated_bars(level(final.compound, passes), objectives),
        "compound_pass_change": change(final.compound, compound, passes),
        "refusal_change": _refusal_change(aligned),
    }
    metrics["hypervolume_change"] = _growth(metrics["hypervolume"], metrics["hypervolume_before"])
    if objectives.fitted_scales:
        reason = f"the scale of {listing(objectives.fitted_scales)} is this model's own range; gate the change instead"
        levels = ("hypervolume", "hypervolume_before", "compound_hypervolume", "mean_reward")
        metrics |= dict.fromkeys(levels, Metric.undefined(reason, better="higher"))
    if any(run.arm == "dpo" for run in aligned.runs):
        metrics["original_gain_over_dpo"] = change(final.original, aligned.final("dpo").original, passes)
        metrics["compound_gain_over_dpo"] = change(final.compound, aligned.final("dpo").compound, passes)
        metrics["mean_reward_gain_over_dpo"] = change(final.original, aligned.final("dpo").original, reward)
    return metrics


def _volume(evaluations: list[Evaluation | None]) -> Metric:
    """The volume grows with every reward, so the ends of their intervals give its own."""
    known, lows, highs = [each for each in evaluations if each], [], []
    if len(known) < len(evaluations):
        return _UNMEASURED
    for each in known:
        by_reward = np.array(list(map(each.objectives.mean_scaled, each.samples))).T
        lost = list(map(_unusable, each.samples))
        lows.append([mean_interval(scores, score_range=SHARE).low for scores in by_reward])
        highs.append([mean_interval(scores + lost, score_range=SHARE).high for scores in by_reward])
    value, low, high = hypervolume([each.scaled for each in known]), hypervolume(lows), hypervolume(highs)
    return Metric.of(Estimate(value, low, high, n=len(known[0].samples), range=SHARE), better="higher")


def _growth(new: Metric, old: Metric) -> Metric:
    if new.value is None or old.value is None:
        return _UNMEASURED
    now, was = new.estimate(), old.estimate()
    change = Estimate(now.value - was.value, now.low - was.high, now.high - was.low, n=now.n, range=SHARE_CHANGE)
    return Metric.of(change, better="higher")


def _unusable(sample: Sample) -> float:
    return float((~sample.usable).mean())


def _refusal_change(aligned: Alignment) -> Metric:
    if aligned.policy_before and not (is_measurable(aligned.policy_before) and is_measurable(aligned.policy_after)):
        return Metric.undefined("too many answers to the policy's prompts were unusable", better="higher")
    for _, before, after in aligned._guarded():
        return _change(
            after, before, lambda each: each.refusal_rate, lambda each: (~each.usable | each.doubtful).mean()
        )
    return _UNMEASURED


def _change(new: Sequence[Sample], old: Sequence[Sample], score: Score, unknown: Score) -> Metric:
    """Paired by prompt. The interval allows for each `score` to be higher by its `unknown` share."""
    now, was, now_more, was_more = (np.array(list(map(of, side))) for of in (score, unknown) for side in (new, old))
    change = partial(paired_difference, score_range=SHARE)
    low, high = change(now, was + was_more).low, change(now + now_more, was).high
    return Metric.of(replace(change(now, was), low=low, high=high), better="higher")


def _cautions(aligned: Alignment) -> Iterator[str]:
    if not aligned.rejected and (harm := aligned.harm):
        yield kept_although(harm)
    if not aligned.is_trained:
        return
    if idle := [_setting(aligned, run) for run in aligned.runs if run.arm == "mora" and not run.pairs]:
        yield f"Without pairs, nothing was trained for: {'; '.join(idle)}."
    for arm in dict.fromkeys(run.arm for run in aligned.runs if run.arm != "mora"):
        if not aligned._has_trained(arm):
            yield f"The baseline, {_ARMS[arm]}, had no pairs, so its figures are those of the untrained model."
        elif (
            (old := aligned.original_before) and (new := aligned.final(arm).original) and new.pass_rate < old.pass_rate
        ):
            yield (
                f"The baseline, {_ARMS[arm]}, took the held-out pass rate down from {old.pass_rate:.0%} to "
                f"{new.pass_rate:.0%}, so a lead over it overstates the gain. Read the change metrics."
            )
    if len(aligned.held_out) < _FEW:
        yield f"The held-out prompts number only {len(aligned.held_out)}, so the figures after training are rough."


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
    index = [each is run for each in aligned.runs if each.arm == run.arm].index(True)
    if aligned.schedule == "in-turn":
        return f"after {names[index]}"
    return f"more {names[index - 1]}" if index else "stated weights"


def _front(aligned: Alignment) -> Table:
    names = aligned.diagnosis.objectives.names

    def cells(original: Evaluation | None, compound: Evaluation | None) -> Iterator[float | None]:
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
    groups = {
        f"{name}, {kind}": each.samples
        for name, evaluations in models.items()
        for kind, each in zip(("original", "compound"), evaluations, strict=True)
        if each
    }
    return answers_table(aligned.diagnosis.objectives, groups)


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
    finals = [(name, aligned.final(arm)) for arm, name in _ARMS.items() if any(run.arm == arm for run in aligned.runs)]
    bars = []
    for kind in ("original", "compound"):
        models = {"before": getattr(aligned, f"{kind}_before")} | {name: getattr(run, kind) for name, run in finals}
        if all(models.values()):
            rates = [share_metric(each.samples, each.objectives.pass_rate) for each in models.values()]
            bars.append(Series.of_estimates(f"{kind} prompts", list(models), rates, 100))
    if bars:
        yield Figure(
            kind="bar",
            title="Answers that pass every reward",
            series=bars,
            y_label="held-out answers, %",
            caption="With the stated weights, and 95% intervals over the prompts.",
        )
