"""Reading the command's files and running the method on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.commands.margin.checkpoints import Checkpoints, read_checkpoints
from seatrial.commands.margin.classes import place_of, read_classes
from seatrial.commands.margin.model import LastLayer, read_columns
from seatrial.commands.margin.options import MarginOptions
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.core.progress import track
from seatrial.core.result import ORDER_UNKNOWN
from seatrial.io.digest import digest
from seatrial.io.estimators import read_estimator
from seatrial.io.model_tables import TableFile, TextReading
from seatrial.io.tables import DataTable, read_table
from seatrial.models.margin import Descent, MaxMargin, Score, descend, max_margin
from seatrial.models.margin.descent import LEVELS
from seatrial.models.margin.geometry import Floats

MAX_CLASSES = 100
FROM_YOURS = "descent from your weights"
_MOST_STEPS, _FEWEST_STEPS, _CELL_VISITS = 10_000, 1_000, 4e9
_MODEL_SUFFIXES = (".skops", ".joblib", ".pkl", ".pickle")


@dataclass(frozen=True, slots=True)
class HeldOut:
    features: Floats
    signs: Floats
    order: str
    """A digest of their file, since the rows' only names are their positions."""

    def errors(self, coef: Floats, intercept: float) -> NDArray[np.bool_]:
        return self.signs * (self.features @ coef + intercept) <= 0


@dataclass(frozen=True, slots=True)
class Study:
    options: MarginOptions
    names: list[str]
    labels: NDArray[np.object_]
    classes: list[str]
    limit: MaxMargin
    ranking: list[tuple[str, float, int]]
    """Each class that was tried, its margin and its separable rows, worst first."""
    steps: int
    runs: dict[str, Descent]
    checkpoints: Checkpoints | None
    scores: list[Score]
    held_out: HeldOut | None
    unseen: pd.DataFrame | None
    """The values that the model never saw in training."""


def conduct(options: MarginOptions) -> Study:
    table = read_table(options.data, options.table_format())
    classes, labels = read_classes(table, options.target)
    candidates = _candidates(options, table, classes)
    layer = None
    if options.model:
        model = read_estimator(options.model, allow_pickle=options.allow_pickle, trust=options.trust)
        layer = LastLayer.of(model, shown(options.model))
    weights = _weights_table(options, len(candidates))
    columns, training = _columns(options, table, layer, weights), TableFile(table, options.data)
    other = TableFile(read_table(options.test, options.table_format()), options.test) if options.test else None
    layer = layer and layer.reading(training, columns, TextReading(options.na, options.spaces))
    unseen = layer.unseen(training, other) if layer else None

    def read(file: TableFile) -> tuple[list[str], Floats]:
        return layer.features(file, columns) if layer else read_columns(file.table, columns)

    names, features = read(training)
    checkpoints = None if weights is None else read_checkpoints(weights, names, options.drop, len(classes))
    test = _test(options, other, classes, read, len(names)) if other else None
    with _about(table.name):
        limit, ranking = _hardest(options, features, labels, candidates)
    if layer and not checkpoints and (own := layer.weights(limit.positive)) is not None:
        checkpoints = Checkpoints(own[None])
    with _about(str(shown(options.weights or options.model or options.data))):
        scores = [limit.score(each[:-1], each[-1]) for each in checkpoints.weights] if checkpoints else []
    steps = options.steps or int(np.clip(round(_CELL_VISITS / features.size, -3), _FEWEST_STEPS, _MOST_STEPS))
    runs = _runs(options, limit, steps, checkpoints, scores)
    held_out = None
    if test and options.test:
        signs = np.where(test[1] == limit.positive, 1.0, -1.0)
        held_out = HeldOut(test[0], signs, digest(options.test) or ORDER_UNKNOWN)
    return Study(options, names, labels, classes, limit, ranking, steps, runs, checkpoints, scores, held_out, unseen)


@contextmanager
def _about(name: str) -> Iterator[None]:
    """The method knows no files, so its errors are given the file's name here."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {str(error).removeprefix('features: ')}") from None


def _candidates(options: MarginOptions, table: DataTable, classes: list[str]) -> list[str]:
    where = f'{table.name}, column "{table.find(options.target)}"'
    if len(classes) < 2:
        raise InputError(f"{where}: every row is {listing(classes)}.\nA margin needs rows of two classes.")
    if options.positive is not None:
        return [classes[place_of(options.positive, classes, where)]]
    remedy = "Give a --target of classes, not of measurements, or choose one class with --positive."
    require_within(len(classes), MAX_CLASSES, where=where, unit="classes", remedy=remedy)
    return classes[1:] if len(classes) == 2 else classes


def _columns(options: MarginOptions, table: DataTable, layer: LastLayer | None, weights: DataTable | None) -> list[str]:
    dropped = [name for name in options.drop if weights is None or table.lookup(name) or not weights.lookup(name)]
    columns = table.without([options.target, *dropped])
    if layer is None or layer.columns is None:
        return columns
    needed = [table.find(column) for column in layer.columns]
    if barred := [column for column in needed if column not in columns]:
        raise InputError(f"{layer.name} takes {listing(barred)} as input.\nDo not drop it or make it the target.")
    return needed


def _weights_table(options: MarginOptions, candidates: int) -> DataTable | None:
    if options.weights is None:
        return None
    if options.weights.suffix in _MODEL_SUFFIXES:
        raise InputError(f"{shown(options.weights)} is a saved model, not a table of weights.\nGive it with --model.")
    if candidates > 1:
        raise InputError(
            f"{shown(options.data)} has {candidates} classes, and {shown(options.weights)} scores one.\n"
            "Name it with --positive."
        )
    # The data's sheet and header line say nothing about this file.
    stated = options.model_copy(update={"sheet": None, "header_line": None, "separator": None}).table_format()
    return read_table(options.weights, stated)


def _test(
    options: MarginOptions,
    file: TableFile,
    classes: list[str],
    read: Callable[[TableFile], tuple[Any, Floats]],
    width: int,
) -> tuple[Floats, NDArray[np.object_]]:
    table = file.table
    found, labels = read_classes(table, options.target, classes)
    if unknown := [label for label in found if label not in classes]:
        raise InputError(f"{table.name}: no training row is {listing(unknown)}.\nKeep to {listing(classes)}.")
    if (features := read(file)[1]).shape[1] != width:
        raise InputError(f"{table.name} has {features.shape[1]} features, not {width}.\nGive it the same columns.")
    return features, labels


def _hardest(
    options: MarginOptions, features: Floats, labels: NDArray[np.object_], candidates: list[str]
) -> tuple[MaxMargin, list[tuple[str, float, int]]]:
    worst, ranking = None, []
    for positive in track(candidates, "max margin"):
        limit = max_margin(
            features, labels, positive=positive, scale=options.scale, intercept=options.intercept, loss=options.loss
        )
        ranking.append((positive, limit.margin.value, len(limit.separable_rows)))
        ranking.sort(key=lambda entry: entry[1:])
        # Each limit holds a copy of the data, so only the worst is kept.
        worst = limit if ranking[0][0] == positive else worst
    assert worst is not None
    return worst, ranking


def _runs(
    options: MarginOptions, limit: MaxMargin, steps: int, checkpoints: Checkpoints | None, scores: list[Score]
) -> dict[str, Descent]:
    rate = options.learning_rate
    levels = [*LEVELS, *(score.alignment for score in scores[-1:] if np.isfinite(score.alignment))]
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
