"""lm-eval's files: results_*.json with each task's and group's figures, and samples_*.jsonl with each document's.

A document's entry for a metric is what lm-eval aggregates, and not always a score.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from seatrial.core.errors import InputError, listing, suggestion
from seatrial.core.estimate import PERCENTAGE, SHARE, Estimate, Range
from seatrial.core.intervals import mean_interval
from seatrial.core.result import Better, Metric
from seatrial.io.scores.plain import as_count, as_list, as_mapping, as_score, dig, is_figure, unquoted
from seatrial.io.spelling import literal
from seatrial.io.tables import DataTable
from seatrial.io.tables.json_rows import parse_json
from seatrial.io.tables.source import read_lines
from seatrial.models.metrics.collector import Collector, Scores, require_few

# The aggregations that lm-eval registers and that are no mean of the documents' scores, with their ranges.
_CORPUS_LEVEL: dict[str, Range | None] = {
    "f1": SHARE,
    "matthews_corrcoef": (-1.0, 1.0),
    "bleu": PERCENTAGE,
    "chrf": PERCENTAGE,
    "chrf++": PERCENTAGE,
    "ter": (0.0, math.inf),
    "perplexity": (1.0, math.inf),
    "weighted_perplexity": (1.0, math.inf),
    "bits_per_byte": (0.0, math.inf),
    "median": None,
}
_DEFAULT_AGGREGATIONS = {
    "mcc": "matthews_corrcoef",
    "word_perplexity": "weighted_perplexity",
    "byte_perplexity": "weighted_perplexity",
}
_BRIER_RANGE: Range = (0.0, 2.0)
_DIRECTIONS: dict[str, Better] = {"True": "higher", "False": "lower"}
Record = tuple[str, dict[str, Any]]
"""Where a document stands, and its fields."""
_NO_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}
_NUMPY_GAPS = r"(?<=[\d.'e])\s+(?=[-\d'TF])"
_PER_UNIT: dict[str, Callable[[float], float]] = {
    "word_perplexity": np.exp,
    "byte_perplexity": np.exp,
    "bits_per_byte": lambda nats: nats / math.log(2),
}


def is_results(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get("results"), dict) and bool(document.keys() & {"configs", "versions", "n-samples"})


def _filter_suffix(filter_name: str) -> str:
    return "" if filter_name in ("", "none") else f".{filter_name}"


def add_results(collector: Collector, log: dict[str, Any]) -> None:
    for task, figures in log["results"].items():
        leaves = _leaves(log, task)
        for key, value in as_mapping(figures).items():
            kind, comma, filter_name = key.partition(",")
            if kind.endswith("_stderr") or kind in ("samples", "sample_len") or not (comma or is_figure(value)):
                continue
            name, aggregation = f"{task}.{kind}{_filter_suffix(filter_name)}", _aggregation(log, leaves[0], kind)
            if aggregation == "bypass":
                collector.add_undefined(name, "lm-eval was told not to score the replies")
                continue
            given = _BRIER_RANGE if aggregation == "brier_score" else _CORPUS_LEVEL.get(aggregation)
            is_mean = aggregation in ("mean", "nanmean", "brier_score") or kind.startswith("inst_level")
            collector.add_reported(
                name,
                as_score(value),
                as_score(figures.get(f"{kind}_stderr{comma}{filter_name}")),
                _documents(log, leaves, key, as_score(value)),
                kind=kind,
                is_mean=is_mean,
                given=given,
                better=_DIRECTIONS.get(str(dig(log, "higher_is_better", task, kind))),
            )
    sizes = as_mapping(log.get("n-samples"))
    if cut := [
        task for task, size in sizes.items() if as_score(dig(size, "effective")) < as_score(dig(size, "original"))
    ]:
        collector.mark_partial(f"lm-eval scored only some documents of {listing(cut, 4)}")


def _leaves(log: dict[str, Any], task: str) -> list[str]:
    """The tasks of a group, or the task itself."""
    members = [task]
    for member in members:
        members += [each for each in map(str, as_list(dig(log, "group_subtasks", member))) if each not in members]
    return [member for member in members if not dig(log, "group_subtasks", member)] or [task]


def _aggregation(log: dict[str, Any], task: str, kind: str) -> str:
    """Its name, or the source of the task's own function."""
    listed = as_list(dig(log, "configs", task, "metric_list"))
    stated = next((dig(each, "aggregation") for each in listed if dig(each, "metric") == kind), None)
    default = _DEFAULT_AGGREGATIONS.get(kind, kind)
    is_registered = default in (*_CORPUS_LEVEL, "bypass", "brier_score")
    return str(stated or (default if is_registered else "mean"))


def _documents(log: dict[str, Any], tasks: list[str], key: str, value: float) -> int | None:
    """How many documents of equal weight the figure is worth."""
    parts = [
        (as_count(dig(log, "n-samples", task, "effective") or dig(log, "results", task, "sample_len")), as_score(part))
        for task in tasks
        if (part := dig(log, "results", task, key)) is not None
    ]
    sizes = [size for size, _ in parts if size]
    if not parts or len(sizes) < len(parts):
        return None
    # A group may weigh a task of 10 documents like one of 10,000, and is then no surer than its small tasks.
    if len(parts) > 1 and math.isclose(value, sum(part for _, part in parts) / len(parts), abs_tol=1e-12):
        return even_weight_count(sizes)
    return sum(sizes)


def even_weight_count(sizes: list[int]) -> int:
    """The size of a sample whose mean is as sure as the plain mean of the means of samples of these sizes."""
    return math.floor(len(sizes) ** 2 / sum(1 / size for size in sizes) + 1e-9)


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
            _add_metric(collector, kind, _filter_suffix(filter_name), by_item)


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
        collector.add_mean(name, _scores(entries, map(_brier, values)), kind=kind, given=_BRIER_RANGE)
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
