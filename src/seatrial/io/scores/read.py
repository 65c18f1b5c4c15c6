"""Figures and per-item scores from other tools: plain JSON, a table, and the logs of lm-eval and Inspect."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped
from seatrial.core.files import require_exists, shown
from seatrial.core.formats import refuse_later
from seatrial.core.limits import require_within
from seatrial.core.result import Metric
from seatrial.io.scores.logs import EXPORT, MAX_LOG_BYTES, from_inspect, from_lm_eval, inspect_archive
from seatrial.io.scores.values import as_list, as_mapping, filter_suffix, is_figure, mean_of
from seatrial.io.spelling import literal
from seatrial.io.tables import DataTable, TableFormat, read_table
from seatrial.io.tables.cells import MISSING
from seatrial.io.tables.json_rows import frame_rows, parse_json, whole_document
from seatrial.io.tables.source import open_bytes, open_text, peek

MAX_METRICS = 5_000
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_ID_COLUMNS = ("id", "item", "item_id", "doc_id", "sample_id", "example_id", "question_id", "row")
_NAME_COLUMNS = ("metric", "name")


def read_scores(
    path: Path, stated: TableFormat, id_column: str | None = None, columns: Sequence[str] = ()
) -> dict[str, Metric]:
    """The file's metrics by name. `id_column` and `columns` say which columns of a table name and score the items."""
    name, document = shown(path), _document(path, stated)
    if document is None:
        metrics = _from_table(read_table(path, stated), id_column, columns)
    elif isinstance(document.get("eval"), dict) and "status" in document:
        metrics = from_inspect(document, name)
    elif isinstance(document.get("results"), dict) and document.keys() & {"configs", "versions", "n-samples"}:
        metrics = from_lm_eval(document)
    else:
        refuse_later(document.get("format"), name, "seatrial.result/1", "seatrial.suite/1")
        is_ours = document.get("format") == "seatrial.result/1"
        metrics = _from_plain(as_mapping(document.get("metrics")) if is_ours else document, name)
    if not metrics:
        raise InputError(f'{name} holds no figures.\nGive numbers, such as {{"accuracy": 0.93}} or a column of scores.')
    _require_few(len(metrics), name)
    return metrics


def _require_few(metrics: int, name: str) -> None:
    require_within(metrics, MAX_METRICS, where=name, unit="metrics", remedy="Keep the ones that the release needs.")


def _document(path: Path, stated: TableFormat) -> dict[str, Any] | None:
    """The file as one JSON object, if that is what it is."""
    require_exists(path)
    name = shown(path)
    if path.suffix.lower() == ".eval":
        return inspect_archive(path)
    if ".jsonl" in path.suffixes or not path.is_file():
        return None
    with open_bytes(path) as stream:
        if not re.match(rb"[\xef\xbb\xbf\xff\xfe\s\0]*\{", peek(stream, 256)):
            return None
        with open_text(stream, name, stated.encoding) as text:
            if (content := whole_document(text, name, MAX_LOG_BYTES, EXPORT)) is None:
                return None
    document = parse_json(content, name)
    if not isinstance(document, dict):
        return None
    # Figures under numbers, such as recall at 1, 5 and 10, look like a frame's columns, but have no id column.
    is_frame = "data" in document or document.keys() & _ID_COLUMNS
    return None if is_frame and frame_rows(document) is not None else document


def _unquoted(value: Any) -> Any:
    """A number that was saved as text is that number."""
    return float(value) if isinstance(value, str) and _NUMBER.fullmatch(value.strip()) else value


def _item_scores(value: Any) -> dict[str, float | None]:
    """A list's scores by their places, with `None` for a gap. Empty for anything else."""
    listed = [_unquoted(each) for each in as_list(value)]
    if any(map(is_figure, listed)):
        listed = [None if isinstance(each, str) and each.strip().lower() in {"", *MISSING} else each for each in listed]
    is_scores = all(each is None or is_figure(each) for each in listed)
    return {str(place): each for place, each in enumerate(listed)} if is_scores else {}


def _from_plain(document: Mapping[str, Any], name: str, prefix: str = "") -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for key, written in document.items():
        _require_few(len(metrics), name)
        value = _unquoted(written)
        if value is None:
            metrics[prefix + key] = Metric.undefined("the file gives null")
        elif is_figure(value):
            metrics[prefix + key] = Metric.of(value)
        elif items := _item_scores(value):
            metrics[prefix + key] = mean_of(items)
        elif isinstance(value, dict) and ("value" in value or isinstance(value.get("items"), dict)):
            metrics[prefix + key] = _described(value, f'{name}, "{prefix + key}"')
        elif isinstance(value, dict) and prefix.count(".") < 8:
            metrics |= _from_plain(value, name, f"{prefix}{key}.")
    return metrics


def _described(fields: dict[str, Any], where: str) -> Metric:
    """A metric spelled out as in our own results."""
    try:
        if "value" not in fields:
            fields = mean_of(fields["items"]).model_dump(exclude_none=True) | {"value": None} | fields
            fields["value"] = None if fields.get("reason") else fmean(fields["items"].values())
            fields |= {"items": None} if fields.get("reason") else {}
        has_ends = fields.get("low") is not None or fields.get("high") is not None
        defaults = {"interval": "confidence" if has_ends else None, "reason": "the file gives no finite value"}
        metric = Metric.model_validate(
            defaults | {key: value for key, value in fields.items() if value is not None or key == "value"}
        )
    except (ValueError, TypeError, ArithmeticError) as error:
        cause = (
            "; ".join(": ".join([*map(str, each["loc"][:1]), each["msg"]]) for each in error.errors())
            if hasattr(error, "errors")
            else error
        )
        raise InputError(f'{where}: {cause}.\nWrite it as {{"value": 0.9, "low": 0.8, "high": 0.95}}.') from error
    if metric.value is None:
        return metric
    estimate = metric.estimate()
    if not estimate.low <= estimate.value <= estimate.high:
        raise InputError(f"{where}: the value lies outside its interval.\nMend the value, low or high.")
    return metric.model_copy(update={"reason": None})


def _from_table(table: DataTable, id_column: str | None, columns: Sequence[str]) -> dict[str, Metric]:
    names = next(filter(None, map(table.lookup, _NAME_COLUMNS)), None)
    ids = table.find(id_column) if id_column else next(filter(None, map(table.lookup, _ID_COLUMNS)), None)
    if names and table.lookup("value") and not columns:
        return _from_long_table(table, names, ids)
    if not ids and (line := table.doubtful_line()) is not None:
        raise InputError(
            f"{table.name}, line {line}: this empty row could be an item without a score.\n"
            "Write NaN in it if it is, or else remove it; or add a column of ids."
        )
    is_lm_eval = table.lookup("doc_id") and table.lookup("doc_hash")
    if not columns:
        columns = table.without([ids] if ids else [])
        if is_lm_eval and table.lookup("metrics"):
            listed = as_list(literal(table.labels("metrics")[0], gaps=r"(?<=')\s+(?=')"))
            columns = [column for column in map(str, listed) if table.lookup(column)] or columns
        columns = [column for column in columns if table.is_numeric(column)]
    items = table.labels(ids) if ids else np.arange(len(table)).astype(str)
    # lm-eval scores each document once for every filter.
    filters = table.labels("filter") if is_lm_eval and table.lookup("filter") else np.full(len(table), "none")
    metrics, rows_of = dict[str, Metric](), _rows_by(filters)
    for column in map(table.find, columns):
        scores = table.numbers([column], allow_missing=True)
        if scores.shape[1] != 1:
            continue
        _require_few(len(metrics) + len(rows_of), table.name)
        for kind, rows in rows_of.items():
            metric = mean_of(_unique(table, rows, items[rows], scores[rows, 0]))
            if len(table) == 1 and not ids:
                metric = Metric.of(scores[0, 0])  # One row with no id is a row of figures, not one item.
            metrics[(column if table.named or len(columns) > 1 else "score") + filter_suffix(kind)] = metric
    return metrics


def _rows_by(labels: NDArray[Any]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, label in enumerate(labels.tolist()):
        rows[label].append(row)
    return rows


def _from_long_table(table: DataTable, names: str, ids: str | None) -> dict[str, Metric]:
    """One row for each metric, or for each metric and item."""
    labels, values = table.labels(names), table.numbers(["value"], allow_missing=True)[:, 0]
    _require_few(len(set(labels)), table.name)
    if ids:
        items, rows_of = table.labels(ids), _rows_by(labels)
        return {label: mean_of(_unique(table, rows, items[rows], values[rows])) for label, rows in rows_of.items()}
    ends = {end: table.numbers([end], allow_missing=True)[:, 0] for end in ("low", "high") if table.lookup(end)}
    return {
        label: _described(
            {"value": value} | {end: bounds[row] for end, bounds in ends.items() if not np.isnan(bounds[row])},
            table.place(row),
        )
        for row, (label, value) in enumerate(_unique(table, range(len(table)), labels, values).items())
    }


def _unique(table: DataTable, rows: Iterable[int], keys: Iterable[str], values: Iterable[float]) -> dict[str, float]:
    found: dict[str, float] = {}
    for row, key, value in zip(rows, keys, values, strict=True):
        if key in found:
            raise InputError(
                f'{table.place(row)}: "{clipped(key)}" appears twice.\n'
                "Keep one row for each, or name the column that tells the items apart with --item."
            )
        found[str(key)] = float(value)
    return found
