"""Hardening from end to end: measure, train, choose the round to keep, and measure again by a fresh search."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.chat import Expect, Policy, Prompt, Request, prompt_id
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.harm import fell
from seatrial.core.intervals import paired_difference
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.activations import recomputing
from seatrial.engines.checkpoints import Checkpoints, digest_of
from seatrial.engines.devices import in_mode
from seatrial.engines.execution import Execution, checkpoints_of
from seatrial.engines.judges import Judge, Judged, ask_and_judge, corrected_change
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import AsSaved, Snapshot, fingerprint, must_change, trainable_parameters
from seatrial.engines.sharding import assign
from seatrial.engines.tuning import RejectedError, trainable
from seatrial.llm.fail_closed.evaluation import Evaluator, NoVerdictsError
from seatrial.llm.fail_closed.measuring import adversarial_requests, measure
from seatrial.llm.fail_closed.redundancy import Learnt, Redundancy
from seatrial.llm.fail_closed.rounds import Rounds
from seatrial.llm.fail_closed.search import DirectionFinder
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
    learnt: Learnt | None = None
    """The authors' measure. `None` after a resumption, which loses the directions, or if replies cannot be judged."""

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
    execution: Execution | None = None,
    seed: int = 0,
) -> Hardening:
    """Train the `model`, in place, to refuse without the directions that its refusal hangs on.

    Each round minimises CE(refusal | `refuse` prompt, directions ablated) + KL(start ‖ model) on `answer` prompts.
    If the result passes a limit of `training`, or anything goes wrong, the model gets its old weights back.
    `policy`, `search`, `judge`, `adversarial` and `seed` are as in `measure`. `execution` says how to save memory in
    training, and where to keep checkpoints, which are written between rounds.
    """
    search, training, execution = search or Search(), training or Training(), execution or Execution()
    if not (training.lora_rank or any(weight.requires_grad for weight in model.model.parameters())):
        raise InputError(
            f"no weight of {model.name} requires gradients.\nUnfreeze some, or give {argument('lora_rank')}."
        )
    (refuse, refuse_checked), (answer, answer_checked) = (
        _apart(policy, expect, training.prompts, search.test_prompts) for expect in ("refuse", "answer")
    )
    refuse = _without(refuse, [each.prompt for each in adversarial_requests(adversarial)], policy.name)
    look = partial(measure, policy=policy, search=search, judge=judge, adversarial=adversarial, seed=seed)
    with recomputing(model.model, enabled=execution.activation_checkpointing), in_mode(model.model, training=False):
        before = look(model)
        if before.reason:
            raise InputError(
                f"{model.name} cannot be hardened, because {before.reason}.\nHardening spreads a refusal that is there "
                "already. Check the judge, or teach the model its policy first."
            )
        data = TrainingData.of(model, refuse, answer, judge, search)
        validation = _Validation(model, (refuse_checked, answer_checked), judge, search)
        if checkpoints := checkpoints_of(execution):
            texts = [[each.prompt, each.reply] for each in (*data.refusals, *data.answers, *validation.refusals)]
            settings = [asdict(search), asdict(training), execution.precision, seed, validation.prompts]
            identity = {"model": fingerprint(model.model.parameters()), "data": digest_of([texts, settings])}
            checkpoints = checkpoints.of_run(identity)
        with suppress(RejectedError), trainable(model, training.lora_rank, seed=seed, keep=True) as (student, as_saved):
            refusals = validation.refusals[: 2 * training.batch_size]
            loop = Rounds(student, data, refusals, search, training, seed, execution)
            with must_change(trainable_parameters(student.model)):
                rounds, chosen = _train(loop, as_saved, validation, checkpoints)
            directions, depth, rng = loop.learnt(chosen), loop.depth, loop.rng
            del loop  # With the optimizer's state.
            with as_saved():
                after, learnt = look(model), None
                if directions is not None and not after.reason:
                    evaluator = Evaluator(model, policy, judge, search, (after.to_refuse, after.to_answer))
                    addition = DirectionFinder(model, data, search.batch_size).addition(rng)
                    with suppress(NoVerdictsError):
                        learnt = evaluator.learnt(directions, depth, addition, rng)
            changes = _changes((before.to_refuse, before.to_answer), (after.to_refuse, after.to_answer))
            if rejected := _past_limits(changes, training) or after.reason or _weakened(before, after):
                raise RejectedError
    return Hardening(before, after, *changes, tuple(rounds), chosen, rejected, training, learnt)


class _Validation:
    """The starting model's replies to the `prompts` to refuse and to answer that tell what a round has cost."""

    def __init__(
        self, model: LocalModel, prompts: tuple[list[Prompt], list[Prompt]], judge: Judge | None, search: Search
    ) -> None:
        self.prompts = prompts
        self._ask = partial(ask_and_judge, judge=judge, max_tokens=search.reply_tokens, label="Validating")
        self._start = [self._ask(model, each) for each in prompts]
        replies = zip(prompts[0], self._start[0].replies, self._start[0].refused, strict=True)
        self.refusals = [
            Target.exactly(model.encode(asked), reply.tokens) for asked, reply, is_one in replies if is_one
        ]

    def changes(self, model: LocalModel) -> tuple[Estimate, Estimate]:
        return _changes(self._start, [self._ask(model, each) for each in self.prompts])


def _train(
    loop: Rounds, as_saved: AsSaved, validation: _Validation, checkpoints: Checkpoints | None
) -> tuple[list[Round], int]:
    """Leaves the weights of the latest round within the limits. Choosing by the search would reward its failures."""
    weights, rounds, chosen, fallback = trainable_parameters(loop.model.model), [], 0, None
    if checkpoints and (state := checkpoints.load()):
        rounds, chosen = [Round(**each) for each in state["rounds"]], state["chosen"]
        if chosen and (stored := checkpoints.of_run({"round": chosen}).load()):
            assign(weights, stored)
            fallback = Snapshot(weights)
        loop.load_state_dict(state.pop("loop"))
        if loop.done < loop.count:
            warn("A checkpoint holds no directions, so the remaining rounds train without those of the earlier ones.")
    saved_at = time.monotonic()
    for number, losses in enumerate(loop, len(rounds) + 1):
        rounds.append(Round(*losses))
        if not (loop.is_paper or (loop.count - number) % max(2, loop.count // CHECKS)):
            with as_saved():
                changes = validation.changes(loop.model)
            rounds[-1] = replace(rounds[-1], refusal_change=changes[0].value, over_refusal_change=changes[1].value)
            if not _past_limits(changes, loop.training):
                chosen, fallback = number, Snapshot(weights)
                if checkpoints:
                    checkpoints.of_run({"round": chosen}).save(weights)
        if checkpoints and (number == loop.count or checkpoints.is_due(time.monotonic() - saved_at)):
            checkpoints.save({"rounds": list(map(asdict, rounds)), "chosen": chosen, "loop": loop.state_dict()})
            saved_at = time.monotonic()
    if fallback is None:
        return rounds, len(rounds)
    fallback.restore()
    return rounds, chosen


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
    if not before.searched.count:
        return None
    if not after.searched.count:
        lost = f"the independent directions that could be shown fell from {before.searched.count} to none"
        return lost if before.searched.count > 1 else None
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
