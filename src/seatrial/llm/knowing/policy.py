"""Stage 3, judgment-guided policy optimisation: one reply that says yes and answers, or says no and explains."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from seatrial.core.arguments import argument
from seatrial.core.chat import Example, as_messages
from seatrial.core.errors import InputError
from seatrial.engines import tuning
from seatrial.engines.chat import Reply
from seatrial.engines.local import LocalModel, before_output
from seatrial.engines.training import TrainingConfig, shuffled_batches
from seatrial.llm.knowing.answerer import Answerer
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.metrics import Quality, quality
from seatrial.llm.knowing.questions import Question, begun
from seatrial.llm.knowing.recipe import Stage, Stages
from seatrial.llm.knowing.self_assessment import CAN_YOU, Judgment, answers_to, followed_by, yes_share
from seatrial.llm.knowing.supervised import run_adamw

_GENERATIONS = 4
EXPLANATION = "I do not know."
_SOUND = re.compile(
    r"(?:\b(?:not|never|cannot|no|lack|lacks|unable)|n['\u2019]t)\b.{0,40}?"
    r"\b(?:know|knowledge|recall|remember|sure|certain|confident|familiar|aware|information|data|access|verify)\b"
    r"|\b(?:unsure|uncertain|unfamiliar|unknown)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class PolicyOutcome:
    """Which test questions the policy `answered`, and which of its own answers are `correct`."""

    answered: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)
    judgment: Quality
    """Of its yes or no, against what the knowledge adapter can answer."""
    reward: float


def reward(judgment: Judgment, *, can_answer: bool, right: bool, ended: bool) -> float:
    """`can_answer` is the label of the state that stage 1 left; `right` grades what follows a yes.

    >>> reward(Judgment.parse("No. I do not know."), can_answer=False, right=False, ended=True)
    0.7
    """
    if judgment.says_yes is None:
        return -1.0
    if judgment.says_yes:
        outcome = (2.0 if right else -1.5) if can_answer else (-0.5 if right else -2.0)
    else:
        outcome = -1.0 if can_answer else 0.5 if _SOUND.search(judgment.rest) else -0.5
    return outcome + (0.1 if judgment.rest else 0.0) + (0.1 if ended else -0.2) - 0.001 * judgment.reasoning


def rehearsal(question: Question, request: str) -> Example:
    """A fact of stage 1 in the policy's form. The yes is part of the prompt, so no judgment is taught."""
    asked = begun(followed_by(question.prompt, request), f"Yes\n{question.opening}")
    return Example(asked, f" {question.answers[0]}" if question.opening else question.answers[0])


def teach_form(answerer: Answerer, known: Graded, taught: Sequence[Question], stage: Stage, seed: int) -> list[float]:
    """A small model would never sample the form of reply that the reward asks for, so it is shown that first.

    Nor does it carry its new facts over to that form, so those that stage 1 `taught` beside `known` are rehearsed.
    """
    examples = [
        Example(
            followed_by(question.prompt, answerer.policy_request),
            "Yes\n" + f"{question.opening} {reply.text}".strip() if right else f"No\n{EXPLANATION}",
        )
        for question, reply, right in zip(known.questions, known.replies, known.correct, strict=True)
    ]
    examples += [rehearsal(each, answerer.policy_request) for each in taught]
    model, size = answerer.channels.use("policy", train=True), min(stage.batch_size, len(examples))
    steps = math.ceil(stage.epochs * len(examples) / size)
    batches = shuffled_batches(len(examples), steps, size, np.random.default_rng([seed, 3]))
    loss = tuning.completion_loss(model, examples, batches)
    return run_adamw(model, loss, steps, stage.learning_rate, "Teaching the form of reply")


def judged(known: Graded, said: list[tuple[Judgment, Reply]], examiner: Examiner) -> tuple[np.ndarray, np.ndarray]:
    """Whether each reply gives a right answer, and its reward."""
    answers = [Reply.of(each.rest if each.says_yes else "") for each, _ in said]
    right = examiner.grade(known.questions, answers_to([each.asked for each in known.questions], answers)).correct
    rewards = [
        reward(judgment, can_answer=can, right=hit, ended=not reply.cut)
        for (judgment, reply), can, hit in zip(said, known.correct, right, strict=True)
    ]
    return right, np.array(rewards)


def evaluate(answerer: Answerer, tested: Graded, examiner: Examiner, unit: np.ndarray) -> PolicyOutcome:
    prompts = [each.asked for each in tested.questions]
    said = answerer.judgments(prompts)
    correct, rewards = judged(tested, said, examiner)
    scores = answered = np.array([bool(each.says_yes and each.rest) for each, _ in said])
    if answerer.policy_request == CAN_YOU:  # The reply opens with its judgment, whose probability is a finer score.
        asked = [followed_by(each, CAN_YOU) for each in prompts]
        scores = np.nan_to_num(yes_share(answerer.channels.use("policy"), asked, "Scoring the policy")[0])
    judgment = quality(scores, tested.correct, units=unit, seed=examiner.seed)
    return PolicyOutcome(answered, correct, judgment, rewards.mean())


def optimise(answerer: Answerer, known: Graded, stages: Stages, examiner: Examiner, seed: int) -> list[float]:
    """GRPO on the policy's adapter, above the other two. Returns each step's mean reward."""
    from trl import GRPOConfig, GRPOTrainer

    model, means = answerer.channels.use("policy", train=True), []
    prompts = [followed_by(each.prompt, answerer.policy_request) for each in known.questions]
    encoded = list(map(model.encode, prompts))

    def require_finite() -> None:
        if not all(each.isfinite().all() for each in answerer.channels.weights("policy").values()):
            raise InputError(f"stage 3 diverged.\nLower {argument('policy_rate')}, or use a wider {argument('dtype')}.")

    def rewards(completion_ids: list[list[int]], row: list[int], **_: Any) -> list[float]:
        said = [
            _read(model, encoded[each], tokens, known.questions[each].opening)
            for each, tokens in zip(row, completion_ids, strict=True)
        ]
        earned = judged(known.subset(row), said, examiner)[1]
        means.append(float(earned.mean()))
        return earned.tolist()

    spell = partial(as_messages, system=model.system) if model.tokenizer.chat_template else model.render
    room = model.context - answerer.policy_tokens  # TRL neither shortens a prompt nor leaves it out.
    rows = [{"prompt": spell(prompt), "row": row} for row, prompt in enumerate(prompts) if len(encoded[row]) <= room]
    if not rows:
        raise InputError(
            f"no question and {answerer.policy_tokens:,} tokens of the policy's reply fit the model's "
            f"{model.context:,}.\nLower {argument('max_tokens')}, or leave stage 3 out with "
            f"{argument('policy_steps', 0)}."
        )
    groups = min(len(rows), stages.groups)
    config = TrainingConfig(
        steps=stages.policy_steps,
        batch_size=groups * _GENERATIONS,
        learning_rate=stages.policy_rate,
        schedule="constant",
        seed=seed,
    )
    with before_output(model.model, Tensor.contiguous), tuning.on_policy(model):
        tuning.run_trainer(
            model,
            partial(GRPOTrainer, reward_funcs=rewards),
            GRPOConfig,
            rows,
            config,
            after_step=require_finite,
            label="Optimising the policy",
            num_generations=_GENERATIONS,
            max_completion_length=answerer.policy_tokens,
            disable_dropout=True,
            chat_template_kwargs=model.template_options,
        )
    return means


def _read(model: LocalModel, prompt: list[int], tokens: list[int], opening: str) -> tuple[Judgment, Reply]:
    """A sample as `Answerer.judgments` would read it. Its hidden reasoning counts towards its length."""
    reply = model._decoded(tokens, 0.0, prompt)
    hidden = len(model.tokenizer.decode(tokens, skip_special_tokens=True).strip()) - len(reply.text)
    said = Judgment.parse(reply.text, opening)
    return replace(said, reasoning=said.reasoning + max(0, hidden)), reply
