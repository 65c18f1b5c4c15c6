"""`seatrial metrics`: a user's own figures, or another tool's, as a result that the gate can judge."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from seatrial.commands.contract import Command
from seatrial.commands.options import Positional, TableOptions
from seatrial.core.arguments import spelled_as_flags
from seatrial.core.errors import clipped
from seatrial.core.estimate import Range
from seatrial.core.result import Metric, Result
from seatrial.models.metrics.meanings import TABLES

_RENAMED = {"ranges": "range", "columns": "column"}


def _parse_range(text: str) -> tuple[str | None, Range]:
    """
    >>> _parse_range("1,5"), _parse_range("latency=0:inf")
    ((None, (1.0, 5.0)), ('latency', (0.0, inf)))
    """
    name, _, ends = text.rpartition("=")
    try:
        low, high = map(float, re.split(r"\s*[:,]\s*|\s+", ends.strip("[] ")))
    except ValueError:
        low = high = math.nan
    if not low < high:
        raise ValueError(f'expected LOW:HIGH or NAME=LOW:HIGH, such as 1:5 or latency=0:inf, found "{clipped(text)}".')
    return name.strip() or None, (low, high)


def _as_texts(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):  # TOML reads an unquoted name such as judge.mean as nested tables.
        for key, each in value.items():
            yield from _as_texts(each, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple) and any(isinstance(each, dict) or _is_range(each) for each in value):
        for each in value:
            yield from _as_texts(each, name)
    elif value or name:
        ends = ":".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        yield f"{name}={ends}" if name else ends


def _is_range(value: Any) -> bool:
    return isinstance(value, str) and re.search(r"[:,= ]", value) is not None


def _range_texts(value: Any) -> list[str]:
    texts = list(_as_texts(value))
    if len(dict(map(_parse_range, texts))) < len(texts):
        raise ValueError("a metric has two ranges. Name each metric, as in rating=1:5.")
    return texts


Ranges = Annotated[
    list[str], BeforeValidator(_range_texts, json_schema_input_type=str | list[str | float] | dict[str, Any])
]


class MetricsOptions(TableOptions):
    """Reads figures or per-item scores from JSON, any table, or a log of lm-eval or Inspect."""

    file: Annotated[Path, Positional]
    """The figures or scores."""
    item: str | None = None
    """The column that names the items, for paired baselines (default: an id, else the prompt, else the row)."""
    column: list[str] = Field(default=[])
    """Take only this column of scores. Repeatable."""
    range: Ranges = Field(default=[])
    """The possible scores: LOW:HIGH for all metrics, or NAME=LOW:HIGH for one. An end may be inf. Repeatable."""
    cluster: str | None = None
    """The column, or the key of a log's metadata, whose rows are repeats of one item and count as one draw."""
    same_order: bool = False
    """The items have no names, but stand in the same order in every run: pair them with a baseline by position."""
    figures: bool = False
    """The table's only row holds finished figures, and not the scores of one item."""
    subset: bool = False
    """lm-eval or Inspect was told to score only some items (--limit or --samples), and they stand for the whole."""


def _read(options: MetricsOptions) -> dict[str, Metric]:
    from seatrial.io.scores import ScoreLayout, read_scores

    how = options.named("item", "cluster", "same_order", "figures", "subset")
    layout = ScoreLayout(columns=options.column, ranges=dict(map(_parse_range, options.range)), **how)
    with spelled_as_flags(_RENAMED):  # A suite also reads the file while it is validated, outside any run.
        return read_scores(options.file, options.table_format(), layout)


def run(options: MetricsOptions) -> Result:
    from seatrial.models.metrics import ScoreSummary

    return ScoreSummary(_read(options)).report(name=options.file.name)


def demo(folder: Path, seed: int) -> MetricsOptions:
    from seatrial.datasets import make_wine_scores

    make_wine_scores(seed).to_csv(folder / "wine-scores.csv", index=False)
    return MetricsOptions(file=folder / "wine-scores.csv")


COMMAND = Command(
    options=MetricsOptions,
    run=run,
    metrics={},
    own_metrics=_read,
    tables=TABLES,
    imports=("seatrial.io.scores", "seatrial.models.metrics.report"),
    budget="score more items",
    demo=demo,
)
