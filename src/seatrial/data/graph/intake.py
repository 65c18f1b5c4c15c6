"""A caller's table as numbers, and what is wrong with it. Nothing is left out in silence."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.arguments import argument, with_flag
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing
from seatrial.core.wording import count
from seatrial.data.graph.network import Network
from seatrial.data.graph.sample import Flags, Floats, Indices

MIN_ROWS, FEW_ROWS = 5, 50
MAX_COLUMNS = 10_000
MOST_CATEGORIES, _FEWEST_IN_A_CATEGORY = 100, 10
_MOST_INDICATOR_CELLS = 200_000_000


def encoded(
    frame: pd.DataFrame, *, allow_text: bool, allow_categories: bool
) -> tuple[pd.DataFrame, list[Hashable], list[int]]:
    """The table as numbers, the names of its free text, which becomes zeros, and the indices of its nominal columns.

    Ordered categories become their ranks, two-valued text 0 and 1, and a nominal column codes, with one for a gap.
    """
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise InputError(f"X: more than one column is named {listing(repeated)}.\nRename or remove one.")
    indices = [index for index, kind in enumerate(frame.dtypes) if not pd.api.types.is_numeric_dtype(kind)]
    if not indices:
        return frame, [], []
    frame, texts, nominal = frame.copy(deep=False), [], []
    for index in indices:
        column = frame.iloc[:, index]
        if column.dtype == object and pd.api.types.is_numeric_dtype(numbers := column.convert_dtypes()):
            frame.isetitem(index, numbers)
            continue
        ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
        codes, values = pd.factorize(column if ordered else column.astype("str"), sort=True)
        if len(values) > 2 and not ordered:
            counts = np.bincount(codes[codes >= 0])
            if allow_categories and 2 * counts[_is_common(counts)].sum() > counts.sum():
                nominal.append(index)
                codes += 1
            else:
                texts.append(frame.columns[index])
                codes[:] = 0
        frame.isetitem(index, np.where(codes < 0, np.nan, codes))
    if texts and not allow_text:
        how, batch = with_flag("drop", listing(texts[:1])) or ", make it an ordered categorical", argument("batch")
        expected = f"up to {MOST_CATEGORIES} recurring categories" if allow_categories else "two values"
        raise InputError(
            f"X: expected numbers or {expected} in each column, found other text, ids or dates in {listing(texts)}.\n"
            f"Leave such a column out{how}, or, if it names each row's experiment or site, give it to {batch}."
        )
    return frame, texts, nominal


def _is_common(counts: Indices) -> Flags:
    """The categories that have enough rows to be estimated."""
    is_common: Flags = counts >= np.clip(counts.sum() // 20, 2, _FEWEST_IN_A_CATEGORY)
    is_common[np.argsort(-counts, kind="stable")[MOST_CATEGORIES:]] = False
    return is_common


def merge_rare(columns: Floats, nominal: list[int], names: Sequence[Hashable], cautions: list[str]) -> None:
    """Give the rare categories of each nominal column one code, in place.

    Codes then count in order of first appearance, so that a copy under other names has the same.
    """
    merged, indicators = [], 0
    for index in nominal:
        codes = pd.factorize(columns[index])[0]
        is_common = _is_common(counts := np.bincount(codes))
        if is_common.any() and not is_common.all():
            # Too few to stand even together, they join the smallest of the others.
            if counts[~is_common].sum() < _FEWEST_IN_A_CATEGORY and is_common.sum() > 2:
                is_common[np.flatnonzero(is_common)[counts[is_common].argmin()]] = False
            merged += [names[index]] * int((~is_common).sum() > 1)
        columns[index] = pd.factorize(np.where(is_common[codes], codes, -1))[0]
        indicators += int(columns[index].max())
    if merged:
        cautions.append(f"The rarest categories count as one in {listing(merged, 6)}.")
    remedy = "Leave out the columns with the most categories, or give a sample of the rows."
    require_within(
        indicators,
        min(MAX_COLUMNS, _MOST_INDICATOR_CELLS // columns.shape[1]),
        where="X",
        unit="categories",
        remedy=remedy,
    )


def complete_rows(columns: Floats, names: Sequence[Hashable], cautions: list[str], *, drop: bool) -> Flags | None:
    """Which rows of (p, n) columns have no gap, or `None` if all. A column that is all gaps becomes a constant."""
    if np.isfinite(columns).all():
        return None
    if (infinite := np.isinf(columns)).any():
        row, column = np.argwhere(infinite.T)[0]
        raise InputError(
            f'X, row {row}, column "{names[column]}": expected a finite number, found {columns[column, row]}.\n'
            "Remove the row or fill in the value."
        )
    gaps = np.isnan(columns)
    empty = gaps.all(axis=1)
    columns[empty], gaps[empty] = 0.0, False
    complete: Flags = gaps.sum(axis=0) == 0
    if complete.all():
        return None
    lost, worst = int((~complete).sum()), [names[index] for index in np.argsort(-gaps.sum(axis=1), kind="stable")]
    if not drop:
        row = int(complete.argmin())
        name = listing([names[int(gaps[:, row].argmax())]])
        raise InputError(
            f"X, row {row}, column {name}: the value is missing or NaN ({count(lost, 'row')} with a gap in all).\n"
            f"Use only the complete rows with {argument('missing', 'drop')}, or leave the column out"
            f"{with_flag('drop', name)}."
        )
    where = listing(worst[: int(gaps.any(axis=1).sum())], 4)
    if complete.sum() < MIN_ROWS:
        raise InputError(
            f"Only {complete.sum()} of the {len(complete):,} rows are complete, and a graph needs {MIN_ROWS}.\n"
            f"Leave out the columns with the most gaps: {where}."
        )
    cautions.append(f"Left out {lost:,} of the {len(complete):,} rows, for a gap in {where} (the most gaps first).")
    return complete


def batch_rows(batch: Any, rows: int, complete: Flags | None) -> list[Indices]:
    """The rows of each batch, counted among the complete ones."""
    labels = np.asarray(batch, dtype=object)
    if labels.shape != (rows,):
        raise InputError(f"batch: expected one label for each of the {rows:,} rows, found shape {labels.shape}.")
    codes = pd.factorize(labels)[0]
    if (codes < 0).any():
        raise InputError(f"batch, row {codes.argmin()}: the label is missing.\nFill it in, or remove the row.")
    codes = codes if complete is None else codes[complete]
    order = codes.argsort(kind="stable")
    batches = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    if len(codes) - len(batches) < MIN_ROWS - 1:
        raise InputError(
            f"{len(codes):,} rows in {count(len(batches), 'batch', 'batches')} leave too few to compare within one.\n"
            "Name the batches by a column whose values many rows share."
        )
    return batches


def two_valued(columns: Floats) -> Flags:
    """Which columns hold at most two values."""
    # Three different values at the top settle it for nearly every measured column.
    first, second, third = columns[:, :3].T
    binary = (first == second) | (second == third) | (first == third)
    for index in np.flatnonzero(binary):
        column = columns[index]
        binary[index] = ((column == column.min()) | (column == column.max())).all()
    return binary


def broken_assumptions(network: Network, names: Sequence[Hashable], *, ranks: bool) -> Iterator[str]:
    """Signs, after the search, that the table does not meet the method's assumptions."""
    sample, nodes = network.sample, len(names)
    columns, rows = sample.columns, sample.freedom + 1

    def named(chosen: Flags) -> str:
        return listing([names[index] for index in np.flatnonzero(chosen).tolist()], 6)

    if rows < FEW_ROWS:
        yield f"There are only {rows} rows to go on, so any but the strongest edges will be missed."
    elif nodes:
        some = columns[:: nodes // 25 + 1]
        if (alike := np.einsum("ij,ij->", some[:, 1:], some[:, :-1]) / len(some)) > 0.2 + 2 / np.sqrt(rows):
            yield (
                f"Each row resembles the one before it (correlation {alike:.2f}). Unless the table was merely sorted, "
                "its rows are not independent, which makes false edges: name the batches, or difference a time series."
            )
        if not ranks and (wild := np.maximum(columns.max(axis=1), -columns.min(axis=1)) ** 2 > 0.5).any():
            yield f"One row holds most of the variance of {named(wild)}, and can hide edges. Use the copula family."
    if (exact := (network.noise > 0) & (network.noise < 1e-7)).any():
        yield (
            f"Other columns fix {named(exact)} exactly, as parts fix a total, so the edges and weights there mean "
            "little. Leave out one column of each such set."
        )
    if (crowded := network.noise == 0).any():
        yield f"There are too few rows to weigh the neighbours of {named(crowded)} against each other."
    edges, pairs = int(network.degree.sum()) // 2, nodes * (nodes - 1) // 2
    if nodes >= 8 and edges > 0.6 * pairs:
        yield (
            f"The graph holds {edges:,} of the {pairs:,} possible edges. Stacked batches, or a cause that no column "
            "records, make a graph this full: name the batches, if there are any."
        )
