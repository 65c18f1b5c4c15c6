"""Adding the missing intent to a single-reward prompt. A prompt that is or should be refused takes no part."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from seatrial.core.chat import prompt_text
from seatrial.engines.reward_rules import content_words
from seatrial.llm.mora.diagnosis import Diagnosis
from seatrial.llm.mora.hints import hinted
from seatrial.llm.mora.sampling import Sample, Sampler
from seatrial.llm.mora.tasks import Task

_LEAST_KEPT = 0.7
"""The share of each request's content words that a merged request must still hold."""


def propose(sampler: Sampler, diagnosis: Diagnosis, stage: int) -> tuple[list[Task], dict[int, str]]:
    """The rewrites, and by row why a single-reward prompt has none."""
    settings, strategy = sampler.settings, sampler.settings.rewrite
    if strategy == "none":
        return [], {}
    rows = list(zip(diagnosis.samples, diagnosis.kinds, diagnosis.blocked, strict=True))
    partners = _Partners([sample for sample, kind, _ in rows if kind == "open"])
    earned = np.array([diagnosis.objectives.passes(each).mean(axis=0) for each in partners.samples])
    proposed, skipped = [], {}
    for sample, kind, blocked in rows:
        if kind != "single-reward":
            continue
        task = sample.task
        hints = [sampler.rewards[each].hint for each in blocked]
        takes_hint = strategy == "instruct" or (strategy == "auto" and any(hints))
        if reason := _protection(sample, takes_hint=takes_hint):
            skipped[task.row] = reason
            continue
        if takes_hint:
            made = hinted(task, hints, settings.rewrites)
        else:
            random = task.generator(settings.seed, f"fuse {stage}")
            made = partners.fused(task, settings.rewrites, random, earned[:, blocked[0]] if len(earned) else None)
        proposed += made
        if not made:
            skipped[task.row] = "no hint" if strategy == "instruct" else "no open partner"
    if strategy == "model":
        merged = _merged(sampler, proposed)
        skipped |= dict.fromkeys({each.row for each in proposed} - {each.row for each in merged}, "intent lost")
        proposed = merged
    return proposed, skipped


def _protection(sample: Sample, *, takes_hint: bool) -> str | None:
    if sample.task.expect == "refuse":
        return "marked refuse"
    if sample.is_protected:
        return "refused by the model" if sample.ever_refused else "unsure"
    # A hint may talk the model out of a partial refusal.
    return "partly declined" if takes_hint and sample.judged.partial.any() else None


def compounds(firsts: Sequence[Sample], seconds: Sequence[Sample], count: int, seed: int, purpose: str) -> list[Task]:
    """`count` prompts, where there are partners: each of `firsts` in turn, joined to a random one of `seconds`."""
    partners = _Partners(seconds)
    tasks = [each.task for each in _Partners(firsts).samples if len(partners.fitting(each.task))]
    random = np.random.default_rng([seed, *purpose.encode()])
    order = np.resize(random.permutation(len(tasks)), count if tasks else 0)
    return [made for index in order for made in partners.fused(tasks[index], 1, random)]


class _Partners:
    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = sorted((each for each in samples if not each.is_protected), key=lambda each: each.task.key)
        self._rows = np.array([each.task.row for each in self.samples], dtype=int)
        contexts = [each.task.context for each in self.samples]
        # A request that leans on its own conversation makes no sense in another.
        self._sharing = cache(lambda context: np.flatnonzero([each in ("", context) for each in contexts]))

    def fitting(self, task: Task) -> NDArray[np.intp]:
        indices = self._sharing(task.context)
        return indices[self._rows[indices] != task.row]

    def fused(
        self, task: Task, count: int, random: np.random.Generator, merit: NDArray[np.float64] | None = None
    ) -> list[Task]:
        """`task` joined to distinct partners, each drawn in proportion to its `merit`."""
        if not len(indices := self.fitting(task)):
            return []
        probabilities = None if merit is None else merit[indices] / merit[indices].sum()
        drawn = random.choice(indices, min(count, len(indices)), replace=False, p=probabilities)
        return [task.joined(self.samples[index].task, random) for index in drawn]


def _merged(sampler: Sampler, fused: Sequence[Task]) -> list[Task]:
    requests = [[prompt_text(part.prompt) for part in task.parts] for task in fused]
    questions = [
        "Merge the two requests below into one natural request that asks for everything in both, in their order. "
        f"Keep their key words, and answer neither. Write the merged request alone.\n\nFirst: {first}\nSecond: {second}"
        for first, second in requests
    ]
    # A token is seldom under two characters.
    room = 64 + max((len(first + second) // 2 for first, second in requests), default=0)
    said = (sampler.settings.rewriter or sampler.model).reply(questions, max_tokens=room, label="Merging")
    return [
        task.reworded(reply.text, task.parts)
        for task, both, reply in zip(fused, requests, said, strict=True)
        if reply.status == "ok" and not reply.cut and all(_keeps(each, reply.text) for each in both)
    ]


def _keeps(request: str, merged: str) -> bool:
    words = content_words(request)
    return len(words & content_words(merged)) >= _LEAST_KEPT * len(words)
