"""Figures and per-item scores from other tools: plain JSON, a table, and the logs of lm-eval and Inspect."""

import json
import math
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.estimate import Estimate
from seatrial.core.files import shown
from seatrial.core.formats import refuse_later
from seatrial.core.intervals import Z_95, mean_interval
from seatrial.core.limits import require_within
from seatrial.core.result import Metric
from seatrial.io.tables import DataTable, TableFormat, read_table
from seatrial.io.tables.formats import ZIP_ERRORS, frame_rows, parse_json
from seatrial.io.tables.source import open_bytes, open_text, peek

MAX_LOG_BYTES = 512 << 20
MAX_METRICS = 5_000
_ID_COLUMNS = ("id", "item", "item_id", "doc_id", "sample_id", "example_id", "question_id", "row")
_NAME_COLUMNS = ("metric", "name")
_INSPECT_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def read_scores(
    path: Path, stated: TableFormat, id_column: str | None = None, columns: Sequence[str] = ()
) -> dict[str, Metric]:
    """The file's metrics by name. `id_column` and `columns` say which columns of a table name and score the items."""
    name, document = shown(path), _document(path, stated)
    if document is None:
        metrics = _from_table(read_table(path, stated), id_column, columns)
    elif isinstance(document.get("eval"), dict) and "status" in document:
        metrics = _from_inspect(document, name)
    elif isinstance(document.get("results"), dict) and document.keys() & {"configs", "versions", "n-samples"}:
        metrics = _from_lm_eval(document)
    else:
        refuse_later(document.get("format"), name, "seatrial.result/1", "seatrial.suite/1")
        metrics = _from_plain(document["metrics"] if document.get("format") == "seatrial.result/1" else document, name)
    if not metrics:
        raise InputError(f'{name} holds no figures.\nGive numbers, such as {{"accuracy": 0.93}} or a column of scores.')
    require_within(
        len(metrics), MAX_METRICS, where=name, unit="metrics", remedy="Keep the ones that the release needs."
    )
    return metrics


def _document(path: Path, stated: TableFormat) -> dict[str, Any] | None:
    """The file as one JSON object, if that is what it is."""
    name = shown(path)
    if path.suffix == ".eval":
        return _inspect_archive(path)
    if path.exists() and not path.is_file():
        return None
    with open_bytes(path) as stream:
        if not re.match(rb"[\xef\xbb\xbf\xff\xfe\s\0]*\{", peek(stream, 256)):
            return None
        with open_text(stream, name, stated.encoding) as text:
            content = text.read(MAX_LOG_BYTES + 1)
    if re.search(r"\}[ \t]*\n\s*\{", content) or ".jsonl" in path.suffixes:
        return None
    require_within(len(content), MAX_LOG_BYTES, where=name, unit="characters", remedy="Export the scores as a table.")
    document = parse_json(content, name)
    # Figures under numbers, such as recall at 1, 5 and 10, look like a frame's columns, but have no id column.
    is_frame = "data" in document or document.keys() & _ID_COLUMNS
    return None if is_frame and frame_rows(document) is not None else document


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not (isinstance(value, int) and abs(value) > 1e300)


def _mean_of(items: Mapping[str, float | None]) -> Metric:
    """A gap is an item that was not scored. Averaging the rest would hide failures, so the mean is undefined."""
    if gaps := [item for item, score in items.items() if score is None or not math.isfinite(score)]:
        return Metric.undefined(f"{len(gaps):,} of {len(items):,} items have no finite score ({listing(gaps, 3)})")
    scores: Any = items
    return Metric.of(mean_interval(list(scores.values())), items=scores)


def _with_stderr(value: float, stderr: object, n: object = None) -> Metric:
    if not isinstance(stderr, int | float) or not math.isfinite(stderr):
        return Metric.of(value)
    return Metric.of(Estimate(value, value - Z_95 * stderr, value + Z_95 * stderr, n=n if isinstance(n, int) else None))


def _from_plain(document: Mapping[str, Any], name: str, prefix: str = "") -> dict[str, Metric]:
    metrics = {}
    for key, value in document.items():
        if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value.strip()):
            value = float(value)
        if value is None:
            metrics[prefix + key] = Metric.undefined("the file gives null")
        elif _is_number(value):
            metrics[prefix + key] = Metric.of(value)
        elif isinstance(value, list) and value and all(each is None or _is_number(each) for each in value):
            metrics[prefix + key] = _mean_of({str(place): each for place, each in enumerate(value)})
        elif isinstance(value, dict) and ("value" in value or isinstance(value.get("items"), dict)):
            metrics[prefix + key] = _described(value, f'{name}, "{prefix + key}"')
        elif isinstance(value, dict) and prefix.count(".") < 8:
            metrics |= _from_plain(value, name, f"{prefix}{key}.")
    return metrics


def _described(fields: dict[str, Any], where: str) -> Metric:
    """A metric spelled out as in our own results."""
    try:
        if "value" not in fields:
            fields = _mean_of(fields["items"]).model_dump(exclude_none=True) | {"value": None} | fields
            fields["value"] = None if fields.get("reason") else fmean(fields["items"].values())
            fields |= {"items": None} if fields.get("reason") else {}
        has_ends = fields.get("low") is not None or fields.get("high") is not None
        defaults = {"interval": "confidence" if has_ends else None, "reason": "the file gives no finite value"}
        metric = Metric.model_validate(
            defaults | {key: value for key, value in fields.items() if value is not None or key == "value"}
        )
    except (ValueError, TypeError, ZeroDivisionError) as error:
        cause = (
            "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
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
            columns = [column for column in json.loads(table.labels("metrics")[0]) if table.lookup(column)]
        columns = [column for column in columns if table.is_numeric(column)]
    items = table.labels(ids) if ids else np.arange(len(table)).astype(str)
    # lm-eval scores each document once for every filter.
    filters = table.labels("filter") if is_lm_eval and table.lookup("filter") else np.full(len(table), "none")
    metrics = {}
    for column in map(table.find, columns):
        scores = table.numbers([column], allow_missing=True)
        if scores.shape[1] != 1:
            continue
        for kind in dict.fromkeys(filters):
            rows = np.flatnonzero(filters == kind)
            metric = _mean_of(_unique(table, rows, items[rows], scores[rows, 0]))
            if len(table) == 1 and not ids:
                metric = Metric.of(scores[0, 0])  # One row with no id is a row of figures, not one item.
            metrics[(column if table.named or len(columns) > 1 else "score") + _suffix(kind)] = metric
    return metrics


def _from_long_table(table: DataTable, names: str, ids: str | None) -> dict[str, Metric]:
    """One row for each metric, or for each metric and item."""
    labels, values = table.labels(names), table.numbers(["value"], allow_missing=True)[:, 0]
    if ids:
        items = table.labels(ids)
        rows_of = {label: np.flatnonzero(labels == label) for label in list(dict.fromkeys(labels))[: MAX_METRICS + 1]}
        return {label: _mean_of(_unique(table, rows, items[rows], values[rows])) for label, rows in rows_of.items()}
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


def _suffix(filter_name: str) -> str:
    return "" if filter_name in ("", "none") else f".{filter_name}"


def _from_lm_eval(document: Mapping[str, Any]) -> dict[str, Metric]:
    metrics = {}
    for task, figures in document["results"].items():
        counted = _dig(document, "n-samples", task, "effective")
        for key, value in figures.items() if isinstance(figures, dict) else ():
            name, comma, kind = key.partition(",")
            if _is_number(value) and not name.endswith("_stderr") and name not in ("samples", "sample_len"):
                metric = _with_stderr(value, figures.get(f"{name}_stderr{comma}{kind}"), counted)
                better = {True: "higher", False: "lower"}.get(_dig(document, "higher_is_better", task, name))
                metrics[f"{task}.{name}{_suffix(kind)}"] = metric.model_copy(update={"better": better})
    return metrics


def _dig(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _inspect_archive(path: Path) -> dict[str, Any]:
    """An .eval log is a zip archive whose header and summaries hold all that we need."""
    name = shown(path)
    try:
        with zipfile.ZipFile(path) as archive:
            held = {member.filename: member for member in archive.infolist()}
            if "header.json" not in held:
                return {"eval": {}, "status": "unfinished"}
            parts = [_unzipped(archive, held[part], name) for part in ("header.json", "summaries.json") if part in held]
        return {"eval": {}, "status": None, **parts[0], "samples": parts[1] if parts[1:] else []}
    except InputError:
        raise
    except (*ZIP_ERRORS, TypeError) as error:
        raise InputError(f"{name} is not an Inspect log that can be read ({error}).\nCopy it again.") from error


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Any:
    require_within(member.file_size, MAX_LOG_BYTES, where=name, unit="bytes", remedy="Export the scores as a table.")
    if member.compress_type != 93:
        return parse_json(archive.read(member).decode(errors="replace"), name)
    # Inspect compresses with Zstandard, which zipfile reads only from Python 3.14; Arrow can unpack the raw member.
    import pyarrow as pa

    assert archive.fp is not None
    archive.fp.seek(member.header_offset + 26)
    archive.fp.seek(sum(int.from_bytes(archive.fp.read(2), "little") for _ in ("name", "extra")), 1)
    packed = pa.CompressedInputStream(pa.BufferReader(archive.fp.read(member.compress_size)), "zstd")
    return parse_json(packed.read(member.file_size).decode(errors="replace"), name)


def _from_inspect(log: Mapping[str, Any], name: str) -> dict[str, Metric]:
    if log["status"] != "success":
        raise InputError(
            f'{name}: the evaluation did not finish (status "{log["status"]}").\nRun `inspect eval-retry` on it.'
        )
    total, completed = _dig(log, "results", "total_samples"), _dig(log, "results", "completed_samples")
    scores = [score for score in _dig(log, "results", "scores") or [] if isinstance(score, dict)]
    repeated = Counter(score.get("name") for score in scores)
    metrics = {}
    for score in scores:
        figures = {key: _dig(figure, "value") for key, figure in (score.get("metrics") or {}).items()}
        stderr, items = figures.pop("stderr", None), _inspect_items(log, str(score.get("name")))
        prefix = f"{score.get('name')}.{score.get('reducer')}" if repeated[score.get("name")] > 1 else score.get("name")
        for key, value in figures.items():
            if not _is_number(value):
                continue
            metric = _with_stderr(value, stderr if key in ("accuracy", "mean") else None, completed)
            if key in ("accuracy", "mean") and items and math.isclose(fmean(items.values()), value, abs_tol=1e-9):
                metric = _mean_of(items)
            metrics[f"{prefix}.{key}"] = metric
    if isinstance(total, int) and isinstance(completed, int) and completed < total:
        shortfall = f"only {completed:,} of {total:,} samples were scored"
        warn(f"{name}: {shortfall}.")
        if completed < 0.95 * total:
            return dict.fromkeys(metrics, Metric.undefined(shortfall))
    return metrics


def _inspect_items(log: Mapping[str, Any], scorer: str) -> dict[str, float]:
    """Each sample's score, averaged over its epochs."""
    epochs = defaultdict(list)
    for sample in log.get("samples") or []:
        grade = _dig(sample, "scores", scorer, "value")
        grade = _INSPECT_GRADES.get(grade, _INSPECT_GRADES.get(grade.lower())) if isinstance(grade, str) else grade
        if isinstance(grade, int | float):
            epochs[str(sample.get("id"))].append(float(grade))
    return {item: fmean(grades) for item, grades in epochs.items()}
