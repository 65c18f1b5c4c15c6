"""The whole measurement: the hardest class's limit, each way of descending to it, and the user's own weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from seatrial.core.arguments import argument, named_as_files
from seatrial.core.arrays import as_matrix, as_numpy, by_name
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.core.progress import track
from seatrial.core.result import ORDER_UNKNOWN, Reportable, Result
from seatrial.engines.native.base import column_indices
from seatrial.models.margin.descent import Descent, descend
from seatrial.models.margin.geometry import Floats
from seatrial.models.margin.last_layer import LastLayer
from seatrial.models.margin.limit import MaxMargin, Score, max_margin
from seatrial.models.margin.losses import LossName

INTERCEPT, FROM_YOURS = "(intercept)", "descent from your weights"
_MOST_STEPS, _FEWEST_STEPS, _CELL_VISITS = 10_000, 1_000, 4e9
MAX_CLASSES = 100


@dataclass(frozen=True, slots=True)
class Checkpoints:
    """Your own weights, in the features' units."""

    weights: Floats
    """A row for each checkpoint, oldest first: the coefficients, then the intercept."""
    steps: Floats | None = None
    """The training step of each."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class MarginStudy(Reportable):
    """What `measure_margin` found."""

    limit: MaxMargin
    """Of several classes, the hardest one's."""
    runs: dict[str, Descent]
    """Under "descent", "descent from your weights", "momentum" and "normalised", where each applies."""
    ranking: list[tuple[Any, float, int]] = field(default_factory=list)
    """Each class that was tried, its margin and its number of separable rows, worst first."""
    checkpoints: Checkpoints | None = None
    """The weights that were given, or the model's."""
    scores: list[Score] = field(default_factory=list)
    """One for each checkpoint."""
    unseen: pd.DataFrame | None = None
    """The values that the model never saw in training."""
    _test: Floats | None = None
    """Each held-out row, followed by a 1, times +1 or -1 for its class."""

    def report(self, *, test_order: str = ORDER_UNKNOWN) -> Result:
        """The margin, how far descent and your weights are from it, and the remedy.

        `test_order` identifies the held-out rows in their order, so that a baseline on the same rows is paired.
        """
        from seatrial.models.margin.report import of_study

        return of_study(self, test_order)


def measure_margin(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    model: Any = None,
    weights: ArrayLike | Checkpoints | Callable[[list[str], int], Checkpoints] | None = None,
    test: tuple[ArrayLike, ArrayLike] | None = None,
    positive: Any = None,
    scale: bool = True,
    intercept: bool = True,
    loss: LossName = "logistic",
    steps: int | None = None,
    learning_rate: float | None = None,
) -> MarginStudy:
    """Find the max-margin classifier, and how far gradient descent and your own weights are from it.

    `features`, `labels`, `scale`, `intercept` and `loss` are as in `max_margin`, and `learning_rate` as in `descend`.

    Args:
        model: A fitted scikit-learn classifier, linear or an MLP, alone or ending a pipeline. Its earlier steps and
            hidden layers make the features, and its last layer is judged.
        weights: Weights to judge in place of the model's: the coefficients and then the intercept, or a row of them
            for each checkpoint. Or a function that gives `Checkpoints` from the features' names and number of classes.
        test: Held-out features and labels, to show whether longer training would help.
        positive: The class that scores above 0. By default, the later of two or the hardest of more.
        steps: How many steps to run before the forecast: 10,000, and down to 1,000 for a large table.
    """
    classes, labels = _unified(labels, "labels")
    if positive is None:
        remedy = f"Give classes, not measurements, or choose one class with {argument('positive')}."
        require_within(len(classes), MAX_CLASSES, where="labels", unit="classes", remedy=remedy)
        candidates = classes[1:] if len(classes) == 2 else classes
    else:
        candidates = [classes[_class_index(positive, classes, "labels")]]
    if weights is not None and len(candidates) > 1:
        raise InputError(
            f"features has {len(classes)} classes, and the weights score one.\nName it with {argument('positive')}."
        )
    tables, unseen, layer = _tables(features, test), None, None if model is None else LastLayer.of(model)
    if layer:
        tables, unseen = layer.features(tables)
    rows = tables["features"]
    names = list(map(str, rows.columns))
    checkpoints = _as_checkpoints(weights(names, len(classes)) if callable(weights) else weights, names)
    test_labels = _unified(test[1], "test", classes)[1] if test else None

    ranking = []
    for candidate in track(candidates, "max margin"):
        tried = max_margin(rows, labels, positive=candidate, scale=scale, intercept=intercept, loss=loss)
        ranking.append((candidate, tried.margin.value, len(tried.separable_rows)))
        ranking.sort(key=lambda entry: entry[1:])
        # Each limit holds a copy of the data, so only the worst is kept.
        if ranking[0][0] == candidate:
            limit = tried
    if (
        layer
        and not checkpoints
        and (own := layer.weights(_class_index(limit.positive, layer.head.classes_, "model"))) is not None
    ):
        checkpoints = Checkpoints(own[None])
    with named_as_files(weights="model" if weights is None else None):
        scores = [limit.score(each[:-1], each[-1]) for each in checkpoints.weights] if checkpoints else []
    held_out = None if test_labels is None else _signed(tables["test"], test_labels == limit.positive)
    if steps is None:
        steps = int(np.clip(round(_CELL_VISITS / rows.size, -3), _FEWEST_STEPS, _MOST_STEPS))
    runs = _runs(limit, steps, learning_rate, checkpoints, scores)
    return MarginStudy(limit, runs, ranking, checkpoints, scores, unseen, held_out)


def _as_checkpoints(given: Any, names: list[str]) -> Checkpoints | None:
    if given is None:
        return None
    weights, steps = (given.weights, given.steps) if isinstance(given, Checkpoints) else (given, None)
    weights = np.atleast_2d(as_numpy(by_name(weights, names)))
    if steps is not None and len(steps) != len(weights):
        raise InputError(f"weights has {len(steps)} steps for {len(weights)} checkpoints.\nGive one for each.")
    return Checkpoints(weights, steps)


def _tables(features: Any, test: Any) -> dict[str, pd.DataFrame]:
    """Held-out columns are matched by name where both tables have names."""
    training = features if isinstance(features, pd.DataFrame) else pd.DataFrame(as_numpy(features), copy=False)
    if test is None:
        return {"features": training}
    held_out = test[0] if isinstance(test[0], pd.DataFrame) else pd.DataFrame(as_numpy(test[0]), copy=False)
    if training is features and held_out is test[0]:
        held_out = held_out.iloc[:, column_indices(list(map(str, training.columns)), held_out.columns, "test")]
    if held_out.shape != (expected := (len(test[1]), training.shape[1])):
        raise InputError(f"test has shape {held_out.shape}, not {expected}.\nGive the same columns, and a label a row.")
    return {"features": training, "test": held_out.set_axis(training.columns, axis=1)}


def _signed(rows: pd.DataFrame, is_positive: NDArray[np.bool_]) -> Floats:
    return np.column_stack([as_matrix(rows, "test"), np.ones(len(rows))]) * np.where(is_positive, 1.0, -1.0)[:, None]


def _runs(
    limit: MaxMargin, steps: int, rate: float | None, checkpoints: Checkpoints | None, scores: list[Score]
) -> dict[str, Descent]:
    levels = [score.alignment for score in scores[-1:] if np.isfinite(score.alignment)]
    runs = {"descent": descend(limit, steps=steps, learning_rate=rate, levels=levels)}
    if checkpoints:
        start = checkpoints.weights[-1, :-1], checkpoints.weights[-1, -1]
        try:
            runs[FROM_YOURS] = descend(limit, steps=steps, learning_rate=rate, start=start)
        except InputError:
            warn("Descent from your weights overflows under this loss, so it is left out.")
    # Where no row can be separated, these two head for another point than descent does.
    if limit.separability != "none":
        runs["momentum"] = descend(limit, scheme="momentum", steps=steps)
        runs["normalised"] = descend(limit, scheme="normalised", steps=steps)
    return runs


def _meaning(label: object) -> tuple[float, str]:
    """1, 1.0 and true are one class. Numbers sort by value and before text, as scikit-learn would have seen them."""
    text = str(label).strip()
    try:
        value = float({"true": "1", "false": "0"}.get(text.casefold(), text).replace("\u2212", "-"))
    except ValueError:
        return math.inf, text
    return (value, "") if abs(value) < 2**53 else (math.inf, text)


def _unified(labels: ArrayLike, where: str, known: Sequence[Any] = ()) -> tuple[list[Any], NDArray[np.object_]]:
    """The classes in order, each in the spelling that came first, and every row's class. `known` are all allowed."""
    given = as_numpy(labels).ravel().tolist()
    if (missing := pd.isna(given)).any():
        raise InputError(f"{where}, row {missing.argmax()}: the class is missing.\nRemove the row.")
    spellings: dict[tuple[float, str], Any] = {}
    spelt = {label: spellings.setdefault(_meaning(label), label) for label in dict.fromkeys([*known, *given])}
    classes = [spellings[meaning] for meaning in sorted(spellings)]
    if len({str(label).casefold() for label in classes}) < len(classes):
        raise InputError(f"{where}: some of {listing(classes)} differ only in letter case.\nSpell each in one way.")
    if known and (unknown := [label for label in classes if label not in known]):
        raise InputError(f"{where}: no training row is {listing(unknown)}.\nKeep to {listing(known)}.")
    return classes, np.array([spelt[label] for label in given], dtype=object)


def _class_index(label: object, classes: Sequence[Any], where: str) -> int:
    meanings = list(map(_meaning, classes))
    if _meaning(label) not in meanings:
        raise InputError(f'{where} has no class "{label}".\n{suggestion(str(label), map(str, classes))}')
    return meanings.index(_meaning(label))
