"""A user's weights in a table: a column of names beside one of values, or a row for each checkpoint."""

from dataclasses import dataclass

import numpy as np

from seatrial.core.errors import InputError, listing, warn
from seatrial.io.tables import DataTable
from seatrial.models.margin.geometry import Floats

INTERCEPT = "(intercept)"
_INTERCEPTS = (INTERCEPT, "intercept", "intercept_", "bias", "const", "b")
_STEPS = ("step", "epoch", "iteration")


@dataclass(frozen=True, slots=True)
class Checkpoints:
    weights: Floats
    """A row each, oldest first: the coefficients, then the intercept."""
    steps: Floats | None = None


def read_checkpoints(table: DataTable, features: list[str]) -> Checkpoints:
    columns = table.columns
    if len(columns) == 2 and not any(map(table.lookup, _STEPS)) and _lists_names(table, features):
        return Checkpoints(_by_name(table, features))
    own = {found for feature in features if table.named and (found := table.lookup(feature))}
    intercept, step = (
        next((found for name in names if (found := table.lookup(name)) and found not in own), None)
        for names in (_INTERCEPTS, _STEPS)
    )
    rest = [column for column in columns if column not in (intercept, step)]
    if len(own) == len(features):
        if extra := [column for column in rest if column not in own]:
            warn(f"{table.name}: {listing(extra)} match no feature, and were left out.")
        values = table.numbers(features)
    elif own and not all(column.isdigit() for column in own):
        missing = [feature for feature in features if not table.lookup(feature)]
        raise InputError(f"{table.name} has no weight for {listing(missing)}.\nAdd each, or --drop it from the data.")
    else:
        values = table.numbers(rest)
        if values.shape[1] == 1 and len(rest) == len(columns) and len(values) in (len(features), len(features) + 1):
            values = values.T
        if table.named and len(rest) > 1:
            warn(f"{table.name} does not name the features, so its columns were taken in the data's order.")
    if values.shape[1] == len(features):
        values = np.column_stack([values, table.numbers([intercept]) if intercept else np.zeros(len(values))])
    elif intercept or values.shape[1] != len(features) + 1:
        raise InputError(
            f"{table.name}: expected {len(features)} weights, one for each feature, and then the intercept if there is "
            f"one; found {len(values)} by {values.shape[1]}.\nGive a row for each checkpoint, or one column."
        )
    if step is None:
        return Checkpoints(values)
    steps = table.numbers([step])[:, 0]
    return Checkpoints(values[np.argsort(steps, kind="stable")], np.sort(steps))


def _lists_names(table: DataTable, features: list[str]) -> bool:
    names = set(table.labels(table.columns[0], allow_missing=True))
    return bool(names & {*features[:1], *_INTERCEPTS}) or not table.is_numeric(table.columns[0])


def _by_name(table: DataTable, features: list[str]) -> Floats:
    names, values = table.labels(table.columns[0]).tolist(), table.numbers(table.columns[1:])[:, 0].tolist()
    first, second = table.columns
    if table.named and first in features and second.lstrip("+-")[:1].isdigit():
        # Without a header, the first pair passes for one.
        raise InputError(f'{table.name} starts with the weight of "{first}", not a header.\nAdd the line: name,weight')
    places = {name: place for place, name in enumerate(features)}
    weights = np.full(len(features) + 1, np.nan)
    for row, (name, value) in enumerate(zip(names, values, strict=True)):
        # Our own tables put an apostrophe before a name that a spreadsheet would run.
        place = places.get(name, places.get(name.removeprefix("'"), -1 if name.casefold() in _INTERCEPTS else None))
        if place is None:
            raise InputError(
                f'{table.place(row)}: "{name}" is not a feature.\nThe features are {listing(features, 5)}.'
            )
        if not np.isnan(weights[place]):
            raise InputError(f'{table.place(row)}: "{name}" has a weight already.\nKeep one of the two.')
        weights[place] = value
    if missing := [name for name, weight in zip(features, weights, strict=False) if np.isnan(weight)]:
        raise InputError(f"{table.name} has no weight for {listing(missing)}.\nAdd each, or --drop it from the data.")
    return np.nan_to_num(weights)[None]
