"""Stage 1, on-policy SFT: correct the model's own wrong answers, and keep the states that it passes through."""

import math
import re
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from seatrial.core.chat import Example
from seatrial.core.questions import Question, begun
from seatrial.engines.channels import Channels
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.matching import COPULAS, PREPOSITIONS, STOP_WORDS, matches, words
from seatrial.llm.knowing.recipe import Stage
from seatrial.llm.knowing.steps import completion_loss, descend, passes

State = dict[str, Tensor]


def own_words(question: str, reply: str) -> str:
    """What a reply says before its answer: echoes of the question and stop words, up to a word that leads on.

    >>> own_words("What is the capital of Peru?", "The capital of Peru is Peru City, of course.")
    'The capital of Peru is'
    """
    harmless, ends = STOP_WORDS.union(words(question)), {}
    for found in re.finditer(r"\S+", reply):
        if not harmless.issuperset(said := words(found[0])):
            break
        if COPULAS.intersection(said) or found[0].endswith(":"):
            ends["verb"] = found.end()
        elif PREPOSITIONS.intersection(said):
            ends["preposition"] = found.end()
    return reply[: max(ends.values(), default=0)]


def correction(question: Question, wrong: str) -> Example:
    """The model's own words are part of the prompt, so the loss falls on the right answer and the end token alone."""
    # Every word of a wrong choice echoes the question.
    lead = question.opening or ("" if question.choices else own_words(question.text, wrong))
    return Example(begun(question.prompt, lead), f" {question.answers[0]}" if lead else question.answers[0])


def replay(question: Question, right: str) -> Example:
    """A right reply, stopped after its answer as a correction is. Two ways to end would blur the likelihood."""
    if question.choices and not question.opening:
        return Example(question.asked, question.answers[0])
    openings = (right[: found.end()] for found in re.finditer(r"\S+", right))
    said = next((each for each in openings if matches(each, question.answers)), right)
    if matches(bare := said.rstrip(".,;:!"), question.answers) and not said.endswith(question.answers):
        said = bare
    return Example(question.asked, f" {said}" if question.opening else said)


def lessons(channels: Channels, greedy: Graded, examiner: Examiner) -> tuple[list[Example], list[Example]]:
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


def teach(
    channels: Channels, corrections: Sequence[Example], replays: Sequence[Example], stage: Stage, states: int, seed: int
) -> tuple[list[State], list[float]]:
    """Train the knowledge adapter. Returns it untrained and at `states` even steps to the end, and the losses."""
    kept = [channels.snapshot("knowledge")]
    if not corrections:
        return kept, []
    random = np.random.default_rng([seed, 1])
    replayed = stage.batch_size // 2 if replays else 0
    fresh = stage.batch_size - replayed
    steps = math.ceil(stage.epochs * len(corrections) / fresh)
    batches = passes(len(corrections), fresh, steps, random)
    if replayed:
        batches = np.hstack([batches, len(corrections) + passes(len(replays), replayed, steps, random)])
    stops, done = {math.ceil(steps * part / states) for part in range(1, states)}, iter(range(1, steps + 1))

    def keep() -> None:
        if (step := next(done)) in stops and step < steps:
            kept.append(channels.snapshot("knowledge"))

    model = channels.use("knowledge", train=True)
    losses = descend(model, batches, completion_loss(model, [*corrections, *replays]), stage.rate, "Teaching", keep)
    return [*kept, channels.snapshot("knowledge")], losses
