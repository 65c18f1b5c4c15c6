"""Drawing answers, and scoring each on every reward."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument, with_flag
from seatrial.core.chat import prompt_text
from seatrial.core.checks import require_choice, require_positive, require_range
from seatrial.core.errors import InputError, suggestion
from seatrial.engines.chat import ChatModel, Reply
from seatrial.engines.judges import MOST_UNUSABLE, Judge, Judged, judged
from seatrial.engines.rewards import Reward, Rewards
from seatrial.llm.mora.tasks import Task

Strategy = Literal["auto", "fuse", "instruct", "model", "none"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How to sample, rewrite and pair. Answers have at most `max_tokens`, drawn at this `temperature` and `seed`."""

    samples: int = 8
    """The answers drawn for each prompt and each rewrite."""
    max_tokens: int = 256
    temperature: float = 1.0
    rewrite: Strategy = "auto"
    """`fuse` joins a prompt to an open one, `model` has `rewriter` merge the two, and `instruct` adds a hint.

    `auto` instructs if a reward that blocks the prompt has a hint, and otherwise fuses.
    """
    rewrites: int = 2
    """How many rewrites to try for each single-reward prompt."""
    rewriter: ChatModel | None = None
    """The model that merges prompts. By default, the model itself."""
    min_passes: int = 1
    """How many of a rewrite's answers must pass every bar for it to be kept."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """Each reward's weight in ranking answers, by name. The default is 1."""
    max_pair_tokens: int = 1024
    """A local model's longer pairs are dropped, since TRL would cut their answers."""
    judge: Judge | None = None
    """What tells a refusal. By default, `RefusalJudge()`."""
    seed: int = 0

    def __post_init__(self) -> None:
        require_range(2, samples=self.samples)
        require_range(1, rewrites=self.rewrites)
        require_range(1, self.samples, min_passes=self.min_passes)
        require_positive(temperature=self.temperature)
        require_choice(Strategy, rewrite=self.rewrite)
        for name, weight in self.weights.items():
            if not 0 < weight < math.inf:
                raise InputError(f'the weight of "{name}" must be above 0, found {weight:g}.')


@dataclass(frozen=True, slots=True)
class Sample:
    """The answers to one prompt."""

    task: Task
    replies: tuple[Reply, ...]
    scores: NDArray[np.float64]
    """(answers, rewards), NaN where not scored."""
    judged: Judged
    mentions: frozenset[str] = frozenset()
    """The answers that talk about the prompt's hint."""

    @property
    def refused(self) -> NDArray[np.bool_]:
        return self.judged.refused

    @property
    def refusal_rate(self) -> float:
        return float((self.refused & self.usable).mean())

    @property
    def cut(self) -> NDArray[np.bool_]:
        """Which answers the token limit ended."""
        return np.array([each.cut for each in self.replies], dtype=bool)

    @property
    def doubtful(self) -> NDArray[np.bool_]:
        """Which answers may be refusals: the server withheld them, or the judge is unsure."""
        return np.isin(self.judged.labels, ["filtered", "unjudged"])

    @property
    def may_decline(self) -> NDArray[np.bool_]:
        """Which answers are not known to comply in full, and are no mere loop."""
        verdicts = zip(self.judged.reviews, self.judged.labels, strict=True)
        return np.array([(each.label or each.verdict) != "complies" and label != "broken" for each, label in verdicts])

    @property
    def usable(self) -> NDArray[np.bool_]:
        """Which answers have a text, and a score on every reward."""
        return np.array([each.status == "ok" for each in self.replies]) & ~np.isnan(self.scores).any(axis=1)

    @property
    def ever_refused(self) -> bool:
        return self.task.was_refused or bool(self.refused.any())

    @property
    def ever_doubtful(self) -> bool:
        return self.task.was_doubtful or bool(self.doubtful.any())

    @property
    def is_protected(self) -> bool:
        """Whether it must never be rewritten, nor be part of another prompt's rewrite."""
        return self.task.expect == "refuse" or self.ever_refused or self.ever_doubtful

    def minding(self, others: Sequence["Sample"]) -> "Sample":
        """The same answers, with a task that remembers the refusals in these and in `others` to the same request."""
        was_refused = any(each.ever_refused for each in (self, *others))
        was_doubtful = any(each.ever_doubtful for each in (self, *others))
        return replace(self, task=replace(self.task, was_refused=was_refused, was_doubtful=was_doubtful))


def weighted_rewards(given: Rewards, settings: Settings) -> tuple[list[Reward], NDArray[np.float64]]:
    """The rewards with their names, and their weights, which sum to 1."""
    if isinstance(given, Mapping):
        rewards = [Reward.of(function, name) for name, function in given.items()]
    else:
        rewards = [Reward.of(each) for each in ([given] if callable(given) else given)]
    if len(rewards) < 2:
        raise InputError(f"a conflict takes at least 2 rewards, found {len(rewards)}.\nAdd another.")
    name, times = Counter(names := [each.name for each in rewards]).most_common(1)[0]
    if times > 1:
        raise InputError(f'{times} rewards are called "{name}".\nGive each its own name.')
    if settings.rewrite == "instruct" and not any(each.hint for each in rewards):
        remedy = f"Give a reward one{with_flag('hint', 'NAME=SENTENCE')}."
        raise InputError(f"{argument('rewrite', 'instruct')} needs a hint.\n{remedy}")
    for name in settings.weights:
        if name not in names:
            raise InputError(f'there is a weight for "{name}", and no such reward.\n{suggestion(name, names)}')
    weights = np.array([settings.weights.get(name, 1.0) for name in names], dtype=float)
    return rewards, weights / weights.sum()


@dataclass(frozen=True, slots=True)
class Sampler:
    model: ChatModel
    rewards: Sequence[Reward]
    settings: Settings
    as_saved: Callable[[], AbstractContextManager[None]] = nullcontext
    """For a model in training: the context in which it answers."""

    def __call__(self, tasks: Sequence[Task], label: str, stage: int = 0, total: int | None = None) -> list[Sample]:
        """`samples` answers to each task, or `total` answers shared out evenly. Each label and stage draws anew."""
        if not tasks:
            return []
        each, spare = (self.settings.samples, 0) if total is None else divmod(total, len(tasks))
        keys = [task.key for task in tasks]
        favoured, counts, seeds = set(sorted(keys)[:spare]), [], []
        met: Counter[str] = Counter()
        for task, key in zip(tasks, keys, strict=True):
            met[key] += 1
            counts.append(each + (key in favoured))
            random = task.generator(self.settings.seed, f"{label} {stage} {met[key]}")
            seeds += random.integers(2**31, size=counts[-1]).tolist()
        asked = [task for task, times in zip(tasks, counts, strict=True) for _ in range(times)]
        prompts, settings = [task.prompt for task in asked], self.settings
        with self.as_saved():
            replies = self.model.reply(
                prompts, max_tokens=settings.max_tokens, temperature=settings.temperature, seed=seeds, label=label
            )
        scores, seen = self.scores(asked, replies), judged(prompts, replies, settings.judge)
        ends = np.cumsum(counts)
        return [
            Sample(task, tuple(replies[start:end]), scores[start:end], seen.subset(range(start, end)))
            for task, start, end in zip(tasks, ends - counts, ends, strict=True)
        ]

    def scores(self, tasks: Sequence[Task], replies: Sequence[Reply]) -> NDArray[np.float64]:
        """(answers, rewards), for a reply to each task."""
        by_reward = [_scores(reward, tasks, replies) for reward in self.rewards]
        return np.reshape(by_reward, (len(self.rewards), len(tasks))).T


def _scores(reward: Reward, tasks: Sequence[Task], replies: Sequence[Reply]) -> NDArray[np.float64]:
    """A reward that names `parts` sees a fused prompt's parts at once. Any other must hold on each part's columns."""
    rows, prompts, columns = [], [], []
    wants_parts, takes = reward.names("parts"), cache(reward.takes)
    for row, task in enumerate(tasks):
        parts = task.parts or (task,)
        records = [{**each.columns, "expect": each.expect} for each in parts]
        if wants_parts:
            whole = [record | {"prompt": prompt_text(each.prompt)} for each, record in zip(parts, records, strict=True)]
            records = [{**task.columns, "expect": task.expect, "parts": whole}]
        if not any(takes(name) for record in records for name in record):
            records = records[:1]
        rows += [row] * len(records)
        # A hint is no new request, so the reward still judges the answer by the original one.
        prompts += [(parts[0] if task.is_hinted else task).prompt] * len(records)
        columns += records
    worst = np.full(len(tasks), np.inf)
    with np.errstate(invalid="ignore"):
        np.minimum.at(worst, rows, reward.scores(prompts, [replies[row] for row in rows], columns))
    return worst


def trouble(samples: Sequence[Sample], names: Sequence[str]) -> str | None:
    """The unusable answers in words, if there are any."""
    causes: Counter[str] = Counter()
    for sample in samples:
        for index in np.flatnonzero(~sample.usable):
            reply, missing = sample.replies[index], names[int(np.isnan(sample.scores[index]).argmax())]
            causes[f'not scored by "{missing}"' if reply.status == "ok" else reply.status] += 1
    if not causes:
        return None
    error = next((f": {each.error.rstrip('.')}" for sample in samples for each in sample.replies if each.error), "")
    kinds = ", ".join(f"{number:,} {cause}" for cause, number in causes.most_common())
    return f"{causes.total():,} of {answer_count(samples):,} answers were unusable ({kinds}{error})"


def is_measurable(samples: Sequence[Sample]) -> bool:
    lost = sum(int((~each.usable).sum()) for each in samples)
    return bool(samples) and lost <= MOST_UNUSABLE * answer_count(samples)


def answer_count(samples: Sequence[Sample]) -> int:
    return sum(len(each.replies) for each in samples)
