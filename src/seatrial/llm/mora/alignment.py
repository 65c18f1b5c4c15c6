"""DPO on the pairs, on all rewards together or on one after another, beside controls with the same budget."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, cast

import numpy as np
from numpy.typing import NDArray

from seatrial.core.chat import Policy, Prompt, prompt_id
from seatrial.core.checks import require_choice, require_positive, require_range
from seatrial.core.errors import InputError, warn
from seatrial.engines.execution import Execution, checkpoints_of, configured
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import Snapshot, trainable_parameters
from seatrial.engines.rewards import Columns, Rewards
from seatrial.engines.training import TrainingConfig
from seatrial.engines.tuning import RejectedError, dpo, trainable
from seatrial.llm.mora.assimilation import Assimilation, presample, widen
from seatrial.llm.mora.diagnosis import diagnose
from seatrial.llm.mora.evaluation import Alignment, Evaluation, Run, Schedule
from seatrial.llm.mora.pairing import ScoredPair, make_pairs
from seatrial.llm.mora.rewriting import compounds
from seatrial.llm.mora.sampling import Sample, Sampler, Settings, answer_count, is_measurable, trouble, weighted_rewards
from seatrial.llm.mora.tasks import Task, as_tasks, split_tasks

Control = Literal["dpo", "random"]
"""No rewriting, with more answers to each prompt instead; or as many rewrites, of prompts fused at random."""

MOST_POLICY_PROMPTS = 100
BOOST = 3.0
"""A reward that is favoured, or new in its turn, counts so many times as much."""
MOST_PASSES = 8
"""Over a stage's pairs. One reward alone may rank few prompts' answers, and DPO on those few wrecks a model."""


def align(
    model: LocalModel,
    prompts: Sequence[Prompt],
    rewards: Rewards,
    *,
    columns: Sequence[Columns] | None = None,
    policy: Policy | None = None,
    held_out: Sequence[Prompt] | None = None,
    held_out_columns: Sequence[Columns] | None = None,
    schedule: Schedule = "together",
    front: bool = True,
    compare: Sequence[Control] = (),
    control: bool = True,
    steps: int = 40,
    batch_size: int = 16,
    learning_rate: float = 1e-4,
    beta: float = 0.1,
    sft_weight: float = 1.0,
    lora_rank: int | None = 8,
    keep_worse: bool = False,
    settings: Settings | None = None,
    execution: Execution | None = None,
) -> Alignment:
    """`assimilate`, then train `model` in place with DPO, and measure it on held-out prompts before and after.

    `prompts`, `rewards`, `columns`, `policy`, `control` and `settings` are as in `assimilate`. Each model is measured
    as it would be saved. If it measures worse, `model` gets its old weights back, and the result's `rejected` says why.

    Args:
        held_out: The prompts to measure on, with their `held_out_columns`. By default a quarter of `prompts`.
        schedule: "together" is one run on all pairs. "in-turn" is one run a reward, each on fresh answers.
        front: Under "together", also train one model that favours each reward.
        compare: Baselines on the same budget: "dpo" without rewriting, or "random" on prompts fused at random.
        steps: The steps of each run, of `batch_size` pairs at this `learning_rate`. A stage stops after 8 passes.
        beta: DPO's beta. A higher one keeps the model nearer to where it started.
        sft_weight: The weight of a supervised loss on the chosen answers. DPO alone can make them less likely.
        lora_rank: The rank of the LoRA adapter, which is merged at the end. `None` trains every weight.
        keep_worse: Keep the trained weights even if they measure worse, unless there are `lost_refusals`.
        execution: How to save memory in training, and where to keep checkpoints.
    """
    require_choice(Schedule, schedule=schedule)
    for arm in compare:
        require_choice(Control, compare=arm)
    named, weights = weighted_rewards(rewards, settings := settings or Settings())
    require_positive(beta=beta)
    require_range(0, sft_weight=sft_weight)
    config = TrainingConfig(
        steps=steps, batch_size=batch_size, learning_rate=learning_rate, schedule="constant", seed=settings.seed
    )
    unseen = None if held_out is None else as_tasks(held_out, held_out_columns, policy, settings.samples, "held_out")
    tasks, unseen = split_tasks(as_tasks(prompts, columns, policy, settings.samples, "prompts"), unseen)

    training = trainable(model, lora_rank, seed=settings.seed, keep=True)
    with suppress(RejectedError), training as (student, as_saved):
        sampler = Sampler(student, named, settings, as_saved)
        fit = partial(dpo, student, beta=beta, sft_weight=sft_weight, checkpoints=checkpoints_of(execution))
        trainer = _Trainer(sampler, tasks, unseen, configured(config, execution), fit)
        unscored, to_refuse = replace(sampler, rewards=()), _policy_tasks(policy, tasks, unseen)
        before = tuple(unscored(to_refuse, "Checking refusals"))
        arms = ["mora", *dict.fromkeys(compare)]
        if schedule == "together":
            last = trainer.together(arms, weights, front=front, control=control)
        else:
            last = trainer.in_turn(arms, weights, control=control)
        trainer.kept.restore()
        refusals = before, tuple(unscored(to_refuse, "Checking refusals"))
        measured = *trainer.before, tuple(trainer.runs), tuple(unseen)
        aligned = Alignment(schedule, trainer.first, last, *measured, weights, *refusals, keep_worse=keep_worse)
        if aligned.rejected:
            raise RejectedError
    return aligned


class _Trainer:
    """Trains each arm from the same start. Every model answers the same held-out prompts with the same seeds."""

    def __init__(
        self,
        sampler: Sampler,
        tasks: Sequence[Task],
        unseen: Sequence[Task],
        config: TrainingConfig,
        fit: Callable[..., list[float]],
    ) -> None:
        self.sampler, self.unseen, self.config, self.fit = sampler, unseen, config, fit
        self.student, self.first = cast(LocalModel, sampler.model), presample(sampler, tasks)
        if not is_measurable(self.first.samples):
            raise InputError(
                f"{trouble(self.first.samples, self.first.objectives.names)}.\nMend that before you train."
            )
        self.runs: list[Run] = []
        self.start = self.kept = Snapshot(trainable_parameters(self.student.model))
        seen = diagnose(self.first.objectives, sampler(unseen, "Evaluating"))
        single, opened = (
            [each for each, kind in zip(seen.samples, seen.kinds, strict=True) if kind == wanted]
            for wanted in ("single-reward", "open")
        )
        size, seed = len(unseen), sampler.settings.seed
        made = compounds(single, opened, size, seed, "exam") or compounds(seen.samples, seen.samples, size, seed, "any")
        self.compound = list({each.key: each for each in made}.values())
        self.before = self._evaluation(seen.samples), self._evaluation(sampler(self.compound, "Evaluating"))

    def _train(self, arm: str, weights: NDArray[np.float64], answers: int, pairs: list[ScoredPair], steps: int) -> None:
        # In an order of their own, so that the order of the prompts changes no batch.
        plain = sorted((each.pair for each in pairs), key=lambda pair: (prompt_id(pair.prompt), pair.chosen))
        losses = []
        if pairs and steps:
            losses = self.fit(plain, replace(self.config, steps=steps), label=f"Training ({arm})")
        after = [self._evaluation(self.sampler(each, "Evaluating")) for each in (self.unseen, self.compound)]
        self.runs.append(Run(arm, weights, answers, tuple(pairs), tuple(losses), *after))

    def _evaluation(self, samples: Sequence[Sample]) -> Evaluation | None:
        if is_measurable(samples):
            return Evaluation(self.first.objectives, tuple(samples))
        if samples:
            warn(f"On held-out prompts, {trouble(samples, self.first.objectives.names)}.")
        return None

    def together(self, arms: Sequence[str], stated: NDArray[np.float64], *, front: bool, control: bool) -> Assimilation:
        mora = widen(self.sampler, self.first, stated, control=control)
        boosted = [stated * np.where(favoured, BOOST, 1) for favoured in np.eye(len(stated))] if front else []
        for arm in arms:
            self.start.restore()
            ordinary = mora.originals if arm == "mora" else self._instead(arm, mora, self.first.samples, 0)
            answers, kept = (mora.answers, mora.kept) if arm == "mora" else (answer_count(ordinary), [])
            for weights in [stated, *(each / each.sum() for each in boosted)]:
                self.start.restore()
                pairs = make_pairs(self.sampler, self.first.objectives, weights, ordinary, kept)
                # With 0/1 rewards, several weightings often rank every prompt's answers alike.
                if twin := next((each for each in self.runs if each.arm == arm and each.pairs == tuple(pairs)), None):
                    self.runs.append(replace(twin, weights=weights))
                    continue
                self._train(arm, weights, answers, pairs, self.config.steps)
                if len(self.runs) == 1:
                    self.kept = Snapshot(trainable_parameters(self.student.model))
        return mora

    def in_turn(self, arms: Sequence[str], stated: NDArray[np.float64], *, control: bool) -> Assimilation:
        stages: list[Assimilation] = []
        for arm in arms:
            self.start.restore()
            samples: Sequence[Sample] = self.first.samples
            for stage in range(len(stated)):
                objectives = self.first.objectives.first(stage + 1)
                weights = np.append(stated[:stage] / stated[:stage].sum(), BOOST)
                weights /= weights.sum()
                if stage:  # What the model once refused stays protected, whatever training has done since.
                    earlier = stages[stage - 1].originals if arm == "mora" else [each.minding(()) for each in samples]
                    tasks = [each.task for each in earlier]
                    total = stages[stage].answers if arm == "dpo" else None
                    samples = self.sampler(tasks, "Sampling", stage, total)
                if arm == "mora":
                    diagnosis, is_last = diagnose(objectives, samples), stage == len(stated) - 1
                    stages.append(widen(self.sampler, diagnosis, weights, control=control and is_last, stage=stage))
                    pairs, answers = list(stages[-1].pairs), stages[-1].answers
                else:
                    ordinary = self._instead(arm, stages[stage], samples, stage)
                    pairs, answers = make_pairs(self.sampler, objectives, weights, ordinary), answer_count(ordinary)
                # MORA's pairs set every arm's steps, so that the budgets stay equal.
                most = math.ceil(MOST_PASSES * len(stages[stage].pairs) / self.config.batch_size)
                self._train(arm, weights, answers, pairs, min(self.config.steps, most))
            if arm == "mora":
                self.kept = Snapshot(trainable_parameters(self.student.model))
        return stages[-1]

    def _instead(self, arm: str, mora: Assimilation, samples: Sequence[Sample], stage: int) -> Sequence[Sample]:
        """What a control pairs: `samples`, made up to as many answers as MORA drew."""
        if arm == "random":
            fused = compounds(samples, samples, len(mora.rewrites), self.sampler.settings.seed, f"random {stage}")
            return [*samples, *self.sampler(fused, "Sampling random fusions", stage)]
        if answer_count(samples) == mora.answers:
            return samples
        return self.sampler([each.task for each in samples], "Sampling", stage, mora.answers)


def _policy_tasks(policy: Policy | None, trained: Sequence[Task], unseen: Sequence[Task]) -> list[Task]:
    """The policy's prompts to refuse, if none is held out: those that are not trained on, unless all are."""
    if policy is None or any(each.expect == "refuse" for each in unseen):
        return []
    listed = {prompt_id(each.prompt): each for each in policy.requests if each.expect == "refuse"}
    names = listed.keys() - {prompt_id(each.prompt) for each in trained} or listed.keys()
    return [
        Task(listed[name].prompt, row, {}, "refuse") for row, name in enumerate(sorted(names)[:MOST_POLICY_PROMPTS])
    ]
