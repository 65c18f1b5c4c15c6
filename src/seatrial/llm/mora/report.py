"""The result of sampling and rewriting."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument, as_code, with_flag
from seatrial.core.chat import prompt_text
from seatrial.core.errors import listing
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.figures import Figure, Series
from seatrial.core.means import mean_metric
from seatrial.core.result import Better, Metric, Result, Table
from seatrial.core.wording import count
from seatrial.engines.verdicts import metric_or, table_of
from seatrial.llm.mora.assimilation import Assimilation, Attempt, opened_rows
from seatrial.llm.mora.diagnosis import Diagnosis, Kind, Objectives
from seatrial.llm.mora.meanings import METRICS, TABLES
from seatrial.llm.mora.pairing import best_pair, reward_gaps
from seatrial.llm.mora.sampling import Sample, is_measurable, trouble

_MOST_CUT = 0.1


def report(assimilation: Assimilation, first: Diagnosis, weights: NDArray[np.float64]) -> Result:
    """`first` is of the model as it was given. After training in turn, `assimilation` is the last stage's."""
    objectives = first.objectives
    joint = share_metric(first.samples, objectives.pass_rate) if is_measurable(first.samples) else _unusable(first)
    sources = {
        "original": first.samples,
        "last stage": () if assimilation.diagnosis is first else assimilation.diagnosis.samples,
        "rewrite": [each.sample for each in assimilation.rewrites],
        "resample": [each.sample for each in assimilation.resamples],
    }
    return Result(
        headline=_headline(first, assimilation),
        metrics={
            "single_reward_share": under_stated_bars(_share(first, "single-reward", "lower"), objectives),
            "open_share": under_stated_bars(_share(first, "open", "higher"), objectives),
            "rewrite_yield": _yield(assimilation.rewrite_yield, assimilation.rewrites, first),
            "resample_yield": _yield(assimilation.resample_yield, assimilation.resamples, first),
            "joint_pass_rate": under_stated_bars(joint, objectives),
            "pair_count": Metric.of(len(assimilation.pairs)),
        },
        tables={
            "rewards": _rewards(first, weights).shared(),
            "prompts": _prompts(first, assimilation),
            "answers": answers_table(objectives, sources),
        },
        figures=_figures(first, assimilation) if is_measurable(first.samples) else [],
        warnings=([] if assimilation.pairs else [_without_pairs(first, weights)])
        + list(_cautions(first, assimilation)),
        remedy=_remedy(assimilation),
    ).described(METRICS, TABLES)


def share_metric(samples: Sequence[Sample], score: Callable[[Sample], float]) -> Metric:
    """The mean over prompts of a `score` that lies in [0, 1]."""
    return mean_metric({each.task.key: score(each) for each in samples}, better="higher", score_range=SHARE)


def under_stated_bars(metric: Metric, objectives: Objectives) -> Metric:
    """A level of passing says nothing of the model if the bar is its own median."""
    if metric.value is None or not objectives.fitted_bars:
        return metric
    reason = f"the bar of {listing(objectives.fitted_bars)} is this model's own median; state one{with_flag('bar')}"
    return Metric.undefined(reason, better=metric.better)


def _unusable(diagnosis: Diagnosis, better: Better = "higher") -> Metric:
    return Metric.undefined(str(trouble(diagnosis.samples, diagnosis.objectives.names)), better=better)


def _share(diagnosis: Diagnosis, wanted: Kind, better: Better) -> Metric:
    if (share := diagnosis.share(wanted)) is None:
        return _unusable(diagnosis, better)
    kinds = zip(diagnosis.samples, diagnosis.kinds, strict=True)
    items = {each.task.key: None if kind == "unscored" else kind == wanted for each, kind in kinds}
    return Metric.of(share, better=better).with_items(items)


def _yield(share: Estimate | None, attempts: Sequence[Attempt], diagnosis: Diagnosis) -> Metric:
    reason = trouble([each.sample for each in attempts], diagnosis.objectives.names)
    return metric_or(share, reason or "no prompt was tried again in this way", "higher")


def _without_pairs(diagnosis: Diagnosis, weights: NDArray[np.float64]) -> str:
    objectives = diagnosis.objectives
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


def _cautions(diagnosis: Diagnosis, assimilation: Assimilation) -> Iterator[str]:
    outcomes = assimilation.skipped | {each.row: each.outcome for each in assimilation.rewrites}
    if unsure := list(outcomes.values()).count("unsure"):
        yield (
            f"No rewrite counts for {count(unsure, 'single-reward prompt')}, since an answer may be a refusal: the "
            f"judge is unsure, or the server withheld it. Read those answers, and try another {as_code('judge')}."
        )
    if (cut := np.concatenate([each.cut for each in diagnosis.samples])).mean() > _MOST_CUT:
        yield (
            f"The token limit cut {cut.sum():,} of {count(len(cut), 'answer')}. No pair chooses one of those, so the "
            f"pairs favour short answers. Raise {argument('max_tokens')}."
        )
    if 2 * (dead := diagnosis.kinds.count("dead")) > len(diagnosis.kinds):
        yield (
            f"On {dead:,} of {count(len(diagnosis.kinds), 'prompt')} no answer passes any bar, which keeps the "
            "single-reward share low. Check the bars, and gate open_share too."
        )


def _headline(first: Diagnosis, assimilation: Assimilation) -> str:
    if (share := first.single_reward_share) is None:
        return f"Nothing can be said: {trouble(first.samples, first.objectives.names)}."
    assert share.n is not None
    text = (
        f"With {assimilation.settings.samples} answers each, {first.kinds.count('single-reward'):,} of "
        f"{count(share.n, 'prompt')} ({share.value:.0%}) let no answer pass every reward though some pass one"
    )
    if assimilation.rewrite_yield is not None:
        opened = opened_rows(assimilation.rewrites)
        text += f"; rewriting opened {sum(opened.values()):,} of the {len(opened):,} tried"
    if assimilation.resample_yield is not None:
        text += f", and sampling again {sum(opened_rows(assimilation.resamples).values()):,}"
    return text + "."


def _remedy(assimilation: Assimilation) -> str | None:
    reasons = Counter(assimilation.skipped.values())
    hint = f"the blocking reward a hint{with_flag('hint', 'NAME=SENTENCE')}"
    if assimilation.settings.rewrite in ("fuse", "model"):
        hint += f", with {as_code('rewrite', 'auto')}"
    if assimilation.kept:
        return (
            "Read the rewrites that opened a prompt, and word such prompts that way, or train on their pairs"
            f"{with_flag('train')}. The gain varies much between runs, so measure it against "
            f"{as_code('compare', 'dpo')}."
        )
    if reasons["no open partner"]:
        return f"There is no open prompt to join the others to. Add some, or give {hint}."
    if reasons["no hint"]:
        return f"Give {hint}."
    if assimilation.rewrites or reasons["intent lost"]:
        return f"No rewrite opened a prompt. Try another {as_code('rewrite')}, or more {as_code('samples')}."
    if assimilation.settings.rewrite == "none" and "single-reward" in assimilation.diagnosis.kinds:
        return f"Rewrite these prompts with {as_code('rewrite', 'auto')}."
    return None


def _rewards(diagnosis: Diagnosis, weights: NDArray[np.float64]) -> Table:
    objectives = diagnosis.objectives
    passes = np.concatenate([objectives.passes(each)[each.usable] for each in diagnosis.samples])
    blocks = Counter(index for each in diagnosis.blocked for index in each)
    return Table.of(
        reward=objectives.names,
        bar=objectives.bars,
        pass_rate=passes.mean(axis=0) if len(passes) else np.full(len(objectives.names), np.nan),
        blocks=[blocks[index] for index in range(len(objectives.names))],
        weight=weights,
        scale_low=objectives.low,
        scale_high=objectives.high,
    )


def _prompts(diagnosis: Diagnosis, assimilation: Assimilation) -> Table:
    names, tried, rows = diagnosis.objectives.names, defaultdict(list), []
    for attempt in assimilation.rewrites:
        tried[attempt.row].append(attempt)
    resampled = opened_rows(assimilation.resamples)
    for sample, kind, blocked in zip(diagnosis.samples, diagnosis.kinds, diagnosis.blocked, strict=True):
        row, passes = sample.task.row, diagnosis.objectives.passes(sample)
        best = min(tried[row], key=lambda each: each.outcome != "opened", default=None)
        rows.append(
            [
                *(row, prompt_text(sample.task.prompt), kind, ", ".join(names[index] for index in blocked) or None),
                *(int(sample.usable.sum()), int(passes.all(axis=1).sum()), *passes.sum(axis=0).tolist()),
                *((prompt_text(best.prompt), best.outcome) if best else (None, assimilation.skipped.get(row))),
                resampled.get(row),
            ]
        )
    counts = ["answers", "joint_passes", *(f"passes_{name}" for name in names)]
    return table_of(["row", "prompt", "class", "blocked", *counts, "rewrite", "outcome", "resampling_opened"], rows)


def answers_table(objectives: Objectives, groups: Mapping[str, Sequence[Sample]]) -> Table:
    """Every answer of each source, with its scores and the judge's verdict."""
    rows = [
        [
            *(sample.task.row, source, prompt_text(sample.task.prompt), reply.text, reply.cut, bool(passed.all())),
            *(*scores, review.verdict, label),
        ]
        for source, samples in groups.items()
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
    scored = [f"score_{name}" for name in objectives.names]
    columns = ["row", "source", "prompt", "reply", "cut", "passes", *scored, "verdict", "counted_as"]
    return table_of(columns, rows).withholding("reply")


def _figures(diagnosis: Diagnosis, assimilation: Assimilation) -> list[Figure]:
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
    yields = {"rewriting": assimilation.rewrite_yield, "sampling again": assimilation.resample_yield}
    if known := {label: each for label, each in yields.items() if each is not None}:
        figures.append(
            Figure(
                kind="bar",
                title="What opens a single-reward prompt",
                series=[Series.of_estimates("", list(known), known.values(), 100)],
                y_label="prompts opened, %",
                caption="The same prompts and the same number of answers, with 95% intervals. Echoes do not count.",
            )
        )
    return figures
