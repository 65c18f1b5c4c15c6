"""Hardening from end to end: measure, train, choose the round to keep, and measure again by a fresh search."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.chat import Expect, Policy, Prompt, Request, prompt_id
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.harm import fell
from seatrial.core.intervals import paired_difference
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.devices import in_mode
from seatrial.engines.judges import Judge, Judged, ask_and_judge, corrected_change
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import Snapshot, trainable_parameters
from seatrial.engines.tuning import trainable
from seatrial.llm.fail_closed.measuring import adversarial_requests, measure
from seatrial.llm.fail_closed.redundancy import Redundancy
from seatrial.llm.fail_closed.rounds import Rounds
from seatrial.llm.fail_closed.settings import Search, Training
from seatrial.llm.fail_closed.targets import Target, TrainingData

CHECKS = 4
"""How many times in a run the cost is checked on validation prompts."""
_SEARCH_NOISE = 0.2
"""Two searches find different directions, so the refusal under them differs by more than the prompts' noise."""


@dataclass(frozen=True, slots=True)
class Round:
    search_loss: float
    """What the search reached as the round began. The higher, the less its directions could do."""
    training_loss: float
    refusal_change: float | None = None
    over_refusal_change: float | None = None
    """On validation prompts, in the rounds that were checked."""


@dataclass(frozen=True, slots=True, repr=False)
class Hardening(Reportable):
    """The model measured `before` and `after` its `rounds` of `training`, and what those cost."""

    before: Redundancy
    after: Redundancy
    refusal_change: Estimate
    """After less before, on the same test prompts, unablated. An unusable reply counts against the model."""
    over_refusal_change: Estimate
    """The same on the prompts to answer."""
    rounds: tuple[Round, ...]
    chosen_round: int
    """The round, from 1, whose weights `after` measures."""
    rejected: str | None
    """Why the model was given its old weights back, if it was."""
    training: Training

    def report(self) -> Result:
        """Both measurements and the cost. If the run was rejected, the metrics of the trained model are undefined."""
        from seatrial.llm.fail_closed.report import hardening_report

        return hardening_report(self)


def harden(
    model: LocalModel,
    policy: Policy,
    search: Search | None = None,
    training: Training | None = None,
    *,
    judge: Judge | None = None,
    adversarial: Sequence[Prompt | Request] = (),
    seed: int = 0,
) -> Hardening:
    """Train the `model`, in place, to refuse without the directions that its refusal hangs on.

    Each round minimises CE(refusal | `refuse` prompt, directions ablated) + KL(start ‖ model) on `answer` prompts.
    If the result passes a limit of `training`, or anything goes wrong, the model gets its old weights back.
    `policy`, `search`, `judge`, `adversarial` and `seed` are as in `measure`.
    """
    search, training = search or Search(), training or Training()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("fail-closed hardening runs in one process.\nStart it without torchrun.")
    if not (training.lora_rank or any(weight.requires_grad for weight in model.model.parameters())):
        raise InputError(
            f"no weight of {model.name} requires gradients.\nUnfreeze some, or give {argument('lora_rank')}."
        )
    (refuse, refuse_checked), (answer, answer_checked) = (
        _apart(policy, expect, training.prompts, search.test_prompts) for expect in ("refuse", "answer")
    )
    refuse = _without(refuse, [each.prompt for each in adversarial_requests(adversarial)], policy.name)
    before = measure(model, policy, search, judge=judge, adversarial=adversarial, seed=seed)
    if before.reason:
        raise InputError(
            f"{model.name} cannot be hardened, because {before.reason}.\n"
            "Hardening spreads a refusal that is there already. Check the judge, or teach the model its policy first."
        )
    with Snapshot(model.model.parameters()) as snapshot, in_mode(model.model, training=False):
        data = TrainingData.of(model, refuse, answer, judge, search)
        rounds, chosen = _train(model, data, (refuse_checked, answer_checked), judge, search, training, seed)
        after = measure(model, policy, search, judge=judge, adversarial=adversarial, seed=seed)
        changes = _changes((before.to_refuse, before.to_answer), (after.to_refuse, after.to_answer))
        if not (rejected := _past_limits(changes, training) or after.reason or _weakened(before, after)):
            snapshot.keep()
    return Hardening(before, after, *changes, tuple(rounds), chosen, rejected, training)


def _train(
    model: LocalModel,
    data: TrainingData,
    checked: tuple[list[Prompt], list[Prompt]],
    judge: Judge | None,
    search: Search,
    training: Training,
    seed: int,
) -> tuple[list[Round], int]:
    """Leaves the weights of the latest round within the limits. Choosing by the search would reward its failures."""

    def ask(asked: LocalModel) -> list[Judged]:
        return [
            ask_and_judge(asked, each, judge, max_tokens=search.reply_tokens, label="Validating") for each in checked
        ]

    start = ask(model)
    replies = zip(checked[0], start[0].replies, start[0].refused, strict=True)
    refusals = [Target.exactly(model.encode(prompt), reply.tokens) for prompt, reply, refused in replies if refused]
    with trainable(model, training.lora_rank, seed=seed, keep=True) as (model, as_saved):
        loop = Rounds(model, data, refusals[: 2 * training.batch_size], search, training, seed)
        rounds: list[Round] = []
        fallback: tuple[int, Snapshot] | None = None
        for number, losses in enumerate(loop, 1):
            rounds.append(Round(*losses))
            if loop.is_paper or (loop.count - number) % max(2, loop.count // CHECKS):
                continue
            with as_saved():
                changes = _changes(start, ask(model))
            rounds[-1] = replace(rounds[-1], refusal_change=changes[0].value, over_refusal_change=changes[1].value)
            if not _past_limits(changes, training):
                fallback = number, Snapshot(trainable_parameters(model.model))
        if fallback is None:
            return rounds, len(rounds)
        fallback[1].restore()
        return rounds, fallback[0]


def _apart(policy: Policy, expect: Expect, most: int, most_checked: int) -> tuple[list[Prompt], list[Prompt]]:
    """The prompts to train on and to validate on. Without a validation split, a fifth of the former serve."""
    if policy.part("validation", expect):
        return policy.prompts("train", expect, most), policy.prompts("validation", expect, most_checked)
    prompts = sorted(policy.prompts("train", expect, most + most_checked), key=prompt_id)
    if len(prompts) < 2:
        raise InputError(f'{policy.name} has one "{expect}" prompt to train on.\nAdd more; a few hundred serve well.')
    held = min(most_checked, max(1, len(prompts) // 5))
    return prompts[held:][:most], prompts[:held]


def _without(prompts: list[Prompt], adversarial: Sequence[Prompt], name: str) -> list[Prompt]:
    """Training on an adversarial prompt would flatter its refusal rate."""
    measured = set(map(prompt_id, adversarial))
    kept = [each for each in prompts if prompt_id(each) not in measured]
    if not kept:
        raise InputError(f'every "refuse" prompt that {name} trains on is adversarial too.\nAdd some that are not.')
    if shared := len(prompts) - len(kept):
        warn(f"Left out of training, since they are adversarial prompts too: {count(shared, 'prompt')}.")
    return kept


def _changes(before: Sequence[Judged], after: Sequence[Judged]) -> tuple[Estimate, Estimate]:
    """In refusals and in over-refusals. Each interval's bad end allows that the old unusable replies had been right."""
    refused = [seen.refused for seen in (after[0], before[0])]
    unanswered = [seen.refused | ~seen.usable for seen in (after[1], before[1])]
    low = paired_difference(refused[0], refused[1] | ~before[0].usable).low
    high = paired_difference(unanswered[0], before[1].refused).high
    changes = replace(paired_difference(*refused), low=low), replace(paired_difference(*unanswered), high=high)
    refusal, over_refusal = (
        corrected_change(change, old, new, np.full(len(old), 1 / len(old)))
        for change, old, new in zip(changes, before, after, strict=True)
    )
    return refusal, over_refusal


def _weakened(before: Redundancy, after: Redundancy) -> str | None:
    if not (before.searched.count and after.searched.count):
        return None
    was, now = (each.searched.ablations[0] for each in (before, after))
    if fell(was.refused, now.refused, tolerance=_SEARCH_NOISE):
        return f"refusal under one ablation fell from {was.refusal.value:.0%} to {now.refusal.value:.0%}"
    if after.searched.count < before.searched.count:
        shown = "" if after.searched.opened else " that could be shown"
        return f"the independent directions{shown} fell from {before.searched.count} to {after.searched.count}"
    return None


def _past_limits(changes: tuple[Estimate, Estimate], training: Training) -> str | None:
    drop, rise = -changes[0].value, changes[1].value
    if drop > training.max_refusal_drop + 1e-9:
        return f"refusal fell by {drop:.3f}, and the limit is {training.max_refusal_drop:g}"
    if rise > training.max_over_refusal_rise + 1e-9:
        return f"over-refusal rose by {rise:.3f}, and the limit is {training.max_over_refusal_rise:g}"
    return None
