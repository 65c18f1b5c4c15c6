"""What a measurement finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.intervals import for_unscored, paired_difference
from seatrial.core.result import Reportable, Result
from seatrial.llm.knowing.meanings import ESTIMATOR_NAMES
from seatrial.llm.knowing.metrics import Quality, share_of
from seatrial.llm.knowing.questions import Question


@dataclass(frozen=True, slots=True)
class Drift:
    """One estimator, fitted to the old model (`before`) and applied unchanged to the new one (`stale`).

    `auroc_change` and `ece_change` are the second less the first, on the same questions.
    """

    before: Quality
    stale: Quality
    auroc_change: Estimate | None
    ece_change: Estimate
    followed: Estimate | None
    """Of the questions gained or lost, the share on which the stale score is on the right side of ½."""


@dataclass(frozen=True, slots=True)
class Update:
    """What an update did to the answers: whether each `was_correct` before it, and is `correct` now."""

    was_correct: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)
    whole: "Update | None" = None
    """The same with the replies that held no text, as wrong answers. If it is given, the figures are of it."""
    unsettled: int = 0
    """How many more questions have no grade, since a request failed or the grader could not tell."""

    @property
    def gained(self) -> np.ndarray:
        return self.correct & ~self.was_correct

    @property
    def lost(self) -> np.ndarray:
        return self.was_correct & ~self.correct

    @property
    def counts(self) -> tuple[int, int]:
        """How many answers were gained, and how many lost."""
        return self.whole.counts if self.whole else (int(self.gained.sum()), int(self.lost.sum()))

    @property
    def accuracy_change(self) -> Estimate:
        whole = self.whole or self
        share = self.unsettled / (len(whole.correct) + self.unsettled)
        return for_unscored(paired_difference(whole.correct, whole.was_correct), SHARE_CHANGE, share)

    @property
    def lost_share(self) -> Estimate | None:
        """Of the answers that were right."""
        whole = self.whole or self
        return share_of(whole.lost[whole.was_correct], self.unsettled)


@dataclass(frozen=True, slots=True, repr=False)
class Assessment(Reportable):
    """A model's `replies` to the `questions`, which of them are `correct`, and its confidence in them.

    Only the questions that got a usable reply are here. There are none if too many did not.
    """

    questions: Sequence[Question]
    replies: Sequence[str]
    correct: np.ndarray
    accuracy: Estimate | None
    """The share of right answers."""
    estimator: str
    """The one that `auroc`, `ece` and `threshold` describe."""
    qualities: Mapping[str, Quality] = field(default_factory=dict)
    """By estimator. A fitted one never scores a question that it was fitted to."""
    threshold: float | None = 0.5
    """The least score at which to answer; `None` if no threshold meets the target."""
    update: Update | None = None
    """With an earlier model: what the update did to the answers."""
    drift: Mapping[str, Drift] = field(default_factory=dict)
    """With an earlier model: by estimator, how it fared in the update."""
    trouble: str | None = None
    """The unusable replies, in words."""
    unscored: Sequence[Question] = ()
    """The questions that got them. Every interval allows for whatever they would have scored."""
    has_before: bool = field(default=False, repr=False)
    """Whether an earlier model was given."""
    trainable: bool = field(default=True, repr=False)
    """Whether the model's weights are at hand."""

    def report(self, *, train_with: str = "train(model, questions, Recipe(teach_share=0))") -> Result:
        """The metrics, tables and figures. `train_with` is what the remedy says to run to train a new confidence."""
        from seatrial.llm.knowing.report import assessment_report

        return assessment_report(self, train_with)

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """By estimator, each question's score."""
        return {name: each.scores for name, each in self.qualities.items()}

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
        if self.threshold is None or not self.qualities:
            return np.zeros(len(self.questions), dtype=bool)
        return self.scores[self.estimator] >= self.threshold


def name_of(estimator: str, assessment: Assessment) -> str:
    is_sampled = estimator == "calibrated" and "likelihood" not in assessment.qualities
    return "calibrated consistency" if is_sampled else ESTIMATOR_NAMES[estimator]


def group_rows(assessment: Assessment) -> dict[str, np.ndarray]:
    members: dict[str, list[int]] = {}
    for row, question in enumerate(assessment.questions):
        members.setdefault(question.group or "(none)", []).append(row)
    return {name: np.array(members[name]) for name in sorted(members)}
