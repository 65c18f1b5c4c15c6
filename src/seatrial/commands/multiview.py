"""`seatrial multiview`: clusters that mean the same in several parties' tables, and `join` for a remote party."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.federation import FederationOptions, JoinOptions
from seatrial.commands.options import Flag, Positional, TableOptions
from seatrial.core.result import Result
from seatrial.federated import Server
from seatrial.federated.multiview.meanings import METRICS, PARTY_METRICS, TABLES

if TYPE_CHECKING:
    from seatrial.federated.multiview import Party


class ViewOptions(TableOptions):
    id_column: Annotated[str | None, Flag("--id")] = None
    """The column that names each row's object, empty where that is not known. In a suite: id_column."""
    drop: list[str] = Field(default=[])
    """Leave this column out of the views that have it. Repeatable."""
    keep: list[str] = Field(default=[])
    """This column is a measurement, though it looks like an id. Repeatable."""
    scale: bool = True
    """Standardise the columns. Turn it off where they share one unit, as an embedding's do."""


class _Views(TableOptions):
    views: Annotated[list[Path], Positional] = Field(default=[])
    """Two or more tables of numbers, one for each party. They may differ in rows and in columns."""
    clusters: int = Field(ge=2, le=100)
    """How many clusters to find."""
    aligned: bool = False
    """Row i is the same object in every view. Without this, the order of rows means nothing."""
    unscaled: list[str] = Field(default=[])
    """As --no-scale, for the one view of this name. Repeatable."""


class MultiviewOptions(FederationOptions, ViewOptions, _Views):
    """Clusters several parties' tables alike without pooling their rows, and says when the alignment is a guess."""

    @model_validator(mode="after")
    def _one_way_to_pair(self) -> Self:
        if self.aligned and self.id_column:
            raise ValueError("--aligned pairs rows by position, and --id by name. Give one of the two.")
        if self.listen and (self.id_column or self.drop or self.keep or self.unscaled or not self.scale):
            raise ValueError(
                "A server reads no table. Give --id, --drop, --keep and --no-scale to each `multiview join`."
            )
        self.federation(self.views, "VIEW")
        if (self.parties or len(self.views)) < 2:
            raise ValueError("Aligning takes two views or more. Give another.")
        return self


class PartyOptions(JoinOptions, ViewOptions):
    """Takes part in `seatrial multiview --listen` with one table, whose rows stay here, and receives their clusters."""

    view: Annotated[Path, Positional]
    """This party's table of numbers."""


def _read(options: ViewOptions, paths: Sequence[Path], name: str | None, unscaled: Sequence[str] = ()) -> list["Party"]:
    from seatrial.io.views import read_parties, view_names

    files = dict(zip([name] if name else view_names(paths), paths, strict=True))
    columns = options.named("id_column", "drop", "keep")
    return read_parties(
        files, options.table_format(), unscaled=[*unscaled, *(() if options.scale else files)], **columns
    )


def run(options: MultiviewOptions) -> Result:
    from seatrial.federated.multiview import cluster_views

    parties = _read(options, options.views, None, options.unscaled) if options.views else []
    federation = options.federation(parties, "VIEW")
    return cluster_views(parties, options.clusters, federation=federation, **options.named("aligned", "seed")).report()


def join(options: PartyOptions) -> Result:
    from seatrial.federated.multiview import join_clustering

    (party,) = _read(options, [options.view], options.party)
    return join_clustering(party, Server(options.server, options.wait, options.tls_ca)).report()


def demo(folder: Path, seed: int) -> MultiviewOptions:
    from seatrial.datasets import make_machine_views

    views = {folder / f"{name}.csv": table for name, table in make_machine_views(seed).items()}
    for path, table in views.items():
        table.to_csv(path, index=False)
    return MultiviewOptions(views=list(views), clusters=6, id_column="serial")


_IMPORTS = ("seatrial.io.views", "seatrial.federated.multiview.server", "seatrial.federated.multiview.report")
_RENAMED = {"ids": "id", "n_clusters": "clusters"}
COMMAND = Command(
    options=MultiviewOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    imports=_IMPORTS,
    comparable_on=("clusters", "aligned", "id_column"),
    renamed=_RENAMED,
    demo=demo,
)
JOIN = Command(
    options=PartyOptions,
    run=join,
    metrics=PARTY_METRICS,
    tables={"labels": TABLES["labels"]},
    imports=_IMPORTS,
    renamed=_RENAMED,
)
