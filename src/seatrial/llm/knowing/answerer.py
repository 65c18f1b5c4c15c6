"""A model that answers or abstains, with the probability that it is right."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from seatrial.core.chat import Example, Prompt
from seatrial.core.checks import require_choice, require_range
from seatrial.core.errors import InputError, warn
from seatrial.engines.chat import Reply, require_list
from seatrial.llm.knowing.self_assessment import (
    CAN_YOU,
    Judgment,
    Stack,
    followed_by,
    greedy_answers,
    opening_of,
    yes_share,
)

if TYPE_CHECKING:
    from seatrial.llm.knowing.channels import Channels


@dataclass(frozen=True, slots=True)
class Answer:
    text: str | None
    """`None` if the model abstains."""
    confidence: float
    """The probability that `guess` is right."""
    guess: str
    """What the model would answer if it had to."""
    feeling: float
    """The channel's own score, from the question alone."""


@dataclass(frozen=True, slots=True)
class Answerer:
    """What `train` makes: the adapters (`channels`), and the `stack` that turns their scores into a confidence.

    `feeling_request` and `policy_request` follow each question to those adapters. It switches adapters as it works, so
    give each thread its own.
    """

    channels: "Channels" = field(repr=False)
    stack: Stack = field(default_factory=Stack)
    threshold: float | None = 0.5
    """The least confidence at which it answers; `None` if it never does."""
    max_tokens: int = 32
    """Of an answer."""
    policy_tokens: int = 64
    """Of a whole reply of the policy."""
    feeling_request: str = field(default=CAN_YOU, repr=False)
    policy_request: str = field(default=CAN_YOU, repr=False)
    takes_openings: bool = False
    """Whether every reply was begun for it in training."""
    fitted_to: frozenset[str] = field(default=frozenset(), repr=False)
    """The ids of the questions that trained or calibrated the confidence."""

    def ask(
        self,
        prompts: Sequence[Prompt],
        *,
        by: Literal["confidence", "policy"] = "confidence",
        threshold: float | None = None,
    ) -> list[Answer]:
        """Answer the `prompts` on which the confidence reaches `threshold` (default: the trained one).

        With `by` "policy", the policy's yes or no decides instead. A conversation that ends with the assistant's turn
        gives the reply's opening.
        """
        require_list(prompts)
        require_choice(("confidence", "policy"), by=by)
        require_range(0, 1, threshold=threshold)
        if threshold is not None and by == "policy":
            raise InputError('a threshold goes with by="confidence".')
        if self.takes_openings and not all(map(opening_of, prompts)):
            warn("The confidence was calibrated on begun replies. End each prompt with the assistant's opening words.")
        replies = greedy_answers(self.channels.use("knowledge"), prompts, self.max_tokens, "Answering")
        if error := next((each.error for each in replies if each.error), None):
            raise InputError(f"{error}\nShorten the prompt.")
        feeling = self.feeling(prompts)
        if by == "policy":
            replies, speaks = self._by_policy(prompts, replies)
        confidence = self.confidence(feeling, replies)
        if by == "confidence":
            least = self.threshold if threshold is None else threshold
            speaks = [least is not None and each >= least for each in confidence]
        return [
            Answer(reply.text if spoken and reply.text else None, float(probability), reply.text, float(score))
            for reply, spoken, probability, score in zip(replies, speaks, confidence, feeling, strict=True)
        ]

    def feeling(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """The channel's P(yes) / (P(yes) + P(no)) on `prompts`. It generates nothing, so it can route a question."""
        require_list(prompts)
        asked = [followed_by(each, self.feeling_request) for each in prompts]
        return np.nan_to_num(yes_share(self.channels.use("feeling"), asked, "Scoring the channel")[0])

    def confidence(self, feeling: np.ndarray, replies: Sequence[Reply]) -> np.ndarray:
        """The probability that each of the `replies` is right, given the channel's `feeling` about its question."""
        logs = [each.log_probability if each.text else None for each in replies]
        return np.nan_to_num(self.stack(feeling, np.array(logs, dtype=np.float64)))

    def judgments(self, prompts: Sequence[Prompt]) -> list[tuple[Judgment, Reply]]:
        """What the policy says to each of the `prompts`. An answer that repeats its opening loses it."""
        if "policy" not in self.channels:
            raise InputError('this model was trained without stage 3, so it has no policy.\nUse by="confidence".')
        asked = [followed_by(each, self.policy_request) for each in prompts]
        replies = self.channels.use("policy").reply(asked, max_tokens=self.policy_tokens, label="Asking the policy")
        return [
            (Judgment.parse(each.text, opening_of(given)), each) for given, each in zip(prompts, replies, strict=True)
        ]

    def _by_policy(self, prompts: Sequence[Prompt], guesses: list[Reply]) -> tuple[list[Reply], list[bool]]:
        """Where the policy gives another answer than the knowledge adapter, the confidence must be of that one."""
        said = [each.rest if each.says_yes else "" for each, _ in self.judgments(prompts)]
        rows = [row for row, text in enumerate(said) if text and text != guesses[row].text]
        others = [Example(prompts[row], " " * bool(opening_of(prompts[row])) + said[row]) for row in rows]
        replies = list(guesses)
        for row, log in zip(rows, self.channels.use("knowledge").log_probabilities(others), strict=True):
            replies[row] = Reply(said[row], log_probability=float(log))
        return replies, [bool(each) for each in said]
