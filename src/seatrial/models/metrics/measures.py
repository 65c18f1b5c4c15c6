"""Each figure over predictions, with its interval and how far each row moves it. The values are scikit-learn's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.estimate import SHARE, Estimate, Range
from seatrial.core.intervals import UNBOUNDED, Floats, Sample, share_interval
from seatrial.core.result import Better
from seatrial.models.metrics.meanings import CLASSIFICATION, REGRESSION
from seatrial.models.metrics.predictions import Indices, Predictions

_NOT_NEGATIVE: Range = (0.0, math.inf)
_LOWER = {"log_loss", "brier", "mae", "rmse", "mse", "mape"}
_EPSILON = float(np.finfo(np.float64).eps)


def direction(name: str) -> Better:
    return "lower" if name in _LOWER else "higher"


@dataclass(frozen=True, slots=True)
class Measured:
    estimate: Estimate
    influence: Floats
    """How far each row, or cluster, moves the figure. The squares sum to its variance."""
    step: float | None = None
    """The most that one of them can move it."""


@dataclass(frozen=True, slots=True)
class _Linear:
    """A figure to first order in the rows' weights."""

    value: float
    influence: Floats
    reach: Floats
    """The most that each row can move it."""


class _UndefinedError(Exception):
    """Says why these rows have no such figure."""


def measure(predictions: Predictions, clusters: Indices | None) -> dict[str, Measured | str]:
    """Every figure of the task, or why there is none. `clusters` are numbered from 0, and no prediction is missing."""
    measures = (_Classes if predictions.classes else _Amounts)(predictions, clusters)
    figures: dict[str, Measured | str] = {}
    for name in CLASSIFICATION if predictions.classes else REGRESSION:
        if name != "specificity" or len(predictions.classes) == 2:
            try:
                figures[name] = getattr(measures, name)()
            except _UndefinedError as error:
                figures[name] = str(error)
    return figures


class _Measures:
    def __init__(self, predictions: Predictions, clusters: Indices | None):
        self.given, self.labels, self.clusters = predictions, predictions.labels, clusters

    def _pooled(self, values: Floats) -> Floats:
        if self.clusters is None:
            return values
        sums = np.bincount(self.clusters, values)
        return np.asarray(sums * math.sqrt(len(sums) / max(len(sums) - 1, 1)), np.float64)

    def _step(self, reach: Floats) -> float:
        return float((reach if self.clusters is None else np.bincount(self.clusters, reach)).max())

    def _mean(self, scores: Floats, ends: Range) -> Measured:
        mean, count = float(scores.mean()), len(scores)
        if not math.isfinite(mean):
            raise _UndefinedError("the errors are too large to add up")
        # Three digits leave far fewer distinct scores for the bound to solve over.
        fraction, exponent = np.frexp(scores)
        coarse = Sample.of(np.ldexp(np.round(fraction * 1024) / 1024, exponent), ends, self.clusters).interval()
        low, high = (float(np.clip(mean + (end - coarse.value), *ends)) for end in (coarse.low, coarse.high))
        step = self._step(np.full(count, (ends[1] - ends[0]) / count)) if ends[1] < math.inf else None
        return Measured(Estimate(mean, low, high, n=coarse.n, range=ends), self._pooled((scores - mean) / count), step)


class _Amounts(_Measures):
    @cached_property
    def _errors(self) -> Floats:
        assert self.given.predicted is not None
        return np.abs(self.given.predicted - self.labels).astype(np.float64)

    @cached_property
    def _squared(self) -> Measured:
        with np.errstate(over="ignore"):
            return self._mean(self._errors**2, _NOT_NEGATIVE)

    def mae(self) -> Measured:
        return self._mean(self._errors, _NOT_NEGATIVE)

    def mse(self) -> Measured:
        return self._squared

    def rmse(self) -> Measured:
        root = _through(math.sqrt, self._squared.estimate)
        return Measured(root, self._squared.influence / (2 * root.value or 1))

    def mape(self) -> Measured:
        if not self.labels.all():
            raise _UndefinedError("a label is 0")
        return self._mean(self._errors / np.abs(self.labels), _NOT_NEGATIVE)

    def r2(self) -> Measured:
        if not np.ptp(self.labels):
            raise _UndefinedError("all labels are equal")
        spread, squared = (self.labels - self.labels.mean()) ** 2, self._squared.estimate.value
        ratio = squared / float(spread.mean())
        # The interval is made for the logarithm of the unexplained share, which is nearer to normal.
        moves = self._errors**2 / (squared or 1) - spread / spread.mean()
        log = Sample.of(moves, UNBOUNDED, self.clusters).interval()
        low, high = (1 - ratio * math.exp(min(end, 700)) for end in (log.high, log.low))
        low = low if ratio and log.high < 700 else -math.inf
        estimate = Estimate(1 - ratio, low, max(high, 1 - ratio), n=log.n, range=(-math.inf, 1))
        return Measured(estimate, self._pooled(-ratio * moves / len(moves)))


class _Classes(_Measures):
    @property
    def _is_binary(self) -> bool:
        return len(self.given.classes) == 2

    @cached_property
    def _predicted(self) -> Indices:
        if self.given.predicted is None:
            raise _UndefinedError(f"the scores are no probabilities, so classes need {argument('threshold')}")
        return self.given.predicted

    @cached_property
    def _scores(self) -> Floats:
        if self.given.scores is None:
            raise _UndefinedError("it needs scores, and there are only predicted classes")
        return self.given.scores

    @cached_property
    def _probabilities(self) -> Floats:
        scores = self._scores
        if not self.given.are_probabilities:
            raise _UndefinedError("the scores are no probabilities")
        return np.hstack([1 - scores, scores]) if self._is_binary else scores

    @cached_property
    def _right(self) -> NDArray[np.bool_]:
        return self._predicted == self.labels

    @cached_property
    def _actual(self) -> Floats:
        return self._counts(self.labels)

    @cached_property
    def _called(self) -> Floats:
        return self._counts(self._predicted)

    @cached_property
    def _hits(self) -> Floats:
        return self._counts(self.labels[self._right])

    def _counts(self, classes: Indices) -> Floats:
        return np.bincount(classes, minlength=len(self.given.classes)).astype(np.float64)

    def accuracy(self) -> Measured:
        return self._share(np.ones(len(self.labels), dtype=bool), "")

    def balanced_accuracy(self) -> Measured:
        self._require_two_classes()
        return self._bounded(self._macro(self.labels, self._actual, int(np.count_nonzero(self._actual))))

    def recall(self) -> Measured:
        if self._is_binary:
            return self._share(self.labels == 1, "no row is positive")
        return self._bounded(self._macro(self.labels, self._actual, self._classes_met))

    def specificity(self) -> Measured:
        return self._share(self.labels == 0, "no row is negative")

    def precision(self) -> Measured:
        if not self._is_binary:
            return self._bounded(self._macro(self._predicted, self._called, self._classes_met))
        if not self._called[1]:  # scikit-learn's 0, of which nothing is known.
            return Measured(Estimate(0.0, *SHARE, n=0, range=SHARE), self._pooled(np.zeros(len(self.labels))), 1.0)
        return self._share(self._predicted == 1, "")

    def f1(self) -> Measured:
        sizes = np.maximum(self._actual + self._called, 1)
        f1 = 2 * self._hits / sizes
        weights = np.array([0.0, 1.0]) if self._is_binary else np.full(len(f1), 1 / self._classes_met)
        slopes, reaches = weights / np.maximum(sizes - 1, 1), weights * (2 - f1) / sizes
        missed = (f1 * slopes)[self.labels] + (f1 * slopes)[self._predicted]
        influence = np.where(self._right, (2 * (1 - f1) * slopes)[self.labels], -missed)
        linear = _Linear(float(weights @ f1), influence, np.maximum(reaches[self.labels], reaches[self._predicted]))
        if not self._is_binary:
            return self._bounded(linear)
        # F1 rises with the share of hits among the rows that are positive or predicted so, which has an exact interval.
        overlap = self._share((self.labels == 1) | (self._predicted == 1), "no row is positive or predicted so")
        estimate = _through(lambda share: 2 * share / (1 + share), overlap.estimate)
        return Measured(estimate, self._pooled(influence), self._step(linear.reach))

    def mcc(self) -> Measured:
        self._require_two_classes()
        actual, called, count, hits = self._actual, self._called, len(self.labels), self._hits.sum()
        of_labels, of_predictions = count**2 - actual @ actual, count**2 - called @ called
        reach = np.minimum(1 / actual[self.labels], 2 * count / of_labels)
        if not of_predictions:
            return self._bounded(_Linear(0.0, np.zeros(count), reach), (-1, 1))
        root = math.sqrt(of_labels * of_predictions)
        value = float(hits * count - actual @ called) / root
        influence = (self._right * count + hits - called[self.labels] - actual[self._predicted]) / root
        influence -= value * (
            (count - called[self._predicted]) / of_predictions + (count - actual[self.labels]) / of_labels
        )
        return self._bounded(_Linear(value, influence, reach), (-1, 1))

    def roc_auc(self) -> Measured:
        return self._bounded(self._ranked[0])

    def average_precision(self) -> Measured:
        return self._bounded(self._ranked[1])

    def log_loss(self) -> Measured:
        own = self._probabilities[np.arange(len(self.labels)), self.labels]
        return self._mean(-np.log(np.clip(own, _EPSILON, 1 - _EPSILON)), _NOT_NEGATIVE)

    def brier(self) -> Measured:
        probabilities = self._probabilities
        if self._is_binary:
            return self._mean((probabilities[:, 1] - self.labels) ** 2, SHARE)
        own = probabilities[np.arange(len(self.labels)), self.labels]
        return self._mean(np.clip((probabilities**2).sum(axis=1) - 2 * own + 1, 0, 2), (0, 2))

    @cached_property
    def _classes_met(self) -> int:
        return int(np.count_nonzero(self._actual + self._called))

    def _require_two_classes(self) -> None:
        if np.count_nonzero(self._actual) < 2:
            raise _UndefinedError("all rows are of one class")

    @cached_property
    def _ranked(self) -> tuple[_Linear, _Linear]:
        """The areas under both curves, for the positive class or as the mean of each class against the rest."""
        scores = self._scores
        self._require_two_classes()
        if self._is_binary:
            return _areas(self.labels == 1, scores[:, 0])
        present = np.flatnonzero(self._actual)
        sums = [_Linear(0.0, *np.zeros((2, len(scores))))] * 2
        for each in present:
            sums = [
                _Linear(*(getattr(total, part) + getattr(area, part) / len(present) for part in _Linear.__slots__))
                for total, area in zip(sums, _areas(self.labels == each, scores[:, each]), strict=True)
            ]
        return sums[0], sums[1]

    def _share(self, among: NDArray[np.bool_], if_none: str) -> Measured:
        """The share of right predictions among these rows."""
        right = self._right
        if not (count := int(among.sum())):
            raise _UndefinedError(if_none)
        if self.clusters is None:
            estimate = share_interval(int(right[among].sum()), count)
        else:
            estimate = Sample.of(right[among], SHARE, self.clusters[among]).interval()
        return Measured(estimate, self._pooled(among * (right - estimate.value) / count), self._step(among / count))

    def _macro(self, classes: Indices, sizes: Floats, count: int) -> _Linear:
        """The mean, over `count` classes, of the share of hits among the rows that `classes` gives each."""
        shares = self._hits / np.maximum(sizes, 1)
        influence = (self._right - shares[classes]) / np.maximum(sizes - 1, 1)[classes] / count
        return _Linear(float(shares.sum()) / count, influence, 1 / sizes[classes] / count)

    def _bounded(self, figure: _Linear, ends: Range = SHARE) -> Measured:
        """Clopper and Pearson's interval for the number of trials that has this variance, and one more unseen miss."""
        influence, width = self._pooled(figure.influence), ends[1] - ends[0]
        step = min(self._step(figure.reach), width)
        share = float(np.clip((figure.value - ends[0]) / width, 0, 1))
        trials = (share * (1 - share) + step / width) / ((float(influence @ influence) + step**2) / width**2)
        exact = share_interval(share * trials, trials)  # type: ignore[arg-type]
        low, high = ends[0] + width * exact.low, ends[0] + width * exact.high
        value = ends[0] + width * share
        return Measured(Estimate(value, low, high, n=len(influence), range=ends), influence, step)


def _through(rising: Callable[[float], float], estimate: Estimate) -> Estimate:
    return replace(estimate, value=rising(estimate.value), low=rising(estimate.low), high=rising(estimate.high))


def tallies(is_positive: NDArray[np.bool_], scores: Floats) -> tuple[Indices, Floats, Floats]:
    """Each row's rank among the distinct scores, from the highest, and the positives and negatives at each rank."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    positives, negatives = (np.asarray(np.bincount(ranks, rows), np.float64) for rows in (is_positive, ~is_positive))
    return ranks, positives, negatives


def _areas(is_positive: NDArray[np.bool_], scores: Floats) -> tuple[_Linear, _Linear]:
    """The ROC AUC, with DeLong's placements as influences, and the average precision."""
    ranks, positives, negatives = tallies(is_positive, scores)
    found, alarms = positives.cumsum(), negatives.cumsum()
    all_positive, all_negative = found[-1], alarms[-1]
    sizes = np.where(is_positive, all_positive, all_negative)
    beats, is_beaten = 1 - (alarms - negatives / 2) / all_negative, (found - positives / 2) / all_positive
    auc = float(positives @ beats / all_positive)
    placements = np.where(is_positive, beats[ranks], is_beaten[ranks])

    precision = found / (found + alarms)
    average = float(positives @ precision / all_positive)
    # A row changes the precision of every positive that does not score above it.
    weights = positives / np.maximum(found + alarms - 1, 1)
    lifts, drags = ((weights * each)[::-1].cumsum()[::-1] for each in (1 - precision, precision))
    moves = np.where(is_positive, (precision - average + lifts)[ranks], -drags[ranks]) / max(all_positive - 1, 1)
    return (
        _Linear(auc, (placements - auc) / np.maximum(sizes - 1, 1), 1 / sizes),
        _Linear(average, moves - moves.mean(), 1 / sizes),
    )
