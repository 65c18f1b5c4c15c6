"""`seatrial metrics`: a model's predictions, or figures of any origin, as a result that the gate can judge."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.options import ModelFileOptions, ModelTableOptions, Positional
from seatrial.core.arguments import spelled_as_flags
from seatrial.core.errors import clipped
from seatrial.core.estimate import Range
from seatrial.core.result import Result
from seatrial.models.metrics.meanings import CLASSIFICATION, REGRESSION, TABLES, WORST_GROUP

if TYPE_CHECKING:
    from seatrial.models.metrics import ScoreSummary

_RENAMED = {
    name + "s": name for name in ("range", "column", "group", "percentile", "score", "prediction", "cluster", "item")
}
_FOR_PREDICTIONS = ("score", "prediction", "model", "positive", "classes", "threshold", "task")
_OUTPUTS = {"score", "prediction", "model"}
_FOR_SCORES = ("column", "range", "figures", "subset", "percentile", "better")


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
Label = Annotated[
    str,
    BeforeValidator(
        lambda value: str(value) if isinstance(value, int | float) else value, json_schema_input_type=str | float | bool
    ),
]
"""TOML reads `positive = 1` as a number."""


class MetricsOptions(ModelTableOptions, ModelFileOptions):
    """Measures predictions against their labels, or reads scores from JSON, any table, or lm-eval or Inspect."""

    file: Annotated[Path, Positional]
    """A table with labels, or the figures or scores."""
    label: str | None = None
    """The column of true classes or amounts. Give --score, --prediction or --model with it."""
    score: list[str] = Field(default=[])
    """The column of the positive class's probability or other score. Repeat it to give one column for each class."""
    prediction: str | None = None
    """The column of predicted classes or amounts."""
    model: Path | None = None
    """The file of a model that predicts the rows: skops, XGBoost, LightGBM, CatBoost or ONNX."""
    positive: Label | None = None
    """The positive class of two. Asked for unless they are 0 and 1, false and true, or no and yes."""
    classes: list[Label] = Field(default=[])
    """The label of class 0, then of class 1 and so on, or of each --score. Asked for if nothing says. Repeatable."""
    threshold: float | None = None
    """The least score that counts as positive (default: the prediction, else the more probable class)."""
    task: Literal["classification", "regression"] | None = None
    """Asked for if the labels and the predictions are whole numbers."""
    group: list[str] = Field(default=[])
    """Give each figure by the values of this column, and worst_group_NAME to gate on. Repeatable."""
    min_group_size: int = Field(default=1, ge=1)
    """Leave groups of fewer rows out of the worst_group figures."""
    percentile: list[Annotated[float, Field(ge=1, lt=100)]] = Field(default=[])
    """Also give this percentile of each score: 95 gives latency_p95. Repeatable."""
    better: Literal["higher", "lower"] | None = None
    """Which way is better, for the scores whose names do not say."""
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
    drop: list[str] = Field(default=[])
    """A column that is no feature: the model does not take it, or it changes between runs. Repeatable."""
    by_position: bool = False
    """The table's columns are in the order of training. Asked for if the model does not know their names."""

    @classmethod
    def unfit_defaults(cls, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
        stated = {*own, *defaults}
        if "label" not in own and not ("label" in stated and stated & _OUTPUTS):
            return {"label", "group", "min_group_size", *_FOR_PREDICTIONS}
        if "model" in own:
            return {*_FOR_SCORES, "score", "prediction"}
        return {*_FOR_SCORES, "model"} if _OUTPUTS & {*own} else set(_FOR_SCORES)

    @model_validator(mode="after")
    def _options_go_together(self) -> Self:
        def refuse(names: Iterable[str], why: str) -> None:
            if given := self._changed(*names):
                raise ValueError(f"--{given[0].replace('_', '-')} {why}")

        if self.label is None:
            refuse(_FOR_PREDICTIONS, "needs --label, the column of true classes or amounts.")
        elif not (self.score or self.prediction or self.model):
            raise ValueError("--label needs something to measure: give --score, --prediction or --model.")
        else:
            refuse(_FOR_SCORES, "is for a file of scores, and --label for predictions. Give each a check of its own.")
        if self.model:
            refuse(("score", "prediction"), "and --model both give the predictions. Keep one.")
        if not self.group:
            refuse(["min_group_size"], "needs --group.")
        return self


def _read(options: MetricsOptions) -> "ScoreSummary":
    from seatrial.io.scores.read import read_summary
    from seatrial.models.metrics.collector import ScoreLayout

    layout = ScoreLayout(
        **options.named("item", "cluster", "same_order", "figures", "subset", "better", "min_group_size"),
        columns=options.column,
        ranges=dict(map(_parse_range, options.range)),
        groups=options.group,
        percentiles=options.percentile,
    )
    with spelled_as_flags(_RENAMED):  # A suite also reads the file while it is validated, outside any run.
        return read_summary(options.file, options.table_format(), layout)


def _metric_names(options: MetricsOptions) -> Iterable[str]:
    if options.label is None:
        return _read(options).metrics
    return [
        prefix + name for prefix in ("", WORST_GROUP)[: 1 + bool(options.group)] for name in CLASSIFICATION | REGRESSION
    ]


def run(options: MetricsOptions) -> Result:
    if options.label is None:
        return _read(options).report(name=options.file.name)
    from seatrial.io.predictions import evaluate_file

    # The classes are named below, where that works for every kind of model.
    model = options.model and options.model_copy(update={"classes": []}).read_model(options.model)
    evaluation = evaluate_file(
        options.file,
        options.table_format(),
        model=model,
        **options.named("label", "score", "prediction", "positive", "classes", "threshold", "task", "group"),
        **options.named("min_group_size", "item", "cluster", "same_order", "drop", "by_position", "na", "spaces"),
    )
    return evaluation.report(name=options.file.name)


def demo(folder: Path, seed: int) -> MetricsOptions:
    from seatrial.datasets import make_wine_scores

    make_wine_scores(seed).to_csv(folder / "wine-scores.csv", index=False)
    return MetricsOptions(file=folder / "wine-scores.csv")


COMMAND = Command(
    options=MetricsOptions,
    run=run,
    metrics={},
    own_metrics=_metric_names,
    tables=TABLES,
    imports=("seatrial.io.scores", "seatrial.io.predictions"),
    comparable_on=("positive",),
    renamed=_RENAMED,
    budget="score more items",
    demo=demo,
)
