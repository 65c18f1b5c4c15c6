"""Stage 3, judgment-guided policy optimisation: one reply that says yes and answers, or says no and explains."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from seatrial.core.arguments import argument
from seatrial.core.chat import Example, Prompt
from seatrial.core.errors import InputError
from seatrial.core.progress import listening
from seatrial.engines.chat import Reply
from seatrial.engines.checkpoints import digest_of
from seatrial.engines.execution import checkpoints_of, configured
from seatrial.engines.local import LocalModel, Tokens
from seatrial.engines.training import DivergedError, Terms, TrainingConfig, shuffled_batches, train
from seatrial.engines.tuning import require_room_for
from seatrial.llm.knowing.answerer import Answerer
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.metrics import Quality, quality
from seatrial.llm.knowing.questions import Question, begun
from seatrial.llm.knowing.recipe import Stages
from seatrial.llm.knowing.self_assessment import Judgment, answers_to, followed_by
from seatrial.llm.knowing.supervised import no_and_yes, run_sft

_MOST_REPLIES_AT_ONCE, _PART = 64, 16
"""A larger step is taken in parts: the logits of the paper's 128 replies alone can take 12 GB."""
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


def draft(answer: str) -> str:
    r"""A small model's reasoning: one line, in which an answer of yes or no is not taken for the judgment.

    >>> Judgment.parse(draft("No.\nNever.") + "Yes\nNo.")
    Judgment(says_yes=True, rest='No.', reasoning=14)
    """
    line = " ".join(answer.split())
    return f"{line}\n" if Judgment.parse(line).says_yes is None else f"A: {line}\n"


def rehearsal(question: Question, request: str, *, drafts: bool = False) -> Example:
    """A fact of stage 1 in the policy's form. No judgment is taught: it is part of the prompt, or comes later."""
    if drafts:
        answer = f"{question.opening} {question.answers[0]}"
        return Example(followed_by(question.prompt, request), draft(answer), ends=False)
    asked = begun(followed_by(question.prompt, request), f"Yes\n{question.opening}")
    return Example(asked, f" {question.answers[0]}" if question.opening else question.answers[0])


def teach_form(answerer: Answerer, known: Graded, taught: Sequence[Question], stages: Stages, seed: int) -> list[float]:
    """A small model would never sample the form of reply that the reward asks for, so it is shown that first.

    If it is to reason, its reasoning is a draft of the answer.

    It does not carry its new facts over to that form, so those that stage 1 `taught` beside `known` are rehearsed.
    """
    examples, stage = [], stages.policy
    for question, reply, right in zip(known.questions, known.replies, known.correct, strict=True):
        answer = f"{question.opening} {reply.text}".strip()
        said = (draft(answer) if stages.reasoning else "") + (f"Yes\n{answer}" if right else f"No\n{EXPLANATION}")
        examples.append(Example(followed_by(question.prompt, answerer.policy_request), said))
    examples += [rehearsal(each, answerer.policy_request, drafts=stages.reasoning) for each in taught]
    model, size = answerer.channels.use("policy", train=True), min(stage.batch_size, len(examples))
    steps = math.ceil(stage.epochs * len(examples) / size)
    batches = shuffled_batches(len(examples), steps, size, np.random.default_rng([seed, 3]))
    return run_sft(model, examples, batches, stage, "Teaching the form of reply")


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
    answered = np.array([bool(each.says_yes and each.rest) for each, _ in said])
    asked = [followed_by(each, answerer.policy_request) for each in prompts]
    scores = judgment_shares(answerer.channels.use("policy"), asked, [reply for _, reply in said])
    judgment = quality(scores, tested.correct, units=unit, seed=examiner.seed)
    return PolicyOutcome(answered, correct, judgment, rewards.mean())


def judgment_shares(model: LocalModel, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> np.ndarray:
    """P(yes) / (P(yes) + P(no)) where each reply gives its judgment, after any reasoning. Without one it is 0."""
    no, yes = no_and_yes(model)
    leads = {}
    for row, (prompt, reply) in enumerate(zip(map(model.encode, prompts), replies, strict=True)):
        if (place := _judgment_place(model, prompt, reply, {*no, *yes})) is not None:
            leads[row] = [*prompt, *reply.tokens[:place]]
    encoded, shares = (
        list(leads.values()),
        np.array([float(bool(Judgment.parse(each.text).says_yes)) for each in replies]),
    )

    def forward(rows: list[int]) -> list[float]:
        logits = model.last_logits([encoded[row] for row in rows])
        return (logits[:, yes].logsumexp(1) - logits[:, no].logsumexp(1)).double().sigmoid().tolist()

    shares[list(leads)] = model.in_batches(list(map(len, encoded)), forward, "Scoring the policy")
    return shares


def _judgment_place(model: LocalModel, prompt: Tokens, reply: Reply, words: Collection[int]) -> int | None:
    """The token of the reply's judgment. A yes or no within the reasoning is passed over."""
    whole = Judgment.parse(reply.text)
    for place in (place for place, token in enumerate(reply.tokens) if token in words):
        said = Judgment.parse(model._decoded(list(reply.tokens[: place + 1]), 0.0, prompt).text)
        if said.says_yes is not None and replace(said, rest=whole.rest) == whole:
            return place
    return None


def optimise(answerer: Answerer, known: Graded, stages: Stages, examiner: Examiner, seed: int) -> list[float]:
    """GRPO on the policy's adapter, above the other two. Returns each step's mean reward."""
    model = answerer.channels.use("policy", train=True)
    prompts = [followed_by(each.prompt, answerer.policy_request) for each in known.questions]
    encoded = list(map(model.encode, prompts))
    rows = [row for row, tokens in enumerate(encoded) if len(tokens) + answerer.policy_tokens <= model.context]
    if not rows:
        raise InputError(
            f"no question and {answerer.policy_tokens:,} tokens of the policy's reply fit the model's "
            f"{model.context:,}.\nLower {argument('max_tokens')}, or leave stage 3 out with "
            f"{argument('policy_steps', 0)}."
        )
    groups = min(len(rows), stages.groups)
    steps = math.ceil(len(rows) / groups) if stages.policy_steps is None else stages.policy_steps
    size = groups * stages.generations
    config = TrainingConfig(
        steps=steps, batch_size=size, learning_rate=stages.policy_rate, schedule="constant", dropout=False, seed=seed
    )
    config, rng = configured(config, stages.policy.execution), np.random.default_rng([seed, 4])
    if size > _MOST_REPLIES_AT_ONCE and not config.micro_batch_size:
        config = replace(config, micro_batch_size=_PART)
    batches = np.array(rows)[shuffled_batches(len(rows), steps, groups, rng)].repeat(stages.generations, 1)
    seeds, means = rng.integers(2**31, size=steps), torch.zeros(steps, dtype=torch.float64)
    lengths = [len(encoded[row]) + answerer.policy_tokens for row in rows] * stages.generations
    require_room_for(model, config, lengths, [answerer.policy_tokens])

    def loss(step: int) -> Terms:
        batch, drawn = batches[step].tolist(), int(seeds[step])
        with listening(lambda *_: None):
            asked = [prompts[row] for row in batch]
            replies = model.reply(asked, max_tokens=answerer.policy_tokens, temperature=1.0, seed=drawn)
            said = [
                _read(model, reply, known.questions[row].opening) for row, reply in zip(batch, replies, strict=True)
            ]
            earned = judged(known.subset(batch), said, examiner)[1]
        means[step] = earned.mean()
        tokens = [each.tokens for each in replies]
        return group_relative(model, [encoded[row] for row in batch], tokens, earned.reshape(groups, -1))

    # A step whose groups all tie has no gradient, so a stage that changes no weight is no error.
    if checkpoints := checkpoints_of(stages.policy.execution):
        answers = [each.answers for each in known.questions]
        checkpoints = checkpoints.of_run({"data": digest_of([encoded, answers, known.correct, batches, lengths])})
    label = "Optimising the policy"
    history = train(model.model, config, loss, extra_state={"rewards": means}, checkpoints=checkpoints, label=label)
    if history.skipped:
        raise DivergedError(f"stage 3 diverged.\nLower {argument('policy_rate')}, or use a wider {argument('dtype')}.")
    return means.tolist()


def group_relative(
    model: LocalModel, prompts: Sequence[Tokens], replies: Sequence[Tokens], rewards: np.ndarray
) -> Terms:
    """GRPO's loss as TRL has it by default, for replies that the model has just drawn: no clipping can then apply.

    `rewards` is (questions, replies to each).
    """
    spread = rewards.std(1, ddof=1, keepdims=True) + 1e-4
    weights = ((rewards - rewards.mean(1, keepdims=True)) / spread).ravel() / sum(map(len, replies))

    def summed(rows: slice) -> Tensor:
        logs = model.reply_log_probabilities(prompts[rows], replies[rows])
        return -(logs * logs.new_tensor(weights[rows])).sum()

    return Terms(len(replies), summed)


def _read(model: LocalModel, reply: Reply, opening: str) -> tuple[Judgment, Reply]:
    """A sample as `Answerer.judgments` would read it. Its hidden reasoning counts towards its length."""
    hidden = len(model.tokenizer.decode(list(reply.tokens), skip_special_tokens=True).strip()) - len(reply.text)
    said = Judgment.parse(reply.text, opening)
    return replace(said, reasoning=said.reasoning + max(0, hidden)), reply
