"""Whether arrays hold one point a row, or one a column as MATLAB, Eigen and much of computer vision save them."""

from collections.abc import Mapping
from typing import Literal, get_args

from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError, suggestion
from seatrial.core.wording import count

PointPer = Literal["row", "column"]


def most_rows_if_transposed(width: int) -> int:
    """Up to how many rows of this width are as likely to be the axes of `width` points. 4 allows for homogeneous ones.

    >>> [most_rows_if_transposed(width) for width in (3, 100, 5000)]
    [0, 4, 100]
    """
    return max(4, width // 50) if width > 16 else 0


def require_plain_orientation(shapes: Mapping[str, tuple[int, ...]], by_column: str, by_row: str) -> None:
    """Ask, if every one of these named arrays is short and wide. `by_column` and `by_row` say how to answer."""
    # Clouds that hold a point a column agree on their number of rows, which is then their dimension.
    is_possible = len({rows for rows, _ in shapes.values()}) == 1
    if is_possible and all(1 < rows <= most_rows_if_transposed(width) for rows, width in shapes.values()):
        name, (rows, width) = next(iter(shapes.items()))
        raise InputError(
            f"{name} is {rows:,} x {width:,}: {count(rows, 'point')} in {width:,} dimensions, or {width:,} points in "
            f"{rows:,}?\nGive {by_column} if each column is a point, or {by_row} if each row is."
        )


def by_rows(clouds: Mapping[str, FloatArray], point_per: PointPer | None) -> list[FloatArray]:
    """A function's named arguments with one point a row, going by its argument `point_per`."""
    if point_per not in (None, *get_args(PointPer)):
        raise InputError(f"point_per: found {point_per!r}.\n{suggestion(str(point_per), get_args(PointPer))}")
    if point_per is None:
        shapes = {name: cloud.shape for name, cloud in clouds.items()}
        require_plain_orientation(shapes, 'point_per="column"', 'point_per="row"')
    return [cloud.T if point_per == "column" else cloud for cloud in clouds.values()]
