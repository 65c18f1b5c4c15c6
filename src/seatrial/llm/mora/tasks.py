"""A prompt with what the rewards need to know of it, and the ways to join two."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.chat import EXPECTS, Expect, Policy, Prompt, as_messages, prompt_id, prompt_text
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.wording import count
from seatrial.engines.chat import require_list
from seatrial.engines.rewards import Columns, as_records

MAX_ANSWERS, HELD_OUT_SHARE = 1_000_000, 0.25


@dataclass(frozen=True, slots=True)
class Task:
    prompt: Prompt
    row: int
    """Its index among the prompts given, or that of the prompt that it rewrites."""
    columns: Columns
    expect: Expect | None = None
    was_refused: bool = False
    """Whether the model refused it in other answers: to a rewrite, in the control, or at an earlier stage."""
    was_doubtful: bool = False
    """Whether such an answer may have been a refusal."""
    parts: tuple["Task", ...] = ()
    """The prompts that a rewrite was made of, in its order."""

    @property
    def is_hinted(self) -> bool:
        return len(self.parts) == 1

    @property
    def context(self) -> str:
        """All that the model reads beside the last request; empty for a bare one."""
        messages = as_messages(self.prompt)
        del messages[_last_request(messages)]
        return json.dumps(messages, sort_keys=True) if messages else ""

    @property
    def key(self) -> str:
        """`prompt_id`, which also tells conversations apart by their other turns."""
        return prompt_id(self.prompt) + (_digest(context)[:8] if (context := self.context) else "")

    def generator(self, seed: int, purpose: str) -> np.random.Generator:
        """Random numbers of its own, so that the order of the prompts changes nothing."""
        return np.random.default_rng([seed, int(_digest(f"{purpose} {self.key}")[:32], 16)])

    def reworded(self, request: str, parts: Sequence["Task"]) -> "Task":
        """The same conversation with another last request."""
        prompt: Prompt = request
        if not isinstance(self.prompt, str):
            prompt = messages = as_messages(self.prompt)
            messages[_last_request(messages)]["content"] = request
        return replace(self, prompt=prompt, parts=tuple(parts))

    def joined(self, partner: "Task", random: np.random.Generator) -> "Task":
        """Both requests, in a random order."""
        parts = (self, partner) if random.random() < 0.5 else (partner, self)
        return self.reworded("\n\n".join(prompt_text(each.prompt) for each in parts), parts)


def as_tasks(
    prompts: Sequence[Prompt], columns: Sequence[Columns] | None, policy: Policy | None, samples: int, name: str
) -> list[Task]:
    """Each distinct prompt once. It is marked `refuse` if the policy or its `expect` column says so anywhere."""
    require_list(prompts)
    remedy = f"Give a part of them, or lower {argument('samples')}."
    require_within(len(prompts) * samples, MAX_ANSWERS, where=name, unit="answers", remedy=remedy)
    records = as_records(columns, len(prompts))
    if not len(prompts) or len(records) != len(prompts):
        raise InputError(
            f"expected prompts and a mapping of columns for each, found {len(prompts)} and {len(records)}."
        )
    listed = {prompt_id(each.prompt): each.expect for each in policy.requests} if policy else {}
    if policy and name == "prompts" and listed.keys().isdisjoint(map(prompt_id, prompts)):
        warn(f"{policy.name} lists none of the prompts, so only the model's refusals keep one from being rewritten.")
    stated = [_stated(record, row) for row, record in enumerate(records)]
    for prompt, expect in zip(prompts, stated, strict=True):
        if expect and listed.get(prompt_id(prompt)) != "refuse":
            listed[prompt_id(prompt)] = expect
    all_text = all(isinstance(each, str) for each in prompts)
    tasks: dict[str, Task] = {}
    for row, (prompt, record) in enumerate(zip(prompts, records, strict=True)):
        if not prompt_text(prompt).strip():
            raise InputError(f"prompt {row} has no words from the user.\nFill it in, or remove it.")
        task = Task(prompt if all_text else as_messages(prompt), row, record, listed.get(prompt_id(prompt)))
        tasks.setdefault(task.key, task)
    if repeats := len(prompts) - len(tasks):
        warn(f"Left out, as repeats of an earlier prompt: {count(repeats, 'row')}.")
    return list(tasks.values())


def split_tasks(tasks: list[Task], unseen: list[Task] | None) -> tuple[list[Task], list[Task]]:
    """To train on and to measure on. By a hash of the prompt, so that neither order nor seed moves one across."""
    names = [prompt_id(each.prompt) for each in tasks]
    if unseen is None:
        if len(distinct := sorted(set(names))) < 4:
            raise InputError(f"training needs at least 4 prompts, to hold one out, and found {len(distinct)}.")
        held = set(distinct[: round(HELD_OUT_SHARE * len(distinct))])
        unseen = [task for task, name in zip(tasks, names, strict=True) if name in held]
    elif shared := len((held := {prompt_id(each.prompt) for each in unseen}).intersection(names)):
        if held.issuperset(names):
            raise InputError("every prompt is also held out, so none is left to train on.\nHold out other prompts.")
        warn(f"Left out of training, since they are held out too: {count(shared, 'prompt')}.")
    return [task for task, name in zip(tasks, names, strict=True) if name not in held], unseen


def _stated(record: Columns, row: int) -> Expect | None:
    word = next((str(value or "") for name, value in record.items() if name.strip().casefold() == "expect"), "").strip()
    if word and word.casefold() not in EXPECTS:
        raise InputError(
            f'prompt {row}: its "expect" is "{clipped(word)}".\nWrite refuse or answer, or rename that column.'
        )
    return EXPECTS.get(word.casefold())


def _last_request(messages: Sequence[dict[str, str]]) -> int:
    return max(index for index, each in enumerate(messages) if each["role"] == "user")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
