"""Figures drawn on matplotlib axes, for the report's SVG and for `Figure.plot`."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.legend import Legend
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from seatrial.core.errors import clipped
from seatrial.core.figures import Figure, Series
from seatrial.core.wording import number
from seatrial.report.text import printable

Ink = Mapping[str, Any]
"""The colours, by the names of the report's CSS variables."""
_DOTS: dict[str, Any] = {"marker": "o", "linestyle": "none", "markeredgewidth": 0}
_LINE_STYLES: dict[str, Any] = {"dashed": {"linestyle": "--"}, "steps": {"drawstyle": "steps-post"}}


def plot(figure: Figure, axes: Axes | None) -> Axes:
    """Draw in the caller's own matplotlib style."""
    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots(figsize=[1.3 * side for side in size_of(figure)], layout="constrained")[1]
    ink = {"text": mpl.rcParams["text.color"], "card": axes.get_facecolor(), "soft": "0.45", "faint": "0.7"}
    with mpl.rc_context({"text.parse_math": False}):
        axes.set_axisbelow(True)
        axes.set_title(label_of(figure.title, 80), fontsize="medium")
        if not figure.is_empty:
            draw_on(axes, figure, ink | {f"c{index}": f"C{index}" for index in range(8)})
            add_legend(axes, figure, axes.legend, ncols=1, fontsize="small")
        for text in axes.findobj(mpl.text.Text):
            text.set_parse_math(False)
    return axes


def draw_on(axes: Axes, figure: Figure, ink: Ink) -> None:
    kinds = {"bar": _bars, "histogram": _histogram, "heatmap": _heatmap, "network": _network, "pictures": _pictures}
    kinds.get(figure.kind, _lines_and_points)(axes, figure, ink)


def label_of(text: object, most: int = 28) -> str:
    return clipped(" ".join(printable(number(text) if isinstance(text, float) else str(text)).split()), most)


def size_of(figure: Figure) -> tuple[float, float]:
    """In inches."""
    if figure.kind == "bar":
        return 4.9, max(1.8, 0.9 + len(_categories(figure)) * (0.1 + 0.13 * len(figure.series)))
    return 4.9, 4.4 if figure.kind in ("network", "pictures") else 3.7 if figure.equal_axes else 3.1


def _coloured(figure: Figure, ink: Ink) -> Iterator[tuple[Series, str]]:
    palette = cycle(f"c{index}" for index in range(8))
    for series in figure.series:
        yield series, ink["faint" if series.muted else next(palette)]


def _floats(values: Any) -> Any:
    return np.array(values, dtype=float)


def _whiskers(series: Series) -> Any:
    if series.low is None or series.high is None:
        return None
    return np.maximum(0, [_floats(series.y) - _floats(series.low), _floats(series.high) - _floats(series.y)])


def _frame(axes: Axes, figure: Figure, ink: Ink, sideways: bool = False) -> None:
    """Labels, scales, ticks and guides. A sideways figure draws its y values along the horizontal axis."""
    along: dict[str, Any] = {"x": axes.yaxis, "y": axes.xaxis} if sideways else {"x": axes.xaxis, "y": axes.yaxis}
    for guide, dashes in zip(figure.guides, cycle(("--", ":", "-."))):
        line = axes.axvline if along[guide.axis] is axes.xaxis else axes.axhline
        line(guide.value, color=ink["soft"], linestyle=dashes, linewidth=1, label=_legend_label(guide.label))
    for key, label, scale in (("x", figure.x_label, figure.x_scale), ("y", figure.y_label, figure.y_scale)):
        axis, values = along[key], [value for series in figure.series for value in getattr(series, key)]
        axis.set_label_text(label_of(label, 64))
        if (sideways and key == "x") or any(isinstance(value, str) for value in values):
            continue
        axis.grid(True)
        if scale == "log" and any(value is not None and value > 0 for value in values):
            axes.set(**{f"{axis.axis_name}scale": "log"})
            low, high = axis.get_view_interval()
            steps = (1,) if high > 300 * low else (1, 2, 5) if high > 3 * low else None
            axis.set_major_locator(
                LogLocator(subs=steps, numticks=7 if steps == (1,) else 20) if steps else MaxNLocator(5)
            )
            axis.set_minor_formatter(NullFormatter())
            axis.set_tick_params(which="minor", length=0)
        else:
            axis.set_major_locator(
                MaxNLocator(6, steps=[1, 2, 5, 10], integer=all(not value or value % 1 == 0 for value in values))
            )
        axis.set_major_formatter(FuncFormatter(lambda tick, _: number(tick, 6) if abs(tick) < 1e7 else f"{tick:.6g}"))
    if figure.equal_axes:
        axes.set_aspect("equal", adjustable="datalim")


def _legend_label(text: str) -> str:
    # Matplotlib hides a label that starts with an underscore.
    return "\u200b" + label_of(text, 40) if text else ""


def add_legend(axes: Axes, figure: Figure, make: Callable[..., Legend], **placement: Any) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if len(labels) > 1 or (labels and any(guide.label for guide in figure.guides)):
        columns = max(1, min(len(labels), 66 // (max(map(len, labels)) + 6)))
        for handle in make(handles[:16], labels[:16], **{"ncols": columns} | placement).legend_handles:
            if handle is not None and hasattr(handle, "set_markersize"):
                handle.set(markersize=5, alpha=1)


def _name_points(axes: Axes, series: Series, **style: Any) -> None:
    for x, y, name in zip(series.x, series.y, series.names or [], strict=False):
        if name and x is not None and y is not None:
            axes.annotate(label_of(name, 18), (x, y), textcoords="offset points", fontsize=8, **style)


def _lines_and_points(axes: Axes, figure: Figure, ink: Ink) -> None:
    for series, colour in _coloured(figure, ink):
        named = any(isinstance(value, str) for value in series.x)
        x, y = [label_of(value, 14) for value in series.x] if named else _floats(series.x), _floats(series.y)
        mark, label = series.mark or ("points" if figure.kind == "scatter" else "line"), _legend_label(series.label)
        if mark == "points":
            size = float(np.clip(45 / np.sqrt(len(y) + 1), 2.2, 6))
            axes.plot(x, y, color=colour, label=label, markersize=size, alpha=0.6 if len(y) > 200 else 0.9, **_DOTS)
            if (whiskers := _whiskers(series)) is not None:
                axes.errorbar(x, y, whiskers, fmt="none", ecolor=colour, elinewidth=1)
        else:
            style = _LINE_STYLES.get(mark) or {"marker": "o" if len(y) <= 16 else "", "markersize": 3.5}
            axes.plot(x, y, color=colour, label=label, linewidth=1.7, **style)
            if series.low is not None and series.high is not None:
                step: Any = "post" if mark == "steps" else None
                axes.fill_between(
                    x, _floats(series.low), _floats(series.high), color=colour, alpha=0.16, linewidth=0, step=step
                )
        if not named:
            _name_points(axes, series, xytext=(4, 4))
    _frame(axes, figure, ink)


def _categories(figure: Figure) -> list[Any]:
    return list(dict.fromkeys(category for series in figure.series for category in series.x))[:40]


def _bars(axes: Axes, figure: Figure, ink: Ink) -> None:
    places = {category: place for place, category in enumerate(_categories(figure))}
    # Series with no category in common only colour the bars, and need no room side by side.
    grouped = sum(len(series.x) for series in figure.series) > len({x for series in figure.series for x in series.x})
    thickness = 0.74 / (len(figure.series) if grouped else 1)
    for order, (series, colour) in enumerate(_coloured(figure, ink)):
        middles = _floats([places.get(category) for category in series.x]) - 0.37 + thickness * (order * grouped + 0.5)
        axes.barh(middles, _floats(series.y), thickness * 0.92, color=colour, label=_legend_label(series.label))
        if (whiskers := _whiskers(series)) is not None:
            axes.errorbar(_floats(series.y), middles, xerr=whiskers, fmt="none", ecolor=ink["text"], elinewidth=1)
    axes.set_yticks(range(len(places)), map(label_of, places), color=ink["text"])
    axes.set_ylim(len(places) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    _frame(axes, figure, ink, sideways=True)


def _histogram(axes: Axes, figure: Figure, ink: Ink) -> None:
    alpha = 0.85 if len(figure.series) == 1 else 0.55
    for series, colour in _coloured(figure, ink):
        heights, label = np.nan_to_num(_floats(series.y)), _legend_label(series.label)
        axes.stairs(heights, _floats(series.x), fill=True, color=colour, alpha=alpha, label=label)
    _frame(axes, figure, ink)


def _heatmap(axes: Axes, figure: Figure, ink: Ink) -> None:
    """Strength is opacity, which reads on either background; sign is colour."""
    values = _floats([series.y for series in figure.series])
    strength = np.nan_to_num(np.abs(values) / (np.nanmax(np.abs(values)) or 1))
    colours = np.where((values < 0)[..., None], mpl.colors.to_rgba(ink["c1"]), mpl.colors.to_rgba(ink["c0"]))
    colours[..., 3] = 0.75 * strength
    axes.pcolormesh(colours, edgecolors=ink["card"], linewidth=0.5)
    if values.shape[1] <= 10 and values.shape[0] <= 14:
        for row, column in np.argwhere(np.isfinite(values)):
            axes.text(column + 0.5, row + 0.5, number(values[row, column], 2), ha="center", va="center", fontsize=8)
    for axis, names in ((axes.xaxis, figure.series[0].x), (axes.yaxis, [series.label for series in figure.series])):
        every = len(names) // 16 + 1
        axis.set_ticks(np.arange(0, len(names), every) + 0.5, [label_of(name, 18) for name in names[::every]])
    if sum(len(tick.get_text()) for tick in axes.get_xticklabels()) > 40:
        axes.tick_params(axis="x", labelrotation=90)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set(xlabel=label_of(figure.x_label, 64), ylabel=label_of(figure.y_label, 64))


def _network(axes: Axes, figure: Figure, ink: Ink) -> None:
    nodes = _floats([place for series in figure.series for place in zip(series.x, series.y, strict=True)])
    heaviest = max((abs(weight) for *_, weight in figure.links), default=0) or 1
    widest = 3.2 if len(figure.links) <= 60 else 1.6
    axes.add_collection(
        LineCollection(
            [nodes[[source, target]] for source, target, _ in figure.links],
            linewidths=[0.5 + widest * abs(weight) / heaviest for *_, weight in figure.links],
            colors=[ink["c1" if weight < 0 else "c0"] for *_, weight in figure.links],
            alpha=0.6,
        )
    )
    size = float(np.clip(34 / np.sqrt(len(nodes) + 1), 2.5, 8))
    plate = {"facecolor": ink["card"], "edgecolor": "none", "alpha": 0.7, "pad": 0.6}
    for series in figure.series:
        colour, label = ink["faint" if series.muted else "text"], _legend_label(series.label)
        axes.plot(_floats(series.x), _floats(series.y), color=colour, label=label, markersize=size, **_DOTS)
        _name_points(axes, series, xytext=(0, size / 2 + 3), ha="center", bbox=plate)
    axes.margins(x=0.15, y=0.06)
    axes.set_axis_off()


def _pictures(axes: Axes, figure: Figure, ink: Ink) -> None:
    columns = math.ceil(math.sqrt(len(figure.pictures)))
    rows = math.ceil(len(figure.pictures) / columns)
    for index, picture in enumerate(figure.pictures):
        row, column = divmod(index, columns)
        cell = axes.inset_axes((column / columns, 1 - (row + 0.8) / rows, 0.95 / columns, 0.8 / rows))
        cell.imshow(Image.open(io.BytesIO(base64.b64decode(picture.png))), cmap="gray", vmin=0, vmax=255)
        cell.set(xticks=[], yticks=[])
        cell.set_xlabel(label_of(picture.label, 18), fontsize=7, labelpad=1)
    axes.set_axis_off()
