"""Where a model stands on every reward, and the volume that a set of models dominates."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seatrial.core.errors import InputError
from seatrial.core.estimate import SHARE
from seatrial.core.intervals import mean_interval
from seatrial.llm.mora.objectives import Objectives
from seatrial.llm.mora.sampling import Sample, is_measurable


@dataclass(frozen=True, slots=True)
class Standing:
    """A model's answers to held-out prompts. An unusable one scores 0 in all but `rewards`."""

    rewards: NDArray[np.float64]
    """The mean of each reward, in its own unit."""
    scaled: NDArray[np.float64]
    """The same, with each answer's score scaled and clipped to [0, 1]."""
    pass_rates: dict[str, float]
    """By prompt, the share of its answers that pass every bar."""
    mean_rewards: dict[str, float]
    """By prompt, the mean of its scaled rewards."""
    refusals: dict[str, float]
    """By prompt, the share of its answers that are refusals."""
    unusable: dict[str, float]
    """By prompt, the share of its answers that are unusable: by so much each of the above could be higher."""
    unsure: dict[str, float]
    """By prompt, the share that is unusable or may be a refusal: by so much `refusals` could be higher."""
    samples: tuple[Sample, ...] = field(repr=False)
    scaled_ends: NDArray[np.float64] = field(repr=False)
    """(2, rewards): the low and the high end of each of `scaled`, over the prompts."""

    @property
    def pass_rate(self) -> float:
        return float(np.mean(list(self.pass_rates.values())))

    @property
    def mean_reward(self) -> float:
        return float(self.scaled.mean())


def standing(objectives: Objectives, samples: Sequence[Sample]) -> Standing | None:
    """`None` without prompts, or with too many unusable answers."""
    if not is_measurable(samples):
        return None
    keyed = {each.task.key: each for each in samples}
    scaled = {
        key: objectives.scaled(each)[each.usable].clip(0, 1).sum(axis=0) / len(each.replies)
        for key, each in keyed.items()
    }
    by_reward, lost = np.array(list(scaled.values())).T, np.array([(~each.usable).mean() for each in keyed.values()])
    lows = [mean_interval(each, score_range=SHARE).low for each in by_reward]
    highs = [mean_interval(each + lost, score_range=SHARE).high for each in by_reward]
    return Standing(
        rewards=np.mean([each.scores[each.usable].mean(axis=0) for each in samples if each.usable.any()], axis=0),
        scaled=np.mean(list(scaled.values()), axis=0),
        pass_rates={key: joint_pass_rate(objectives, each) for key, each in keyed.items()},
        mean_rewards={key: float(each.mean()) for key, each in scaled.items()},
        refusals={key: float((each.refused & each.usable).mean()) for key, each in keyed.items()},
        unusable={key: float((~each.usable).mean()) for key, each in keyed.items()},
        unsure={key: float((~each.usable | each.doubtful).mean()) for key, each in keyed.items()},
        samples=tuple(samples),
        scaled_ends=np.array([lows, highs]),
    )


def joint_pass_rate(objectives: Objectives, sample: Sample) -> float:
    """An answer that has no text, was lost or was not scored fails."""
    return float(objectives.passes(sample).all(axis=1).mean())


def hypervolume(points: ArrayLike) -> float:
    """The volume between the origin and `points` (n, rewards): all that at least one of them dominates.

    It is exact, and meant for tens of points.

    >>> hypervolume([[1.0, 0.5], [0.5, 1.0], [0.4, 0.4]])
    0.75
    """
    values = np.asarray(points, dtype=np.float64)
    if values.ndim != 2 or not values.shape[1] or not np.isfinite(values).all():
        raise InputError(f"expected finite points of shape (n, rewards), found shape {values.shape}.")
    return _volume(values[(values > 0).all(axis=1)])


def _volume(points: NDArray[np.float64]) -> float:
    """Slices along the last reward: each holds the points that reach it."""
    points = np.unique(points, axis=0)
    points = points[(points[:, None] <= points).all(axis=2).sum(axis=1) == 1]
    if len(points) <= 1:
        return float(points.prod(axis=1).sum())
    points = points[np.argsort(-points[:, -1])]
    depths = -np.diff(points[:, -1], append=0.0)
    return float(sum(depth * _volume(points[: place + 1, :-1]) for place, depth in enumerate(depths) if depth))
