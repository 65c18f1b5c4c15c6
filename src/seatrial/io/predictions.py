"""A table of labels, with a model's outputs in its columns or from the model itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from seatrial.core.arguments import named_as_files
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.sharing import private
from seatrial.core.wording import count
from seatrial.io.tables import DataTable, TableFormat, read_table
from seatrial.models.metrics import names
from seatrial.models.metrics.collector import ScoreLayout
from seatrial.models.metrics.evaluation import Evaluation, evaluate_predictions
from seatrial.models.metrics.items import ID_COLUMNS, find_items, id_column
from seatrial.models.metrics.outputs import Task, class_key

if TYPE_CHECKING:
    from seatrial.io.model_tables import TableFile

_CLASS = re.compile(r"[-+]?\d+|true|false", re.IGNORECASE)
_MAY_BE_OUTPUT = re.compile(r"pred|prob|logit|margin|confidence|decile|residual|latency|shap|y_?hat|^(p|score)(_|\d|$)")


def evaluate_file(
    path: Path,
    stated: TableFormat,
    *,
    label: str,
    score: Sequence[str] = (),
    prediction: str | None = None,
    model: Any = None,
    positive: str | None = None,
    classes: Sequence[str] = (),
    threshold: float | None = None,
    task: Task | None = None,
    group: Sequence[str] = (),
    min_group_size: int = 1,
    item: str | None = None,
    cluster: str | None = None,
    same_order: bool = False,
    drop: Sequence[str] = (),
    by_position: bool = False,
    na: str | None = None,
    spaces: str | None = None,
) -> Evaluation:
    """The keywords are the options of `seatrial metrics`, but `model` is a fitted model."""
    table = read_table(path, stated)
    outputs = [table.find(each) for each in (*score, *([prediction] if prediction else []))]
    if table.find(label) in outputs or len(set(outputs)) < len(outputs):
        raise InputError(f"{table.name}: one column is given twice.\nName another for each label, score or prediction.")
    others = table.without([label, *outputs])
    if model is None:
        given: dict[str, Any] = {"classes": classes, "task": task, "scores": _scores(table, score) if score else None}
        given["predictions"] = label_cells(table, prediction, allow_missing=True) if prediction else None
        taken: list[str] = []
    else:
        from seatrial.io.model_tables import TableFile  # Late, since it loads scikit-learn.

        left_out, file = [label, *drop, *filter(None, [item])], TableFile(table, path)
        rows, taken = _model_input(file, model, left_out, by_position=by_position, na=na, spaces=spaces)
        given = _outputs(model, rows, table, label, classes, task)
    dropped = list(map(table.find, drop))
    fixed = [each for each in others if each in taken or not (each in dropped or _may_be_output(each))]
    # A feature may be called `item`.
    no_ids = [each for each in (*taken, *dropped) if each.casefold() in ID_COLUMNS and not _is_unique(table, each)]
    layout = ScoreLayout(item=item, cluster=cluster, columns=[label, *outputs, *no_ids])
    features = {each: _feature(table, each) for each in fixed}
    with named_as_files(
        labels=_Column(table, table.find(label)),
        predictions=_Column(table, table.find(prediction)) if prediction else "the model",
    ):
        return evaluate_predictions(
            label_cells(table, label, allow_missing=False),
            **given,
            **_names(table, layout, [each for each in features if each not in taken or names.is_item_id(each)]),
            positive=positive,
            threshold=threshold,
            groups={table.find(each): table.labels(each, allow_missing=True) for each in group},
            min_group_size=min_group_size,
            features=features,
            same_order=same_order,
            from_features=model is not None,
        )


@dataclass(frozen=True, slots=True)
class _Column:
    table: DataTable
    column: str

    @property
    def name(self) -> str:
        return f'{self.table.name}, column "{self.column}"'

    def place(self, row: int, /) -> str:
        return self.table.place(row, self.column)


def _may_be_output(column: str) -> bool:
    """Such a column changes with the model, so it cannot tell which row is which."""
    return names.is_output(column) or bool(names.direction(column) or _MAY_BE_OUTPUT.search(column.casefold()))


def label_cells(table: DataTable, column: str, *, allow_missing: bool) -> Any:
    """A column of labels or predictions: text where that spells classes, and else numbers."""
    text, numbers = table.labels(column, allow_missing=allow_missing), _numbers(table, column)
    is_plain = all(each is None or _CLASS.fullmatch(each) for each in pd.unique(text))
    return text if is_plain or numbers is None else numbers


def _numbers(table: DataTable, column: str) -> Any:
    """`None` for a column of text."""
    if (column := table.find(column)) in table.stated_text:
        return None
    parsed = table.parsed(column)
    return None if len(parsed.unreadable) or np.isnan(parsed.values).all() else np.asarray(parsed.values, np.float64)


def _feature(table: DataTable, column: str) -> Any:
    """Numbers as such, so that a row is the same however a file spells them."""
    if table.is_list(column):
        return np.nan_to_num(table.numbers([column], allow_missing=True)).sum(axis=1)
    try:
        text = table.labels(column, allow_missing=True)
    except InputError:  # Such as a chat's messages.
        return list(map(str, table.values(column)))
    return text if (numbers := _numbers(table, column)) is None else numbers


def _scores(table: DataTable, columns: Sequence[str]) -> Any:
    """A word, such as "timeout", is a row without a score."""
    if len(columns) == 1 and table.is_list(columns[0]):
        return table.numbers(columns, allow_missing=True)
    scores = pd.DataFrame({table.find(each): table.parsed(table.find(each)).values for each in columns}, dtype=float)
    if empty := [name for name in scores if scores[name].isna().all()]:
        raise InputError(f"{table.name}: {listing(empty)} holds no numbers.\nGive predicted classes with --prediction.")
    return scores


def _is_unique(table: DataTable, column: str) -> bool:
    return len(pd.unique(table.labels(column, allow_missing=True))) == len(table)


def _names(table: DataTable, layout: ScoreLayout, columns: list[str]) -> dict[str, Any]:
    """The rows' ids and clusters. A column such as `store_id` is a feature, unless it tells all rows apart."""

    def is_name(column: str) -> bool:
        if names.is_item_id(column) or names.is_input(column):
            return True
        return (names.is_id(column) or names.is_row_number(column)) and _is_unique(table, column)

    naming = list(filter(is_name, columns))
    if not (naming or layout.cluster or id_column(table, layout)):
        return {}
    items = find_items(table, layout, naming)
    return {"items": items.labels, "clusters": items.clusters}


def _model_input(
    file: "TableFile", model: Any, left_out: list[str], *, by_position: bool, na: str | None, spaces: str | None
) -> tuple[Any, list[str]]:
    """What to call the model on, and the table's names of those columns."""
    from seatrial.engines.model_columns import model_frame
    from seatrial.io.model_tables import ModelReader, feature_columns, find_stored, require_order

    table, columns = file.table, feature_columns(file.table, model, left_out)
    reader = ModelReader.of(model, file, columns, na, spaces)
    require_order(table, model, columns, by_position)
    frame = reader.frame(file)
    for name, column in zip(columns, reader.columns, strict=True):
        if column.categories is not None and (rows := sum(column.unseen(frame[name]).values())):
            warn(f'{table.name}, column "{name}": the model never saw the value in {count(rows, "row")}.')
    return model_frame(model, frame), [find_stored(table, name) for name in columns]


def _outputs(
    model: Any, rows: Any, table: DataTable, label: str, classes: Sequence[str], task: Task | None
) -> dict[str, Any]:
    """The arguments of `evaluate_predictions` that the model settles."""
    own = getattr(model, "classes_", None)
    kind = "regression" if own is None or not len(own) else "classification"
    if task == "regression" and kind != task:
        raise InputError("the model is a classifier.\nLeave out --task.")
    method = next((name for name in ("predict_proba", "decision_function") if hasattr(model, name)), None)
    try:
        predicted = np.asarray(model.predict(rows))
        scores = np.asarray(getattr(model, method)(rows)) if method and kind == "classification" else None
    except InputError:
        raise
    except Exception as error:  # Whatever the model's own library makes of these rows.
        raise InputError(
            f"the model cannot predict the rows of {table.name}: {private(str(error)[:300])}.\n"
            "Give the table as the model was trained on it."
        ) from error
    if own is None or kind == "regression":
        # A booster that was trained on squared error, or saved without its classes, gives scores.
        if task == "classification":
            return {"scores": predicted, "classes": classes, "task": task}
        if task is None and (_numbers(table, label) is None or len(pd.unique(table.labels(label))) == 2):
            raise InputError(
                f'{table.name}, column "{label}" seems to hold classes, and the model does not say that it is a '
                "classifier.\nGive --task classification if its outputs are scores, or else --task regression."
            )
        return {"predictions": predicted, "classes": classes, "task": kind}
    labels = {class_key(each) for each in pd.unique(label_cells(table, label, allow_missing=False))}
    keys = [class_key(each) for each in own]
    if classes and len(classes) != len(keys):
        raise InputError(f"--classes: the model has {len(keys)} classes, {listing(own)}.\nName the label of each.")
    if not classes and labels <= set(keys):
        return {"predictions": predicted, "scores": scores, "classes": list(own), "task": kind}
    if not classes and keys != ["0", "1"]:
        raise InputError(
            f'{table.name}, column "{label}": the model knows the classes {listing(own)}, and not '
            f"{listing(sorted(labels - set(keys)), 4)}.\nName the label of each, in that order, with --classes."
        )
    numbers = pd.Index(np.asarray(own)).get_indexer(predicted.ravel())
    if classes:
        return {"predictions": np.array(classes)[numbers], "scores": scores, "classes": classes, "task": kind}
    return {"predictions": np.array([False, True])[numbers], "scores": scores, "task": kind}
