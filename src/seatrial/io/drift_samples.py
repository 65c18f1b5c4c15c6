"""The two files of a drift test: as point files are read, but with their text columns and gaps."""

from pathlib import Path

import pandas as pd

from seatrial.io.point_columns import Part, kept_columns
from seatrial.io.points import PointFormat, read_parts
from seatrial.io.tables import DataTable


def read_samples(batch: Path, reference: Path, stated: PointFormat) -> list[pd.DataFrame]:
    """Two frames whose columns are in one order. Only the first that has names keeps them."""
    files = read_parts([batch, reference], stated)
    parts, kept = [part for _, part in files], kept_columns(files, stated.drop, stated.by_position)
    frames = [_frame(part, columns) for part, columns in zip(parts, kept, strict=True)]
    if isinstance(parts[0], DataTable) and isinstance(parts[1], DataTable):
        for pair in zip(*kept, strict=False):
            if all(name in frame for name, frame in zip(pair, frames, strict=True)):
                cells = [frame[name] for name, frame in zip(pair, frames, strict=True)]
                # Codes such as 1, 2 and "3+" are text in one file, and numbers in another that lacks the last.
                if len({each.dtype.kind in "if" for each in cells if each.notna().any()}) > 1:
                    frames[0][pair[0]] = parts[0].labels(pair[0], allow_missing=True)
                    frames[1][pair[1]] = parts[1].labels(pair[1], allow_missing=True)
    unnamed = 1 if isinstance(parts[0], DataTable) or not isinstance(parts[1], DataTable) else 0
    frames[unnamed].columns = pd.RangeIndex(frames[unnamed].shape[1])
    return frames


def _frame(part: Part, columns: list[str]) -> pd.DataFrame:
    if isinstance(part, DataTable):
        return part.frame(columns)
    values = part if len(columns) == part.shape[1] else part[:, list(map(int, columns))]
    return pd.DataFrame(values, columns=columns, copy=False)
