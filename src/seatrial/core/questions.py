"""Questions with known answers."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.core.chat import Prompt, Split, as_messages, prompt_id, prompt_text
from seatrial.core.errors import InputError, clipped


@dataclass(frozen=True, slots=True, init=False)
class Question:
    """A question and its right answer, or that answer's aliases.

    >>> Question("What is the capital of Ukraine?", "Kyiv").answers
    ('Kyiv',)
    """

    prompt: Prompt
    answers: tuple[str, ...]
    """Training teaches the first."""
    group: str
    opening: str
    """Words that begin the reply, such as "The capital of Peru is". Only what follows them is graded."""
    split: Split | None
    """What it does for the self-assessment: trains it, calibrates it ("validation"), or tests it."""
    teach: bool | None
    """Whether training may teach or replay its answer; `None` leaves that to training."""

    def __init__(
        self,
        prompt: Prompt,
        answers: str | Sequence[str],
        *,
        group: str = "",
        opening: str = "",
        split: Split | None = None,
        teach: bool | None = None,
    ) -> None:
        given = [answers] if isinstance(answers, str | int | float) else answers
        texts = (unicodedata.normalize("NFC", str(each)).strip() for each in given if each is not None)
        aliases = tuple(dict.fromkeys(filter(None, texts)))
        if not prompt_text(prompt).strip():
            raise InputError("a question has no words.\nFill it in, or remove it.")
        if not aliases:
            raise InputError(f'"{clipped(prompt_text(prompt))}" has no answer.\nFill it in, or remove the question.')
        if split not in (None, "train", "validation", "test"):
            raise InputError(f'split must be "train", "validation" or "test", found {split!r}.')
        for name, value in zip(self.__slots__, (prompt, aliases, group, opening.strip(), split, teach), strict=True):
            object.__setattr__(self, name, value)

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


def begun(prompt: Prompt, opening: str) -> Prompt:
    return [*as_messages(prompt), {"role": "assistant", "content": opening}] if opening else prompt
