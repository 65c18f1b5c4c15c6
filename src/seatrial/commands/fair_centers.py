"""`seatrial fair-centers`: k rows that represent everyone, with each group given its share."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.neighbours import SearchOptions
from seatrial.commands.options import Positional, TableOptions
from seatrial.core.arguments import named_as_files
from seatrial.core.errors import clipped
from seatrial.core.result import Result, Table
from seatrial.data.fair_centers.meanings import METRICS, TABLES

_BOUND = re.compile(r"(?P<group>.+)=\s*+(?P<least>\d{0,9})\s*+(?:(?P<colon>:)\s*+(?P<most>\d{0,9})\s*)?", re.DOTALL)


class FairCentersOptions(SearchOptions, TableOptions):
    """Chooses k rows so that the farthest row is as near as possible to one of them, within bounds for each group."""

    data: Annotated[Path, Positional]
    """The rows to choose from (the suppliers). Its numeric columns place them."""
    k: int = Field(ge=1, le=2_000)
    """How many rows to choose."""
    group: list[str] = Field(min_length=1)
    """The column that names each row's group. Repeat it for groups that overlap."""
    bounds: list[str] = Field(default=[])
    """GROUP=LO:HI, GROUP=LO:, GROUP=:HI or GROUP=N, where GROUP is a label or COLUMN=LABEL. Repeatable. Groups not
    named are free (default: every group in proportion)."""
    slack: float = Field(default=0.2, ge=0, le=1)
    """How far the default bounds stray from proportion, as a share."""
    exact_labels: bool = False
    """Take labels that differ only in case or spacing as different groups, instead of refusing them."""
    clients: Path | None = None
    """The rows to be served, with the same numeric columns (default: DATA itself)."""
    metric: Literal["euclidean", "l2", "manhattan", "l1", "angular", "haversine"] = "euclidean"
    """The distance. Angular, for embeddings, gives radians and ranks as cosine does. Haversine takes latitude and
    longitude in degrees, and gives kilometres."""
    scale: bool = True
    """Standardise each column by its mean and spread in DATA. Angular and haversine never do."""
    column: list[str] = Field(default=[])
    """Measure distance on this column (default: every numeric one that is not a group or the label). Repeatable."""
    drop: list[str] = Field(default=[])
    """Leave this column out of the distance. Repeatable."""
    label: str | None = None
    """The column that names the rows, shown beside each center."""
    effort: float = Field(default=1.0, ge=0, le=1_000)
    """Scales the work of the polish and the bound; 0 gives the bare approximation."""
    stream: bool = False
    """Read the files in several passes, holding few rows. The radius and its bound are looser."""
    eps: float = Field(default=0.3, ge=0.01, le=100)
    """With --stream, the radius is at most 3 + eps times the lower bound."""

    @field_validator("group", "bounds", "column", "drop", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("metric")
    @classmethod
    def _in_one_spelling(cls, name: str) -> str:
        """Or a baseline under the other would not be compared."""
        return {"l1": "manhattan", "l2": "euclidean"}.get(name, name)

    @field_validator("bounds")
    @classmethod
    def _bounds_parse(cls, texts: list[str]) -> list[str]:
        parse_bounds(texts)
        return texts

    @model_validator(mode="after")
    def _streams_on_the_cpu(self) -> Self:
        self._require_the_cpu_for("stream")
        return self


def parse_bounds(texts: list[str]) -> dict[str, tuple[int | None, int | None]]:
    """
    >>> parse_bounds(["income=<=50K=2:", "Female=3"])
    {'income=<=50K': (2, None), 'Female': (3, 3)}
    """
    bounds = {}
    for text in texts:
        parts = _BOUND.fullmatch(text)
        if not parts or not (parts["least"] or parts["most"]):
            raise ValueError(f'expected GROUP=LO:HI with whole numbers, such as Female=3:5, found "{clipped(text)}".')
        if (group := parts["group"].strip()) in bounds:
            raise ValueError(f'"{clipped(group)}" is given twice. Keep one.')
        least, most = (int(end) if end else None for end in (parts["least"], parts["most"]))
        bounds[group] = (least, most if parts["colon"] else least)
    return bounds


def run(options: FairCentersOptions) -> Result:
    from seatrial.data.fair_centers import FairCenters
    from seatrial.io.suppliers import ChunkedTable, feature_columns

    data = ChunkedTable(options.data, options.table_format(), options.stream)
    clients = ChunkedTable(options.clients, options.table_format(), options.stream) if options.clients else None
    groups, used = list(map(data.head.find, options.group)), [*options.group, *filter(None, [options.label])]
    features = feature_columns(data.head, options.column, options.drop, used, options.metric == "haversine")
    offered = partial(data.chunks, features, groups)
    served = partial(clients.chunks, features, groups) if clients else None
    settings = options.named("slack", "exact_labels", "metric", "scale", "effort", "eps", "device", "kernel")
    fit = FairCenters(options.k, bounds=parse_bounds(options.bounds), random_state=options.seed, **settings)
    with named_as_files(X=data, groups=data, clients=clients):
        if options.stream:
            fit.fit_stream(offered, clients=served)
        else:
            (rows, labels), (client_rows, client_labels) = next(offered()), next(served()) if served else (None, None)
            fit.fit(rows, groups=labels, clients=client_rows, client_groups=client_labels)
    return fit.report(names=data.cells(options.label, fit.center_indices_) if options.label else None)


def demo(folder: Path, seed: int) -> FairCentersOptions:
    from seatrial.datasets import make_clinic_sites
    from seatrial.io.results import write_table

    write_table(Table.of(**make_clinic_sites(seed)), folder / "sites.csv")
    return FairCentersOptions(data=folder / "sites.csv", k=12, group=["operator"], metric="haversine", label="site")


COMMAND = Command(
    options=FairCentersOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    imports=("seatrial.io.suppliers", "seatrial.data.fair_centers.estimator"),
    comparable_on=("k", "group", "bounds", "slack", "metric", "scale", "column", "drop", "stream"),
    renamed={"n_clusters": "k", "fit_stream": "stream"},
    budget="raise `effort`",
    demo=demo,
)
