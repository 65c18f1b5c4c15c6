"""The tables that `seatrial shap` reads, and the background that it writes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.checks import SHAP_BACKGROUND
from seatrial.core.errors import InputError, listing, warn
from seatrial.io.model_tables import ModelReader, TableFile, feature_columns, require_order
from seatrial.io.tables import DataTable, TableFormat, read_table
from seatrial.models.shap.learners import needs_training


def read_audit_inputs(
    path: Path,
    stated: TableFormat,
    model: Any,
    *,
    target: str | None,
    drop: list[str],
    explain: Path | None,
    background: Path | str,
    group: str | None,
    refit: str | None,
    by_position: bool,
    na: str | None,
    spaces: str | None,
) -> dict[str, Any]:
    """The arguments of `audit` that come from tables."""
    table, is_fitted = read_table(path, stated), not needs_training(model)
    if isinstance(model, str) and not target:
        raise InputError(f"{table.name}: which column is to be predicted?\nName it with --target.")
    names = feature_columns(table, model if is_fitted else None, [*drop, *([target] if target else [])])
    training = TableFile(table, path)
    # A column of lists is many features, all of them numbers.
    if not is_fitted or any(table.lookup(name) and table.is_list(name) for name in names):
        # A few rows of a text column can all look like numbers.
        stated = replace(stated, text=(*stated.text, *(name for name in names if not table.is_numeric(name))))
        features: Callable[[TableFile], pd.DataFrame] = partial(TableFile.frame, names=names)
    else:
        features = ModelReader.of(model, training, names, na, spaces).frame
        require_order(table, model, names, by_position)
    explained = TableFile(read_table(explain, stated), explain) if explain else training
    fixed = TableFile(read_table(background, stated), background) if isinstance(background, Path) else None
    return {
        "data": features(training),
        "target": _target(table, target) if target and (refit or not is_fitted) else None,
        "explain": features(explained) if explain else None,
        "background": features(fixed) if fixed else background,
        "groups": explained.table.labels(group, allow_missing=True) if group else None,
    }


def _target(table: DataTable, column: str) -> Any:
    if table.is_numeric(column):
        table.numbers([column])  # Points at a gap.
        return table.frame([column]).iloc[:, 0]
    labels = table.labels(column)
    if len({label.casefold() for label in set(labels)}) < len(set(labels)):
        warn(f'{table.name}, column "{column}": some classes differ only in letter case, and count apart.')
    return labels


def read_attributions(path: Path, stated: TableFormat, drop: list[str]) -> dict[str, Any]:
    """The arguments of `audit_attributions`, from a table with a line for each run and row."""
    table = read_table(path, stated)
    keys = [*(["model"] if table.lookup("model") else []), "seed", "row"]
    features = table.without([*keys, *drop])
    indices, names = zip(*(pd.factorize(table.labels(key)) for key in keys), strict=True)
    if (repeated := pd.MultiIndex.from_arrays(indices).duplicated()).any():
        raise InputError(
            f"{table.place(int(repeated.argmax()))}: a second line with this {listing(keys)}.\nRemove one."
        )
    shape = [len(each) for each in names]
    if np.prod(shape, dtype=float) != len(table):
        counts = " times ".join(f"{size:,} {key}s" for size, key in zip(shape, keys, strict=True))
        raise InputError(f"{table.name}: found {len(table):,} lines for {counts}.\nExplain every row in every run.")
    values = np.empty((*shape, len(features)))
    values[indices] = table.numbers(features)
    return {"values": values, "rows": list(names[-1]), "features": features}


def write_background(rows: pd.DataFrame, path: Path) -> None:
    """Parquet keeps each value and type as it is, which a CSV made safe for spreadsheets would not."""
    stamped = rows.copy()
    stamped.attrs["format"] = SHAP_BACKGROUND
    stamped.to_parquet(path, index=False)
