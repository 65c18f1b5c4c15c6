"""Figures as data. `seatrial.report` draws them, so a stored result can be drawn again."""

import base64
import io
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from seatrial.core.record import Displayed, Record, Text, plain_list

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_POINTS = 2_000
MAX_PICTURES, MAX_PICTURE_SIDE = 48, 256
Numbers = Annotated[list[float | None], BeforeValidator(plain_list)]
Scale = Literal["linear", "log"]


def thinned(rows: Any, most: int = MAX_POINTS) -> Any:
    """At most `most` rows of an array-like, taken evenly with both ends. Only those are read from a mapped file.

    >>> thinned(range(9), 3).tolist()
    [0, 4, 8]
    """
    import numpy as np

    array = np.asarray(rows)
    return array if len(array) <= most else array[np.linspace(0, len(array) - 1, most).round().astype(int)]


class Series(Record):
    """One line, cloud of points, set of bars or row of a heat map. Arrays are accepted for every list."""

    label: Text = ""
    x: Annotated[list[float | str | None], BeforeValidator(plain_list)]
    y: Numbers
    low: Numbers | None = None
    """With `high`, an interval around each y: a band on a line, whiskers on bars and points."""
    high: Numbers | None = None
    names: Annotated[list[str], BeforeValidator(plain_list)] | None = None
    """Text beside each point. An empty name is not drawn."""
    mark: Literal["line", "dashed", "steps", "points"] | None = None
    """Overrides the figure's kind in a line or scatter figure."""
    muted: bool = False
    """Drawn in grey, as context for the other series."""

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if any(len(part) != len(self.y) for part in (self.low, self.high, self.names) if part is not None):
            raise ValueError("low, high and names need one entry for each y")
        return self

    @classmethod
    def of(cls, label: str, x: Any, y: Any, **style: Any) -> "Series":
        """A series of at most `MAX_POINTS`, taken evenly. Put points that must be seen in a series of their own.

        `label`, `x`, `y` and whatever is in `style` are the fields of those names.
        """
        lists = {"x": x, "y": y} | {key: style.pop(key) for key in ("low", "high", "names") if key in style}
        if len(y) > MAX_POINTS:
            lists = {key: thinned(values) for key, values in lists.items() if values is not None}
        return cls(label=label, **lists, **style)

    @classmethod
    def of_estimates(cls, label: str, x: Any, estimates: Iterable[Any], scale: float = 1, **style: Any) -> "Series":
        """As `of`, with `label`, `x` and `style`, for `estimates` or metrics, times `scale`. `None` leaves a gap."""
        ends: list[list[Any]] = [[getattr(each, end, None) for end in ("value", "low", "high")] for each in estimates]
        y, low, high = ([row[index] and scale * row[index] for row in ends] for index in range(3))
        return cls.of(label, x, y, low=low, high=high, **style)


class Guide(Record):
    """A reference line across the figure, where the series' `axis` values equal `value`."""

    axis: Literal["x", "y"]
    value: float
    label: Text = ""


class Picture(Record):
    """A thumbnail. A stored result may come from anyone, so only a small PNG is let in."""

    png: str = Field(pattern=r"^iVBORw0KGgoAAAANSUhEU[A-Za-z0-9+/]{11,}={0,2}$", max_length=400_000, repr=False)
    """The file, in base 64."""
    label: Text = ""
    note: Text = ""
    """A fainter line below the label."""

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if max(struct.unpack(">II", base64.b64decode(self.png[:32])[16:])) > MAX_PICTURE_SIDE:
            raise ValueError(f"a picture has at most {MAX_PICTURE_SIDE} pixels a side")
        return self

    @classmethod
    def of(cls, pixels: Any, label: str = "", note: str = "", side: int = 96) -> "Picture":
        """A picture of 8-bit pixels, (h, w) or (h, w, 3), shrunk to at most `side`."""
        from PIL import Image

        image, file = Image.fromarray(pixels), io.BytesIO()
        image.thumbnail((side, side), Image.Resampling.BOX)
        image.save(file, "PNG", compress_level=1)
        return cls(png=base64.b64encode(file.getvalue()).decode(), label=label, note=note)


class Figure(Displayed):
    """One picture.

    - `line`, `scatter`: y against x.
    - `bar`: x holds the categories, y the bars' lengths; drawn horizontally, one group of bars a category.
    - `histogram`: x holds the bins' edges, one more than the heights in y.
    - `heatmap`: each series is a row; x holds the columns' names.
    - `network`: the series hold the nodes' places and `names`; `links` joins them.
    - `pictures`: a grid of `pictures`, and no series.
    """

    kind: Literal["line", "scatter", "bar", "histogram", "heatmap", "network", "pictures"]
    title: Text
    series: list[Series] = []
    caption: Text = ""
    """How to read it."""
    x_label: Text = ""
    y_label: Text = ""
    x_scale: Scale = "linear"
    y_scale: Scale = "linear"
    equal_axes: bool = False
    guides: list[Guide] = []
    links: list[tuple[int, int, float]] = []
    """Two nodes, counted through all series in order, and a weight: its size sets the width, its sign the colour."""
    pictures: list[Picture] = Field(default=[], max_length=MAX_PICTURES)
    raw: bool | None = None
    """Whether it shows the user's rows, images or text, which shared files leave out. By default pictures do."""

    @model_validator(mode="after")
    def _x_fits_y(self) -> Self:
        extra = self.kind == "histogram"
        if any(len(series.x) != len(series.y) + extra for series in self.series):
            raise ValueError(
                f"each series of a {self.kind} figure needs {'one more x than' if extra else 'an x for each'} y"
            )
        return self

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to draw."""
        return not self.pictures and all(value is None for series in self.series for value in series.y)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the figure with matplotlib, in the current style, and return the axes.

        Args:
            ax: The axes to draw on. By default, those of a new pyplot figure.
        """
        from seatrial.report.figures import plot

        return plot(self, ax)

    def __repr__(self) -> str:
        return f"Figure({self.kind}: {self.title})"
