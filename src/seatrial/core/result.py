"""The one result that every command returns and every report understands."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from seatrial.core.errors import clipped
from seatrial.core.estimate import Estimate, IntervalKind, Range
from seatrial.core.families import family_of
from seatrial.core.figures import Figure
from seatrial.core.gates import Verdict
from seatrial.core.record import Displayed, Number, Record, Text, plain_list
from seatrial.core.wording import count, number

if TYPE_CHECKING:
    from pandas import DataFrame

Better = Literal["higher", "lower"]
ORDER_STATED, ORDER_UNKNOWN = "stated", "unknown"


def _is_none(value: object) -> bool:
    return value is None


class Sketch(Record):
    """What pairs a figure over predictions with another run's, in a fixed size. See docs/intervals.md."""

    sums: str = Field(repr=False)
    """The rows' influences on the figure, summed in buckets, and packed as 16-bit multiples of `scale`."""
    scale: float
    draws: int
    """How many rows or clusters there are."""
    step: Number = None
    """The most that one of them can move the figure, if there is a most."""
    slack: float = 0.0
    """How much better the figure would be if the rows without a prediction were all right."""


class Roster(Record):
    """Which rows a result's predictions were for. It holds no label, score or feature."""

    rows: int
    known_by: Literal["id", "content", "position", "statement"]
    labels: str
    """A digest of the rows' labels and clusters, in the roster's order."""
    keys: str
    """A digest of their ids or contents, likewise."""
    columns: list[str] = []
    """A digest of each feature column, in the file's order of rows."""
    is_orderly: bool = False
    """Whether no other sample, and no sorting, would give the file's sequence of labels or of a model's features."""
    is_telling: bool = False
    """Whether equal input files mean the same model, as a file of a few classes does not."""
    unpredicted: int = 0
    ids: str | None = Field(default=None, repr=False)
    """Packed, as the next two are, which a large table goes without: a digest of each row's id."""
    places: str | None = Field(default=None, repr=False)
    """For rows known by content, where each stands in the file."""
    errors: str | None = Field(default=None, repr=False)
    """Whether each row's class was wrong, or its absolute error to two digits."""


class Metric(Record):
    """A figure that a threshold can gate. An undefined one has no `value`, and a `reason`."""

    value: Number
    low: Number = None
    """With `high`, the interval. An end that is missing while `interval` is set is unbounded."""
    high: Number = None
    interval: IntervalKind | None = None
    n: int | None = None
    unit: str | None = None
    better: Better | None = None
    reason: Text | None = None
    about: str = ""
    subject: Text | None = None
    """Whose figure it is, where the metric picks one of several: the feature with the largest gain."""
    items: dict[Text, float] | None = Field(default=None, repr=False)
    """Each item's score, by the item's name, when the value is their mean. Baselines are compared on these."""
    range: tuple[Number, Number] | None = None
    """The least and the greatest value that the metric, and each item's score, can take. A null end is unbounded."""
    unscored: list[Text] = Field(default=[], repr=False)
    """The items that have no score. They are not among `items`, and count against every rule."""
    clusters: dict[Text, Text] | None = Field(default=None, repr=False)
    """Each item's cluster, where items are not independent."""
    order: str | None = None
    """Set if items are named by position: a digest of what fixes their order, `ORDER_STATED` or `ORDER_UNKNOWN`."""
    sketch: Sketch | None = Field(default=None, repr=False, exclude_if=_is_none)
    """For a figure over predictions, which has no `items`."""
    groups: "dict[Text, Metric] | None" = Field(default=None, repr=False, exclude_if=_is_none)
    """For the figure of the worst group, that of every group that counts. Baselines are compared on these."""
    source: Text | None = Field(default=None, exclude_if=_is_none)
    """For a percentile or a group's figure, the metric whose `items` it was computed from."""
    percentile: float | None = Field(default=None, exclude_if=_is_none)
    """Which percentile of those items it is, from 0 to 100."""
    members: list[Text] | None = Field(default=None, repr=False, exclude_if=_is_none)
    """Which of those items are in this group. Shared files leave it out."""

    @model_validator(mode="after")
    def _undefined_has_a_reason(self) -> Self:
        if self.value is None and not self.reason:
            raise ValueError("a metric without a finite value needs a reason")
        return self

    @classmethod
    def of(
        cls,
        figure: Estimate | float,
        *,
        better: Better | None = None,
        unit: str | None = None,
        items: Mapping[Any, float] | None = None,
        range: Range | None = None,
        order: str | None = None,
        reason: str | None = None,
    ) -> "Metric":
        """A metric from an estimate, or from a bare number that has no interval.

        Args:
            figure: The estimate or the number. One that is not finite gives an undefined metric.
            better: Which direction is good. `regress` rules need it.
            unit: What is shown after the value.
            items: Each item's score by its name, if the value is their mean.
            range: The least and the greatest possible value.
            order: For items named by position, a digest of what fixes their order.
            reason: Why the metric is undefined, should the figure not be finite.
        """
        if not math.isfinite(float(figure)):
            return cls.undefined(reason or f"the value is {float(figure)}", better=better, unit=unit)
        scores = None if items is None else {str(name): float(score) for name, score in items.items()}
        values = {"value": float(figure), "better": better, "unit": unit, "items": scores, "order": order}
        if isinstance(figure, Estimate):
            values |= {"low": figure.low, "high": figure.high, "interval": figure.interval, "n": figure.n}
            range = range or figure.range
        return cls.model_validate(values | {"range": range})

    @classmethod
    def undefined(cls, reason: str, *, better: Better | None = None, unit: str | None = None) -> "Metric":
        """A metric with no value, for this `reason`. It fails any rule. `better` and `unit` are as in `of`."""
        return cls(value=None, reason=reason, better=better, unit=unit)

    def estimate(self) -> Estimate:
        """The defined value with both ends filled in: infinite where unbounded, the value itself with no interval."""
        assert self.value is not None
        if self.interval is None:
            return Estimate(self.value, self.value, self.value, "exact", self.n, self.known_range())
        return Estimate(self.value, *_unbounded(self.low, self.high), self.interval, self.n, self.known_range())

    def with_items(self, items: Mapping[str, float | None]) -> "Metric":
        """With these `items`, `None` where one has no score. The interval must already allow for any score of those."""
        scored = {name: float(score) for name, score in items.items() if score is not None}
        return self.model_copy(update={"items": scored, "unscored": [name for name in items if name not in scored]})

    def __repr__(self) -> str:
        return f"Metric({f'undefined: {self.reason}' if self.value is None else _brief(self.estimate())})"

    def known_range(self) -> Range | None:
        """`range`, infinite where unbounded."""
        return None if self.range is None else _unbounded(*self.range)


def _unbounded(low: float | None, high: float | None) -> Range:
    return -math.inf if low is None else low, math.inf if high is None else high


class Table(Displayed):
    """Rows of plain values under named columns."""

    columns: list[str]
    rows: list[list[Any]] = Field(repr=False)
    about: str = ""
    withheld: list[str] = []
    """The columns that pages and the terminal leave out, such as a model's replies. The CSV holds them."""
    shareable: bool = False
    """Whether files meant for sharing may hold the table, less its `withheld` columns."""

    @classmethod
    def of(cls, /, **columns: Any) -> "Table":
        """A table from `columns` of equal length: lists, arrays or series.

        >>> Table.of(row=[17], distance=[float("nan")]).rows
        [[17, None]]
        """
        rows = [list(row) for row in zip(*map(plain_list, columns.values()), strict=True)]
        return cls.model_construct(columns=plain_list(columns), rows=rows)

    def shared(self) -> "Table":
        """The same table, marked as holding no raw data: only aggregates, row numbers and derived figures."""
        return self.model_copy(update={"shareable": True})

    def withholding(self, *columns: str) -> "Table":
        """The same table, with these `columns` shown only under `--show-replies`."""
        return self.model_copy(update={"withheld": list(columns)})

    def shown(self) -> "Table":
        if not self.withheld:
            return self
        kept = [place for place, name in enumerate(self.columns) if name not in self.withheld]
        rows = [[row[place] for place in kept] for row in self.rows]
        return self.model_copy(update={"columns": [self.columns[place] for place in kept], "rows": rows})

    def column(self, name: str) -> list[Any]:
        """The cells of the column `name`."""
        place = self.columns.index(name)
        return [row[place] for row in self.rows]

    def to_frame(self) -> "DataFrame":
        """All rows and columns, the withheld ones too, as a pandas data frame."""
        from pandas import DataFrame

        return DataFrame(self.rows, columns=self.columns)

    def __repr__(self) -> str:
        return f"Table({count(len(self.rows), 'row')}: {clipped(', '.join(self.columns), 200)})"


class Line(Record):
    """One turn of a transcript."""

    label: Text
    text: Text = ""
    """What happened, in the command's words."""
    note: Text = ""
    tone: Literal["passed", "uncertain", "failed", "measured"] | None = None
    reply: Text = ""
    """The model's own words."""


class Transcript(Record):
    """A conversation that the report lets one read turn by turn. The page shows the first few, so order them."""

    title: Text
    summary: Text = ""
    lines: list[Line] = Field(default=[], repr=False)
    withheld: bool = True
    """True without `--show-replies`: shared files leave out the transcript, and any page each line's `reply`."""


class LeftOut(Record):
    """What the shareable copy of a result lacks. The check's own folder has it."""

    tables: dict[str, int] = {}
    """Each table's number of rows."""
    figures: list[Text] = []
    """Their titles."""
    transcripts: int = 0


@dataclass(frozen=True, slots=True)
class Artifact:
    """A file or folder that a command leaves in its output folder. It is stored as its `file` name."""

    file: str
    write: Callable[[Path], object] | None = None
    """Creates it at the given temporary path; called only if there is an output folder. `None`: already there."""


def _artifact(value: Any) -> Artifact:
    if not isinstance(value, Artifact | str):
        raise ValueError("expected a file name")
    return value if isinstance(value, Artifact) else Artifact(value)


class Input(Record):
    path: Text
    sha256: str | None = None
    """Of the file's bytes, or of a folder's names and files. A pipe has none."""


class Provenance(Record):
    version: str = ""
    options: dict[str, Any] = {}
    inputs: dict[str, Input] = {}
    seconds: float = 0.0
    """The time of the work, without imports."""


class Result(Displayed):
    """What a method found, as the gate and every report understand it."""

    format: Literal["seatrial.result/1"] = "seatrial.result/1"
    command: str = ""
    headline: Text
    """One plain sentence that answers the user's question."""
    metrics: dict[Text, Metric] = {}
    tables: dict[str, Table] = {}
    figures: list[Figure] = Field(default=[], repr=False)
    transcripts: list[Transcript] = Field(default=[], repr=False)
    warnings: list[Text] = []
    remedy: Text | None = None
    """What to do next. Text between backticks is shown as code."""
    artifacts: dict[
        str, Annotated[Artifact, PlainValidator(_artifact), PlainSerializer(lambda made: made.file, return_type=str)]
    ] = {}
    rejected: Text | None = None
    """Why the model that the command trained was not saved. It fails the gate, whatever the thresholds."""
    provenance: Provenance = Provenance()
    verdict: Verdict | None = None
    """What the gate made of it, in a stored `result.json`."""
    left_out: LeftOut | None = None
    """Set on the copy that `core.sharing.shareable` makes."""
    roster: Roster | None = Field(default=None, repr=False, exclude_if=_is_none)
    """For figures over predictions, the rows that they rest on."""
    predictions: str | None = Field(default=None, repr=False, exclude_if=_is_none)
    """Those rows, packed, so that a baseline's part of them can be measured again. Shared files leave them out."""

    def replace(self, **changes: Any) -> "Result":
        """A copy with the fields in `changes` changed."""
        return self.model_copy(update=changes)

    def described(self, metrics: Mapping[str, str] | None, tables: Mapping[str, str]) -> "Result":
        """With the meanings in `metrics` and `tables` as each one's `about`. `None`: the input names the metrics."""
        described = self.metrics if metrics is None else _described(self.metrics, metrics)
        return self.replace(metrics=described, tables=_described(self.tables, tables))

    def __repr__(self) -> str:
        return f"Result({self.headline!r}, metrics: {clipped(', '.join(self.metrics), 200)})"


def _described(parts: Mapping[str, Record], meanings: Mapping[str, str]) -> dict[str, Any]:
    about = {name: meanings.get(family_of(name, meanings) or name) for name in parts}
    assert None not in about.values(), f"no meaning is declared for {[name for name in about if about[name] is None]}"
    return {name: part.model_copy(update={"about": about[name]}) for name, part in parts.items()}


class Reportable(ABC):
    """What a method returns: a dataclass, declared with `repr=False`, that shows its report in a notebook."""

    __slots__ = ()

    @abstractmethod
    def report(self) -> Result:
        """The metrics, tables, figures and advice that the method's command gives."""

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.repr}  # type: ignore[arg-type]
        shown = [f"{name}={_brief(each)}" for name, each in values.items() if _is_figure(name, each)]
        return f"{type(self).__name__}({', '.join(shown[:5] + ['…'] * (len(shown[:5]) < len(values)))})"


class ReportingEstimator(ABC):
    """Put before `BaseEstimator`: once fitted, the estimator shows its report in a notebook, and not its parameters."""

    @abstractmethod
    def report(self) -> Result:
        """The metrics, tables, figures and advice that the method's command gives."""

    def _repr_html_(self) -> str:
        from sklearn.exceptions import NotFittedError
        from sklearn.utils import estimator_html_repr

        try:
            return self.report()._repr_html_()
        except NotFittedError:
            return str(estimator_html_repr(self))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """Jupyter prefers this, and scikit-learn's own does not call `_repr_html_`."""
        return {"text/plain": repr(self), "text/html": self._repr_html_()}


def _is_figure(name: str, value: object) -> bool:
    return isinstance(value, Estimate | float | int) and not name.startswith("_")


def _brief(figure: Estimate | float) -> str:
    if not isinstance(figure, Estimate):
        return number(figure) if isinstance(figure, float) else str(figure)
    return number(figure.value) + (f" [{number(figure.low)}, {number(figure.high)}]" * bool(figure.low != figure.high))
