"""Questions with known answers."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from seatrial.core.chat import Prompt, Split, as_messages, cell_text, prompt_id, prompt_text
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError, clipped

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_ASK_FOR_A_LETTER = "Answer with the letter of the right choice."


@dataclass(frozen=True, slots=True)
class Question:
    """A question and its right answer, or that answer's aliases.

    >>> Question("What is the capital of Ukraine?", "Kyiv").answers
    ('Kyiv',)
    """

    prompt: Prompt
    """Text, or a conversation."""
    answers: Sequence[str]
    """One, or several, kept as a tuple. Training teaches the first."""
    _: KW_ONLY
    group: str = ""
    """A topic, by which the report breaks its figures down."""
    opening: str = ""
    """Words that begin the reply, such as "The capital of Peru is". Only what follows them is graded."""
    split: Split | None = None
    """What it does for the self-assessment: trains it, calibrates it ("validation"), or tests it."""
    teach: bool | None = None
    """Whether training may teach or replay its answer; `None` leaves that to training."""
    choices: Sequence[str] = ()
    """What the prompt offers under the letters A, B and so on. `multiple_choice` writes such a prompt."""

    def __post_init__(self) -> None:
        is_one = isinstance(self.answers, str) or not isinstance(self.answers, Iterable)
        given = [self.answers] if is_one else self.answers
        texts = (unicodedata.normalize("NFC", cell_text(each)).strip() for each in given)
        aliases = tuple(dict.fromkeys(filter(None, texts)))
        if not self.text.strip():
            raise InputError("a question has no words.\nFill it in, or remove it.")
        if not aliases:
            raise InputError(f'"{clipped(self.text)}" has no answer.\nFill it in, or remove the question.')
        require_choice((None, "train", "validation", "test"), split=self.split)
        object.__setattr__(self, "answers", aliases)
        object.__setattr__(self, "opening", cell_text(self.opening).strip())
        object.__setattr__(self, "group", cell_text(self.group))
        object.__setattr__(self, "choices", tuple(self.choices))

    @classmethod
    def multiple_choice(cls, prompt: Prompt, choices: Sequence[str], right: int, **fields: Any) -> "Question":
        """`prompt` with lettered `choices`, of which index `right` is the answer. `fields` are those of any question.

        >>> Question.multiple_choice("What is 2 + 3?", ["4", "5"], 1).answers
        ('B. 5', '5')
        """
        texts = [unicodedata.normalize("NFC", cell_text(each)).strip() for each in choices]
        if not (2 <= len(texts) <= len(LETTERS) and all(texts) and 0 <= right < len(texts)):
            raise InputError(
                f'"{clipped(prompt_text(prompt))}" needs 2 to {len(LETTERS)} choices, none of them empty, and one of '
                "them as its answer.\nMend the question, or remove it."
            )
        lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False)]
        messages = as_messages(prompt)
        messages[-1]["content"] = "\n".join([messages[-1]["content"], *lines, _ASK_FOR_A_LETTER])
        whole = messages[0]["content"] if isinstance(prompt, str) else messages
        return cls(whole, [lines[right], texts[right]], choices=texts, **fields)

    @property
    def asked(self) -> Prompt:
        """The prompt, with the reply begun if there is an opening."""
        return begun(self.prompt, self.opening)

    @property
    def text(self) -> str:
        return prompt_text(self.prompt)

    @property
    def id(self) -> str:
        return prompt_id(self.prompt)


def boxed(text: str) -> str | None:
    r"""What the last `\boxed{...}` holds."""
    _, marker, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", rest if marker else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()].strip()
    return None


def begun(prompt: Prompt, opening: str) -> Prompt:
    return [*as_messages(prompt), {"role": "assistant", "content": opening}] if opening else prompt
