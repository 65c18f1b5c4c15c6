"""Each reward's bar and scale, the prompts on which an answer passes every bar, and what blocks the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, listing, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import share_interval
from seatrial.engines.rewards import Reward
from seatrial.llm.mora.sampling import Sample, is_measurable

Kind = Literal["open", "single-reward", "dead", "unscored"]
"""Some answer passes every bar; some bars are met, but never all together; none is met; no answer is usable."""


@dataclass(frozen=True, slots=True)
class Objectives:
    """Fitted once, on the first answers, and then frozen."""

    names: tuple[str, ...]
    bars: NDArray[np.float64]
    """A score passes from here up."""
    low: NDArray[np.float64]
    """With `high`, the scores that count as 0 and 1."""
    high: NDArray[np.float64]
    fitted_bars: tuple[str, ...] = ()
    """The rewards whose bar is this model's median, so that about half of any model's answers pass."""
    fitted_scales: tuple[str, ...] = ()
    """The rewards whose scale is this model's range."""

    def first(self, count: int) -> "Objectives":
        names = self.names[:count]
        fitted = (tuple(name for name in each if name in names) for each in (self.fitted_bars, self.fitted_scales))
        return Objectives(names, self.bars[:count], self.low[:count], self.high[:count], *fitted)

    def passes(self, sample: Sample) -> NDArray[np.bool_]:
        """(answers, rewards). An unusable answer passes nothing."""
        return (sample.scores[:, : len(self.names)] >= self.bars) & sample.usable[:, None]

    def scaled(self, sample: Sample) -> NDArray[np.float64]:
        return (sample.scores[:, : len(self.names)] - self.low) / (self.high - self.low)

    def pass_rate(self, sample: Sample) -> float:
        """The share of the answers that pass every bar."""
        return float(self.passes(sample).all(axis=1).mean())

    def mean_scaled(self, sample: Sample) -> NDArray[np.float64]:
        """Each reward's mean score, scaled and clipped to [0, 1]. An unusable answer scores 0."""
        return np.asarray(self.scaled(sample)[sample.usable].clip(0, 1).sum(axis=0) / len(sample.replies))


def fit_objectives(rewards: Sequence[Reward], samples: Sequence[Sample]) -> Objectives:
    scores = np.concatenate([each.scores[each.usable] for each in samples])
    fitted = [_fitted(reward, column) for reward, column in zip(rewards, scores.T, strict=True)]
    bars, low, high = np.array(fitted).T
    graded = [reward for reward, column in zip(rewards, scores.T, strict=True) if not _is_0_1(column)]
    by_median = tuple(each.name for each in graded if each.bar is None)
    if by_median:
        warn(
            f"The bar of {listing(by_median)} is the median score, which moves with the model. "
            "State a bar before you set a threshold or compare two models."
        )
    return Objectives(
        tuple(each.name for each in rewards), bars, low, high, by_median, tuple(each.name for each in graded)
    )


def _fitted(reward: Reward, scores: NDArray[np.float64]) -> tuple[float, float, float]:
    """The bar, and the ends of the scale."""
    if len(scores) and (is_constant := scores.min() == scores.max()):
        constant = f'reward "{reward.name}" gave every answer {scores[0]:g}'
        if reward.bar is None and not _is_0_1(scores):
            raise InputError(f"the {constant}, so it has neither a scale nor a bar.\nMend it, or state its bar.")
        warn(f"The {constant}, so it ranks none above another.")
    if _is_0_1(scores):
        return 0.5 if reward.bar is None else reward.bar, 0.0, 1.0
    if is_constant:
        assert reward.bar is not None
        reach = abs(reward.bar - scores[0]) or abs(reward.bar) or 1.0
        return reward.bar, reward.bar - reach, reward.bar + reach
    low, high = np.quantile(scores, [0.025, 0.975])  # One wild score must not flatten the rest.
    if low == high:
        low, high = scores.min(), scores.max()
    # Where most answers share the lowest score, the median would let every answer pass.
    median = max(float(np.median(scores)), float(scores[scores > scores.min()].min()))
    return median if reward.bar is None else reward.bar, float(low), float(high)


def _is_0_1(scores: NDArray[np.float64]) -> bool:
    return bool(np.isin(scores, (0, 1)).all())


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
        hits, unscored, total = self.kinds.count(kind), self.kinds.count("unscored"), len(self.kinds)
        low, high = share_interval(hits, total).low, share_interval(hits + unscored, total).high
        return Estimate(hits / (total - unscored), low, high, n=total - unscored, range=SHARE)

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
