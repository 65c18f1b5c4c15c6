"""The options that the commands on point sets share."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from seatrial.commands.options import TableOptions

if TYPE_CHECKING:
    from seatrial.io.points import PointFormat


class PointOptions(TableOptions):
    """For commands that read points from tables, NPY, safetensors, PLY, PCD, OBJ, OFF or XYZ files."""

    drop: list[str] = Field(default=[])
    """Leave out this column, such as an id or a label: its name, or its number from 0 if it has none. Repeatable."""
    point_per: Literal["row", "column"] | None = None
    """How arrays and tables without column names hold their points (default: row, but 3 x N files are refused)."""
    missing: Literal["refuse", "drop"] = "refuse"
    """Refuse a point with a NaN or empty coordinate, or drop it. Rows keep the numbers that they have in the file."""
    by_position: bool = False
    """Pair the columns of two tables in their order, if they share no name."""

    def point_format(self) -> "PointFormat":
        from seatrial.io.points import PointFormat

        transposed = None if self.point_per is None else self.point_per == "column"
        return PointFormat(transposed, self.missing == "drop", self.by_position)
