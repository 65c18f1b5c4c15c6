"""Which item each row of a table scores, and which rows are repeats of one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.arrays import order_digest
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.result import ORDER_STATED, ORDER_UNKNOWN
from seatrial.models.metrics import names
from seatrial.models.metrics.collector import ScoreLayout, Scores

Labels = NDArray[np.object_]
Rows = NDArray[np.intp]
# In this order, which decides the items' names and so what a stored baseline pairs with.
ID_COLUMNS = ("id", "item", "item_id", "doc_id", "sample_id", "example_id", "question_id", "row")


class ScoreTable(Protocol):
    """A file's table or a data frame. Each member is as `seatrial.io.tables.DataTable` describes it."""

    name: str
    named: bool
    stated_text: set[str]

    @property
    def columns(self) -> list[str]: ...
    def __len__(self) -> int: ...
    def lookup(self, column: str) -> str | None: ...
    def find(self, column: str) -> str: ...
    def place(self, row: int, column: str | None = None) -> str: ...
    def labels(self, column: str, *, allow_missing: bool = False) -> Labels: ...
    def values(self, column: str) -> list[Any]: ...
    def parsed(self, column: str) -> Any: ...
    def numbers(self, columns: Sequence[str], *, allow_missing: bool = False) -> NDArray[np.float64]: ...
    def is_numeric(self, column: str) -> bool: ...


@dataclass(frozen=True, slots=True)
class Items:
    """Each row's item and cluster. Items without `labels` are named by position."""

    table: ScoreTable
    labels: Labels | None
    clusters: Labels | None
    order: str | None = None

    def scores(self, values: NDArray[np.float64], rows: Rows | None = None, column: str | None = None) -> Scores:
        """The `values` of these rows, or of all, by item."""
        rows = np.arange(len(values)) if rows is None else rows
        if self.labels is None:
            keys = list(map(str, range(len(rows))))
        elif self.clusters is None:
            keys = self.labels[rows].tolist()
        else:
            keys = _numbered(self.labels[rows], values[rows])
        clusters = None if self.clusters is None else dict(zip(keys, self.clusters[rows].tolist(), strict=True))
        return Scores(
            dict(zip(keys, values[rows].tolist(), strict=True)),
            lambda at: self.table.place(int(rows[min(at, len(rows) - 1)]), column),
            clusters,
            self.order,
        )


def id_column(table: ScoreTable, layout: ScoreLayout) -> str | None:
    """The column that is the items' name beyond doubt."""
    if layout.item:
        return table.find(layout.item)
    asked = set(map(table.find, layout.columns))
    return next((column for column in map(table.lookup, ID_COLUMNS) if column and column not in asked), None)


def find_items(table: ScoreTable, layout: ScoreLayout, others: Sequence[str], metrics: Labels | None = None) -> Items:
    """`others` are the columns that hold no scores. `metrics` is each row's metric, in a table with a row a score."""
    cells = {column: labels for column in others if (labels := _labels(table, column)) is not None}
    repeat_in = partial(_first_repeat, within=metrics)
    inputs = [column for column in cells if names.is_input(column)]
    prompts = _joined([cells[column] for column in inputs]) if inputs else None

    column = id_column(table, layout)
    if column and not layout.cluster and (row := repeat_in(table.labels(column))) is not None:
        raise InputError(
            f"{table.place(row, column)}: an earlier row has the same id.\n"
            f'If they are repeats of one item, give {argument("cluster")} "{column}". '
            f"If not, name the ids' column with {argument('item')}."
        )
    ids = [each for each in cells if names.is_id(each) and not names.is_output(each)]
    ids.sort(key=names.is_item_id, reverse=True)
    unique = (each for each in (*ids, *filter(names.is_row_number, cells)) if _tells_apart(each, cells[each], metrics))
    column = column or next(unique, None)
    labels = table.labels(column) if column else prompts

    clusters = None
    if layout.cluster:
        clusters = table.labels(layout.cluster)
    else:
        # One value in all rows, as of `user_id`, describes the run.
        shown: dict[tuple[str, ...], Labels] = {
            (each,): cells[each] for each in ids if names.is_item_id(each) and len(set(cells[each])) > 1
        }
        if labels is None:
            shown |= {(each,): cells[each] for each in _repeated_subjects(cells, metrics)}
        if prompts is not None:
            shown[tuple(inputs)] = prompts
        if column:  # Named items that leave a cell empty do not repeat one another.
            shown = {columns: np.where(each == "", table.labels(column), each) for columns, each in shown.items()}
        repeated = {columns: each for columns, each in shown.items() if repeat_in(each) is not None}
        if coarsest := min(repeated, key=lambda columns: len(set(repeated[columns])), default=None):
            clusters = repeated[coarsest]
            warn(
                f"{table.name}: rows with the same {listing(coarsest)} were taken as repeats of one item, which leaves "
                f"{len(set(clusters)):,} independent. To group them otherwise, give {argument('cluster')}."
            )

    if clusters is not None:
        if labels is None:
            return Items(table, clusters, clusters)
        both = _joined([clusters, labels])
        # Ids may start again in each cluster.
        return Items(table, both if len(set(both)) > len(set(labels)) else labels, clusters)
    if labels is not None:
        return Items(table, labels, None)
    if layout.same_order:
        return Items(table, None, None, ORDER_STATED)
    fixed = [cells[each] for each in cells if not names.is_output(each)]
    if (text := next((each for each in fixed if all(each) and repeat_in(each) is None), None)) is not None:
        return Items(table, text, None)
    is_fixed = fixed and repeat_in(_joined(fixed)) is None
    return Items(table, None, None, order_digest(*fixed) if is_fixed else ORDER_UNKNOWN)


def _repeated_subjects(cells: dict[str, Labels], metrics: Labels | None) -> list[str]:
    """Where nothing tells the rows apart: the ids, and any column that does so together with a seed or an epoch."""
    counters = [
        cells[each]
        for each in filter(names.is_repeat_counter, cells)
        if _first_repeat(cells[each], metrics) is not None
    ]
    return [
        column
        for column, labels in cells.items()
        if not (names.is_output(column) or names.is_group_id(column) or names.is_repeat_counter(column))
        and len(set(labels)) > 1
        and (names.is_id(column) or (counters and _first_repeat(_joined([labels, *counters]), metrics) is None))
    ]


def _tells_apart(column: str, labels: Labels, metrics: Labels | None) -> bool:
    """An item's id that is missing in a few rows is still the id, and those rows are refused."""
    filled = labels != ""
    is_filled = filled.all() or (names.is_item_id(column) and filled.mean() > 0.5)
    return is_filled and _first_repeat(labels[filled], None if metrics is None else metrics[filled]) is None


def _labels(table: ScoreTable, column: str) -> Labels | None:
    """A column's cells as text, such as a prompt's list of messages. None if it is empty."""
    try:
        labels = table.labels(column, allow_missing=True).tolist()
    except InputError:
        labels = table.values(column)
    texts = ["" if label is None else str(label) for label in labels]
    return np.array(texts, dtype=object) if any(texts) else None


def _joined(columns: Sequence[Labels]) -> Labels:
    return np.array(list(map(" | ".join, zip(*columns, strict=True))), dtype=object)


def _first_repeat(labels: Labels, within: Labels | None) -> int | None:
    keys = labels.tolist() if within is None else list(zip(labels.tolist(), within.tolist(), strict=True))
    if len(set(keys)) == len(keys):
        return None
    first: dict[object, int] = {}
    return next(row for row, key in enumerate(keys) if first.setdefault(key, row) != row)


def _numbered(labels: Labels, scores: NDArray[np.float64]) -> list[str]:
    """Unique names: "q1", "q1#2" and so on for the repeats of "q1".

    The numbers must not follow the rows' order. Nor may they follow the scores: a baseline with fewer repeats would
    then pair with the lowest. So the sorted scores are shuffled, always in the same way.
    """
    taken, keys = set(labels.tolist()), labels.tolist()
    if len(taken) == len(keys):
        return keys
    code_of = {label: code for code, label in enumerate(sorted(taken))}
    codes = np.array([code_of[label] for label in keys])
    rows = np.lexsort((scores, codes))[np.random.default_rng(0).permutation(len(keys))]
    counts = dict.fromkeys(taken, 0)
    for row in rows.tolist():
        label = keys[row]
        counts[label] += 1
        while counts[label] > 1 and (name := f"{label}#{counts[label]}") in taken:
            counts[label] += 1
        keys[row] = name if counts[label] > 1 else label
    return keys
