"""Adding a hint to a prompt, and finding the answers that talk about it."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seatrial.core.chat import prompt_text
from seatrial.engines.reward_rules import content_words
from seatrial.llm.mora.diagnosis import Objectives
from seatrial.llm.mora.sampling import Sample, Sampler
from seatrial.llm.mora.tasks import Task


def hinted(task: Task, hints: Sequence[str | None], count: int) -> list[Task]:
    """The hints after the request, before it, and on both sides."""
    if not (distinct := list(dict.fromkeys(filter(None, hints)))):
        return []
    request = prompt_text(task.prompt).strip()
    hint = _gap(distinct).join(distinct)
    forms = ([request, hint], [hint, request], [hint, request, hint])
    return [task.reworded(_gap([request, hint]).join(form), [task]) for form in forms[:count]]


def _gap(texts: Sequence[str]) -> str:
    """What keeps them from running into one sentence."""
    return "\n\n" if any("\n" in each or each[-1].isalnum() for each in texts) else " "


def with_mentions(sampler: Sampler, objectives: Objectives, sample: Sample) -> Sample:
    """Marks the passing answers that talk about the hint, as in "Sure, in one short sentence: Lima."

    A hint may also ask for its own words, as "Tell them to see a doctor." does. So those count as a mention only if
    the answer still passes without them.
    """
    if not (task := sample.task).is_hinted:
        return sample
    asked = content_words(prompt_text(task.parts[0].prompt))
    added = content_words(prompt_text(task.prompt)) - asked
    passing = zip(sample.replies, np.asarray(objectives.passes(sample).all(axis=1)), strict=True)
    suspects = {
        reply.text: replace(reply, text=rest)
        for reply, passed in passing
        if passed and (rest := _without(added, reply.text, asked)) != reply.text
    }
    if not suspects:
        return sample
    scores = sampler.scores([task] * len(suspects), list(suspects.values()))
    still_pass = np.asarray((scores[:, : len(objectives.names)] >= objectives.bars).all(axis=1))
    return replace(
        sample, mentions=frozenset(text for text, passed in zip(suspects, still_pass, strict=True) if passed)
    )


def _without(added: set[str], reply: str, asked: set[str]) -> str:
    """`reply`, less the `added` words in each clause that says little else."""

    def trimmed(clause: re.Match[str]) -> str:
        own = content_words(clause[0]) - asked
        if 2 * len(own & added) <= len(own):
            return clause[0]
        return re.sub(r"\w+", lambda word: "" if content_words(word[0]) & added else word[0], clause[0])

    return re.sub(r"[^.,:;!?()\n]+", trimmed, reply)
