"""What a measurement finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.intervals import paired_difference, share_interval
from seatrial.core.questions import Question
from seatrial.core.widening import for_unscored
from seatrial.llm.knowing.metrics import Quality, change, quality, share_of


@dataclass(frozen=True, slots=True)
class Drift:
    """One estimator, fitted to the old model and applied unchanged to the new."""

    before: Quality
    stale: Quality
    auroc_change: Estimate | None
    """Stale less before, on the same questions."""
    ece_change: Estimate
    followed: Estimate | None
    """Of the questions gained or lost, the share on which the stale score is on the right side of ½."""
    old_scores: np.ndarray = field(repr=False)
    stale_scores: np.ndarray = field(repr=False)

    @classmethod
    def of(
        cls,
        old: tuple[np.ndarray, np.ndarray],
        stale: tuple[np.ndarray, np.ndarray],
        units: np.ndarray,
        seed: int,
        unscored: int = 0,
    ) -> "Drift":
        """From the scores and the labels of each model."""
        changed = old[1] != stale[1]
        kept_up = ((stale[0] > 0.5) == stale[1])[changed]
        return cls(
            quality(*old, units=units, seed=seed, unscored=unscored),
            quality(*stale, units=units, seed=seed, unscored=unscored),
            *change(old, stale, units, seed, unscored),
            share_of(kept_up, unscored),
            old[0],
            stale[0],
        )


@dataclass(frozen=True, slots=True)
class Update:
    """What an update did to the answers, question by question."""

    was_correct: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)

    @property
    def gained(self) -> np.ndarray:
        return self.correct & ~self.was_correct

    @property
    def lost(self) -> np.ndarray:
        return self.was_correct & ~self.correct

    @property
    def accuracy_change(self) -> Estimate:
        return paired_difference(self.correct, self.was_correct)

    @property
    def lost_share(self) -> Estimate | None:
        """Of the answers that were right."""
        known = int(self.was_correct.sum())
        return share_interval(int(self.lost.sum()), known) if known else None


@dataclass(frozen=True, slots=True)
class PartOfUpdate(Update):
    """The questions with two usable replies. The figures are those of `whole`, where no text is a wrong answer."""

    whole: Update
    unsettled: int = 0
    """How many questions are not in `whole` either, since a request failed or a reply was not graded."""

    @property
    def accuracy_change(self) -> Estimate:
        share = self.unsettled / (len(self.whole.correct) + self.unsettled)
        return for_unscored(self.whole.accuracy_change, SHARE_CHANGE, share)

    @property
    def lost_share(self) -> Estimate | None:
        return share_of(self.whole.lost[self.whole.was_correct], self.unsettled)


def whole_of(update: Update) -> Update:
    return update.whole if isinstance(update, PartOfUpdate) else update


@dataclass(frozen=True, slots=True)
class Assessment:
    """A model's answers and its confidence in them. Every array has an entry for each of `questions`."""

    questions: Sequence[Question] = field(repr=False)
    """Those that got a usable reply. There are none if too many did not."""
    replies: Sequence[str] = field(repr=False)
    correct: np.ndarray = field(repr=False)
    accuracy: Estimate | None
    """Its interval is widened for whatever the unusable replies would have been."""
    estimator: str
    """The one that `auroc`, `ece` and `threshold` describe."""
    scores: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    """By estimator. A fitted one never scores a question that it was fitted to."""
    qualities: Mapping[str, Quality] = field(default_factory=dict, repr=False)
    threshold: float | None = 0.5
    """The least score at which to answer; `None` if no threshold meets the target."""
    update: Update | None = None
    drift: Mapping[str, Drift] = field(default_factory=dict, repr=False)
    """With an earlier model: by estimator, how it fared in the update."""
    trouble: str | None = None
    """The unusable replies, in words."""
    unscored: Sequence[Question] = field(default=(), repr=False)
    """The questions that got them. Every interval allows for whatever they would have scored."""

    @property
    def auroc(self) -> Estimate | None:
        return self.qualities[self.estimator].auroc if self.qualities else None

    @property
    def ece(self) -> Estimate | None:
        return self.qualities[self.estimator].ece if self.qualities else None

    @property
    def best(self) -> str | None:
        """The estimator with the highest AUROC."""
        areas = {name: each.auroc.value for name, each in self.qualities.items() if each.auroc}
        return max(areas, key=areas.__getitem__, default=None)

    @property
    def answered(self) -> np.ndarray:
        """Which questions reach the threshold."""
        if self.threshold is None or not self.scores:
            return np.zeros(len(self.questions), dtype=bool)
        return self.scores[self.estimator] >= self.threshold
