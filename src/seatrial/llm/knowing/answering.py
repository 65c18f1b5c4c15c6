"""A model's answers, graded."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.lockstep import agreed
from seatrial.engines.chat import ChatModel, Reply
from seatrial.llm.knowing.grading import Grader, by_aliases, is_unfinished
from seatrial.llm.knowing.questions import Question
from seatrial.llm.knowing.self_assessment import answers_to, greedy_answers

ROOM_TO_WORK = 256
"""A reply that a lower token limit cuts off on the way to its answer says nothing of the model."""


def advice_on(trouble: str) -> str:
    """Sentences to follow `Graded.trouble`."""
    advice = {
        "truncated": f" A model that reasons first, or opens with a preamble, needs a higher {argument('max_tokens')},"
        f" {ROOM_TO_WORK} or more, or its reasoning switched off with {argument('template_options')} or"
        f" {argument('request_fields')}.",
        "ungraded": f" It is not clear what the ungraded ones settle on: give a {argument('grader')} that can tell, or"
        f" ask for short answers with {argument('system')}.",
    }
    return "".join(text for kind, text in advice.items() if kind in trouble)


@dataclass(frozen=True, slots=True)
class Graded:
    questions: Sequence[Question]
    replies: Sequence[Reply]
    verdicts: Sequence[bool | None]
    """`None` for a reply that holds no text, was cut off before its answer, or got no verdict from the grader."""

    @property
    def correct(self) -> np.ndarray:
        return np.array([bool(each) for each in self.verdicts], dtype=bool)

    @property
    def usable(self) -> np.ndarray:
        return np.array([each is not None for each in self.verdicts], dtype=bool)

    @property
    def settled(self) -> np.ndarray:
        """Whether the reply shows if the model can answer. Its own silence does; a request that failed does not."""
        silent = [each.status in ("empty", "truncated") and not each.text for each in self.replies]
        return self.usable | np.array(silent, dtype=bool)

    @property
    def log_likelihood(self) -> np.ndarray:
        """NaN where the back end does not give it."""
        return np.array([each.log_probability for each in self.replies], dtype=np.float64)

    @property
    def trouble(self) -> str | None:
        unusable = [reply for reply, verdict in zip(self.replies, self.verdicts, strict=True) if verdict is None]
        if not unusable:
            return None
        counts = Counter("ungraded" if each.status == "ok" else each.status for each in unusable)
        kinds = ", ".join(f"{number:,} {kind}" for kind, number in counts.most_common())
        cause = next((f": {each.error.rstrip('.')}" for each in unusable if each.error), "")
        return f"{len(unusable):,} of {len(self.replies):,} replies were unusable ({kinds}{cause})"

    def subset(self, rows: Sequence[int] | np.ndarray) -> "Graded":
        questions, replies = [self.questions[row] for row in rows], [self.replies[row] for row in rows]
        return Graded(questions, replies, [self.verdicts[row] for row in rows])


@dataclass(frozen=True, slots=True)
class Examiner:
    """How questions are put and graded."""

    grader: Grader = by_aliases
    max_tokens: int = 32
    seed: int = 0
    samples: int = 10
    """How many answers are sampled for consistency."""

    def ask(
        self, model: ChatModel, questions: Sequence[Question], label: str = "Asking", scored: bool = True
    ) -> Graded:
        prompts = [each.asked for each in questions]
        graded = self.grade(questions, greedy_answers(model, prompts, self.max_tokens, label, scored=scored))
        replies, verdicts = list(graded.replies), list(graded.verdicts)
        for row, (question, reply) in enumerate(zip(questions, graded.replies, strict=True)):
            is_cut = reply.status == "ok" and reply.cut and self.max_tokens < ROOM_TO_WORK
            if is_cut and not verdicts[row] and is_unfinished(question, reply.text):
                replies[row], verdicts[row] = replace(reply, status="truncated"), None
        return Graded(questions, replies, verdicts)

    def sample(self, model: ChatModel, questions: Sequence[Question], label: str, draw: int = 0) -> list[Reply]:
        """At temperature 1. Each follows from the seed, the question and `draw`, whatever the questions' order."""
        sequences = (np.random.SeedSequence([self.seed, draw, int(each.id, 16)]) for each in questions)
        prompts, seeds = [each.asked for each in questions], [int(each.generate_state(1)[0]) >> 1 for each in sequences]
        replies = model.reply(prompts, max_tokens=self.max_tokens, temperature=1.0, seed=seeds, label=label)
        return answers_to(prompts, replies)

    def grade(self, questions: Sequence[Question], replies: Sequence[Reply]) -> Graded:
        spoken = [row for row, reply in enumerate(replies) if reply.status == "ok"]
        verdicts = agreed(list(self.grader([questions[row] for row in spoken], [replies[row].text for row in spoken])))
        by_row = dict(zip(spoken, verdicts, strict=True))
        return Graded(questions, replies, [by_row.get(row) for row in range(len(replies))])
