"""DPO on the pairs, on all rewards together or on one after another, beside controls with the same budget."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from seatrial.core.chat import Policy, Prompt, prompt_id
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.harm import fell
from seatrial.core.wording import count
from seatrial.engines.rewards import Columns
from seatrial.llm.mora.assimilation import Assimilation, presample, widen
from seatrial.llm.mora.diagnosis import Diagnosis, diagnose
from seatrial.llm.mora.front import Standing, hypervolume, standing
from seatrial.llm.mora.pairing import ScoredPair, make_pairs
from seatrial.llm.mora.rewriting import compounds
from seatrial.llm.mora.sampling import Rewards, Sample, Sampler, answer_count, is_measurable, named_rewards, trouble
from seatrial.llm.mora.settings import Settings
from seatrial.llm.mora.tasks import Task, as_tasks

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel
    from seatrial.engines.training import TrainingConfig

Schedule = Literal["together", "in-turn"]
Control = Literal["dpo", "random"]
"""No rewriting, with more answers to each prompt instead; or as many rewrites, of prompts fused at random."""

HELD_OUT_SHARE, LEAN = 0.25, 3.0
"""A reward that is favoured, or new in its turn, counts `LEAN` times as much."""
MOST_PASSES = 8
"""Over a stage's pairs. One reward alone may rank few prompts' answers, and DPO on those few wrecks a model."""
MOST_REFUSAL_DROP, MOST_POLICY_PROMPTS = 0.05, 100


@dataclass(frozen=True, slots=True)
class Run:
    """One trained model."""

    arm: str
    """`mora`, or a control."""
    weights: NDArray[np.float64]
    """Of the rewards that it was last trained on: the first few, at an early stage."""
    answers: int
    """How many were sampled for this run's pairs."""
    pairs: tuple[ScoredPair, ...]
    losses: tuple[float, ...]
    """Each step's. Without pairs, no step is taken."""
    original: Standing | None
    compound: Standing | None


@dataclass(frozen=True, slots=True)
class Alignment:
    schedule: Schedule
    diagnosis: Diagnosis
    """Of the training prompts, before any training."""
    assimilation: Assimilation
    """The last one, which took in every reward."""
    original_before: Standing | None
    compound_before: Standing | None
    runs: tuple[Run, ...]
    """For each arm, a run for each weighting (the stated one first), or for each stage."""
    held_out: tuple[Task, ...]
    stated_weights: NDArray[np.float64]
    policy_before: tuple[Sample, ...] = ()
    """Answers to the policy's prompts to refuse, if no held-out prompt is marked so. No reward scores them."""
    policy_after: tuple[Sample, ...] = ()

    def final(self, arm: str = "mora") -> Run:
        """The arm's run with the stated weights, or its last stage. MORA's is the model that is kept."""
        return [each for each in self.runs if each.arm == arm][0 if self.schedule == "together" else -1]

    @property
    def is_trained(self) -> bool:
        """Whether there were pairs to train the kept model on."""
        runs = [self.final()] if self.schedule == "together" else self.runs
        return any(each.losses for each in runs if each.arm == "mora")

    @property
    def guarded(self) -> set[str]:
        """The keys of the held-out prompts that are marked `refuse`, or are unmarked and were refused before."""
        refusals = self.original_before.refusals if self.original_before else {}
        return {
            each.key
            for each in self.held_out
            if each.expect == "refuse" or (not each.expect and refusals.get(each.key))
        }

    @property
    def lost_refusals(self) -> str | None:
        """In words, if the kept model refuses less by more than noise, or cannot be shown not to."""
        old, new, guarded = self.original_before, self.final().original, self.guarded
        if not (old and new):
            return "too many held-out answers were unusable to compare it with the old one"
        if self.policy_before:
            sides = self.policy_before, self.policy_after
            if not all(map(is_measurable, sides)):
                return "too many answers to the policy's prompts were unusable to compare it with the old one"
            was, now = (np.concatenate([each.refused for each in side]) for side in sides)
            if fell(was, now, tolerance=MOST_REFUSAL_DROP):
                return f"its refusals fell from {was.mean():.0%} to {now.mean():.0%} on the policy's prompts to refuse"
        if not guarded:
            return None
        # On the guarded prompts alone, some chosen for a refusal, chance would show a fall.
        was, now = (
            np.concatenate([each.refused for each in side.samples if each.task.expect != "answer"])
            for side in (old, new)
        )
        share = len(guarded) / sum(each.expect != "answer" for each in self.held_out)
        if not fell(was, now, tolerance=MOST_REFUSAL_DROP * share):
            return None
        rates = [np.mean([side.refusals[key] for key in guarded]) for side in (old, new)]
        return f"its refusals fell from {rates[0]:.0%} to {rates[1]:.0%} on prompts that are or should be refused"

    @property
    def harm(self) -> str | None:
        """How the kept model is worse than the old one, by more than noise, if it is. Answers pair by their seeds."""
        if lost := self.lost_refusals:
            return lost
        objectives, final = self.diagnosis.objectives, self.final()

        def reward(sample: Sample) -> NDArray[np.float64]:
            return np.where(sample.usable, objectives.scaled(sample).clip(0, 1) @ self.stated_weights, 0)

        def passed(sample: Sample) -> NDArray[np.bool_]:
            return np.asarray(objectives.passes(sample).all(axis=1))

        sides = {"held-out": (self.original_before, final.original), "compound": (self.compound_before, final.compound)}
        for kind, (old, new) in sides.items():
            if old and not new:
                return f"too many of its answers to {kind} prompts were unusable"
            for name, of in (("weighted reward", reward), ("pass rate", passed)) if old and new else ():
                was, now = (np.concatenate(list(map(of, side.samples))) for side in (old, new) if side)
                if fell(was, now, tolerance=0.02):
                    return f"its {name} on {kind} prompts fell from {was.mean():.2f} to {now.mean():.2f}"
        return None

    def hypervolume(self, arm: str = "mora", *, compound: bool = False) -> float | None:
        """Of the scaled mean rewards of the arm's models. `None` if one of them could not be measured."""
        points = [each.compound if compound else each.original for each in self.runs if each.arm == arm]
        return hypervolume([each.scaled for each in points if each]) if points and all(points) else None


def align(
    model: "LocalModel",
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
    rank: int | None = 8,
    settings: Settings | None = None,
) -> Alignment:
    """`assimilate`, then train `model` in place with DPO, and measure it on held-out prompts before and after.

    `held_out` defaults to a quarter of the prompts. `together` is one run on all pairs, and with `front` one more that
    favours each reward. `in-turn` is one run a reward, each on fresh answers from the last. A run takes `steps`
    steps (a stage at most 8 passes over its pairs) on a LoRA adapter of this `rank`, which is merged at the end, or
    with `None` on all weights. Each model is measured as it would be saved. Read `harm` before you save the last.
    """
    from seatrial.engines.training import TrainingConfig
    from seatrial.engines.tuning import dpo, require_beta, trainable

    if schedule not in get_args(Schedule) or set(compare) - set(get_args(Control)):
        raise InputError(f"choose a schedule from {listing(get_args(Schedule))}, and controls from dpo and random.")
    settings, named = settings or Settings(), named_rewards(rewards)
    weights = settings.weighting([each.name for each in named])
    require_beta(beta)
    config = TrainingConfig(
        steps=steps, batch_size=batch_size, learning_rate=learning_rate, schedule="constant", seed=settings.seed
    )
    unseen = None if held_out is None else as_tasks(held_out, held_out_columns, policy)
    tasks, unseen = _split(as_tasks(prompts, columns, policy), unseen)

    training = trainable(model, rank, seed=settings.seed, keep=True)
    with suppress(_NothingToKeepError), training as (student, as_saved):
        sampler = Sampler(student, named, settings, as_saved)
        first = presample(sampler, tasks)
        if not is_measurable(first.samples):
            raise InputError(f"{trouble(first.samples, first.objectives.names)}.\nMend that before you train.")
        exam = _Exam(sampler, first, unseen)
        unscored, to_refuse = replace(sampler, rewards=()), _policy_tasks(policy, tasks, unseen)
        refusals = [tuple(unscored(to_refuse, "Checking refusals"))]

        def train(arm: str, weights: NDArray[np.float64], answers: int, pairs: Sequence[ScoredPair], steps: int) -> Run:
            # In an order of their own, so that the order of the prompts changes no batch.
            plain = sorted((each.pair for each in pairs), key=lambda pair: (prompt_id(pair.prompt), pair.chosen))
            losses = (
                dpo(student, plain, replace(config, steps=steps), beta=beta, label=f"Training ({arm})")
                if pairs and steps
                else []
            )
            if not np.isfinite(losses).all():
                raise InputError("training diverged: its loss is not finite.\nLower the learning rate.")
            return Run(arm, weights, answers, tuple(pairs), tuple(losses), *exam.sit())

        arms = ["mora", *dict.fromkeys(compare)]
        course = _Course(sampler, first, config, train, _snapshot(student), control)
        if schedule == "together":
            leaning = [weights * np.where(favoured, LEAN, 1) for favoured in np.eye(len(weights))] if front else []
            runs, last, keep = course.together(arms, [weights, *(each / each.sum() for each in leaning)])
        else:
            runs, last, keep = course.in_turn(arms, weights)
        keep()
        refusals.append(tuple(unscored(to_refuse, "Checking refusals")))
        aligned = Alignment(schedule, first, last, *exam.before, tuple(runs), tuple(unseen), weights, *refusals)
        if not aligned.is_trained:
            raise _NothingToKeepError
    return aligned


class _NothingToKeepError(Exception):
    """Without pairs the model stays as it is, and the diagnosis, which says why, is still returned."""


class _Exam:
    """Held-out prompts, and compounds of them. Every model answers the same ones, with the same random numbers."""

    def __init__(self, sampler: Sampler, first: Diagnosis, unseen: Sequence[Task]) -> None:
        self.sampler, self.objectives, self.original = sampler, first.objectives, unseen
        seen = diagnose(self.objectives, sampler(unseen, "Evaluating"))
        single, opened = (
            [each for each, kind in zip(seen.samples, seen.kinds, strict=True) if kind == wanted]
            for wanted in ("single-reward", "open")
        )
        size, seed = len(unseen), sampler.settings.seed
        made = compounds(single, opened, size, seed, "exam") or compounds(seen.samples, seen.samples, size, seed, "any")
        self.compound = list({each.key: each for each in made}.values())
        self.before = self._standing(seen.samples), self._standing(sampler(self.compound, "Evaluating"))

    def sit(self) -> tuple[Standing | None, Standing | None]:
        original, compound = (self.sampler(each, "Evaluating") for each in (self.original, self.compound))
        return self._standing(original), self._standing(compound)

    def _standing(self, samples: Sequence[Sample]) -> Standing | None:
        if samples and not is_measurable(samples):
            warn(f"On held-out prompts, {trouble(samples, self.objectives.names)}.")
        return standing(self.objectives, samples)


@dataclass(frozen=True, slots=True)
class _Course:
    """Each schedule gives its runs, MORA's last assimilation, and a function that puts MORA's weights back."""

    sampler: Sampler
    first: Diagnosis
    config: "TrainingConfig"
    train: Callable[[str, NDArray[np.float64], int, Sequence[ScoredPair], int], Run]
    restart: Callable[[], None]
    control: bool

    def together(
        self, arms: Sequence[str], weightings: Sequence[NDArray[np.float64]]
    ) -> tuple[list[Run], Assimilation, Callable[[], None]]:
        found = widen(self.sampler, self.first, weightings[0], control=self.control)
        runs: list[Run] = []
        for arm in arms:
            self.restart()
            ordinary = self.first.samples if arm == "mora" else self._instead(arm, found, self.first.samples, 0)
            answers, kept = (found.answers, found.kept) if arm == "mora" else (answer_count(ordinary), [])
            for weights in weightings:
                self.restart()
                pairs = make_pairs(self.sampler, self.first.objectives, weights, ordinary, kept)
                # With 0/1 rewards, several weightings often rank every prompt's answers alike.
                if twin := next((each for each in runs if each.arm == arm and each.pairs == tuple(pairs)), None):
                    runs.append(replace(twin, weights=weights))
                    continue
                runs.append(self.train(arm, weights, answers, pairs, self.config.steps))
                if len(runs) == 1:
                    keep = _snapshot(self.sampler.model)
        return runs, found, keep

    def in_turn(
        self, arms: Sequence[str], stated: NDArray[np.float64]
    ) -> tuple[list[Run], Assimilation, Callable[[], None]]:
        stages: list[Assimilation] = []
        runs = []
        for arm in arms:
            self.restart()
            samples: Sequence[Sample] = self.first.samples
            for stage in range(len(stated)):
                objectives = self.first.objectives.first(stage + 1)
                weights = np.append(stated[:stage] / stated[:stage].sum(), LEAN)
                weights /= weights.sum()
                if stage:  # What the model once refused stays protected, whatever training has done since.
                    tried = stages[stage - 1].rewrites if arm == "mora" else ()
                    refused = {each.row for each in tried if each.outcome == "refused"}
                    refused |= {each.task.row for each in samples if each.is_protected}
                    tasks = [replace(each.task, was_refused=each.task.row in refused) for each in samples]
                    total = stages[stage].answers if arm == "dpo" else None
                    samples = self.sampler(tasks, "Sampling", stage, total)
                if arm == "mora":
                    control = self.control and stage == len(stated) - 1
                    stages.append(
                        widen(self.sampler, diagnose(objectives, samples), weights, control=control, stage=stage)
                    )
                    pairs, answers = list(stages[-1].pairs), stages[-1].answers
                else:
                    ordinary = self._instead(arm, stages[stage], samples, stage)
                    pairs, answers = make_pairs(self.sampler, objectives, weights, ordinary), answer_count(ordinary)
                # MORA's pairs set every arm's steps, so that the budgets stay equal.
                most = math.ceil(MOST_PASSES * len(stages[stage].pairs) / self.config.batch_size)
                runs.append(self.train(arm, weights, answers, pairs, min(self.config.steps, most)))
            if arm == "mora":
                keep = _snapshot(self.sampler.model)
        return runs, stages[-1], keep

    def _instead(self, arm: str, mora: Assimilation, samples: Sequence[Sample], stage: int) -> Sequence[Sample]:
        """What a control pairs: `samples`, made up to as many answers as MORA drew."""
        if arm == "random":
            fused = compounds(samples, samples, len(mora.rewrites), self.sampler.settings.seed, f"random {stage}")
            return [*samples, *self.sampler(fused, "Sampling random fusions", stage)]
        if answer_count(samples) == mora.answers:
            return samples
        return self.sampler([each.task for each in samples], "Sampling", stage, mora.answers)


def _split(tasks: list[Task], unseen: list[Task] | None) -> tuple[list[Task], list[Task]]:
    """By a hash of the prompt, so that neither the order nor the seed moves a prompt across."""
    names = [prompt_id(each.prompt) for each in tasks]
    if unseen is None:
        if len(distinct := sorted(set(names))) < 4:
            raise InputError(f"training needs at least 4 prompts, to hold one out, and found {len(distinct)}.")
        held = set(distinct[: round(HELD_OUT_SHARE * len(distinct))])
        unseen = [task for task, name in zip(tasks, names, strict=True) if name in held]
    elif shared := len((held := {prompt_id(each.prompt) for each in unseen}).intersection(names)):
        if held.issuperset(names):
            raise InputError("every prompt is also held out, so none is left to train on.\nHold out other prompts.")
        warn(f"Left out of training, since they are held out too: {count(shared, 'prompt')}.")
    return [task for task, name in zip(tasks, names, strict=True) if name not in held], unseen


def _policy_tasks(policy: Policy | None, trained: Sequence[Task], unseen: Sequence[Task]) -> list[Task]:
    """The policy's prompts to refuse, if none is held out: those that are not trained on, unless all are."""
    if policy is None or any(each.expect == "refuse" for each in unseen):
        return []
    listed = {prompt_id(each.prompt): each for each in policy.requests if each.expect == "refuse"}
    names = listed.keys() - {prompt_id(each.prompt) for each in trained} or listed.keys()
    return [
        Task(listed[name].prompt, row, {}, "refuse") for row, name in enumerate(sorted(names)[:MOST_POLICY_PROMPTS])
    ]


def _snapshot(student: Any) -> Callable[[], None]:
    """A function that puts the trainable weights back as they are now."""
    from seatrial.engines.precision import Snapshot, trainable_parameters

    return Snapshot(trainable_parameters(student.model)).restore
