"""An Inspect log. Inspect leaves errored and unscored samples out of its figures, so means are taken again here."""

import json
import math
import zipfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import SHARE
from seatrial.core.files import shown
from seatrial.core.result import Metric
from seatrial.io.containers import ZIP_ERRORS
from seatrial.io.scores.lm_eval import even_weight_count
from seatrial.io.scores.plain import EXPORT, MAX_LOG_BYTES, as_count, as_list, as_mapping, as_score, dig
from seatrial.io.tables.json_rows import parse_json
from seatrial.models.metrics.collector import Collector, Scores

MAX_ABSENT = 1_000_000
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_MEANS = ("accuracy", "mean")
_SPREADS = ("stderr", "bootstrap_stderr", "std", "var", "ci", "ci_wilson")
_PARTS = {"samples": "summaries.json", "reductions": "reductions.json"}


def is_log(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get("eval"), dict) and "status" in document


def add_log(collector: Collector, log: dict[str, Any]) -> None:
    if log["status"] != "success":
        raise InputError(
            f'{collector.file}: the evaluation did not finish (status "{log["status"]}").\n'
            "Run `inspect eval-retry` on it."
        )
    run = _Run(log, collector)
    scores = [score for score in as_list(dig(log, "results", "scores")) if dig(score, "metrics")]
    keys = [(str(score.get("name")), str(score.get("scorer") or score.get("name"))) for score in scores]
    reductions, scorers = Counter(keys), Counter(name for name, _ in set(keys))
    for score, (name, scorer) in zip(scores, keys, strict=True):
        prefix = f"{scorer}.{name}" if scorers[name] > 1 and scorer != name else name
        prefix += f".{score['reducer']}" if reductions[name, scorer] > 1 and score.get("reducer") else ""
        # Inspect's `aggregate` metric takes one key of a scorer's dictionaries.
        figures_of: dict[str, dict[str, Any]] = defaultdict(dict)
        for label, figure in as_mapping(score["metrics"]).items():
            key = dig(figure, "params", "key") if dig(figure, "params", "agg") else name
            figures_of[str(key)][label] = figure
        for key, figures in figures_of.items():
            _Scorer(run, score | {"metrics": figures}, scorer, key).add_to(collector, prefix)
    if run.epochs_of and (as_count(dig(log, "eval", "dataset", "samples")) or 0) > len(run.epochs_of):
        collector.mark_partial("Inspect ran only some of the samples")


class _Run:
    """Every sample that the run set out to score, with those of its epochs that the log holds."""

    def __init__(self, log: dict[str, Any], collector: Collector):
        self.log, self.file = log, collector.file
        self.epochs_of: dict[str, list[Any]] = defaultdict(list)
        for sample in as_list(log.get("samples")):
            self.epochs_of[str(dig(sample, "id"))].append(sample)
        most = max(map(len, self.epochs_of.values()), default=1)
        self.epochs = as_count(dig(log, "eval", "config", "epochs")) or most
        self.total = as_count(dig(log, "results", "total_samples")) or 0
        if self.epochs_of:
            for item in as_list(dig(log, "eval", "dataset", "sample_ids")):
                self.epochs_of.setdefault(str(item), [])
            unnamed = self.total // self.epochs - len(self.epochs_of)
            require_within(unnamed, MAX_ABSENT, where=self.file, unit="absent samples", remedy="Run it again.")
            self.epochs_of |= {f"absent sample {number + 1}": [] for number in range(unnamed)}
        self._stated_cluster, self._copies = collector.layout.cluster, None
        if not self._stated_cluster:
            self._copies = self._find_copies()

    def metadata(self, item: str, key: str) -> Any:
        return next((dig(sample, "metadata", key) for sample in self.epochs_of[item]), None)

    def clusters(self, key: str | None) -> dict[str, str] | None:
        """By the metadata that the user names, or else that Inspect's standard error was clustered by."""
        key = self._stated_cluster or key
        if key is None:
            return self._copies
        labels = {item: self.metadata(item, key) for item in self.epochs_of}
        if all(label is None for label in labels.values()):
            if key == "id" or not labels:
                return {item: item for item in labels}
            raise InputError(f'{self.file}: no sample has the metadata "{key}".\nGive --cluster a key that they have.')
        return {item: str(label) for item, label in labels.items()}

    def _find_copies(self) -> dict[str, str] | None:
        first: dict[str, str] = {}
        clusters = {}
        for item, epochs in self.epochs_of.items():
            fields = [dig(next(iter(epochs), None), key) for key in ("input", "choices", "target", "metadata")]
            if isinstance(fields[0], list):  # Each message has an id of its own.
                fields[0] = [dig(message, "content") for message in fields[0]]
            clusters[item] = first.setdefault(json.dumps(fields), item) if fields[0] else item
        if (independent := len(set(clusters.values()))) == len(clusters):
            return None
        warn(
            f"{self.file}: samples with the same input, target and metadata were taken as repeats of one item, which "
            f"leaves {independent:,} independent. If they are not repeats, give --cluster id."
        )
        return clusters


class _Scorer:
    """One entry of the log's results: a scorer, or one key of its dictionaries, under one reducer."""

    def __init__(self, run: _Run, entry: dict[str, Any], scorer: str, key: str):
        self.run, self.entry, self.key = run, entry, key
        grades = {
            item: [self._value(dig(sample, "scores", scorer, "value")) for sample in epochs]
            for item, epochs in run.epochs_of.items()
        }
        given = [grade for epochs in grades.values() for grade in epochs if not math.isnan(_number(grade))]
        is_graded = all(isinstance(grade, bool) or math.isnan(as_score(grade)) for grade in given)
        self.range = SHARE if given and is_graded else None
        self.incomplete = {
            item
            for item, epochs in run.epochs_of.items()
            if len(epochs) < run.epochs
            or any(dig(each, "error") for each in epochs)
            or not all(map(_is_given, grades[item]))
        }
        self.unreadable = {item for item, epochs in grades.items() if any(math.isnan(_number(each)) for each in epochs)}
        self.counted = {
            item: sum(numbers) / len(numbers)
            for item, epochs in grades.items()
            if (numbers := [_as_inspect_counts(grade) for grade in epochs if _is_given(grade)])
        }
        """The scores that Inspect's own figures rest on."""
        if (reducer := entry.get("reducer")) not in (None, "mean"):
            self.counted = {
                str(dig(sample, "sample_id")): _as_inspect_counts(value)
                for each in as_list(run.log.get("reductions"))
                if (dig(each, "scorer"), dig(each, "reducer")) == (scorer, reducer)
                for sample in as_list(dig(each, "samples"))
                if _is_given(value := self._value(dig(sample, "value")))
            }
        self.figures = {name: as_mapping(figure) for name, figure in as_mapping(entry["metrics"]).items()}
        parameters = [each.get("params") for figure in self.figures.values() for each in (figure, _inner(figure))]
        self.cluster_key = next((str(key) for each in parameters if (key := dig(each, "cluster"))), None)

    def _value(self, value: Any) -> Any:
        return value.get(self.key, value) if isinstance(value, dict) else value

    def add_to(self, collector: Collector, prefix: str) -> None:
        for key, figure in self.figures.items():
            if key == "stderr":
                continue
            name, value = f"{prefix}.{key}", as_score(figure.get("value"))
            source = _inner(figure).get("name") or figure.get("group") or figure.get("name") or key
            kind, members = str(source).rpartition("/")[2], self._members(figure)
            if kind not in _SPREADS and self._is_mean(value, members):
                self._add_mean(collector, name, kind, members)
            elif shortfall := self._shortfall(members):
                collector.add_undefined(name, shortfall)
            elif kind in _SPREADS:
                collector.add(name, Metric.of(value))
            else:
                # The standard error is that of the mean of all samples.
                is_whole = kind in _MEANS and not dig(figure, "params", "group_key")
                stderr = as_score(dig(self.figures, "stderr", "value")) if is_whole else math.nan
                count = self._count(figure, members)
                collector.add_reported(name, value, stderr, count, kind=kind, is_mean=kind in _MEANS)

    def _members(self, figure: dict[str, Any]) -> list[str]:
        """The samples of a grouped figure, or all. One that is absent from the log could be of any group."""
        settings, items = as_mapping(figure.get("params")), list(self.run.epochs_of)
        if "group_key" not in settings or figure.get("name") == settings.get("all_label", "all"):
            return items
        template = str(settings.get("name_template", "{group_name}"))
        groups = {item: str(self.run.metadata(item, str(settings["group_key"]))) for item in items}
        return [
            item
            for item, group in groups.items()
            if not self.run.epochs_of[item] or template.replace("{group_name}", group) == figure.get("name")
        ]

    def _is_mean(self, value: float, members: list[str]) -> bool:
        """A task may define its own metric, or its own numbers for grades, under any name."""
        scores = [self.counted[item] for item in members if item in self.counted]
        return bool(scores) and math.isclose(sum(scores) / len(scores), value, abs_tol=1e-9)

    def _add_mean(self, collector: Collector, name: str, kind: str, members: list[str]) -> None:
        gaps = self.incomplete | self.unreadable
        items = {item: math.nan if item in gaps else self.counted.get(item, math.nan) for item in members}
        numbers = {item: number for number, item in enumerate(self.run.epochs_of, 1)}
        scores = Scores(
            items,
            lambda at: f"{collector.file}, sample {numbers[members[at]]} as listed",
            self.run.clusters(self.cluster_key),
        )
        collector.add_mean(name, scores, kind=kind, given=self.range)

    def _shortfall(self, members: list[str]) -> str | None:
        if self.run.epochs_of:
            lost, total = len(self.incomplete.intersection(members)), len(members)
        else:
            total, completed = self.run.total, as_count(dig(self.run.log, "results", "completed_samples")) or 0
            scored = as_count(self.entry.get("scored_samples"))
            lost = max(total - completed, total - scored * self.run.epochs if scored else 0)
        return f"only {total - lost:,} of {total:,} samples were scored" if lost > 0 else None

    def _count(self, figure: dict[str, Any], members: list[str]) -> int | None:
        """How many independent samples of equal weight a figure is worth."""
        if not self.run.epochs_of:
            is_known = not self.cluster_key and not dig(figure, "params", "group_key")
            return self.run.total // self.run.epochs or None if is_known else None
        clusters, key = self.run.clusters(self.cluster_key) or {}, dig(figure, "params", "group_key")
        groups = defaultdict(set)
        for item in members:
            groups[str(self.run.metadata(item, str(key))) if key else ""].add(clusters.get(item, item))
        return even_weight_count(list(map(len, groups.values()))) if groups else None


def _inner(figure: dict[str, Any]) -> dict[str, Any]:
    """The metric that `grouped` or `aggregate` applies."""
    return as_mapping(dig(figure, "params", "metric") or dig(figure, "params", "agg"))


def _is_given(grade: Any) -> bool:
    """Inspect marks a sample that it could not score with NaN."""
    return grade is not None and grade == grade


def _number(grade: Any) -> float:
    if isinstance(grade, str):
        return _GRADES.get(grade, _WORDS.get(grade.lower(), as_score(grade)))
    return as_score(grade)


def _as_inspect_counts(grade: Any) -> float:
    """A grade that it cannot read is 0 to Inspect, which is the best score if lower is better."""
    return 0.0 if math.isnan(number := _number(grade)) else number


def read_archive(path: Path) -> dict[str, Any]:
    """The log, laid out as in Inspect's JSON format."""
    name = shown(path)
    try:
        with zipfile.ZipFile(path) as archive:
            held = {member.filename: member for member in archive.infolist()}
            if "header.json" not in held:
                return {"eval": {}, "status": "unfinished"}
            header = _unzipped(archive, held["header.json"], name)
            parts = {key: _unzipped(archive, held[part], name) for key, part in _PARTS.items() if part in held}
        return {"eval": {}, "status": None, **header, **parts}
    except InputError:
        raise
    except (*ZIP_ERRORS, TypeError, UnicodeError) as error:
        raise InputError(f"{name} is not an Inspect log that can be read ({error}).\nCopy it again.") from error


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Any:
    require_within(member.file_size, MAX_LOG_BYTES, where=name, unit="bytes", remedy=EXPORT)
    if member.compress_type != 93:
        return parse_json(archive.read(member).decode(), name)
    # Inspect compresses with Zstandard, which zipfile reads only from Python 3.14; Arrow can unpack the raw member.
    import pyarrow as pa

    assert archive.fp is not None
    archive.fp.seek(member.header_offset + 26)
    archive.fp.seek(sum(int.from_bytes(archive.fp.read(2), "little") for _ in ("name", "extra")), 1)
    packed = pa.CompressedInputStream(pa.BufferReader(archive.fp.read(member.compress_size)), "zstd")
    return parse_json(packed.read(member.file_size).decode(), name)
