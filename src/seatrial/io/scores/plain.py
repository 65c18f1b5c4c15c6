"""JSON of no known shape: values of any type, and the figures and scores in an object of the user's own making.

Another tool's log is read for what it has: a part of another kind is empty.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import pyarrow as pa

from seatrial.core.errors import InputError
from seatrial.core.estimate import SHARE
from seatrial.core.result import Metric
from seatrial.io.tables import DataTable, TableFormat
from seatrial.io.tables.source import Block
from seatrial.models.metrics import names
from seatrial.models.metrics.collector import Collector, Scores, metric_from_fields
from seatrial.models.metrics.table import add_columns

MAX_LOG_BYTES = 512 << 20
EXPORT = "Export the scores as a table."
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def is_figure(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not (isinstance(value, int) and abs(value) > 1e300)


def unquoted(value: Any) -> Any:
    """A number that was saved as text is that number."""
    return float(value) if isinstance(value, str) and _NUMBER.fullmatch(value.strip()) else value


def as_score(value: Any) -> float:
    """NaN for anything but a finite number."""
    value = unquoted(value)
    return float(value) if is_figure(value) and math.isfinite(value) else math.nan


def as_count(value: Any) -> int | None:
    value = unquoted(value)
    return int(value) if is_figure(value) and 1 <= value < 1e15 and value % 1 == 0 else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def dig(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = as_mapping(tree).get(key)
    return tree


def add_plain(collector: Collector, document: Mapping[str, Any], prefix: str = "") -> None:
    lists_by_length: dict[int, dict[str, list[Any]]] = defaultdict(dict)
    for key, written in document.items():
        name, value = prefix + key, unquoted(written)
        if is_figure(value):
            collector.add_figure(name, Metric.of(value))
        elif isinstance(value, list) and value:
            lists_by_length[len(value)][key] = value
        elif isinstance(value, dict) and ("value" in value or isinstance(value.get("items"), dict)):
            _add_described(collector, name, value)
        elif isinstance(value, dict) and prefix.count(".") < 8:
            add_plain(collector, value, f"{name}.")
        elif value is None or names.is_score(key):
            collector.add_undefined(name, "the file gives null" if value is None else "the file gives no number")
    for lists in lists_by_length.values():
        _add_lists(collector, lists, prefix)


def _add_lists(collector: Collector, lists: dict[str, list[Any]], prefix: str) -> None:
    """Lists of one length are the columns of a table, so that a list of ids or prompts names the items."""
    columns = {key.encode(errors="replace").decode(): _column(values) for key, values in lists.items()}
    table = DataTable(Block(pa.table(columns)), collector.file, TableFormat(decimal="point"))
    layout = collector.layout
    # An option may name a list that stands elsewhere in the file.
    held = [column for column in layout.columns if table.lookup(column)]
    if held or not layout.columns:
        item = layout.item if layout.item and table.lookup(layout.item) else None
        add_columns(collector, table, replace(layout, item=item, columns=held, figures=False), prefix)


def _column(values: list[Any]) -> pa.Array:
    if all(type(value) is float or value is None for value in values):
        return pa.array(values, pa.float64())
    texts = (value if isinstance(value, str | None) else json.dumps(value) for value in values)
    return pa.array(
        [(text or "").strip().encode(errors="backslashreplace").decode() or None for text in texts], pa.string()
    )


def _add_described(collector: Collector, name: str, fields: dict[str, Any]) -> None:
    where, items = f'{collector.file}, "{name}"', fields.get("items")
    scores = {item: as_score(score) for item, score in items.items()} if isinstance(items, dict) else {}
    has_gaps = any(map(math.isnan, scores.values()))
    has_ends = fields.get("low") is not None or fields.get("high") is not None
    stated = metric_from_fields(
        {"value": None} | fields | {"items": scores if scores and not has_gaps else None}, where
    )
    if "value" in fields and not has_gaps and (has_ends or not scores or stated.value is None):
        collector.add_figure(name, stated, where=where)
        return
    mean = sum(scores.values()) / len(scores) if scores else math.nan
    if stated.value is not None and abs(stated.value - mean) > 0.005 * max(1, abs(mean)):  # More than rounding.
        raise InputError(
            f"{where}: the value is not the mean of its items.\nLeave out one of them, or give low and high."
        )
    scores |= dict.fromkeys(stated.unscored, math.nan)
    if stated.clusters is not None and not stated.clusters.keys() >= scores.keys():
        raise InputError(f"{where}: some items have no cluster.\nName one for each item.")
    is_boolean = isinstance(items, dict) and {type(score) for score in items.values()} - {type(None)} == {bool}
    collector.add_mean(
        name,
        Scores(scores, lambda at: f"{where}, item {at + 1}", stated.clusters, stated.order),
        given=stated.known_range() or (SHARE if is_boolean else None),
        better=stated.better,
        unit=stated.unit,
    )
