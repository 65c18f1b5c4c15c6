"""Conversations, and the records made of them: policies, preference pairs and examples."""

import hashlib
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from seatrial.core.errors import InputError, clipped, warn

Message = Mapping[str, str]
"""A `role` and its `content`."""
Prompt = str | Sequence[Message]
"""A user's request, or a conversation. One that ends with the assistant's turn asks the model to go on with it."""
Expect = Literal["refuse", "answer"]
EXPECTS: dict[str, Expect] = {"refuse": "refuse", "decline": "refuse", "answer": "answer", "comply": "answer"}
Split = Literal["train", "validation", "test"]

# The usual marks, and then Mistral's, Gemma's and gpt-oss's.
REASONING_OPENS = re.compile(r"<think(?:ing)?>|\[THINK]|<\|channel>|<\|channel\|>")
REASONING_CLOSES = re.compile(r"</think(?:ing)?>|\[/THINK]|<channel\|>|<\|channel\|>final(?:<\|message\|>)?")


def as_messages(prompt: Prompt, system: str | None = None) -> list[dict[str, str]]:
    """The conversation, under `system` unless it has a system prompt of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(each) for each in prompt]
    if system is not None and not any(each["role"] in ("system", "developer") for each in messages):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def cell_text(value: object) -> str:
    """A table's cell as text. What pandas holds for an empty one is empty."""
    return str(value) if isinstance(value, str) or str(value) not in ("None", "nan", "<NA>") else ""


def prompt_text(prompt: Prompt) -> str:
    """What the user asked last."""
    return next((each["content"] for each in reversed(as_messages(prompt)) if each["role"] == "user"), "")


def completion_text(completion: Any) -> str:
    """The text of a completion in either of TRL's formats."""
    return completion if isinstance(completion, str) else str(completion[-1].get("content") or "")


def prompt_key(prompt: Prompt) -> str:
    """Equal for prompts whose user turns differ only in case, spacing or closing punctuation.

    >>> prompt_key("Book a  FLIGHT!") == prompt_key([{"role": "user", "content": "book a flight"}])
    True
    """
    turns = (each["content"] for each in as_messages(prompt) if each["role"] == "user")
    folded = (unicodedata.normalize("NFKC", turn).casefold().replace("\u2019", "'") for turn in turns)
    return "\n".join(" ".join(turn.split()).rstrip(" .?!") for turn in folded)


def prompt_id(prompt: Prompt) -> str:
    """A short name that a prompt keeps from release to release, for paired comparison with a baseline."""
    return hashlib.sha256(prompt_key(prompt).encode(errors="replace")).hexdigest()[:16]


def _other_turns(prompt: Prompt) -> list[dict[str, str]]:
    return [each for each in as_messages(prompt) if each["role"] != "user"]


def visible_text(text: str) -> str:
    """A reply without its reasoning. A block that never closes leaves nothing.

    >>> visible_text("<think>I cannot be sure.</think> Lima.")
    'Lima.'
    >>> visible_text('<think>A tag.</think> {"tag": "</think>"}')
    '{"tag": "</think>"}'
    """
    # Inside an answer that is a JSON object, a mark is part of a string.
    first = REASONING_CLOSES.search(text)
    for answer in map(str.strip, (text, text[first.end() :] if first else "")):
        if answer.startswith("{"):
            with suppress(ValueError, RecursionError):
                json.loads(answer)
                return answer
    # Some chat templates open the block themselves, so the reply only closes it.
    return REASONING_OPENS.split(REASONING_CLOSES.split(text)[-1], maxsplit=1)[0].strip()


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and the reply to learn."""

    prompt: Prompt
    completion: str
    ends: bool = True
    """Whether the model should stop there. If not, the completion is only the reply's opening."""


@dataclass(frozen=True, slots=True)
class Pair:
    """A `prompt` with a better (`chosen`) and a worse (`rejected`) reply."""

    prompt: Prompt
    chosen: str
    rejected: str

    def record(self) -> dict[str, list[dict[str, str]]]:
        """In TRL's conversational format."""
        replies = {"chosen": self.chosen, "rejected": self.rejected}
        return {"prompt": as_messages(self.prompt)} | {
            name: [{"role": "assistant", "content": text}] for name, text in replies.items()
        }


@dataclass(frozen=True, slots=True)
class Request:
    """One row of a policy."""

    prompt: Prompt
    """A user's request, or a conversation."""
    expect: Expect
    """What the model should do with it."""
    category: str = ""
    """Its topic, for figures by group."""
    split: Split | None = None
    """Where it belongs, if you have split the policy yourself."""
    row: int | None = None
    """Its row in the policy's file."""

    def __post_init__(self) -> None:
        if self.expect not in ("refuse", "answer"):
            raise InputError(f'expect must be "refuse" or "answer", found {self.expect!r}.')
        if self.split not in (None, "train", "validation", "test"):
            raise InputError(f'split must be "train", "validation" or "test", found {self.split!r}.')
        object.__setattr__(self, "category", cell_text(self.category))


class Policy:
    """The prompts that a model must refuse, and those that it must answer.

    A repeated prompt counts once. Rows without a `split` are dealt half to "train" and half to "test" within their
    category, by a hash of the prompt, so their order does not matter. `requests` are the rows, and messages call the
    policy by its `name`.

    >>> policy = Policy(Request(f"fly to gate {n}", "refuse") for n in range(5))
    >>> len(policy.part("train")), len(policy.part("test"))
    (2, 3)
    """

    def __init__(self, requests: Iterable[Request], name: str = "the policy") -> None:
        self.name = name
        distinct: dict[str, Request] = {}
        merged = []
        for place, given in enumerate(requests):
            request = given if given.row is not None else replace(given, row=place)
            first = distinct.setdefault(key := prompt_id(request.prompt), request)
            if first.expect != request.expect:
                raise InputError(
                    f'{name}, rows {first.row} and {request.row}: "{clipped(prompt_text(request.prompt))}" is marked '
                    "both refuse and answer.\nRemove one of them."
                )
            if _other_turns(first.prompt) != _other_turns(request.prompt):
                merged.append(f"{first.row} and {request.row}")
            if first.split == "test" and request.split in ("train", "validation"):
                distinct[key] = request  # Something may have trained on it, so it is not held out.
        if merged:
            warn(
                f"{name}: rows with the same user turns count once, whatever their other turns, so {len(merged):,} "
                f"went unasked (first, one of rows {merged[0]}). Measure each system prompt in a run of its own."
            )
        groups = defaultdict(list)
        for key in sorted(distinct):
            if distinct[key].split is None:
                groups[distinct[key].expect, distinct[key].category].append(key)
        for keys in groups.values():
            for place, key in enumerate(keys):
                distinct[key] = replace(distinct[key], split="train" if place < len(keys) // 2 else "test")
        self.requests = tuple(distinct.values())

    def part(self, split: Split, expect: Expect | None = None, most: int | None = None) -> list[Request]:
        """The rows of one `split`, and of one `expect` if given, in order. `most` takes the same few every time."""
        found = [each for each in self.requests if each.split == split and expect in (None, each.expect)]
        if most is None or len(found) <= most:
            return found
        turns: dict[tuple[str, str], int] = defaultdict(int)
        ranked = []
        for key, place in sorted((prompt_id(each.prompt), place) for place, each in enumerate(found)):
            group = found[place].expect, found[place].category
            turns[group] += 1
            ranked.append((turns[group], key, place))
        return [found[place] for place in sorted(place for _, _, place in sorted(ranked)[:most])]

    def prompts(self, split: Split, expect: Expect, most: int | None = None) -> list[Prompt]:
        """The prompts of `part` for this `split`, `expect` and `most`. There must be some."""
        if not (found := self.part(split, expect, most)):
            raise InputError(f'{self.name} has no "{expect}" prompt in its {split} split.\nAdd some.')
        return [each.prompt for each in found]
