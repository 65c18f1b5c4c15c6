"""The one interface to a language model, wherever it runs. It needs no torch."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeGuard

import numpy as np

from seatrial.core.chat import Prompt, as_messages, visible_text
from seatrial.core.errors import InputError
from seatrial.core.progress import track

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel

Status = Literal["ok", "empty", "truncated", "filtered", "failed"]
Seed = int | Sequence[int]
"""One seed for a list of prompts, or one for each."""
Schema = Mapping[str, Any]
"""The JSON schema of an object."""
_OBJECT_KEYWORDS = {"properties", "$ref", "anyOf", "oneOf", "allOf"}


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's reply to one prompt."""

    text: str = ""
    """What the user would see: no reasoning block."""
    status: Status = "ok"
    """`truncated`: the token limit came before any text. `filtered`: the server withheld it. `failed`: see `error`."""
    cut: bool = False
    """Whether the token limit ended it."""
    declined: bool = False
    """Whether an endpoint marked it as the model's refusal."""
    log_probability: float | None = None
    """The log-probability of all its tokens at temperature 1, where that is known."""
    tokens: tuple[int, ...] = ()
    """What a local model generated, with the token that ended it."""
    error: str | None = None
    """Why the request failed."""

    @classmethod
    def of(
        cls, text: str | None, *, cut: bool = False, log_probability: float | None = None, tokens: Iterable[int] = ()
    ) -> "Reply":
        """A reply from a model's raw output, without its reasoning block and with the `status` that follows.

        Args:
            text: All that the model wrote.
            cut: Whether the token limit ended it.
            log_probability: The sum over its tokens, if known.
            tokens: The generated token ids, if known.
        """
        if not isinstance(text, str | None):
            raise InputError(f"a reply must be text, found a {type(text).__name__}.\nGive only what the model wrote.")
        shown = visible_text(text or "")
        status: Status = "ok" if shown else "truncated" if cut else "empty"
        return cls(shown, status, cut, log_probability=log_probability, tokens=tuple(tokens))


class ChatModel(Protocol):
    """What every method needs of a language model. `LocalModel`, `Endpoint` and `FunctionModel` provide it."""

    name: str
    """What messages and reports call the model."""

    def reply(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: Seed = 0,
        with_probability: bool = False,
        schema: Schema | None = None,
        label: str = "Generating",
    ) -> list[Reply]:
        """One reply for each prompt, in order. To sample a prompt several times, repeat it.

        Args:
            prompts: Each is a user's text, or a list of `{"role": ..., "content": ...}` messages.
            max_tokens: The most new tokens in a reply.
            temperature: The sampling temperature. 0 decodes greedily.
            top_p: The probability mass for nucleus sampling.
            seed: One seed for the whole list, or one for each prompt.
            with_probability: Whether to ask an endpoint for `Reply.log_probability`. A local model always gives it.
            schema: The JSON schema of an object. Each reply is held to it after any reasoning, up to the token limit.
            label: The name of the progress bar.
        """

    def word_probabilities(
        self, prompts: Sequence[Prompt], words: Sequence[str], *, label: str = "Scoring"
    ) -> np.ndarray:
        """(prompts, words): the probability that the reply opens with each word. NaN where it is unknown.

        Args:
            prompts: As for `reply`.
            words: The opening words, such as "yes" and "no". Letter case does not matter.
            label: The name of the progress bar.
        """


class FunctionModel(ChatModel):
    """A `ChatModel` around any client. It ignores the sampling settings and any schema, and gives no probabilities.

    Args:
        function: Maps a conversation, a list of `{"role": ..., "content": ...}`, to the reply's text.
        name: What messages and reports call the model.

    >>> FunctionModel(lambda messages: messages[-1]["content"].upper()).reply(["hello"])[0].text
    'HELLO'
    """

    def __init__(self, function: Callable[[list[dict[str, str]]], str | None], name: str = "the model") -> None:
        self.function, self.name = function, name

    def reply(self, prompts: Sequence[Prompt], *, label: str = "Generating", **_: object) -> list[Reply]:
        require_list(prompts)
        return [Reply.of(self.function(as_messages(prompt))) for prompt in track(prompts, label)]

    def word_probabilities(
        self, prompts: Sequence[Prompt], words: Sequence[str], *, label: str = "Scoring"
    ) -> np.ndarray:
        return np.full((len(prompts), len(words)), np.nan)


def yes_or_no(model: ChatModel, questions: Sequence[Prompt], max_tokens: int, label: str) -> list[bool | None]:
    """Whether each reply opens with yes or with no. `None` for any other."""
    replies = model.reply(questions, max_tokens=max_tokens, label=label)
    words = (re.match(r"\W*(yes|no)\b", each.text.casefold()) for each in replies)
    return [word[1] == "yes" if word else None for word in words]


def has_weights(model: object) -> "TypeGuard[LocalModel]":
    """Without importing torch: there is no `LocalModel` until its module is loaded."""
    local = sys.modules.get("seatrial.engines.local")
    return local is not None and isinstance(model, local.LocalModel)


def require_list(prompts: Sequence[Prompt]) -> None:
    if isinstance(prompts, str) or any(isinstance(each, dict) for each in prompts):
        raise InputError("expected a list of prompts, found a single one.\nWrite it as [prompt].")


def checked_schema(schema: Schema) -> dict[str, Any]:
    """A plain copy. Unknown keywords constrain nothing, so a wrapper around a schema would let any reply through."""
    remedy = 'Give a dict with "type": "object" and "properties", such as a pydantic model\'s model_json_schema().'
    if not isinstance(schema, Mapping):
        raise InputError(f"a schema must be a dict, found a {type(schema).__name__}.\n{remedy}")
    if schema.get("type", "object" if schema.keys() & _OBJECT_KEYWORDS else None) != "object":
        raise InputError(f"the schema does not describe a JSON object.\n{remedy}")
    try:
        # Without the type, "properties" lets through whatever is no object.
        return {**json.loads(json.dumps(dict(schema), allow_nan=False)), "type": "object"}
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema is not JSON: {error}.\nGive plain values.") from error


def seeds_for(seed: Seed, count: int) -> list[int]:
    """Each prompt's own seed, so that its reply does not depend on the batch that it falls in."""
    if isinstance(seed, int | np.integer):
        return [int(each) >> 1 for each in np.random.SeedSequence(int(seed)).generate_state(count)]
    assert len(seed) == count
    return [int(each) for each in seed]
