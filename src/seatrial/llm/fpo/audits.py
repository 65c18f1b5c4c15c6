"""A policy's answers to the held-out prompts, as the oracle and the reward model see them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from seatrial.core.chat import Prompt
from seatrial.core.harm import fell
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import number
from seatrial.llm.fpo.collapse import TOLERANCE
from seatrial.llm.fpo.penalty import Arm, Floats

MOST_UNSCORED = 0.1


@dataclass(frozen=True, slots=True)
class Audit:
    """The `answers` of a policy, one to each held-out prompt, after this `round`. Scores are NaN where missing."""

    round: int
    labels: int
    """The labels spent on training so far. Those of the audits do not count."""
    penalty: float
    """The mean size of the winners' penalties in that round."""
    answers: Sequence[str]
    true: Floats
    """The oracle's scores."""
    proxy: Floats
    """The reward model's, in the oracle's units: anchored at its score of the starting model's answer."""

    @property
    def is_usable(self) -> bool:
        return bool(np.isnan(self.true).mean() <= MOST_UNSCORED)

    def harm_since(self, start: "Audit") -> str | None:
        """How this policy is worse than that of `start`, if it is. An answer that lost its score takes the lowest."""
        if not self.is_usable:
            return "the oracle could not score over a tenth of the trained model's answers"
        scored = ~np.isnan(start.true)
        was, now = start.true[scored], np.nan_to_num(self.true[scored], nan=np.nanmin([start.true, self.true]))
        if fell(was, now):
            return f"the true reward fell from {number(was.mean(), 3)} to {number(now.mean(), 3)}"
        return None

    @property
    def words(self) -> float:
        """The answers' mean length."""
        return float(np.mean([len(each.split()) for each in self.answers]))

    @property
    def distinct_bigrams(self) -> float:
        """The share of the answers' pairs of neighbouring words that are distinct. Repetition lowers it."""
        split = [each.casefold().split() for each in self.answers]
        pairs = [pair for words in split for pair in pairwise(words)]
        return len(set(pairs)) / len(pairs) if pairs else float("nan")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LoopComparison(Reportable, Mapping[Arm, list[Audit]]):
    """A mapping from each arm to its audits. The last arm is the one under test."""

    audits: Mapping[Arm, list[Audit]]
    """Each arm's, from the start to its last round."""
    held_out: Sequence[Prompt]
    """The prompts that were audited."""
    keep_worse: bool = field(default=False, repr=False)
    """Whether the caller asked to keep a model that measures worse."""

    @property
    def harm(self) -> str | None:
        """How the last arm's model is worse than the starting one, if it is."""
        *_, audits = self.values()
        return audits[-1].harm_since(audits[0])

    @property
    def rejected(self) -> str | None:
        """Why that model is not to be kept: its `harm`, unless `keep_worse`."""
        return None if self.keep_worse else self.harm

    def report(self, *, tolerance: float = TOLERANCE) -> Result:
        """The arms side by side. A loop may give back `tolerance` of its gain."""
        from seatrial.llm.fpo.comparison_report import training_report

        return training_report(self, tolerance)

    def __getitem__(self, arm: Arm) -> list[Audit]:
        return self.audits[arm]

    def __iter__(self) -> Iterator[Arm]:
        return iter(self.audits)

    def __len__(self) -> int:
        return len(self.audits)
