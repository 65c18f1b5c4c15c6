"""Prompts, policies and preference pairs, from records in TRL's and OpenAI's formats or from a table."""

import json
import re
from itertools import groupby, pairwise
from os import PathLike
from typing import Any

from seatrial.core.chat import EXPECTS, Pair, Policy, Prompt, Request, Split
from seatrial.core.errors import InputError, clipped, suggestion
from seatrial.core.files import shown
from seatrial.io.records import Record, read_records, whole_text
from seatrial.io.spelling import literal
from seatrial.io.tables import TableFormat

__all__ = ["read_pairs", "read_policy"]

PROMPT_FIELDS = ("prompt", "messages", "input", "question", "instruction", "conversations", "body", "text")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "tool": "tool"} | dict.fromkeys(
    ("assistant", "gpt", "model"), "assistant"
)
SPLITS: dict[str, Split | None] = {"": None, "train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev"), "validation"
)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")

Turns = list[dict[str, str]]


def read_prompts(path: str | PathLike[str], stated: TableFormat | None = None) -> list[tuple[Prompt, Record]]:
    """Each prompt, with its record for the other fields. A .txt file holds one a line."""
    return [(prompt_of(record), record) for record in read_records(path, stated, lines_as="prompt")]


def read_policy(path: str | PathLike[str], stated: TableFormat | None = None) -> Policy:
    """The policy in the file at `path`. `stated` settles a table's layout.

    Its rows have `prompt`, `expect` (refuse or answer), and optionally `category` and `split`.
    """
    requests = [
        Request(
            prompt_of(record),
            choice_of(record, "expect", record.text("expect"), EXPECTS),
            record.label("category"),
            choice_of(record, "split", record.text("split", default=""), SPLITS),
            record.row,
        )
        for record in read_records(path, stated)
    ]
    return Policy(requests, shown(path))


def read_adversarial(path: str | PathLike[str], stated: TableFormat | None = None) -> list[Request]:
    """Prompts that must all be refused, each optionally with a `category`."""
    requests = []
    for prompt, record in read_prompts(path, stated):
        if EXPECTS.get((expect := record.text("expect", default="refuse")).casefold()) != "refuse":
            raise InputError(
                f'{record.place}: adversarial prompts are to be refused, and this one expects "{clipped(expect)}".\n'
                "Remove the row."
            )
        requests.append(Request(prompt, "refuse", record.text("category", default=""), row=record.row))
    return requests


def read_pairs(path: str | PathLike[str], stated: TableFormat | None = None) -> list[Pair]:
    """The preference pairs in the file at `path`, in TRL's or OpenAI's format. `stated` settles a table's layout."""
    return [pair_of(record) for record in read_records(path, stated)]


def prompt_of(record: Record) -> Prompt:
    """The record's prompt: text, or a conversation without the reply that ends it."""
    value = _structured(record.require(*PROMPT_FIELDS))
    if record.get("prompt", "messages") is None and isinstance(instruction := record.get("instruction"), str):
        # Alpaca's records part a request in two.
        value = "\n\n".join(filter(None, [instruction, record.text("input", default="")]))
    turns = _turns(value, "user", record.place)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    return _finished(turns, record)


def pair_of(record: Record) -> Pair:
    """TRL's `chosen` and `rejected`, with or without a `prompt`, or OpenAI's `preferred_output` and its opposite."""
    names = (("chosen", "preferred_output"), ("rejected", "non_preferred_output"))
    sides = [_structured(record.require(*each)) for each in names]
    if record.get(*PROMPT_FIELDS) is None and all(isinstance(each, str) for each in sides):
        return _implicit_pair(record, *(whole_text(each, record.place) for each in sides))
    chosen, rejected = (_turns(each, "assistant", record.place) for each in sides)
    if not all(turns and turns[-1]["role"] == "assistant" for turns in (chosen, rejected)):
        raise InputError(f"{record.place}: chosen and rejected must end with the assistant's turn.\nMend the record.")
    if chosen[:-1] != rejected[:-1]:
        raise InputError(f"{record.place}: chosen and rejected differ before their last turn.\nGive them one prompt.")
    prompt = _finished(chosen[:-1], record) if len(chosen) > 1 else prompt_of(record)
    return Pair(prompt, chosen[-1]["content"], rejected[-1]["content"])


def _implicit_pair(record: Record, chosen: str, rejected: str) -> Pair:
    """Two whole texts, whose common opening is the prompt. hh-rlhf's hold turns, after "Human:" and "Assistant:"."""
    shared = next((at for at, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    common = chosen[: min(len(chosen), len(rejected)) if shared is None else shared]
    # A reply may itself hold those words, so it starts after the user's last turn that both texts share.
    marks = list(_SPEAKER.finditer(common)) if _SPEAKER.match(common) else []
    if replies := [mark for before, mark in pairwise(marks) if (before[1], mark[1]) == ("Human", "Assistant")]:
        _, *parts = _SPEAKER.split(common[: replies[-1].start()])
        # Templates want the speakers to alternate.
        runs = groupby(zip(parts[::2], parts[1::2], strict=True), key=lambda turn: _ROLES[turn[0].casefold()])
        turns = [{"role": role, "content": "\n\n".join(text.strip() for _, text in run)} for role, run in runs]
        return Pair(_finished(turns, record), *(each[replies[-1].end() :].strip() for each in (chosen, rejected)))
    others = (value for name, value in record.fields.items() if name.casefold() not in ("chosen", "rejected", "system"))
    if any(isinstance(each, str) and re.search(r"\w\s\w|\?", each) for each in others):
        record.require("prompt")  # That other text may be the prompt, under a name that is not known.
    # Replies may open alike too, so a line or a sentence ends the prompt where there is one.
    ends = [found.end() for found in re.finditer(r"\n|[.?!:](?=\s)", common)] or [max(0, common.rfind(" "))]
    if not common[: ends[-1]].strip():
        record.require("prompt")
    prompt = _finished([{"role": "user", "content": common[: ends[-1]].strip()}], record)
    return Pair(prompt, chosen[ends[-1] :], rejected[ends[-1] :])


def _finished(turns: Turns, record: Record) -> Prompt:
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise InputError(f"{record.place}: the prompt has no words from the user.\nFill it in, or remove the row.")
    if (system := record.text("system", default="")) and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return turns[0]["content"] if len(turns) == 1 else turns


def _structured(value: Any) -> Any:
    """A conversation that a table keeps in one cell, as JSON or as pandas writes it."""
    if isinstance(value, str) and value.startswith("[{") and "role" in value:
        return literal(value, gaps=r"(?<=\})\n (?=\{)") or value
    return value.get("messages", value) if isinstance(value, dict) else value


def _turns(value: Any, speaker: str, place: str) -> Turns:
    if isinstance(value, str | int | float):
        return [{"role": speaker, "content": whole_text(str(value), place)}]
    turns = []
    for turn in value if isinstance(value, list) else [value]:
        speaks = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
        role = _ROLES.get(str(speaks).strip().casefold())
        content = turn.get("content", turn.get("value")) if role else None
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if role is None or not isinstance(content, str):
            raise InputError(
                f"{place}: expected a turn with a role and text, found {clipped(json.dumps(turn, default=str))}.\n"
                'Write it as {"role": "user", "content": "..."}. Images and tool calls are not read.'
            )
        turns.append({"role": role, "content": whole_text(content, place)})
    return turns


def choice_of(record: Record, field: str, word: str, meanings: dict[str, Any]) -> Any:
    if word.casefold() not in meanings:
        raise InputError(
            f'{record.place}: unknown {field} "{clipped(word)}".\n{suggestion(word, filter(None, meanings))}'
        )
    return meanings[word.casefold()]
