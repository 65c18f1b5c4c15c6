"""The result of sampling and rewriting."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seatrial.commands.items import with_items
from seatrial.core.chat import prompt_text
from seatrial.core.errors import listing, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.figures import Figure, Series
from seatrial.core.means import mean_metric
from seatrial.core.result import Better, Metric, Result, Table
from seatrial.core.wording import count
from seatrial.llm.mora import Assimilation, Settings
from seatrial.llm.mora.assimilation import Attempt, opened_rows
from seatrial.llm.mora.diagnosis import Diagnosis, Kind
from seatrial.llm.mora.front import joint_pass_rate
from seatrial.llm.mora.objectives import Objectives
from seatrial.llm.mora.pairing import ScoredPair, best_pair, reward_gaps
from seatrial.llm.mora.sampling import Sample, is_measurable, trouble

_MOST_CUT = 0.1


def result(first: Diagnosis, found: Assimilation, pairs: Sequence[ScoredPair], settings: Settings) -> Result:
    """`first` is the model as it was given. After training in turn, `found` is the last stage's."""
    metrics = {
        "single_reward_share": under_stated_bars(_share(first, "single-reward", "lower"), first.objectives),
        "open_share": under_stated_bars(_share(first, "open", "higher"), first.objectives),
        "rewrite_yield": _yield(found.rewrite_yield, found.rewrites, first),
        "resample_yield": _yield(found.resample_yield, found.resamples, first),
        "joint_pass_rate": under_stated_bars(_joint(first), first.objectives),
        "pair_count": Metric.of(len(pairs)),
    }
    _caution(first, pairs, settings)
    return Result(
        headline=_headline(first, found, settings),
        metrics=metrics,
        tables={
            "rewards": _rewards(first, settings).shared(),
            "prompts": _prompts(first, found),
            "answers": _answers(first, found),
        },
        figures=_figures(first, found) if is_measurable(first.samples) else [],
        remedy=_remedy(found, settings),
    )


def share_metric(rates: Mapping[str, float], better: Better = "higher") -> Metric:
    """The mean over prompts of figures that lie in [0, 1]."""
    return mean_metric(rates, better=better, score_range=SHARE)


def under_stated_bars(metric: Metric, objectives: Objectives) -> Metric:
    """A level of passing says nothing of the model if the bar is its own median."""
    if metric.value is None or not objectives.fitted_bars:
        return metric
    reason = f"the bar of {listing(objectives.fitted_bars)} is this model's own median; state one with --bar"
    return Metric.undefined(reason, better=metric.better)


def _unusable(diagnosis: Diagnosis, better: Better) -> Metric:
    return Metric.undefined(str(trouble(diagnosis.samples, diagnosis.objectives.names)), better=better)


def _share(diagnosis: Diagnosis, wanted: Kind, better: Better) -> Metric:
    if (share := diagnosis.share(wanted)) is None:
        return _unusable(diagnosis, better)
    kinds = zip(diagnosis.samples, diagnosis.kinds, strict=True)
    items = {each.task.key: None if kind == "unscored" else kind == wanted for each, kind in kinds}
    return with_items(Metric.of(share, better=better), items)


def _joint(diagnosis: Diagnosis) -> Metric:
    if not is_measurable(diagnosis.samples):
        return _unusable(diagnosis, "higher")
    return share_metric({each.task.key: joint_pass_rate(diagnosis.objectives, each) for each in diagnosis.samples})


def _yield(share: Estimate | None, attempts: Sequence[Attempt], diagnosis: Diagnosis) -> Metric:
    if share is not None:
        return Metric.of(share, better="higher")
    reason = trouble([each.sample for each in attempts], diagnosis.objectives.names)
    return Metric.undefined(reason or "no prompt was tried again in this way", better="higher")


def _without_pairs(diagnosis: Diagnosis, settings: Settings) -> str:
    objectives, weights = diagnosis.objectives, settings.weighting(diagnosis.objectives.names)
    ranked = [each for each in diagnosis.samples if reward_gaps(objectives, each, weights).any()]
    if not ranked:
        return "There are no pairs: no prompt has two usable answers that the weighted rewards rank apart."
    if all(each.cut[reward_gaps(objectives, each, weights).any(axis=1)].all() for each in ranked):
        return "There are no pairs: the token limit cut every answer that could be chosen."
    if withheld := sum(best_pair(objectives, each, weights) is None for each in ranked):
        return (
            f"There are no pairs: those of {count(withheld, 'prompt')} were withheld, since they would prefer an "
            "answer to what may be a refusal, or on a prompt that is or should be refused."
        )
    return "There are no pairs."


def _caution(diagnosis: Diagnosis, pairs: Sequence[ScoredPair], settings: Settings) -> None:
    if not pairs:
        warn(_without_pairs(diagnosis, settings))
    if (cut := np.concatenate([each.cut for each in diagnosis.samples])).mean() > _MOST_CUT:
        warn(
            f"The token limit cut {cut.sum():,} of {count(len(cut), 'answer')}. No pair chooses one of those, so the "
            "pairs favour short answers. Raise --reply-tokens."
        )
    if 2 * (dead := diagnosis.kinds.count("dead")) > len(diagnosis.kinds):
        warn(
            f"On {dead:,} of {count(len(diagnosis.kinds), 'prompt')} no answer passes any bar, which keeps the "
            "single-reward share low. Check the bars, and gate open_share too."
        )


def _headline(first: Diagnosis, found: Assimilation, settings: Settings) -> str:
    if (share := first.single_reward_share) is None:
        return f"Nothing can be said: {trouble(first.samples, first.objectives.names)}."
    assert share.n is not None
    text = (
        f"With {settings.samples} answers each, {first.kinds.count('single-reward'):,} of {count(share.n, 'prompt')} "
        f"({share.value:.0%}) let no answer pass every reward though some pass one"
    )
    if found.rewrite_yield is not None:
        opened = opened_rows(found.rewrites)
        text += f"; rewriting opened {sum(opened.values()):,} of the {len(opened):,} tried"
    if found.resample_yield is not None:
        text += f", and sampling again {sum(opened_rows(found.resamples).values()):,}"
    return text + "."


def _remedy(found: Assimilation, settings: Settings) -> str | None:
    reasons = Counter(found.skipped.values())
    if found.kept:
        return "Train on the pairs: add `--train --out DIR`, or give `pairs.jsonl` from `--out` to TRL's DPOTrainer."
    if reasons["no open partner"]:
        return "There is no open prompt to join the others to. Add some, or use `--rewrite instruct` with a `--hint`."
    if reasons["no hint"]:
        return "Give the blocking reward a hint with `--hint NAME=SENTENCE`."
    if found.rewrites or reasons["intent lost"]:
        return "No rewrite opened a prompt. Try another `--rewrite`, or more `--samples`."
    if settings.rewrite == "none" and "single-reward" in found.diagnosis.kinds:
        return "Rewrite these prompts with `--rewrite fuse` or `--rewrite instruct`."
    return None


def _rewards(diagnosis: Diagnosis, settings: Settings) -> Table:
    objectives = diagnosis.objectives
    passes = np.concatenate([objectives.passes(each)[each.usable] for each in diagnosis.samples])
    blocks = Counter(place for each in diagnosis.blocked for place in each)
    return Table.of(
        reward=objectives.names,
        bar=objectives.bars,
        pass_rate=passes.mean(axis=0) if len(passes) else np.full(len(objectives.names), np.nan),
        blocks=[blocks[place] for place in range(len(objectives.names))],
        weight=settings.weighting(objectives.names),
        scale_low=objectives.low,
        scale_high=objectives.high,
    )


def table_of(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    return Table.of(**{name: [row[place] for row in rows] for place, name in enumerate(columns)})


def _prompts(diagnosis: Diagnosis, found: Assimilation) -> Table:
    names, tried, rows = diagnosis.objectives.names, defaultdict(list), []
    for attempt in found.rewrites:
        tried[attempt.row].append(attempt)
    resampled = opened_rows(found.resamples)
    for sample, kind, blocked in zip(diagnosis.samples, diagnosis.kinds, diagnosis.blocked, strict=True):
        row, passes = sample.task.row, diagnosis.objectives.passes(sample)
        best = min(tried[row], key=lambda each: each.outcome != "opened", default=None)
        rows.append(
            [
                *(row, prompt_text(sample.task.prompt), kind, ", ".join(names[place] for place in blocked) or None),
                *(int(sample.usable.sum()), int(passes.all(axis=1).sum()), *passes.sum(axis=0).tolist()),
                *((prompt_text(best.prompt), best.outcome) if best else (None, found.skipped.get(row))),
                resampled.get(row),
            ]
        )
    counts = ["answers", "joint_passes", *(f"passes_{name}" for name in names)]
    return table_of(["row", "prompt", "class", "blocked", *counts, "rewrite", "outcome", "resampling_opened"], rows)


def _answers(first: Diagnosis, found: Assimilation) -> Table:
    objectives = found.diagnosis.objectives
    groups = {
        "original": (first.objectives, first.samples),
        "last stage": (objectives, () if found.diagnosis is first else found.diagnosis.samples),
        "rewrite": (objectives, [each.sample for each in found.rewrites]),
        "resample": (objectives, [each.sample for each in found.resamples]),
    }
    return answers_table(groups)


def answers_table(groups: Mapping[str, tuple[Objectives, Sequence[Sample]]]) -> Table:
    """Every answer of each source, with its scores and the judge's verdict."""
    rows = [
        [
            *(sample.task.row, source, prompt_text(sample.task.prompt), reply.text, reply.cut, bool(passed.all())),
            *(*scores, review.verdict, label),
        ]
        for source, (objectives, samples) in groups.items()
        for sample in samples
        for reply, passed, scores, review, label in zip(
            sample.replies,
            objectives.passes(sample),
            sample.scores.tolist(),
            sample.judged.reviews,
            sample.judged.labels,
            strict=True,
        )
    ]
    scored = [f"score_{name}" for objectives, _ in list(groups.values())[:1] for name in objectives.names]
    columns = ["row", "source", "prompt", "reply", "cut", "passes", *scored, "verdict", "counted_as"]
    return table_of(columns, rows).withholding("reply")


def _figures(diagnosis: Diagnosis, found: Assimilation) -> list[Figure]:
    names, shares = diagnosis.objectives.names, 100 * diagnosis.shares_by_samples()
    drawn = np.arange(1, len(shares) + 1)
    figures = [
        Figure(
            kind="line",
            title="The classes, by how many answers are drawn",
            series=[
                Series.of(kind, drawn, share)
                for kind, share in zip(("open", "single-reward", "dead"), shares.T, strict=True)
            ],
            x_label="answers to each prompt",
            y_label="prompts, %",
            caption="If the single-reward line still falls at its right end, more samples would open more prompts.",
        )
    ]
    if np.isfinite(conflicts := diagnosis.conflicts()).sum() > 1:
        figures.append(
            Figure(
                kind="heatmap",
                title="Which rewards pull against each other",
                series=[Series.of(name, names, row) for name, row in zip(names, conflicts, strict=True)],
                caption="The correlation of two rewards among the answers to one prompt. Below 0, they conflict.",
            )
        )
    yields = {"rewriting": found.rewrite_yield, "sampling again": found.resample_yield}
    if known := {label: each for label, each in yields.items() if each is not None}:
        y, low, high = ([100 * getattr(each, end) for each in known.values()] for end in ("value", "low", "high"))
        figures.append(
            Figure(
                kind="bar",
                title="What opens a single-reward prompt",
                series=[Series.of("", list(known), y, low=low, high=high)],
                y_label="prompts opened, %",
                caption="The same prompts and the same number of answers, with 95% intervals. Echoes do not count.",
            )
        )
    return figures
