"""An evaluation as a result: its sentence, its curves, and its classes, groups and worst rows."""

from typing import TYPE_CHECKING, Any

import numpy as np

from seatrial.core.errors import clipped
from seatrial.core.figures import Figure, Guide, Series, thinned
from seatrial.core.intervals import share_interval
from seatrial.core.result import Result, Roster, Table
from seatrial.core.wording import count, number
from seatrial.models.metrics.groups import groups_figure, groups_tables, members
from seatrial.models.metrics.meanings import TABLES, WORST_GROUP
from seatrial.models.metrics.measures import tallies
from seatrial.models.metrics.predictions import NO_CLASS, Indices, Predictions
from seatrial.models.metrics.rows import MOST_LISTED, Rows

if TYPE_CHECKING:
    from seatrial.models.metrics.evaluation import Evaluation

_MOST_CURVES, _MOST_CLASSES, _WORST_ROWS, _BINS = 6, 20, 50, 10
_REMEDY = "Read the rows in `worst_items`, and after a loss those in `worse_items`: what do they have in common?"
_GRID = np.linspace(0, 1, 201)


def report(evaluation: "Evaluation", rows: Rows, roster: Roster, name: str) -> Result:
    metrics, given = evaluation.metrics, rows.predictions
    lead = [key for key, each in metrics.items() if each.value is not None and not key.startswith(WORST_GROUP)][:3]
    tables: dict[str, Table] = {}
    figures = []
    if evaluation.groups:
        sizes = {group: len(part) for group, part in members(rows.groups)}
        tables = groups_tables(evaluation.groups, sizes, evaluation.min_group_size)
        figures += [
            figure for key in lead[:1] for figure in groups_figure(key, metrics[WORST_GROUP + key], metrics[key])
        ]
    if given.classes:
        filled = given.filled(right=False)
        figures += _curves(filled) + _calibration(given.take(np.flatnonzero(~given.gaps()))) + _confusion(given)
        if filled.predicted is not None:
            tables["classes"] = _classes_table(filled)
    else:
        figures += _residuals(given.take(np.flatnonzero(~given.gaps())))
    if len(worst := _worst_rows(rows)):
        tables["worst_items"] = rows_table(rows, worst)
    return Result(
        headline=_headline(evaluation, given, lead, name),
        metrics=metrics,
        tables=tables,
        figures=figures,
        remedy=_REMEDY if "worst_items" in tables else None,
        roster=roster,
        predictions=rows.to_text() if len(rows) <= 2 * MOST_LISTED else None,
    ).described(None, TABLES)


def _headline(evaluation: "Evaluation", given: Predictions, lead: list[str], name: str) -> str:
    metrics = evaluation.metrics
    stated = ", ".join(f"{key} is {number(metrics[key].estimate().value, 3)}" for key in lead) or "no figure is defined"
    sentences = [f"Over {count(len(given.labels), 'row')} in {name}, {stated}."]
    if len(given.classes) == 2:
        cut = "" if evaluation.threshold is None else f", at a threshold of {number(evaluation.threshold)}"
        sentences.append(f'The positive class is "{clipped(given.classes[1])}"{cut}.')
    if lead and (worst := metrics.get(WORST_GROUP + lead[0])) and worst.value is not None:
        sentences.append(f"The worst group is {worst.subject}, where {lead[0]} is {number(worst.value, 3)}.")
    return " ".join(sentences)


def rows_table(rows: Rows, chosen: Indices, **more: Any) -> Table:
    """The chosen rows, each by its id or else by its place, counted from 0."""
    part = rows.take(chosen)
    given, names = part.predictions, np.array([*part.predictions.classes, None], dtype=object)
    columns: dict[str, Any] = {"row": part.places} if part.names is None else {"item": part.names}
    for column, values in {"label": given.labels, "prediction": given.predicted}.items():
        if values is not None:
            columns[column] = names[values] if given.classes else values
    if given.scores is not None:
        is_binary = len(given.classes) == 2
        columns["score" if is_binary else "score_of_label"] = given.scores[
            np.arange(len(part)), given.labels * (not is_binary)
        ]
    return Table.of(**columns, **more)


def _worst_rows(rows: Rows) -> Indices:
    """The rows without a prediction, and then the largest errors or the surest mistakes."""
    given = rows.predictions
    if (errors := given.errors()) is None:
        return np.empty(0, np.intp)
    wrong = np.flatnonzero(errors)
    badness = errors[wrong]
    if given.scores is not None:
        labels, scores = given.labels[wrong], given.scores[wrong]
        if len(given.classes) == 2:
            badness = (scores[:, 0] - given.are_probabilities / 2) * (1 - 2 * labels)
        else:
            badness = -scores[np.arange(len(wrong)), labels]
    return wrong[np.lexsort((rows.places[wrong], -np.where(given.gaps()[wrong], np.inf, badness)))[:_WORST_ROWS]]


def _classes_table(given: Predictions) -> Table:
    assert given.predicted is not None
    actual, called, hits = (
        np.bincount(each, minlength=len(given.classes))
        for each in (given.labels, given.predicted, given.labels[given.labels == given.predicted])
    )
    with np.errstate(invalid="ignore"):
        shares = {"precision": hits / called, "recall": hits / actual, "f1": 2 * hits / (actual + called)}
    return Table.of(**{"class": given.classes}, rows=actual, predicted=called, **shares).shared()


def _commonest(given: Predictions, most: int) -> Indices:
    return np.sort(np.argsort(-np.bincount(given.labels, minlength=len(given.classes)), kind="stable")[:most])


def _curves(given: Predictions) -> list[Figure]:
    """Read off a fixed grid, so that they show no row's score."""
    if given.scores is None or len(np.unique(given.labels)) < 2:
        return []
    is_binary, roc, precise = len(given.classes) == 2, [], []
    for each in [1] if is_binary else np.intersect1d(_commonest(given, _MOST_CURVES), given.labels).tolist():
        _, positives, negatives = tallies(given.labels == each, given.scores[:, 0 if is_binary else each])
        found, alarms, label = positives.cumsum(), negatives.cumsum(), "" if is_binary else given.classes[each]
        recall, grid = found / found[-1], _GRID**2  # Finer at few false alarms, where the curve is steep.
        heights = np.interp(grid, np.append(0, alarms / alarms[-1]), np.append(0, recall))
        roc.append(Series.of(label, np.append(0, grid).round(6), np.append(0, heights).round(4)))
        reached = np.searchsorted(recall, np.maximum(_GRID, 1e-12))
        precise.append(Series.of(label, _GRID.round(3), (found / (found + alarms))[reached].round(4)))
    which = "" if is_binary else "Each class against the rest. "
    which += f"The {len(roc)} commonest of {len(given.classes):,}. " if len(given.classes) > _MOST_CURVES else ""
    chance = [Guide(axis="y", value=float(given.labels.mean()), label="chance")] if is_binary else []
    return [
        Figure(
            kind="line",
            title="ROC curve",
            series=[*roc, _diagonal("chance")],
            x_label="false positive rate",
            y_label="recall",
            caption=f"{which}Each point is a threshold. The area below the curve is `roc_auc`.",
        ),
        Figure(
            kind="line",
            title="Precision and recall",
            series=precise,
            guides=chance,
            x_label="recall",
            y_label="precision",
            caption=f"{which}The area below the curve is `average_precision`.",
        ),
    ]


def _diagonal(label: str, low: float = 0, high: float = 1) -> Series:
    return Series.of(label, [low, high], [low, high], mark="dashed", muted=True)


def _calibration(given: Predictions) -> list[Figure]:
    if given.scores is None or not given.are_probabilities or len(given.labels) < 2 * _BINS:
        return []
    is_binary = len(given.classes) == 2
    stated = given.scores.max(axis=1)
    came_true = given.labels == (1 if is_binary else given.scores.argmax(axis=1))
    edges = np.quantile(stated, np.linspace(0, 1, min(_BINS, len(stated) // _BINS) + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, stated), return_inverse=True)[1]
    sizes = np.bincount(bins)
    shares = map(share_interval, np.bincount(bins, came_true).tolist(), sizes.tolist())
    points = Series.of_estimates("", np.bincount(bins, stated) / sizes, shares, mark="points")
    return [
        Figure(
            kind="scatter",
            title="Calibration",
            series=[_diagonal("calibrated"), points],
            x_label=f"probability of the {'positive' if is_binary else 'likeliest'} class",
            y_label="share of rows in that class",
            caption="The rows in bins of equal size. Below the line, the probabilities are too high.",
        )
    ]


def _confusion(given: Predictions) -> list[Figure]:
    if given.predicted is None:
        return []
    shown = _commonest(given, _MOST_CLASSES).tolist()
    called = shown + [NO_CLASS] * bool((given.predicted == NO_CLASS).any())
    names = [*given.classes, "(none)"]
    counts = {
        each: np.bincount(given.predicted[given.labels == each] % len(names), minlength=len(names)) for each in shown
    }
    series = [Series.of(names[each], [names[other] for other in called], counts[each][called]) for each in shown]
    which = f" Of the {len(shown)} commonest classes." if len(shown) < len(given.classes) else ""
    caption = f"How many rows of each label got each prediction.{which}"
    return [
        Figure(kind="heatmap", title="Confusion", series=series, x_label="predicted", y_label="label", caption=caption)
    ]


def _residuals(given: Predictions) -> list[Figure]:
    assert given.predicted is not None
    predicted, residuals = given.predicted, given.labels - given.predicted
    if len(residuals) < 2 * _BINS:
        return []
    bins = np.array_split(np.argsort(predicted), min(2 * _BINS, len(residuals) // _BINS))
    low, middle, high = np.array([np.percentile(residuals[each], [10, 50, 90]) for each in bins]).T
    band = Series.of("", [predicted[each].mean() for each in bins], middle, low=low, high=high)
    points = Series.of("", thinned(predicted), thinned(given.labels), mark="points")
    ends = float(min(predicted.min(), given.labels.min())), float(max(predicted.max(), given.labels.max()))
    return [
        Figure(
            kind="line",
            title="Residuals",
            series=[band],
            guides=[Guide(axis="y", value=0)],
            x_label="prediction",
            y_label="label minus prediction",
            caption="The median, and the band that holds 80% of the rows. Above 0, the model predicts too little.",
        ),
        Figure(
            kind="scatter",
            title="Labels against predictions",
            series=[points, _diagonal("exact", *ends)],
            x_label="prediction",
            y_label="label",
            raw=True,
        ),
    ]
