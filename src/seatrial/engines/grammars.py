"""Holding a local model's answer to a JSON schema, with llguidance. What the model reasons before it stays free."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from seatrial.core.chat import REASONING_CLOSES, REASONING_OPENS
from seatrial.core.errors import InputError, clipped
from seatrial.engines.chat import Schema, checked_schema
from seatrial.engines.templates import leaves_reasoning_open

# Where any white space is allowed, a small model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_UNHELD = "a reply cannot be held to this schema: {}\nGive a simpler one."
_LONGEST_MARK = 64
"""In tokens, of which each may be one character."""


class Vocabulary:
    """A tokenizer as llguidance reads it, which takes a second, and its model's marks for reasoning.

    Args:
        tokenizer: The model's.
        width: How many logits the model puts out, which may be more than it has tokens.
        end_tokens: Those that end a reply.
        answer_mark: What opens the answer, if the template has channels of its own.
        name: What messages call the model.
    """

    def __init__(self, tokenizer: Any, width: int, end_tokens: Sequence[int], answer_mark: str, name: str) -> None:
        try:
            self.tokens: LLTokenizer = from_tokenizer(tokenizer, max(width, len(tokenizer)), list(end_tokens))
        except ValueError as error:
            raise InputError(
                f"{name} cannot be held to a format, since llguidance cannot read its tokenizer: "
                f"{clipped(str(error), 200)}\nLet it reply freely."
            ) from error
        self.tokenizer, self.width, self.answer_mark = tokenizer, width, answer_mark
        self.end_tokens = [each for each in end_tokens if each < width]
        known = " ".join([str(tokenizer.chat_template or ""), *tokenizer.get_added_vocab()])
        self.openers = [self.encode(mark) for mark in sorted(set(REASONING_OPENS.findall(known)))]
        self.closes = re.compile(re.escape(answer_mark)) if answer_mark else REASONING_CLOSES

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def tail(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens[-_LONGEST_MARK:], clean_up_tokenization_spaces=False))

    def holding(self, schema: Schema) -> Callable[[Sequence[int]], "HeldReply"]:
        """Makes the `HeldReply` to a prompt's tokens."""
        spaced = json.dumps(checked_schema(schema) | {"x-guidance": _SPACING})
        grammar = f"start: /[ \\n]{{1,4}}/? answer\nanswer: %json {spaced}"
        matcher = LLMatcher(self.tokens, LLMatcher.grammar_from_lark(grammar), log_level=0)
        _require_sound(matcher)
        return partial(HeldReply, self, matcher)


class HeldReply:
    """Which tokens one reply to `prompt` may go on with. `matcher` is copied."""

    def __init__(self, vocabulary: Vocabulary, matcher: LLMatcher, prompt: Sequence[int]) -> None:
        self._vocabulary, self._matcher, before = vocabulary, matcher.deep_copy(), vocabulary.tail(prompt)
        is_past_reasoning = any(not before[found.end() :].strip() for found in vocabulary.closes.finditer(before))
        starts_free = leaves_reasoning_open(before) or (bool(vocabulary.answer_mark) and not is_past_reasoning)
        self._fresh = matcher
        self._reasoning: list[int] | None = [] if starts_free else None
        self._openers = [] if starts_free or is_past_reasoning else vocabulary.openers
        self._marks: list[list[int]] = []
        """The rest of a mark that is begun. Nothing else may come until one is whole."""

    def allowed(self) -> np.ndarray:
        """(width,): whether each token may come next."""
        width = self._vocabulary.width
        if self._marks:
            allowed = np.zeros(width, bool)
        elif self._reasoning is not None:
            return np.ones(width, bool)
        else:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:width] > 0
            _require_sound(self._matcher)
            # Text that a schema spells out is tokenized as a prompt is, so it may become a token that ends a reply.
            if not self._matcher.is_accepting() and allowed[self._vocabulary.end_tokens].any():
                raise InputError(_UNHELD.format("it spells out a token that ends the model's replies."))
        allowed[[mark[0] for mark in self._marks or self._openers]] = True
        return allowed

    def add(self, token: int) -> None:
        if going := [mark[1:] for mark in self._marks or self._openers if mark[0] == token]:
            if self._openers:
                self._reasoning, self._openers, self._matcher = [], [], self._fresh.deep_copy()
            self._marks = going if all(going) else []
            if self._reasoning is not None:
                self._reasoning.append(token)
        elif self._reasoning is not None:
            self._reasoning.append(token)
            self._close_reasoning(self._vocabulary.tail(self._reasoning))
        else:
            self._matcher.consume_token(token)
            if self._openers and self._vocabulary.tail([token]).strip():
                self._openers = []

    def _close_reasoning(self, text: str) -> None:
        if found := self._vocabulary.closes.search(text):
            self._reasoning = None
            if found[0] == "<|channel|>final":  # gpt-oss, whose answer starts one mark later.
                self._marks = [self._vocabulary.encode("<|message|>")]
            # The token that ends a mark may hold more.
            self._matcher.try_consume_tokens(self._vocabulary.tokens.tokenize_str(text[found.end() :]))


def _require_sound(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = clipped(" ".join(matcher.get_error().split()), 200)
        raise InputError(_UNHELD.format(cause))
