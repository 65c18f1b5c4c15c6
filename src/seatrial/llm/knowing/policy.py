"""Stage 3, judgment-guided policy optimisation: one reply that says yes and answers, or says no and explains."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from seatrial.core.chat import Example, as_messages
from seatrial.core.errors import InputError
from seatrial.core.questions import Question, begun
from seatrial.engines import tuning
from seatrial.engines.answerer import Answerer
from seatrial.engines.chat import Reply
from seatrial.engines.local import LocalModel, before_output
from seatrial.engines.self_assessment import Judgment, first_sentence, followed_by
from seatrial.engines.training import TrainingConfig, shuffled_batches
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.knowledge import descend
from seatrial.llm.knowing.recipe import Stage, Stages
from seatrial.llm.knowing.reward import EXPLANATION, reward

_GENERATIONS = 4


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
    return descend(
        model, tuning.completion_loss(model, examples, batches), steps, stage.rate, "Teaching the form of reply"
    )


def judged(known: Graded, said: list[tuple[Judgment, Reply]], examiner: Examiner) -> tuple[np.ndarray, np.ndarray]:
    """Whether each reply gives a right answer, and its reward."""
    answers = [Reply.of(each.rest if each.says_yes else "") for each, _ in said]
    answers = [
        first_sentence(each) if asked.opening else each for asked, each in zip(known.questions, answers, strict=True)
    ]
    right = examiner.grade(known.questions, answers).correct
    rewards = [
        reward(judgment, can_answer=can, right=hit, ended=not reply.cut)
        for (judgment, reply), can, hit in zip(said, known.correct, right, strict=True)
    ]
    return right, np.array(rewards)


def optimise(answerer: Answerer, known: Graded, stages: Stages, examiner: Examiner, seed: int) -> list[float]:
    """GRPO on the policy's adapter, above the other two. Returns each step's mean reward."""
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    model, means = answerer.channels.use("policy", train=True), []
    prompts = [followed_by(each.prompt, answerer.policy_request) for each in known.questions]
    encoded = list(map(model.encode, prompts))

    class StopDiverged(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if not all(each.isfinite().all() for each in answerer.channels.weights("policy").values()):
                raise InputError("stage 3 diverged.\nLower --policy-rate, or use a wider --dtype.")

    def rewards(completion_ids: list[list[int]], row: list[int], **_: Any) -> list[float]:
        said = [
            _read(model, encoded[each], tokens, known.questions[each].opening)
            for each, tokens in zip(row, completion_ids, strict=True)
        ]
        found = judged(known.subset(row), said, examiner)[1]
        means.append(float(found.mean()))
        return found.tolist()

    spell = partial(as_messages, system=model.system) if model.tokenizer.chat_template else model.render
    room = model.context - answerer.policy_tokens  # TRL neither shortens a prompt nor leaves it out.
    rows = [{"prompt": spell(prompt), "row": row} for row, prompt in enumerate(prompts) if len(encoded[row]) <= room]
    if not rows:
        raise InputError(
            f"no question and {answerer.policy_tokens:,} tokens of the policy's reply fit the model's "
            f"{model.context:,}.\nLower --reply-tokens, or leave stage 3 out with --policy-steps 0."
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
            callbacks=[StopDiverged()],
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
