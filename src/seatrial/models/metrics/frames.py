"""Scores in memory. They go through the same steps as a file's table."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError, listing, suggestion
from seatrial.core.estimate import Range
from seatrial.core.result import Better
from seatrial.models.metrics.collector import Collector, ScoreLayout
from seatrial.models.metrics.report import ScoreSummary
from seatrial.models.metrics.table import add_table


def summarize_scores(
    scores: pd.DataFrame | Mapping[str, Any],
    *,
    item: str | None = None,
    columns: Sequence[str] = (),
    ranges: Mapping[str, Range] | None = None,
    cluster: str | None = None,
    same_order: bool = False,
    figures: bool = False,
    better: Better | None = None,
    groups: Sequence[str] = (),
    min_group_size: int = 1,
    percentiles: Sequence[float] = (),
) -> ScoreSummary:
    """The mean of each column of scores, with a 95% interval. An item without a score counts against its metric.

    Args:
        scores: A data frame with a row for each item, or each metric's scores as a list or by item.
        item: The column that names the items. By default an index of names, else an id, else the prompt.
        columns: The columns to average. By default, all that hold scores.
        ranges: The least and the greatest possible score, by metric.
        cluster: The column whose rows are repeats of one item, and count as one draw.
        same_order: Whether unnamed items stand in the same order in every run, so that a baseline pairs by position.
        figures: Whether the only row holds finished figures, and not the scores of one item.
        better: "higher" or "lower", for the scores whose names do not say which is better.
        groups: The columns by whose values each figure is broken down. A gap is a group.
        min_group_size: Groups of fewer rows are left out of the `worst_group` figures.
        percentiles: Percentiles of each score to give too: 95 gives `latency_p95`.

    >>> summarize_scores({"accuracy": {"q1": 1, "q2": 1, "q3": 1, "q4": 0}}).metrics["accuracy"].value
    0.75
    """
    try:
        frame = pd.DataFrame(scores).rename(columns=str)
        is_keyed = isinstance(scores, Mapping) and any(isinstance(each, Mapping) for each in scores.values())
        if frame.index.nlevels > 1:
            frame = frame.reset_index()
        elif is_keyed or frame.index.name is not None or frame.index.dtype.kind != "i":
            frame = frame.reset_index(names=str(frame.index.name or "item"))
            item = item or frame.columns[0]
    except (TypeError, ValueError) as error:
        raise InputError(f"scores: expected a score for each item of each metric ({error}).") from error
    if frame.empty or not frame.columns.is_unique:
        raise InputError(f"scores has {len(frame):,} rows of {listing(frame.columns)}.\nGive rows, and unique names.")
    stated: dict[Any, Range] = dict(ranges or {})
    if empty := [name for name, (low, high) in stated.items() if not low < high]:
        raise InputError(f"ranges: the range of {listing(empty)} is empty.\nGive its least and its greatest score.")
    require_choice((None, "higher", "lower"), better=better)
    layout = ScoreLayout(
        item=item,
        columns=columns,
        cluster=cluster,
        ranges=stated,
        same_order=same_order,
        figures=figures,
        better=better,
        groups=[groups] if isinstance(groups, str) else groups,
        min_group_size=min_group_size,
        percentiles=percentiles,
    )
    add_table(collector := Collector("scores", layout), _FrameTable(frame))
    about = {"about": "As given." if figures else "The mean of the items' scores."}
    found = collector.finish()
    metrics = {name: each if each.about else each.model_copy(update=about) for name, each in found.metrics.items()}
    return ScoreSummary(metrics, found.groups, min_group_size)


class _FrameTable:
    """A data frame as a `ScoreTable`."""

    name, named, stated_text = "scores", True, set[str]()

    def __init__(self, frame: pd.DataFrame):
        self._frame, self.columns = frame, list(frame.columns)

    def __len__(self) -> int:
        return len(self._frame)

    def lookup(self, column: str) -> str | None:
        alike = (each for each in self.columns if each.casefold() == column.casefold())
        return column if column in self.columns else next(alike, None)

    def find(self, column: str) -> str:
        if (spelt := self.lookup(column)) is None:
            raise InputError(f'scores has no column "{column}".\n{suggestion(column, self.columns)}')
        return spelt

    def place(self, row: int, column: str | None = None) -> str:
        return f"scores, row {row}" + (f', column "{column}"' if column else "")

    def values(self, column: str) -> list[Any]:
        cells = self._frame[self.find(column)].convert_dtypes()
        cells = (cells.astype("string") if cells.dtype.kind == "M" else cells).astype(object)
        return [
            None if isinstance(cell, str) and not cell.strip() else cell for cell in cells.where(cells.notna(), None)
        ]

    def labels(self, column: str, *, allow_missing: bool = False) -> NDArray[np.object_]:
        labels = [None if cell is None else str(cell).strip() for cell in self.values(column)]
        if not allow_missing and None in labels:
            raise InputError(f"{self.place(labels.index(None), column)}: the cell is empty.\nFill it in.")
        return np.array(labels, dtype=object)

    def parsed(self, column: str) -> SimpleNamespace:
        cells = pd.Series(self.values(column), dtype=object)
        values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64)
        return SimpleNamespace(values=values, unreadable=np.flatnonzero(np.isnan(values) & cells.notna()))

    def numbers(self, columns: Sequence[str], *, allow_missing: bool = False) -> NDArray[np.float64]:
        return self._frame[list(map(self.find, columns))].to_numpy(np.float64)

    def is_numeric(self, column: str) -> bool:
        return self._frame[column].explode().dropna().infer_objects().dtype.kind in "iuf"
