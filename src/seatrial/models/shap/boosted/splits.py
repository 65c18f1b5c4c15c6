"""Any library's trees in one form, and the side that a row takes at each of their splits."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seatrial.models.shap.coding import Flags, Floats, Indices

_ZERO = 1e-35
"""LightGBM's."""


class Unsolvable(Exception):
    """The model has a part that is not a tree with constant leaves."""


class Threshold(NamedTuple):
    """Values above `value` go right."""

    column: int
    value: float
    gap_right: bool
    zero_is_gap: bool = False


class Membership(NamedTuple):
    """The categories with these codes go right, and all others left."""

    column: int
    codes: frozenset[int]
    gap_right: bool


@dataclass(frozen=True, slots=True, eq=False)
class Crossing:
    """Several columns crossed into one table. A row's cell is the sum of an offset for each."""

    offsets: dict[int, Callable[[Floats], Indices]]
    """By column, from its values to its offset."""


@dataclass(frozen=True, slots=True, eq=False)
class Combination:
    """A split on several columns at once, as CatBoost makes on the target statistics of combined categories."""

    crossing: Crossing
    right: Flags
    """For each cell."""


Split = Threshold | Membership | Combination


@dataclass(slots=True)
class Forest:
    """Trees as they are read. Each adds to one `group`: a class's score, or the only one."""

    precision: type[np.floating[Any]] = np.float64
    """What the library rounds values to."""
    missing: float = np.nan
    """A value that it takes for a gap."""
    roots: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    splits: list[Split | None] = field(default_factory=list)
    children: list[Any] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)

    def add(self, group: int, splits: list[Split | None], left: Any, right: Any, values: Any) -> None:
        """A tree's nodes, the root first. A leaf has no split, and only a leaf's value counts."""
        self.roots.append(len(self.splits))
        self.groups.append(group)
        self.children.append(np.column_stack([left, right]) + len(self.splits))
        self.splits += splits
        self.values.append(np.asarray(values, dtype=np.float64))

    def add_nested(self, group: int, root: Any, read: Callable[[Any], tuple[Split, Any, Any] | float]) -> None:
        """`read` gives a node's split and its left and right child, or a leaf's value."""
        nodes, lines = [root], []
        for node in nodes:
            if isinstance(parts := read(node), tuple):
                lines.append((parts[0], len(nodes), len(nodes) + 1, 0.0))
                nodes += parts[1:]
            else:
                lines.append((None, 0, 0, parts))  # type: ignore[arg-type]
        splits, *rest = zip(*lines, strict=True)
        self.add(group, list(splits), *rest)


class Points(NamedTuple):
    """Rows, as far as the trees can tell them apart."""

    sides: NDArray[np.uint8]
    """(rows, splits on one column): 1 for right."""
    offsets: NDArray[np.int32]
    """(rows, columns of all crossings)"""
    digests: NDArray[np.uint64]
    """(rows, players), equal where no split tells two values apart."""


class Splitter:
    """Numbers a forest's distinct splits, those on one column first, and applies them to rows."""

    def __init__(self, forest: Forest, owner: Indices) -> None:
        self.precision, self.missing = forest.precision, forest.missing
        distinct = [split for split in dict.fromkeys(forest.splits) if split is not None]
        self.combinations = [split for split in distinct if isinstance(split, Combination)]
        self._by_column: dict[tuple[int, type], list[Any]] = defaultdict(list)
        for split in distinct:
            if not isinstance(split, Combination):
                self._by_column[split.column, type(split)].append(split)
        self.simple = [split for splits in self._by_column.values() for split in splits]
        self.crossings = list(dict.fromkeys(split.crossing for split in self.combinations))
        self.parts = [part for crossing in self.crossings for part in crossing.offsets.items()]
        columns = [split.column for split in self.simple] + [column for column, _ in self.parts]
        self.features, players = np.unique(owner[np.array(columns, dtype=np.intp)], return_inverse=True)
        """`features` are those that some split uses. The players are their positions there."""
        self.split_player, self.part_player = np.split(players, [len(self.simple)])
        self._salts = np.random.default_rng(0).integers(2**64, size=len(columns), dtype=np.uint64)
        self._rules = [
            (column, (_thresholds if kind is Threshold else _memberships)(splits))
            for (column, kind), splits in self._by_column.items()
        ]

    def points(self, encoded: Floats) -> Points:
        rounded = encoded.astype(self.precision)
        columns = np.where(rounded == self.precision(self.missing), np.nan, rounded).astype(np.float64).T
        distinct = {
            column: np.unique(columns[column], return_inverse=True)
            for column, _ in dict(self._rules + self.parts).items()
        }
        sides = np.empty((len(encoded), len(self.simple)), np.uint8)
        offsets = np.empty((len(self.parts), len(encoded)), np.int32)
        digests, start = np.zeros((len(self.features), len(encoded)), np.uint64), 0
        for column, rule in self._rules:
            values, inverse = distinct[column]
            right = rule(values)
            span = slice(start, start := start + right.shape[1])
            sides[:, span] = right[inverse]
            digests[self.split_player[span.start]] += (right @ self._salts[span])[inverse]
        for at, (column, offset) in enumerate(self.parts):
            values, inverse = distinct[column]
            offsets[at] = offset(values)[inverse]
            digests[self.part_player[at]] += offsets[at].astype(np.uint64) * self._salts[start + at]
        return Points(sides, np.ascontiguousarray(offsets.T), np.ascontiguousarray(digests.T))


def _thresholds(splits: list[Threshold]) -> Callable[[Floats], Flags]:
    _, limits, gap_right, zero_is_gap = map(np.array, zip(*splits, strict=True))

    def right(values: Floats) -> Flags:
        values = values[:, None]
        return np.where(np.isnan(values) | (zero_is_gap & (np.abs(values) <= _ZERO)), gap_right, values > limits)

    return right


def _memberships(splits: list[Membership]) -> Callable[[Floats], Flags]:
    known = np.array(sorted({code for split in splits for code in split.codes}), dtype=np.float64)
    table = np.zeros((len(known) + 2, len(splits)), dtype=bool)
    for at, split in enumerate(splits):
        table[np.searchsorted(known, list(split.codes)), at], table[-1, at] = True, split.gap_right

    def right(values: Floats) -> Flags:
        codes = np.trunc(values)
        lines = np.where(np.isin(codes, known), np.searchsorted(known, codes), len(known))
        return table[np.where(np.isnan(values), -1, lines)]

    return right
