"""What a tokenizer's chat template writes around a reply. It needs no torch."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from seatrial.core.chat import REASONING_CLOSES, REASONING_OPENS, Message, prompt_text, visible_text
from seatrial.core.errors import InputError, clipped, listing, warn

_REPLY = "Quite\ue000so"
"""Stands for a reply. Its private-use character keeps it from occurring in a prompt."""
_QUESTION = [{"role": "user", "content": "Ready?"}]
_OPENED = re.compile(rf"({REASONING_OPENS.pattern})(?:thought)?(\s*)$")
_EMPTY_BLOCK = re.compile(rf"(?:{REASONING_OPENS.pattern})(?:thought)?\s*(?:{REASONING_CLOSES.pattern})\s*$")
_CLOSED_BY = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}
_RESERVED = re.compile(
    r"conversation|messages|chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs"
    r"|padding|truncation|max_length|return_\w+"
)


class ChatTemplate:
    """The template of `tokenizer` under `options`, such as `enable_thinking`. Messages call the model `name`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], name: str) -> None:
        self._tokenizer, self._options, self._name = tokenizer, options, name

    def check_options(self) -> None:
        """Jinja ignores a variable that it has no use for, so a mistyped one would change nothing in silence."""
        if reserved := [key for key in self._options if _RESERVED.fullmatch(key)]:
            raise InputError(f"seatrial sets {listing(reserved)} itself.\nLeave it out of the template options.")
        words = set(re.findall(r"\w+", str(self._tokenizer.chat_template or ""))) if self._options else set()
        if unread := [key for key in self._options if key not in words]:
            switches = sorted(words & {"enable_thinking", "thinking", "reasoning_effort"})
            hint = f"It reads {listing(switches)}." if switches else "It has none of the usual switches for reasoning."
            warn(f"The chat template of {self._name} does not read {listing(unread)}, which changes nothing. {hint}")

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text from which the model generates its turn."""
        try:
            return self._apply(messages, add_generation_prompt=True)
        except TemplateError as error:
            raise InputError(
                f'The chat template of {self._name} rejects "{clipped(prompt_text(messages))}": {error}\n'
                "Give the conversation the roles and the order that the model takes."
            ) from error

    def turn(self, messages: Sequence[Message], reply: str) -> str:
        """What the model must write after `prompt(messages)` to give this reply, without the end of its turn.

        A reply with no reasoning of its own follows whatever the template puts first, such as an empty block.
        """
        prompt = self.prompt(messages)
        opened = _OPENED.search(prompt[-64:])
        if REASONING_OPENS.match(reply.lstrip()) or (opened and REASONING_CLOSES.search(reply)):
            if opened:
                return re.sub(rf"^\s*(?:{REASONING_OPENS.pattern})(?:thought)?\s*", "", reply)
            is_switched_off = REASONING_CLOSES.search(prompt.rstrip()[-16:])
            return visible_text(reply) if is_switched_off else reply
        before = self._around_reply(messages)[0]
        lead = before[len(prompt) :] if before.startswith(prompt) else ""
        if opened and not REASONING_CLOSES.search(lead):
            # The template opens a block to generate, and spells a finished turn otherwise, or with no block at all.
            own = re.search(rf"(?:{REASONING_CLOSES.pattern})\s*$", before)
            lead = own[0] if own else f"{opened[2]}{_CLOSED_BY.get(opened[1], '')}{opened[2] * 2}"
        elif not lead and not _EMPTY_BLOCK.search(prompt[-64:]):
            lead = self._block_when_off()
        return lead + reply

    def _block_when_off(self) -> str:
        """SmolLM3 opens its reasoning itself. Its template spells an empty block only when that is switched off."""
        if "enable_thinking" not in str(self._tokenizer.chat_template):
            return ""
        off = ChatTemplate(self._tokenizer, {**self._options, "enable_thinking": False}, self._name)
        found = _EMPTY_BLOCK.search(off.prompt(_QUESTION)[-64:])
        return found[0] if found else ""

    def answer_mark(self) -> str:
        """For a template with channels of its own: what opens the answer, such as ` to=user<|message|>`. Else ""."""
        with suppress(InputError, TypeError, ValueError):
            lead = self.turn(_QUESTION, "").strip()
            if not REASONING_CLOSES.search(lead) and any(text in lead for text in self._special().values()):
                return lead
        return ""

    def ending(self) -> list[int]:
        """The special tokens that end a reply. Gemma's and Phi's is not their `eos_token`, and some have two."""
        after, tokens = self._around_reply(_QUESTION)[1].strip(), []
        marks = sorted(self._special().items(), key=lambda each: -len(each[1]))
        while found := next((each for each in marks if each[1] and after.startswith(each[1])), None):
            tokens.append(found[0])
            after = after[len(found[1]) :]
        # If more follows, such as the next turn's heading, only the first belongs to this turn.
        is_whole = len(tokens) > 1 and not after and not self.prompt(_QUESTION).endswith(self._special()[tokens[-1]])
        return tokens if is_whole else tokens[:1]

    def _around_reply(self, messages: Sequence[Message]) -> tuple[str, str]:
        with suppress(TemplateError, TypeError, ValueError):
            before, found, after = self._apply([*messages, {"role": "assistant", "content": _REPLY}]).partition(_REPLY)
            if found:
                return before, after
        return "", ""

    def _apply(self, messages: Sequence[Message], **settings: Any) -> str:
        return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **settings, **self._options))

    def _special(self) -> dict[int, str]:
        return {
            int(token): each.content for token, each in self._tokenizer.added_tokens_decoder.items() if each.special
        }


def leaves_reasoning_open(prompt: str) -> bool:
    return _OPENED.search(prompt) is not None
