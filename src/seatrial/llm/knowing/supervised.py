"""The supervised stages.

Stage 1, on-policy SFT, corrects the model's own wrong answers and keeps the states that it passes through. Stage 2,
knowledge-delta training, teaches one channel to say yes or no rightly in every one of those states.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from seatrial.core.chat import Example
from seatrial.core.errors import InputError
from seatrial.engines.checkpoints import digest_of
from seatrial.engines.execution import checkpoints_of, configured
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import Snapshot, must_change, trainable_parameters
from seatrial.engines.training import StepLoss, Terms, TrainingConfig, require_finite, shuffled_batches, train
from seatrial.engines.tuning import completion_loss, require_room_for
from seatrial.llm.knowing.anchors import Anchor, divergence
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.channels import Channels
from seatrial.llm.knowing.matching import COPULAS, PREPOSITIONS, STOP_WORDS, matches, words
from seatrial.llm.knowing.questions import Question, begun
from seatrial.llm.knowing.recipe import Stage
from seatrial.llm.knowing.self_assessment import CAN_YOU, followed_by


def own_words(question: str, reply: str) -> str:
    """What a reply says before its answer: echoes of the question and stop words, up to a word that leads on.

    >>> own_words("What is the capital of Peru?", "The capital of Peru is Peru City, of course.")
    'The capital of Peru is'
    """
    harmless, end = STOP_WORDS.union(words(question)), 0
    for match in re.finditer(r"\S+", reply):
        if not harmless.issuperset(said := words(match[0])):
            break
        if (COPULAS | PREPOSITIONS).intersection(said) or match[0].endswith(":"):
            end = match.end()
    return reply[:end]


def correction(question: Question, wrong: str) -> Example:
    """The model's own words are part of the prompt, so the loss falls on the right answer and the end token alone."""
    # Every word of a wrong choice echoes the question.
    lead = question.opening or ("" if question.choices else own_words(question.text, wrong))
    return Example(begun(question.prompt, lead), f" {question.answers[0]}" if lead else question.answers[0])


def replay(question: Question, right: str) -> Example:
    """A right reply, stopped after its answer as a correction is. Two ways to end would blur the likelihood."""
    if question.choices and not question.opening:
        return Example(question.asked, question.answers[0])
    openings = (right[: match.end()] for match in re.finditer(r"\S+", right))
    said = next((each for each in openings if matches(each, question.answers)), right)
    if matches(bare := said.rstrip(".,;:!"), question.answers) and not said.endswith(tuple(question.answers)):
        said = bare
    return Example(question.asked, f" {said}" if question.opening else said)


def corrections_and_replays(
    channels: Channels, greedy: Graded, examiner: Examiner
) -> tuple[list[Example], list[Example]]:
    """Corrections of the wrong answers, greedy and sampled, and replays of the right ones."""
    if greedy.correct.all():
        return [], []
    rows = list(zip(greedy.questions, greedy.replies, greedy.correct, strict=True))
    replays = [replay(question, reply.text) for question, reply, right in rows if right]
    wrong = [(question, reply.text) for question, reply, right in rows if not right]
    # A sample matters only for the words that lead to its answer, which an opening has already fixed.
    free = [question for question, _ in wrong if not question.opening]
    sampled = examiner.grade(free, examiner.sample(channels.base, free, "Sampling answers"))
    wrong += [(free[row], sampled.replies[row].text) for row in np.flatnonzero(~sampled.correct).tolist()]
    corrections = (correction(question, reply) for question, reply in wrong)
    return list({repr(each): each for each in corrections}.values()), replays


def train_knowledge(
    channels: Channels,
    corrections: Sequence[Example],
    replays: Sequence[Example],
    anchors: Sequence[Anchor],
    stage: Stage,
    states: int,
    seed: int,
) -> tuple[list[Snapshot], list[float]]:
    """Train the knowledge adapter. Returns it untrained and at `states` even steps to the end, and the losses."""
    kept = [channels.snapshot("knowledge")]
    if not corrections:
        return kept, []
    rng = np.random.default_rng([seed, 1])
    replayed = stage.batch_size // 2 if replays else 0
    fresh = stage.batch_size - replayed
    steps = math.ceil(stage.epochs * len(corrections) / fresh)
    batches = shuffled_batches(len(corrections), steps, fresh, rng)
    if replayed:
        batches = np.hstack([batches, len(corrections) + shuffled_batches(len(replays), steps, replayed, rng)])
    model, examples = channels.use("knowledge", train=True), [*corrections, *replays]
    weights, done = list(channels.weights("knowledge").values()), torch.zeros((), dtype=torch.long)
    stops = sorted({math.ceil(steps * part / states) for part in range(1, states)} - {steps})
    passed = {stop: [torch.zeros_like(each, device="cpu") for each in weights] for stop in stops}

    def keep() -> None:
        for values, weight in zip(passed.get(int(done.add_(1)), ()), weights, strict=False):
            values.copy_(weight.detach())

    carried = {f"{stop}.{index}": each for stop in stops for index, each in enumerate(passed[stop])} | {"done": done}
    held = (
        [[anchors[row] for row in rows] for rows in shuffled_batches(len(anchors), steps, fresh, rng)]
        if anchors
        else []
    )
    losses = run_sft(model, examples, batches, stage, "Teaching", held, after_step=keep, extra_state=carried)
    kept += [Snapshot(weights, passed[stop]) for stop in stops if stop <= done]
    return [*kept, channels.snapshot("knowledge")], losses


def no_and_yes(model: LocalModel) -> list[list[int]]:
    no, yes = model.word_tokens("no"), model.word_tokens("yes")
    if set(no) & set(yes):
        raise InputError(f'the tokenizer of {model.name} does not tell "yes" from "no" by their first token.')
    return [no, yes]


def stratified_batches(labels: np.ndarray, steps: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """(steps, size): shuffled epochs in which every batch has about the same share of true `labels`.

    In plain batches that share swings, and most of the gradient then only moves the yes or no of all questions alike.
    """
    epochs, places = [], np.empty(len(labels))
    for _ in range(math.ceil(steps * size / len(labels))):
        for members in (np.flatnonzero(labels), np.flatnonzero(~labels)):
            places[members] = (rng.permutation(len(members)) + 0.5) / max(1, len(members))
        epochs.append(np.argsort(places, kind="stable"))
    return np.concatenate(epochs)[: steps * size].reshape(steps, size)


def train_feeling(
    channels: Channels,
    questions: Sequence[Question],
    states: Sequence[Snapshot],
    labels: np.ndarray,
    stage: Stage,
    seed: int,
) -> list[float]:
    """`labels` (states, questions) says what each state answers rightly. The last state is in place afterwards."""
    model, rng = channels.use("feeling", train=True), np.random.default_rng([seed, 2])
    prompts = [model.encode_to_answer(followed_by(each.prompt, CAN_YOU)) for each in questions]
    tokens = no_and_yes(model)
    size = min(stage.batch_size, len(questions))
    steps = max(stage.fewest_steps, math.ceil(stage.epochs * len(questions) / size))
    state_of_step, batches = shuffled_batches(len(states), steps, 1, rng)[:, 0], np.empty((steps, size), dtype=int)
    for state in np.unique(state_of_step):
        own = state_of_step == state
        batches[own] = stratified_batches(labels[state], own.sum(), size, rng)

    def loss(step: int) -> Terms:
        state, batch = state_of_step[step], batches[step]
        states[state].restore()

        def summed(rows: slice) -> torch.Tensor:
            logs = model.last_logits([prompts[row] for row in batch[rows]]).log_softmax(-1)
            said = torch.stack([logs[:, each].logsumexp(-1) for each in tokens], 1)
            wanted = torch.from_numpy(labels[state, batch[rows]]).long().to(said.device)
            return torch.nn.functional.nll_loss(said, wanted, reduction="sum") / size

        return Terms(size, summed)

    config = _config(stage, batches)
    require_room_for(model, config, list(map(len, prompts)), [1])
    try:
        return run_stage(model, config, loss, stage, [prompts, labels, batches, state_of_step], "Training the channel")
    finally:
        states[-1].restore()


def run_sft(
    model: LocalModel,
    examples: Sequence[Example],
    batches: np.ndarray,
    stage: Stage,
    label: str,
    anchors: Sequence[Sequence[Anchor]] = (),
    **more: Any,
) -> list[float]:
    """`batches` has each step's row indices and `anchors` its anchors, if any. `more` goes to `run_stage`."""
    config, encoded = _config(stage, batches), list(map(model.encode_example, examples))
    held = [(each.prompt, each.reply) for step in anchors for each in step]
    lengths = [len(prompt) + len(reply) for prompt, reply in (*encoded, *held)]
    require_room_for(model, config, lengths, [len(reply) for _, reply in (*encoded, *held)])
    completions = completion_loss(model, examples, batches)

    def loss(step: int) -> Iterator[Any]:
        yield completions(step)
        if anchors:
            yield divergence(model, anchors[step])

    return run_stage(model, config, loss, stage, [encoded, batches, *held], label, **more)


def _config(stage: Stage, batches: np.ndarray) -> TrainingConfig:
    (steps, size), rate = batches.shape, stage.learning_rate
    schedule: dict[str, Any] = {"betas": (0.9, 0.95), "warmup_ratio": 0.05, "decay_ratio": 0.4}
    config = TrainingConfig(steps=steps, batch_size=size, learning_rate=rate, dropout=False, **schedule)
    return configured(config, stage.execution)


def run_stage(
    model: LocalModel,
    config: TrainingConfig,
    loss: StepLoss,
    stage: Stage,
    data: Any,
    label: str,
    *,
    after_step: Callable[[], None] | None = None,
    extra_state: Mapping[str, torch.Tensor] | None = None,
) -> list[float]:
    """AdamW on the weights that require gradients. Returns each step's loss. `data` names its checkpoint."""
    if checkpoints := checkpoints_of(stage.execution):
        checkpoints = checkpoints.of_run({"data": digest_of(data), "carried": list(extra_state or ())})
    with must_change(trainable_parameters(model.model)):
        more: dict[str, Any] = {"after_step": after_step, "extra_state": extra_state, "checkpoints": checkpoints}
        require_finite(history := train(model.model, config, loss, label=label, **more), label)
    return history.losses
