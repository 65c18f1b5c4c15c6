"""Telling which kind of file of scores this is: plain JSON, a table, or a log of lm-eval or Inspect."""

import json
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import IO, Any

from seatrial.core.checks import refuse_later
from seatrial.core.files import require_exists, shown
from seatrial.core.result import Metric
from seatrial.io.containers import binary_format
from seatrial.io.scores import inspect_logs, lm_eval
from seatrial.io.scores.plain import EXPORT, MAX_LOG_BYTES, add_plain, as_mapping
from seatrial.io.tables import TableFormat
from seatrial.io.tables.json_rows import MANY_ROWS, frame_rows, parse_json, whole_document
from seatrial.io.tables.read import table_in
from seatrial.io.tables.source import MAX_LINE, open_bytes, open_text
from seatrial.models.metrics import names
from seatrial.models.metrics.collector import Collector, ScoreLayout
from seatrial.models.metrics.items import ID_COLUMNS
from seatrial.models.metrics.report import ScoreSummary
from seatrial.models.metrics.table import add_table


def read_scores(path: str | PathLike[str], stated: TableFormat, layout: ScoreLayout | None = None) -> dict[str, Metric]:
    """The file's metrics by name."""
    return read_summary(path, stated, layout or ScoreLayout()).metrics


def read_summary(path: str | PathLike[str], stated: TableFormat, layout: ScoreLayout) -> ScoreSummary:
    found = _collected(path, stated, layout).finish()
    return ScoreSummary(found.metrics, found.groups, layout.min_group_size)


def _collected(path: str | PathLike[str], stated: TableFormat, layout: ScoreLayout) -> Collector:
    path = Path(path)
    require_exists(path)
    collector = Collector(shown(path), layout)
    if path.suffix.lower() == ".eval":
        inspect_logs.add_log(collector, inspect_logs.read_archive(path))
        return collector
    with open_bytes(path) as stream:
        if binary_format(stream) or not _add_json(collector, stream, path, stated):
            stream.seek(0)
            table = table_in(stream, path, stated)
            if lm_eval.is_sample(table.columns):
                lm_eval.add_samples(collector, lm_eval.records_in_table(table))
            else:
                add_table(collector, table)
    return collector


def _add_json(collector: Collector, stream: IO[bytes], path: Path, stated: TableFormat) -> bool:
    """Returns whether the file is JSON that is no table."""
    with open_text(stream, collector.file, stated.encoding) as text:
        if not text.read(256).lstrip().startswith("{"):
            return False
        if _holds_samples(text):
            lm_eval.add_samples(collector, lm_eval.records_in_lines(text, collector.file))
            return True
        if {".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes}:
            return False
        content = whole_document(text, collector.file, MAX_LOG_BYTES, EXPORT)
    return content is not None and _add_document(collector, as_mapping(parse_json(content, collector.file)))


def _holds_samples(text: IO[str]) -> bool:
    text.seek(0)
    first = text.readline(MAX_LINE)
    text.seek(0)
    with suppress(ValueError, RecursionError):
        return '"doc_id"' in first and lm_eval.is_sample(as_mapping(json.loads(first)))
    return False


def _add_document(collector: Collector, document: dict[str, Any]) -> bool:
    # Figures under numbers, such as recall at 1, 5 and 10, look like a frame's columns, but have no id column.
    is_frame = "data" in document or any(
        key in ID_COLUMNS or names.is_id(key) or names.is_input(key) for key in document
    )
    if (rows := frame_rows(document)) is not None and (is_frame or len(rows) >= MANY_ROWS):
        return False
    if inspect_logs.is_log(document):
        inspect_logs.add_log(collector, document)
    elif lm_eval.is_results(document):
        lm_eval.add_results(collector, document)
    else:
        refuse_later(document.get("format"), collector.file, "seatrial.result/1", "seatrial.suite/1")
        is_ours = document.get("format") == "seatrial.result/1"
        add_plain(collector, as_mapping(document.get("metrics")) if is_ours else document)
    return True
