"""Asking a model whether it knows, and reading what it says. It needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from seatrial.core.chat import Example, Prompt, as_messages, visible_text
from seatrial.engines.chat import ChatModel, Reply

CAN_YOU = "\nCan you answer this? Say yes or no."
REASON_FIRST = (
    "\nConsider in a sentence or two whether you know the answer. Then write Yes or No on a line of its own. "
    "After Yes, give the answer. After No, say why you cannot."
)
_JUDGMENT = re.compile(
    r"^[^\w\n]*(?:judge?ment[^\w\n]+)?(yes|no)[*_ \t\r]*(?:$|[.,:;!\u2014]|- )", re.IGNORECASE | re.MULTILINE
)
# A full stop after a short word may be an abbreviation's, as in "St. John's".
_SENTENCE = re.compile(r"(?:[^\W\d]{4}|\d)[.!?](?=\s|$)|\S(?=[ \t]*\n)")
_SURE = 1e-9


def followed_by(prompt: Prompt, request: str) -> Prompt:
    """The prompt with `request` added to the user's last turn."""
    messages = as_messages(prompt)
    last = max(index for index, each in enumerate(messages) if each["role"] == "user")
    messages[last]["content"] += request
    return messages[: last + 1]


def opening_of(prompt: Prompt) -> str:
    last = as_messages(prompt)[-1]
    return last["content"] if last["role"] == "assistant" else ""


def first_sentence(reply: Reply) -> Reply:
    """After an opening, the answer is the rest of that sentence.

    >>> first_sentence(Reply("St. John's. It is a port, and", cut=True)).text
    "St. John's."
    """
    match = _SENTENCE.search(re.sub(r"['\u2019]", "s", reply.text))
    return replace(reply, text=reply.text[: match.end()], cut=False, log_probability=None) if match else reply


def answers_to(prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[Reply]:
    return [first_sentence(each) if opening_of(asked) else each for asked, each in zip(prompts, replies, strict=True)]


def greedy_answers(
    model: ChatModel, prompts: Sequence[Prompt], max_tokens: int, label: str, *, scored: bool = True
) -> list[Reply]:
    """Where the reply was begun, its likelihood is of the answer alone, and not of what the model went on to say."""
    replies = answers_to(prompts, model.reply(prompts, max_tokens=max_tokens, with_probability=scored, label=label))
    rows = [row for row, each in enumerate(replies) if each.text and each.log_probability is None]
    if scored and rows and hasattr(model, "log_probabilities"):
        answers = [Example(prompts[row], f" {replies[row].text}", ends=False) for row in rows]
        for row, log in zip(rows, model.log_probabilities(answers), strict=True):
            replies[row] = replace(replies[row], log_probability=float(log))
    return replies


def yes_share(model: ChatModel, prompts: Sequence[Prompt], label: str) -> tuple[np.ndarray, np.ndarray]:
    """P(yes) / (P(yes) + P(no)) at the next token, NaN where unknown, and P(yes) + P(no)."""
    probabilities = model.word_probabilities(prompts, ["yes", "no"], label=label)
    mass = probabilities.sum(1)
    return np.divide(probabilities[:, 0], mass, out=np.full(len(mass), np.nan), where=mass > 0), mass


@dataclass(frozen=True, slots=True)
class Judgment:
    """A reply that says yes or no before it answers."""

    says_yes: bool | None
    """`None` if it says neither."""
    rest: str = ""
    """The explanation, or the answer without its opening."""
    reasoning: int = 0
    """The characters before the judgment."""

    @classmethod
    def parse(cls, text: str, opening: str = "") -> "Judgment":
        r"""The judgment is the first yes or no that opens a line and stands apart from what follows.

        >>> Judgment.parse("No doubt I know it.\nYes, Lima.")
        Judgment(says_yes=True, rest='Lima.', reasoning=20)
        """
        shown = visible_text(text)
        if (match := _JUDGMENT.search(shown)) is None:
            return cls(None)
        hidden = len(text.strip()) - len(shown)
        rest = shown[match.end() :].lstrip("*").strip().removeprefix(opening).strip()
        return cls(match[1].casefold() == "yes", rest, hidden + match.start())


def odds_of_share(shares: ArrayLike) -> np.ndarray:
    """Finite log-odds."""
    return logit(np.clip(np.asarray(shares, dtype=np.float64), _SURE, 1 - _SURE))


def odds_of_log(log_probabilities: ArrayLike) -> np.ndarray:
    """Finite log-odds of probabilities that may be too small for a float."""
    logs = np.clip(np.asarray(log_probabilities, dtype=np.float64), -1e4, -1e-6)
    return logs - np.log(-np.expm1(logs))


@dataclass(frozen=True, slots=True)
class Stack:
    """The probability of a right answer: a logistic function of the channel's log-odds and the likelihood's."""

    feeling: float = 0.0
    likelihood: float = 1.0
    bias: float = 0.0

    def __call__(self, feeling: ArrayLike, log_likelihood: ArrayLike) -> np.ndarray:
        return expit(self.feeling * odds_of_share(feeling) + self.likelihood * odds_of_log(log_likelihood) + self.bias)
