"""The options of `seatrial multiview` and `seatrial multiview join`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from seatrial.commands.federation import FederationOptions, JoinOptions
from seatrial.commands.options import Flag, Positional, TableOptions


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
        self.require_inputs(self.views, "VIEW")
        if (self.parties or len(self.views)) < 2:
            raise ValueError("Aligning takes two views or more. Give another.")
        return self


class PartyOptions(JoinOptions, ViewOptions):
    """Takes part in `seatrial multiview --listen` with one table, whose rows stay here, and receives their clusters."""

    view: Annotated[Path, Positional]
    """This party's table of numbers."""
