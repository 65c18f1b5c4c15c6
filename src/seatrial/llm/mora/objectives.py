"""Each reward's bar and scale, fitted once on the pre-sample and then frozen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, listing, warn
from seatrial.engines.rewards import Reward
from seatrial.llm.mora.sampling import Sample


@dataclass(frozen=True, slots=True)
class Objectives:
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
        found = f'reward "{reward.name}" gave every answer {scores[0]:g}'
        if reward.bar is None and not _is_0_1(scores):
            raise InputError(f"the {found}, so it has neither a scale nor a bar.\nMend it, or state its bar.")
        warn(f"The {found}, so it ranks none above another.")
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
