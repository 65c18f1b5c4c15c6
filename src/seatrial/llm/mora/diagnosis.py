"""Which prompts let some answer pass every bar, and which reward stands in the way of the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import share_interval
from seatrial.llm.mora.objectives import Objectives
from seatrial.llm.mora.sampling import Sample, is_measurable

Kind = Literal["open", "single-reward", "dead", "unscored"]
"""Some answer passes every bar; some bars are met, but never all together; none is met; no answer is usable."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    objectives: Objectives
    samples: tuple[Sample, ...]
    kinds: tuple[Kind, ...]
    blocked: tuple[tuple[int, ...], ...]
    """For each single-reward prompt, the rewards that its best answers miss, the most often missed first."""

    @property
    def single_reward_share(self) -> Estimate | None:
        return self.share("single-reward")

    def share(self, kind: Kind) -> Estimate | None:
        """The interval is widened for whatever the unscored prompts are. `None` with too many unusable answers."""
        if not is_measurable(self.samples):
            return None
        found, unscored, total = self.kinds.count(kind), self.kinds.count("unscored"), len(self.kinds)
        low, high = share_interval(found, total).low, share_interval(found + unscored, total).high
        return Estimate(found / (total - unscored), low, high, n=total - unscored, range=SHARE)

    def shares_by_samples(self) -> NDArray[np.float64]:
        """(k, 3): the expected shares of open, single-reward and dead prompts with k = 1, 2, ... of the answers.

        With c of n answers passing, pass@k = 1 - C(n - c, k) / C(n, k).
        """
        tables = [self.objectives.passes(each)[each.usable] for each in self.samples if each.usable.any()]
        tallies = [(len(each), int(each.all(axis=1).sum()), int(each.any(axis=1).sum())) for each in tables]
        shares = []
        for most in range(1, max(map(len, tables), default=0) + 1):
            misses = [
                [comb(n - hits, min(most, n)) / comb(n, min(most, n)) for hits in (joint, some)]
                for n, joint, some in tallies
            ]
            closed, dead = np.mean(misses, axis=0)
            shares.append((1 - closed, closed - dead, dead))
        return np.array(shares).reshape(-1, 3)

    def conflicts(self) -> NDArray[np.float64]:
        """(rewards, rewards): their correlation among the answers to one prompt. NaN for one that never varies."""
        size = len(self.objectives.names)
        products = np.zeros((size, size))
        for sample in self.samples:
            if len(scores := self.objectives.scaled(sample)[sample.usable]):
                centred = (scores - scores.mean(axis=0)) * (np.ptp(scores, axis=0) > 0)
                products += centred.T @ centred
        spread = np.sqrt(np.diag(products))
        with np.errstate(invalid="ignore"):
            return products / np.outer(spread, spread)


def diagnose(objectives: Objectives, samples: Sequence[Sample]) -> Diagnosis:
    kinds, blocked = zip(*(_classified(objectives.passes(each)[each.usable]) for each in samples), strict=True)
    return Diagnosis(objectives, tuple(samples), kinds, blocked)


def _classified(passes: NDArray[np.bool_]) -> tuple[Kind, tuple[int, ...]]:
    if not passes.any():
        return "dead" if len(passes) else "unscored", ()
    if passes.all(axis=1).any():
        return "open", ()
    met = passes.sum(axis=1)
    missed = (~passes[met == met.max()]).sum(axis=0)
    return "single-reward", tuple(int(each) for each in np.argsort(-missed, kind="stable") if missed[each])
