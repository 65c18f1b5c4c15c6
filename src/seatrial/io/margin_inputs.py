"""Labelled rows, and a user's weights: a column of names beside one of values, or a row for each checkpoint."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError, listing
from seatrial.core.files import shown
from seatrial.io.model_tables import ModelReader, TableFile, feature_columns
from seatrial.io.tables import DataTable, TableFormat, read_table
from seatrial.io.tables.layout import is_number
from seatrial.models.margin.geometry import Floats
from seatrial.models.margin.last_layer import LastLayer
from seatrial.models.margin.study import INTERCEPT, Checkpoints

_INTERCEPTS = (INTERCEPT, "intercept", "intercept_", "bias", "const", "b")
_VALUES = ("weight", "weights", "coef", "coefficient", "estimate", "value")
_STEPS = ("step", "epoch", "iteration")
_MODEL_SUFFIXES = (".skops", ".joblib", ".pkl", ".pickle")


def read_margin_inputs(
    path: Path,
    stated: TableFormat,
    model: Any,
    *,
    target: str,
    drop: list[str],
    weights: Path | None,
    test: Path | None,
    na: str | None,
    spaces: str | None,
) -> dict[str, Any]:
    """The arguments of `measure_margin` that come from tables."""
    table = read_table(path, stated)
    training, inputs = TableFile(table, path), dict[str, Any](labels=table.labels(target))
    if weights:
        if weights.suffix in _MODEL_SUFFIXES:
            raise InputError(f"{shown(weights)} is a saved model, not a table of weights.\nGive it with --model.")
        # The data's sheet and header line say nothing about this file.
        saved = read_table(weights, replace(stated, sheet=None, header_line=None, separator=None))
        inputs["weights"] = partial(_checkpoints, saved, drop)
        drop = [name for name in drop if table.lookup(name) or not saved.lookup(name)]
    columns = feature_columns(table, model, [target, *drop])
    is_transformed = model is not None and LastLayer.of(model).transformers
    read: Any = partial(TableFile.frame if is_transformed else _numbers, names=columns)
    if is_transformed and not any(map(table.is_list, columns)):
        read = ModelReader.of(model, training, columns, na, spaces).frame
    if test:
        held_out = TableFile(read_table(test, stated), test)
        inputs["test"] = read(held_out), held_out.table.labels(target)
    return inputs | {"features": read(training)}


def _numbers(file: TableFile, names: list[str]) -> pd.DataFrame:
    """A column of lists is many features."""
    table = file.table
    try:
        values = table.numbers(names)
    except InputError:
        if texts := [column for column in names if not table.is_numeric(column)]:
            raise InputError(
                f"{table.name}: expected numbers, found text in {listing(texts)}.\n"
                f'Encode each as numbers, leave it out with --drop "{texts[0]}", or give a --model that encodes it.'
            ) from None
        raise
    return pd.DataFrame(values, columns=names, copy=False) if values.shape[1] == len(names) else file.frame(names)


def _checkpoints(table: DataTable, drop: list[str], features: list[str], classes: int) -> Checkpoints:
    columns = table.without(name for name in drop if table.named and table.lookup(name))
    spelt = {column.casefold(): column for column in columns} | {column: column for column in columns}
    matches = [spelt.get(feature, spelt.get(feature.casefold())) if table.named else None for feature in features]
    own = set(filter(None, matches))
    if len(own) < len(features) and (names := next((each for each in columns[:3] if _holds_names(table, each)), None)):
        return Checkpoints(_by_name(table, names, features))
    intercept, step = (
        next((match for name in names if (match := table.lookup(name)) and match not in own), None)
        for names in (_INTERCEPTS, _STEPS)
    )
    rest = [column for column in columns if column not in (intercept, step)]
    if len(own) == len(features):
        if extra := [column for column in rest if column not in own]:
            raise InputError(
                f"{table.name}: no feature is named {listing(extra)}.\n"
                'Name the intercept "intercept", and leave out with --drop what is no weight.'
            )
        values = table.numbers(features)
    elif own and not all(column.isdigit() for column in own):
        missing = [feature for feature, match in zip(features, matches, strict=True) if not match]
        raise InputError(f"{table.name} has no weight for {listing(missing)}.\nAdd each, or --drop it from the data.")
    else:
        values = table.numbers(rest)
        if values.shape[1] == 1 and len(rest) == len(columns) and len(values) in (len(features), len(features) + 1):
            values = values.T
        if table.named and len(rest) > 1 and not _are_numbered(rest):
            raise InputError(
                f"{table.name}: no feature is named {listing(rest, 5)}.\n"
                "Use the features' names, or number the weights in the data's order: w0, w1 and so on."
            )
    if values.shape[1] == len(features):
        values = np.column_stack([values, table.numbers([intercept]) if intercept else np.zeros(len(values))])
    elif intercept or values.shape[1] != len(features) + 1:
        raise InputError(
            f"{table.name}: expected {len(features)} weights, one for each feature, and then the intercept if there is "
            f"one; found {len(values)} by {values.shape[1]}.\nGive a row for each checkpoint, or one column."
        )
    if step is None and len(values) == classes:
        raise InputError(
            f"{table.name}: its {classes} rows could be checkpoints, or one for each class.\nFor checkpoints, add a "
            'column "step". Otherwise give one row: the weights of the --positive class less those of the other.'
        )
    if step is None:
        return Checkpoints(values)
    steps = table.numbers([step])[:, 0]
    return Checkpoints(values[np.argsort(steps, kind="stable")], np.sort(steps))


def _are_numbered(columns: list[str]) -> bool:
    """Whether these are w0, w1, w2 or the like, which say only in what order they stand."""
    numbers = [int(digits) for column in columns for digits in re.findall(r"\d{1,9}", column)]
    is_counting = any(numbers == list(range(start, start + len(columns))) for start in (0, 1))
    return is_counting and len({re.sub(r"\d", "", column) for column in columns}) == 1


def _holds_names(table: DataTable, column: str) -> bool:
    # Features may be named by number, and then only the intercept's name is text.
    with suppress(InputError):
        if set(_INTERCEPTS) & set(table.labels(column, allow_missing=True)):
            return True
    return not table.is_numeric(column)


def _by_name(table: DataTable, column: str, features: list[str]) -> Floats:
    others = table.without([column])
    chosen = others if len(others) == 1 else [other for other in others if other.casefold() in _VALUES]
    if len(chosen) != 1:
        raise InputError(f'{table.name}: cannot tell the weights among {listing(table.columns)}.\nName them "weight".')
    if column in features and is_number(chosen[0]):
        # Without a header, the first pair passes for one.
        raise InputError(f'{table.name} starts with the weight of "{column}", not a header.\nAdd the line: name,weight')
    names, values = table.labels(column).tolist(), table.numbers(chosen)[:, 0].tolist()
    indices = {name: index for index, name in enumerate(features)}
    weights = np.full(len(features) + 1, np.nan)
    for row, (name, value) in enumerate(zip(names, values, strict=True)):
        # Our own tables put an apostrophe before a name that a spreadsheet would run.
        index = indices.get(name, indices.get(name.removeprefix("'"), -1 if name.casefold() in _INTERCEPTS else None))
        if index is None:
            raise InputError(
                f'{table.place(row)}: "{name}" is not a feature.\nThe features are {listing(features, 5)}.'
            )
        if not np.isnan(weights[index]):
            raise InputError(f'{table.place(row)}: "{name}" has a weight already.\nKeep one of the two.')
        weights[index] = value
    if missing := [name for name, weight in zip(features, weights, strict=False) if np.isnan(weight)]:
        raise InputError(f"{table.name} has no weight for {listing(missing)}.\nAdd each, or --drop it from the data.")
    return np.nan_to_num(weights)[None]
