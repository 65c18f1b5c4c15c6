"""lm-eval's results_*.json: each task's and group's figures, with their standard errors."""

import math
from collections.abc import Mapping
from typing import Any

from seatrial.core.errors import listing
from seatrial.core.estimate import PERCENTAGE, SHARE, Range
from seatrial.core.result import Better
from seatrial.io.scores.values import as_count, as_list, as_mapping, as_score, dig, is_figure, require_subset
from seatrial.models.metrics.collector import Collector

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
BRIER_RANGE: Range = (0.0, 2.0)
_DIRECTIONS: dict[str, Better] = {"True": "higher", "False": "lower"}


def is_results(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get("results"), dict) and bool(document.keys() & {"configs", "versions", "n-samples"})


def filter_suffix(filter_name: str) -> str:
    return "" if filter_name in ("", "none") else f".{filter_name}"


def add_results(collector: Collector, log: dict[str, Any]) -> None:
    for task, figures in log["results"].items():
        leaves = _leaves(log, task)
        for key, value in as_mapping(figures).items():
            kind, comma, filter_name = key.partition(",")
            if kind.endswith("_stderr") or kind in ("samples", "sample_len") or not (comma or is_figure(value)):
                continue
            name, aggregation = f"{task}.{kind}{filter_suffix(filter_name)}", _aggregation(log, leaves[0], kind)
            if aggregation == "bypass":
                collector.add_undefined(name, "lm-eval was told not to score the replies")
                continue
            given = BRIER_RANGE if aggregation == "brier_score" else _CORPUS_LEVEL.get(aggregation)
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
        require_subset(collector, f"lm-eval scored only some documents of {listing(cut, 4)}")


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
