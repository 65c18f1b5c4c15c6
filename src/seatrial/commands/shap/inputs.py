"""The command's files as the objects that the method takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from seatrial.commands.options import is_on_disk
from seatrial.commands.shap.options import ShapOptions
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.files import require_exists
from seatrial.engines.model_columns import feature_names
from seatrial.io.estimators import read_estimator
from seatrial.io.model_tables import ModelReader, TableFile
from seatrial.io.tables import DataTable, read_table
from seatrial.models.shap.learners import needs_training


@dataclass(frozen=True, slots=True)
class Inputs:
    model: Any
    data: pd.DataFrame
    target: Any
    explain: pd.DataFrame | None
    background: pd.DataFrame | str
    groups: Any
    """The group of each row of the table that is explained."""


def read_inputs(options: ShapOptions) -> Inputs:
    table = read_table(options.data, options.table_format())
    model: Any = options.model
    if _is_file(model):
        model = read_estimator(Path(model), allow_pickle=options.allow_pickle, trust=options.trust)
    names = _feature_names(table, model, options)
    training, stated = TableFile(table, options.data), options.table_format()
    # A column of lists is many features, all of them numbers.
    if needs_training(model) or any(map(table.is_list, names)):
        # A few rows of a text column can all look like numbers.
        stated = replace(stated, text=(*stated.text, *(name for name in names if not table.is_numeric(name))))
        features: Callable[[TableFile], pd.DataFrame] = partial(_features, names=names)
    else:
        _require_width(model, len(names), table)
        _require_order(model, names, table, options)
        features = ModelReader.of(model, training, names, options.na, options.spaces).frame
    data = features(training)
    explained = TableFile(read_table(options.explain, stated), options.explain) if options.explain else training
    background: Any = options.background
    if _is_file(background):
        background = features(TableFile(read_table(Path(background), stated), Path(background)))
    trained = options.refit or needs_training(model)
    return Inputs(
        model=model,
        data=data,
        target=_target(table, options.target) if options.target and trained else None,
        explain=features(explained) if options.explain else None,
        background=background,
        groups=explained.table.labels(options.group, allow_missing=True) if options.group else None,
    )


def read_attributions(options: ShapOptions) -> tuple[np.ndarray, list[str], list[str]]:
    """The array (models, seeds, rows, features) of a table with a line for each run and row; its rows and features."""
    table = read_table(options.data, options.table_format())
    keys = [*(["model"] if table.lookup("model") else []), "seed", "row"]
    features = table.without([*keys, *options.drop])
    places, names = zip(*(pd.factorize(table.labels(key)) for key in keys), strict=True)
    if (repeated := pd.MultiIndex.from_arrays(places).duplicated()).any():
        raise InputError(
            f"{table.place(int(repeated.argmax()))}: a second line with this {listing(keys)}.\nRemove one."
        )
    shape = [len(each) for each in names]
    if np.prod(shape, dtype=float) != len(table):
        counts = " times ".join(f"{size:,} {key}s" for size, key in zip(shape, keys, strict=True))
        raise InputError(f"{table.name}: found {len(table):,} lines for {counts}.\nExplain every row in every run.")
    values = np.empty((*shape, len(features)))
    values[places] = table.numbers(features)
    return values, list(names[-1]), features


def _is_file(name: str) -> bool:
    if not name.isalpha() and Path(name).suffix:
        require_exists(Path(name))
    # A folder may well be called after the learner whose report it holds.
    return is_on_disk(name) and not (name.isalpha() and Path(name).is_dir())


def _feature_names(table: DataTable, model: Any, options: ShapOptions) -> list[str]:
    others = [*options.drop, *([options.target] if options.target else [])]
    offered = table.without(others)
    if needs_training(model) or (names := feature_names(model)) is None:
        if isinstance(model, str) and not options.target:
            raise InputError(f"{table.name}: which column is to be predicted?\nName it with --target.")
        return offered
    if needed := [name for name in names if table.find(name) not in offered]:
        raise InputError(f"the model takes {listing(needed)} as a feature.\nLeave it out of --target and --drop.")
    return names


def _require_width(model: Any, width: int, table: DataTable) -> None:
    # A CatBoost model that was loaded from its own file says 0.
    if getattr(model, "n_features_in_", 0) not in (0, width):
        raise InputError(
            f"the model takes {model.n_features_in_} columns, and {table.name} gives {width}.\n"
            "Name the target with --target, and other columns that are not features with --drop."
        )


def _require_order(model: Any, names: list[str], table: DataTable, options: ShapOptions) -> None:
    if table.named and not options.by_position and feature_names(model) is None:
        raise InputError(
            f"the model was trained on an array, so it does not know its columns, and {table.name} has "
            f"{listing(names, 8)}.\nIf that is the order of training, say so with --by-position. If not, reorder them."
        )


def _features(file: TableFile, names: list[str]) -> pd.DataFrame:
    """The columns under these names, however the file spells them."""
    return file.table.frame(names).rename(columns={file.table.find(name): name for name in names})


def _target(table: DataTable, column: str) -> Any:
    if table.is_numeric(column):
        table.numbers([column])  # Points at a gap.
        return table.frame([column]).iloc[:, 0]
    labels = table.labels(column)
    if len({label.casefold() for label in set(labels)}) < len(set(labels)):
        warn(f'{table.name}, column "{column}": some classes differ only in letter case, and count apart.')
    return labels
