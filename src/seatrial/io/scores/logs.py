"""The logs of lm-eval and Inspect."""

import math
import zipfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.core.result import Metric
from seatrial.io.containers import ZIP_ERRORS
from seatrial.io.scores.values import as_list, as_mapping, filter_suffix, is_figure, mean_of, with_stderr
from seatrial.io.tables.json_rows import parse_json

MAX_LOG_BYTES = 512 << 20
EXPORT = "Export the scores as a table."
_INSPECT_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def from_lm_eval(document: Mapping[str, Any]) -> dict[str, Metric]:
    metrics = {}
    for task, figures in document["results"].items():
        counted = _dig(document, "n-samples", task, "effective")
        for key, value in as_mapping(figures).items():
            name, comma, kind = key.partition(",")
            if is_figure(value) and not name.endswith("_stderr") and name not in ("samples", "sample_len"):
                metric = with_stderr(value, figures.get(f"{name}_stderr{comma}{kind}"), counted)
                better = {"True": "higher", "False": "lower"}.get(str(_dig(document, "higher_is_better", task, name)))
                metrics[f"{task}.{name}{filter_suffix(kind)}"] = metric.model_copy(update={"better": better})
    return metrics


def _dig(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = as_mapping(tree).get(key)
    return tree


def inspect_archive(path: Path) -> dict[str, Any]:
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
    require_within(member.file_size, MAX_LOG_BYTES, where=name, unit="bytes", remedy=EXPORT)
    if member.compress_type != 93:
        return parse_json(archive.read(member).decode(errors="replace"), name)
    # Inspect compresses with Zstandard, which zipfile reads only from Python 3.14; Arrow can unpack the raw member.
    import pyarrow as pa

    assert archive.fp is not None
    archive.fp.seek(member.header_offset + 26)
    archive.fp.seek(sum(int.from_bytes(archive.fp.read(2), "little") for _ in ("name", "extra")), 1)
    packed = pa.CompressedInputStream(pa.BufferReader(archive.fp.read(member.compress_size)), "zstd")
    return parse_json(packed.read(member.file_size).decode(errors="replace"), name)


def from_inspect(log: Mapping[str, Any], name: str) -> dict[str, Metric]:
    if log["status"] != "success":
        raise InputError(
            f'{name}: the evaluation did not finish (status "{log["status"]}").\nRun `inspect eval-retry` on it.'
        )
    total, completed = _dig(log, "results", "total_samples"), _dig(log, "results", "completed_samples")
    scores = [score for score in as_list(_dig(log, "results", "scores")) if isinstance(score, dict)]
    repeated = Counter(str(score.get("name")) for score in scores)
    metrics = {}
    for score in scores:
        figures = {key: _dig(figure, "value") for key, figure in as_mapping(score.get("metrics")).items()}
        scorer = str(score.get("name"))
        stderr, items = figures.pop("stderr", None), _inspect_items(log, scorer)
        mean = sum(items.values()) / len(items) if items else math.nan
        prefix = f"{scorer}.{score.get('reducer')}" if repeated[scorer] > 1 else scorer
        for key, value in figures.items():
            if not is_figure(value):
                continue
            metric = with_stderr(value, stderr if key in ("accuracy", "mean") else None, completed)
            if key in ("accuracy", "mean") and math.isclose(mean, value, abs_tol=1e-9):
                metric = mean_of(items)
            metrics[f"{prefix}.{key}"] = metric
    if is_figure(total) and is_figure(completed) and completed < total:
        shortfall = f"only {completed:,} of {total:,} samples were scored"
        warn(f"{name}: {shortfall}.")
        if completed < 0.95 * total:
            return dict.fromkeys(metrics, Metric.undefined(shortfall))
    return metrics


def _inspect_items(log: Mapping[str, Any], scorer: str) -> dict[str, float]:
    """Each sample's score, averaged over its epochs."""
    epochs = defaultdict(list)
    for sample in as_list(log.get("samples")):
        grade = _dig(sample, "scores", scorer, "value")
        grade = _INSPECT_GRADES.get(grade, _INSPECT_GRADES.get(grade.lower())) if isinstance(grade, str) else grade
        if is_figure(grade):
            epochs[str(sample.get("id"))].append(float(grade))
    return {item: sum(grades) / len(grades) for item, grades in epochs.items()}
