"""The usual metrics of a classifier or a regressor, from its predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.checks import require_choice, require_range, require_whole
from seatrial.core.errors import InputError, warn
from seatrial.core.result import Metric, Reportable, Result, Roster
from seatrial.core.wording import count
from seatrial.models.metrics.groups import groupings, members, note_left_out, worst_group
from seatrial.models.metrics.meanings import CLASSIFICATION, OF_A_CLASS, REGRESSION, WORST_GROUP
from seatrial.models.metrics.measures import Measured, direction, measure
from seatrial.models.metrics.outputs import Task, interpret
from seatrial.models.metrics.predictions import Indices, Predictions
from seatrial.models.metrics.rows import Rows, enrol
from seatrial.models.metrics.sketches import sketch_of


@dataclass(frozen=True, slots=True, repr=False)
class Evaluation(Reportable):
    """What `evaluate_predictions` returns."""

    metrics: dict[str, Metric]
    """By name, each with its interval. With groups, each is also there as `worst_group_NAME`."""
    groups: dict[str, dict[str, Metric]]
    """By group, such as `sex=Female`, and then by name. The groups that are too small to count are here too."""
    threshold: float | None
    """The score from which a row was taken as positive, unless its class was predicted for it."""
    min_group_size: int
    """The fewest rows of a group that counts."""
    _rows: Rows = field(repr=False)
    _roster: Roster = field(repr=False)

    def report(self, *, name: str = "the predictions") -> Result:
        """The metrics, with curves, tables and what pairs them with a baseline. The headline calls the rows `name`."""
        from seatrial.models.metrics.evaluation_report import report

        return report(self, self._rows, self._roster, name)


def evaluate_predictions(
    labels: Any,
    *,
    scores: Any = None,
    predictions: Any = None,
    positive: Any = None,
    classes: Sequence[Any] = (),
    threshold: float | None = None,
    task: Task | None = None,
    groups: pd.DataFrame | pd.Series | Mapping[str, Any] | None = None,
    min_group_size: int = 1,
    items: Any = None,
    clusters: Any = None,
    features: pd.DataFrame | Mapping[str, Any] | None = None,
    same_order: bool = False,
    from_features: bool = False,
) -> Evaluation:
    """scikit-learn's metrics, each with a 95% interval. A row without a prediction counts as wrong.

    Args:
        labels: Each row's true class or amount. All arguments are matched by position.
        scores: Each row's probability, or other score, of the positive class; or (rows, classes), one for each.
        predictions: Each row's predicted class or amount. By default, the class with the highest probability.
        positive: The positive class of two. Needed unless they are 0 and 1, false and true, or no and yes.
        classes: The label of each column of `scores`, and of the predictions 0, 1, 2 and so on: a model's `classes_`.
            A single column of scores is that of the second.
        threshold: The least score that counts as positive. It replaces `predictions`.
        task: "classification" or "regression". Needed if the labels and predictions are whole numbers.
        groups: Columns by whose values the figures are broken down. A gap is a group.
        min_group_size: Groups of fewer rows are left out of the `worst_group` figures.
        items: Each row's id, by which it pairs with a baseline's.
        clusters: Each row's cluster. The rows of one are repeats, and count as one draw.
        features: Columns that tell rows without an id apart. They must not change with the model.
        same_order: Whether rows without an id stand in the same order in every run.
        from_features: Whether the outputs are a function of `features`, so that equal rows are interchangeable.

    >>> evaluate_predictions([0, 0, 1, 1], scores=[0.1, 0.4, 0.35, 0.8]).metrics["roc_auc"].value
    0.75
    """
    require_choice((None, "classification", "regression"), task=task)
    require_whole(1, min_group_size=min_group_size)
    require_range(-np.inf, threshold=threshold)
    given = interpret(labels, scores, predictions, positive=positive, classes=classes, threshold=threshold, task=task)
    size = len(given.labels)
    named = _columns({"items": items, "clusters": clusters}, "", size)
    for name, cells in named.items():
        if cells.isna().any():
            raise InputError(f"{name}, row {int(cells.isna().argmax())}: the cell is empty.\nFill it in.")
    if items is not None and clusters is None and (repeats := named["items"].duplicated()).any():
        raise InputError(f"items, row {int(repeats.argmax())}: an earlier row has the same id.\nGive it as `clusters`.")
    rows, roster = enrol(
        given,
        groupings(_columns(groups, "groups", size)),
        items=named.get("items"),
        clusters=named.get("clusters"),
        features=_columns(features, "features", size),
        same_order=same_order,
        from_model=from_features,
    )
    if roster.unpredicted:
        outcome = "They count as wrong" if given.classes else "No figure can allow for them"
        warn(f"{roster.unpredicted:,} of {count(size, 'row')} have no prediction. {outcome}.")
    note_left_out({group: len(part) for group, part in members(rows.groups)}, min_group_size)
    is_default = predictions is None and given.are_probabilities and len(given.classes) == 2
    cut = 0.5 if threshold is None and is_default else threshold
    return Evaluation(*measure_rows(rows, lambda _, size: size >= min_group_size), cut, min_group_size, rows, roster)


def _columns(given: Any, name: str, size: int) -> dict[str, pd.Series]:
    if given is not None and not isinstance(given, pd.DataFrame | Mapping):
        given = {getattr(given, "name", None) or name.rstrip("s"): given}
    columns = {}
    for column, cells in () if given is None else given.items():
        if cells is not None:
            if np.ndim(cells) != 1 or len(cells) != size:
                raise InputError(f"{name or column}: expected one value for each of {count(size, 'label')}.")
            columns[str(column)] = pd.Series(cells).reset_index(drop=True)
    return columns


def measure_rows(
    rows: Rows, counts: Callable[[str, int], bool]
) -> tuple[dict[str, Metric], dict[str, dict[str, Metric]]]:
    """The metrics, with those of the worst group, and each group's own. `counts` takes a group's name and size."""
    buckets, parts = rows.buckets(), dict(members(rows.groups))

    def metrics_of(part: Indices) -> dict[str, Metric]:
        return _metrics(
            rows.predictions.take(part), None if rows.clusters is None else rows.clusters[part], buckets[part]
        )

    by_group = {group: metrics_of(part) for group, part in parts.items()}
    overall, worst = {}, {}
    for name, metric in metrics_of(np.arange(len(rows))).items():
        about = _about(name, rows.predictions)
        overall[name] = metric.model_copy(update={"about": about})
        if parts:
            counted = {group: by_group[group][name] for group in parts if counts(group, len(parts[group]))}
            # Without scores, say, no group has the figure either.
            is_hopeless = metric.value is None and all(each.reason == metric.reason for each in counted.values())
            worst[WORST_GROUP + name] = overall[name] if is_hopeless else worst_group(counted, metric.better, about)
    return overall | worst, by_group


def _about(name: str, given: Predictions) -> str:
    about = (CLASSIFICATION | REGRESSION)[name]
    if name not in OF_A_CLASS:
        return about
    return f"{about} {'The class is the positive one.' if len(given.classes) == 2 else 'Macro-averaged.'}"


def _metrics(given: Predictions, clusters: Indices | None, buckets: Indices) -> dict[str, Metric]:
    if clusters is not None:
        _, first, clusters = np.unique(clusters, return_index=True, return_inverse=True)
        buckets = buckets[first]
    gaps = int(given.gaps().sum())
    unknown = f"{count(gaps, 'row')} of {len(given.labels):,} had no prediction, and there is no worst one"
    figures: Mapping[str, Measured | str]
    if not gaps:
        figures = best = measure(given, clusters)
    elif not given.classes:
        figures = best = dict.fromkeys(REGRESSION, unknown)
    else:
        figures, best = measure(given.filled(right=False), clusters), measure(given.filled(right=True), clusters)
        if given.are_probabilities and given.scores is not None and np.isnan(given.scores).any():
            figures["log_loss"] = unknown
    return {name: _metric(name, each, best[name], buckets) for name, each in figures.items()}


def _metric(name: str, figure: Measured | str, best: Measured | str, buckets: Indices) -> Metric:
    """`best` is the figure if the rows without a prediction were right."""
    if isinstance(figure, str):
        return Metric.undefined(figure, better=direction(name))
    estimate, other = figure.estimate, figure.estimate if isinstance(best, str) else best.estimate
    estimate = replace(estimate, low=min(estimate.low, other.low), high=max(estimate.high, other.high))
    sketch = sketch_of(figure.influence, buckets, figure.step, abs(other.value - estimate.value))
    return Metric.of(estimate, better=direction(name)).model_copy(update={"sketch": sketch})
