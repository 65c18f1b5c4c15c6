"""Labels and a model's outputs, once it is settled what they mean."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
NO_CLASS = -1


@dataclass(frozen=True, slots=True)
class Predictions:
    """For classes, `labels` and `predicted` are indices of `classes`. Of two, the second is the positive one."""

    labels: NDArray[Any]
    predicted: NDArray[Any] | None
    """`NO_CLASS`, or NaN, for a row without a prediction."""
    scores: NDArray[np.float64] | None = None
    """(rows, classes), or of two classes (rows, 1) for the positive one. NaN for a row without."""
    classes: tuple[str, ...] = ()
    """Empty for regression."""
    are_probabilities: bool = False

    def take(self, rows: Indices) -> Self:
        predicted, scores = (None if each is None else each[rows] for each in (self.predicted, self.scores))
        return replace(self, labels=self.labels[rows], predicted=predicted, scores=scores)

    def gaps(self) -> NDArray[np.bool_]:
        """The rows that lack a prediction or a score."""
        gaps = np.zeros(len(self.labels), dtype=bool) if self.scores is None else np.isnan(self.scores[:, 0])
        if self.predicted is None:
            return gaps
        return gaps | (self.predicted == NO_CLASS if self.classes else np.isnan(self.predicted))

    def errors(self) -> NDArray[np.float64] | None:
        """1 for a wrong class, or the absolute error."""
        if self.predicted is None:
            return None
        errors = self.predicted != self.labels if self.classes else np.abs(self.predicted - self.labels)
        return np.nan_to_num(errors.astype(np.float64), nan=np.inf)

    def filled(self, *, right: bool) -> Self:
        """With a sure prediction of the right class, or of the rarest wrong one, in every row that has none."""
        rarest, next_rarest = np.argsort(np.bincount(self.labels, minlength=len(self.classes)), kind="stable")[:2]
        classes = self.labels if right else np.where(self.labels == rarest, next_rarest, rarest)
        predicted, scores = self.predicted, self.scores
        if predicted is not None:
            predicted = np.where(predicted == NO_CLASS, classes, predicted)
        if scores is not None:
            is_chosen = classes[:, None] == np.arange(len(self.classes))[-scores.shape[1] :]
            sure = is_chosen if self.are_probabilities else np.where(is_chosen, np.inf, -np.inf)
            scores = np.where(np.isnan(scores), sure, scores)
        return replace(self, predicted=predicted, scores=scores)
