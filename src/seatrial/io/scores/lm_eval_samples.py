"""lm-eval's samples_*.jsonl. A document's entry for a metric is what lm-eval aggregates, and not always a score."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from seatrial.core.errors import InputError, suggestion
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.result import Metric
from seatrial.io.scores.lm_eval_results import BRIER_RANGE, filter_suffix
from seatrial.io.scores.values import as_list, as_mapping, as_score, dig, is_figure, unquoted
from seatrial.io.spelling import literal
from seatrial.io.tables import DataTable
from seatrial.io.tables.json_rows import parse_json
from seatrial.io.tables.source import read_lines
from seatrial.models.metrics.collector import Collector, Scores, require_few

Record = tuple[str, dict[str, Any]]
"""Where a document stands, and its fields."""
_NO_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}
_NUMPY_GAPS = r"(?<=[\d.'e])\s+(?=[-\d'TF])"
_PER_UNIT: dict[str, Callable[[float], float]] = {
    "word_perplexity": np.exp,
    "byte_perplexity": np.exp,
    "bits_per_byte": lambda nats: nats / math.log(2),
}


@dataclass(frozen=True, slots=True)
class _Entry:
    value: Any
    cluster: str
    place: str


def is_sample(keys: Iterable[str]) -> bool:
    held = set(keys)
    return "doc_id" in held and bool(held & {"doc_hash", "filtered_resps"})


def records_in_lines(text: IO[str], file: str) -> Iterator[Record]:
    """Line by line, and not as a table, because the documents' own fields may be of any shape."""
    start = 1
    while content := read_lines(text, file):
        for line, row in enumerate(content.split("\n"), start):
            if row.strip():
                yield f"{file}, line {line}", as_mapping(parse_json(row, file, line))
        start += content.count("\n")


def records_in_table(table: DataTable) -> Iterator[Record]:
    """A samples file that was saved again as a table, where a list may have become text."""
    columns = {column: table.values(column) for column in table.columns}
    for row in range(len(table)):
        cells = {column: values[row] for column, values in columns.items()}
        lists = {
            key: literal(cell, _NUMPY_GAPS)
            for key, cell in cells.items()
            if str(cell)[:1] in "[(" and isinstance(cell, str)
        }
        truths = {
            key: str(cell).lower() == "true" for key, cell in cells.items() if str(cell).lower() in ("true", "false")
        }
        yield table.place(row), cells | lists | truths


def add_samples(collector: Collector, records: Iterable[Record]) -> None:
    layout = collector.layout
    entries: dict[tuple[str, str], dict[str, _Entry]] = defaultdict(dict)
    documents_of: dict[str, dict[str, str]] = defaultdict(dict)
    for place, record in records:
        item, filter_name = _field(record, layout.item or "doc_id", place), str(record.get("filter") or "none")
        # The hash makes copies of a document one cluster, and tells a baseline that a document has changed.
        cluster = _field(record, layout.cluster, place) if layout.cluster else str(record.get("doc_hash") or item)
        if item in documents_of[filter_name]:
            raise InputError(f"{place}: an earlier line has the same document.\nGive the samples of one task and run.")
        documents_of[filter_name][item] = cluster
        for kind in _metrics_of(record):
            entries[kind, filter_name][item] = _Entry(record.get(kind), cluster, place)
        require_few(len(entries), collector.file)
    scored: dict[str, set[str]] = defaultdict(set)
    for (_, filter_name), by_item in entries.items():
        scored[filter_name].update(by_item)
    documents = {item: cluster for held in documents_of.values() for item, cluster in held.items()}
    if not layout.subset and not layout.item and (absent := _holes(documents)):
        raise InputError(
            f"{collector.file}: the doc_ids skip {absent:,} of the task's documents.\n"
            "Give the whole file, or --subset if lm-eval was told to score only these."
        )
    kinds = {kind for kind, _ in entries}
    if unknown := [column for column in layout.columns if column not in kinds]:
        raise InputError(f'{collector.file} has no metric "{unknown[0]}".\n{suggestion(unknown[0], kinds)}')
    for (kind, filter_name), by_item in entries.items():
        if kind in layout.columns or not layout.columns:
            # Each filter scores every document. One that lists only other metrics has no part in this one.
            lost = {item: cluster for item, cluster in documents.items() if item not in scored[filter_name]}
            by_item |= {item: _Entry(None, cluster, "an absent or empty line") for item, cluster in lost.items()}
            _add_metric(collector, kind, filter_suffix(filter_name), by_item)


def _field(record: dict[str, Any], key: str, place: str) -> str:
    value = next((each for each in (record.get(key), dig(record, *key.split("."))) if each is not None), None)
    if value is None:
        raise InputError(f'{place}: there is no "{key}".\nName a field that every line has, such as doc.topic.')
    return str(value)


def _metrics_of(record: Mapping[str, Any]) -> list[str]:
    """Older versions do not list them, and a score counts even if it is not listed."""
    held = [key for key in record if key.partition(".")[0] not in _NO_METRICS and not key.endswith("_hash")]
    if listed := as_list(record.get("metrics")):
        return [*map(str, listed), *(key for key in held if is_figure(record[key]))]
    return held


def _holes(documents: Mapping[str, str]) -> int:
    numbers = {int(item) for item in documents if item.isdecimal() and len(item) < 12}
    return max(numbers) + 1 - len(numbers) if numbers and len(numbers) == len(documents) else 0


def _add_metric(collector: Collector, kind: str, suffix: str, entries: dict[str, _Entry]) -> None:
    name, values = kind + suffix, [entry.value for entry in entries.values()]
    lists = [value for value in values if isinstance(value, list)]
    if not any(isinstance(value, list | dict) for value in values):
        scores = [as_score(value) for value in values]
        if kind == "perplexity" and not any(score > 0 for score in scores):
            _add_perplexity(collector, suffix, entries, scores)
        else:
            is_boolean = {type(value) for value in values if is_figure(unquoted(value))} == {bool}
            collector.add_mean(name, _scores(entries, scores), kind=kind, given=SHARE if is_boolean else None)
    elif kind in _PER_UNIT:
        _add_per_unit(collector, name, kind, entries)
    elif kind == "brier_score":
        collector.add_mean(name, _scores(entries, map(_brier, values)), kind=kind, given=BRIER_RANGE)
    elif kind.startswith("inst_level") or (
        {type(each) for verdicts in lists for each in verdicts} == {bool} and set(map(len, lists)) != {2}
    ):
        _add_verdicts(collector, name, kind, entries)
    else:
        collector.add_undefined(name, "it is computed over the whole corpus: gate lm-eval's results file")


def _scores(entries: Mapping[str, _Entry], scores: Iterable[float]) -> Scores:
    places = [entry.place for entry in entries.values()]
    clusters = {item: entry.cluster for item, entry in entries.items()}
    return Scores(dict(zip(entries, scores, strict=True)), places.__getitem__, clusters)


def _add_perplexity(collector: Collector, suffix: str, entries: dict[str, _Entry], likelihoods: list[float]) -> None:
    """An entry is a log-likelihood, and lm-eval reports exp(-mean). Its logarithm is a mean, which baselines pair."""
    losses = 0.0 - np.array(likelihoods)
    _add_transformed(collector, f"perplexity{suffix}", losses, entries, np.exp)
    scores = _scores(entries, losses.tolist())
    collector.add_mean(f"log_perplexity{suffix}", scores, kind="log_perplexity", given=(0.0, math.inf))


def _add_per_unit(collector: Collector, name: str, kind: str, entries: dict[str, _Entry]) -> None:
    """An entry is a log-likelihood and a count of words or bytes, and lm-eval divides their sums."""
    pairs = [entry.value if len(as_list(entry.value)) == 2 else [None, None] for entry in entries.values()]
    likelihoods, units = np.array([list(map(as_score, pair)) for pair in pairs]).T
    with np.errstate(all="ignore"):
        ratio = -np.nansum(likelihoods) / np.nansum(units)
        # The ratio, linearised: these have it as their mean, and its standard error as theirs.
        influences = ratio + (-likelihoods - ratio * units) / (np.nansum(units) / len(units))
    _add_transformed(collector, name, influences, entries, _PER_UNIT[kind])


def _add_transformed(
    collector: Collector, name: str, losses: Any, entries: dict[str, _Entry], transform: Callable[[float], float]
) -> None:
    if gaps := int((~np.isfinite(losses)).sum()):
        collector.add_undefined(name, f"{gaps:,} of {len(losses):,} documents have no finite log-likelihood")
        return
    with np.errstate(all="ignore"):
        mean = mean_interval(losses, score_range=(-math.inf, math.inf), clusters=[e.cluster for e in entries.values()])
        ends = (mean.value, min(mean.value, max(mean.low, 0)), mean.high, 0)
        value, low, high, least = (float(transform(end)) for end in ends)
    figure = Estimate(value, low, high, n=mean.n, range=(min(least, value), math.inf))
    collector.add_figure(name, Metric.of(figure, better="lower"))


def _brier(entry: Any) -> float:
    """An entry is the right choice and each choice's probability, as NumPy prints them."""
    right, probabilities = entry if len(as_list(entry)) == 2 else (None, None)
    probabilities = as_list(literal(probabilities, _NUMPY_GAPS) if isinstance(probabilities, str) else probabilities)
    if as_score(right) not in range(len(probabilities)):
        return math.nan
    errors = [as_score(each) - (choice == as_score(right)) for choice, each in enumerate(probabilities)]
    return sum(error * error for error in errors)


def _add_verdicts(collector: Collector, name: str, kind: str, entries: dict[str, _Entry]) -> None:
    """IFEval has a verdict for each instruction of a document."""
    if gaps := sum(not isinstance(entry.value, list) for entry in entries.values()):
        collector.add_undefined(name, f"{gaps:,} of {len(entries):,} documents have no list of verdicts")
        return
    verdicts = {
        f"{item}#{number}": _Entry(verdict, entry.cluster, entry.place)
        for item, entry in entries.items()
        for number, verdict in enumerate(entry.value, 1)
    }
    scores = _scores(verdicts, (as_score(entry.value) for entry in verdicts.values()))
    collector.add_mean(name, scores, kind=kind, given=SHARE)
