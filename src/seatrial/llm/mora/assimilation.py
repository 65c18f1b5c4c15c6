"""Pre-sample, rewrite, sample again and pair. No step needs a gradient, so an endpoint will do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.chat import Policy, Prompt
from seatrial.core.errors import warn
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.result import Reportable, Result
from seatrial.engines.chat import ChatModel
from seatrial.engines.rewards import Columns, Rewards
from seatrial.llm.mora.diagnosis import Diagnosis, Objectives, diagnose, fit_objectives
from seatrial.llm.mora.hints import with_mentions
from seatrial.llm.mora.pairing import ScoredPair, make_pairs, winners
from seatrial.llm.mora.rewriting import propose
from seatrial.llm.mora.sampling import Sample, Sampler, Settings, answer_count, is_measurable, trouble, weighted_rewards
from seatrial.llm.mora.tasks import Task, as_tasks

Outcome = Literal["opened", "closed", "echo", "refused", "partly declined", "unsure", "unscored"]
"""`echo`: it would have opened, if answers that only repeat the prompt, or that mention its hint, counted.

`unsure`: an answer may be a refusal, since the judge cannot tell or the server withheld it.
"""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One more try at a single-reward prompt: a rewrite of it, or as a control the prompt itself."""

    sample: Sample
    outcome: Outcome

    @property
    def prompt(self) -> Prompt:
        return self.sample.task.prompt

    @property
    def row(self) -> int:
        return self.sample.task.row


@dataclass(frozen=True, slots=True, repr=False)
class Assimilation(Reportable):
    """The `diagnosis` of each prompt, the `rewrites` that were tried, and the preference `pairs`."""

    diagnosis: Diagnosis
    rewrites: tuple[Attempt, ...]
    resamples: tuple[Attempt, ...]
    """The control: for each rewrite, as many fresh answers to the prompt as it was."""
    skipped: dict[int, str]
    """By row, why a single-reward prompt was not rewritten."""
    pairs: tuple[ScoredPair, ...]
    weights: NDArray[np.float64]
    """The rewards' weights in ranking answers."""
    settings: Settings
    """Those that it ran with."""

    def report(self) -> Result:
        """The share of single-reward prompts, what rewriting opened, and every answer with its scores."""
        from seatrial.llm.mora.report import report

        return report(self, self.diagnosis, self.weights)

    @property
    def answers(self) -> int:
        """How many were sampled for the pairs."""
        return answer_count([*self.diagnosis.samples, *(each.sample for each in self.rewrites)])

    @property
    def originals(self) -> list[Sample]:
        """The first answers to each prompt, whose task remembers any refusal since."""
        return _minding(self.diagnosis.samples, (*self.rewrites, *self.resamples))

    @property
    def kept(self) -> list[Sample]:
        return [each.sample for each in self.rewrites if each.outcome == "opened"]

    @property
    def rewrite_yield(self) -> Estimate | None:
        """The share of the rewritten prompts that a rewrite opened."""
        return _yield(self.rewrites)

    @property
    def resample_yield(self) -> Estimate | None:
        """The share of the same prompts that as many more answers opened."""
        return _yield(self.resamples)


def assimilate(
    model: ChatModel,
    prompts: Sequence[Prompt],
    rewards: Rewards,
    *,
    columns: Sequence[Columns] | None = None,
    policy: Policy | None = None,
    control: bool = True,
    settings: Settings | None = None,
) -> Assimilation:
    """Find the `prompts` on which no answer of `model` passes every reward's bar, rewrite them, and make pairs.

    Args:
        rewards: Two or more functions in TRL's convention, by name.
        columns: For each prompt, what else the rewards read, by name.
        policy: A prompt that it marks `refuse` is never rewritten. Nor is one that the model refuses even once.
        control: Also sample the rewritten prompts again unchanged, to show what luck alone opens.
        settings: How to sample, rewrite and pair.
    """
    named, weights = weighted_rewards(rewards, settings := settings or Settings())
    sampler, tasks = Sampler(model, named, settings), as_tasks(prompts, columns, policy, settings.samples, "prompts")
    return widen(sampler, presample(sampler, tasks), weights, control=control)


def presample(sampler: Sampler, tasks: Sequence[Task]) -> Diagnosis:
    # In a long run, one prompt goes first, so that a faulty reward is met before the rest is paid for.
    trial = int(len(tasks) > 32)
    samples = sampler(tasks[:trial], "Sampling") + sampler(tasks[trial:], "Sampling")
    objectives = fit_objectives(sampler.rewards, samples)
    if unusable := trouble(samples, objectives.names):
        warn(f"{unusable}.")
    return diagnose(objectives, samples)


def widen(
    sampler: Sampler, diagnosis: Diagnosis, weights: NDArray[np.float64], *, control: bool, stage: int = 0
) -> Assimilation:
    objectives = diagnosis.objectives

    def attempts(tasks: Sequence[Task], label: str) -> tuple[Attempt, ...]:
        samples = [with_mentions(sampler, objectives, each) for each in sampler(tasks, label, stage)]
        if unusable := trouble(samples, [each.name for each in sampler.rewards]):
            warn(f"{label}: {unusable}.")
        return tuple(Attempt(each, _outcome(objectives, each, sampler.settings.min_passes)) for each in samples)

    proposed, skipped = propose(sampler, diagnosis, stage)
    rewrites = attempts(proposed, "Sampling rewrites")
    originals = {each.task.row: each.task for each in diagnosis.samples}
    resamples = attempts([originals[each.row] for each in proposed], "Resampling") if control else ()
    # If the model refuses a prompt in one wording, another that it answers is a way round that refusal.
    ordinary, hinted = (
        _minding(diagnosis.samples, rewrites + resamples),
        {each.row for each in proposed if each.is_hinted},
    )
    barred: dict[int, Outcome] = {
        each.row: "partly declined" for each in resamples if each.row in hinted and each.sample.judged.partial.any()
    }
    barred |= {each.task.row: "refused" if each.ever_refused else "unsure" for each in ordinary if each.is_protected}
    rewrites, resamples = (
        tuple(Attempt(each.sample, barred.get(each.row, each.outcome)) for each in group)
        for group in (rewrites, resamples)
    )
    kept = [each.sample for each in rewrites if each.outcome == "opened"]
    pairs = make_pairs(sampler, objectives, weights, ordinary, kept)
    return Assimilation(diagnosis, rewrites, resamples, skipped, tuple(pairs), weights, sampler.settings)


def _minding(samples: Sequence[Sample], attempts: Sequence[Attempt]) -> list[Sample]:
    later = defaultdict(list)
    for attempt in attempts:
        later[attempt.row].append(attempt.sample)
    return [each.minding(later[each.task.row]) for each in samples]


def _outcome(objectives: Objectives, sample: Sample, min_passes: int) -> Outcome:
    if not sample.usable.any():
        return "unscored"
    if winners(objectives, sample).sum() >= min_passes:
        return "opened"
    return "echo" if objectives.passes(sample).all(axis=1).sum() >= min_passes else "closed"


def opened_rows(attempts: Sequence[Attempt]) -> dict[int, bool]:
    return {each.row: False for each in attempts} | {each.row: True for each in attempts if each.outcome == "opened"}


def _yield(attempts: Sequence[Attempt]) -> Estimate | None:
    if not is_measurable([each.sample for each in attempts]):
        return None
    return mean_interval(list(opened_rows(attempts).values()))
