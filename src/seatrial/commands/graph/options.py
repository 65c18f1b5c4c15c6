"""The options of `seatrial graph`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.commands.options import Positional, TableOptions


class GraphOptions(TableOptions):
    """Finds the pairs of columns that stay dependent when all the others are held fixed. There is nothing to tune."""

    data: Annotated[Path, Positional]
    """The table: independent rows of numbers, or of text with two values."""
    family: Literal["auto", "gaussian", "copula", "ising"] = "auto"
    """copula takes ranks, gaussian the values as they are, ising two-valued columns; auto is ising or else copula."""
    mode: Literal["balanced", "strict"] = "balanced"
    """balanced makes the fewest mistakes of both kinds; strict gives up weak edges to have hardly a false one."""
    batch: str | None = None
    """The column that names each row's experiment, site or day. Rows are compared only within their batch."""
    drop: list[str] = Field(default=[])
    """Leave this column out. Repeatable."""
    missing: Literal["refuse", "drop"] = "refuse"
    """Refuse a table with a gap, or drop its incomplete rows."""
    focus: str | None = None
    """A column, such as the target, whose neighbours are named and drawn. Each column is tested for leaking it."""
    reference: Path | None = None
    """Edges to compare with: a table with the columns source and target, such as an earlier run's edges.csv."""
