"""From labels to groups, and from the user's bounds, or the groups' shares, to quotas."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_numpy
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing, suggestion
from seatrial.core.wording import count
from seatrial.data.fair_centers.quotas import Quotas, require_satisfiable
from seatrial.data.fair_centers.scans import Rows

MISSING = "(missing)"
MAX_GROUPS = 500
MAX_TYPES = 2_000
Bounds = Mapping[Any, tuple[int | None, int | None]]
Combination = tuple[str, ...]
_FEWER = "Group by columns of a few categories each; put a measurement into bands first."


@dataclass(frozen=True, slots=True)
class Labels:
    """The groups of some rows: each row's code points to its labels, one from each column."""

    columns: tuple[str, ...]
    combinations: list[Combination]
    codes: Rows

    @classmethod
    def of(cls, groups: Any, rows: int, name: str = "groups") -> "Labels":
        """Only the suppliers' `groups` are limited in number, since only they make quotas."""
        if groups is None:
            return cls(("group",), [("all",)], np.zeros(rows, dtype=np.int64))
        columns = _columns(groups, rows, name)
        combinations: list[Combination] = [()]
        codes = np.zeros(rows, dtype=np.int64)
        for title, column in columns.items():
            indices, values = pd.factorize(column, use_na_sentinel=False)
            codes, pairs = (
                pd.factorize(codes * len(values) + indices) if combinations[0] else (indices, range(len(values)))
            )
            if name == "groups":
                require_within(len(values), MAX_GROUPS, where=f'column "{title}"', unit="groups", remedy=_FEWER)
                _require_few_types(len(pairs), columns)
            labels = [label_of(value) for value in values]
            combinations = [(*combinations[pair // len(values)], labels[pair % len(values)]) for pair in pairs]
        return cls(tuple(columns), combinations, codes)

    def count_into(self, census: Counter[Combination]) -> None:
        for combination, size in zip(self.combinations, np.bincount(self.codes), strict=True):
            census[combination] += int(size)
        _require_few_types(len(census), self.columns)

    def types(self, census: Counter[Combination]) -> Rows:
        """Each row's type: the index of its combination among all, sorted."""
        indices = {combination: index for index, combination in enumerate(sorted(census))}
        return np.array([indices[combination] for combination in self.combinations], dtype=np.int64)[self.codes]


def _require_few_types(types: int, columns: Iterable[str]) -> None:
    require_within(types, MAX_TYPES, where=listing(columns), unit="combinations of groups", remedy=_FEWER)


def _columns(groups: Any, rows: int, name: str) -> dict[str, Any]:
    if isinstance(groups, pd.Series):
        groups = groups.to_frame("group" if groups.name is None else groups.name)
    if not isinstance(groups, pd.DataFrame | Mapping):
        # NumPy would turn a NaN among strings into the word.
        array = np.array(groups, dtype=object) if isinstance(groups, list | tuple) else as_numpy(groups)
        if array.ndim not in (1, 2):
            raise InputError(f"{name}: expected a label for each row, found {groups!r:.60}.\nGive the column itself.")
        groups = {"group": array} if array.ndim == 1 else dict(enumerate(array.T))
    columns = {
        str(title): pd.Series(column, dtype=object) if isinstance(column, list) else column
        for title, column in groups.items()
    }
    lengths = {len(column) for column in columns.values()}
    if lengths != {rows}:
        labels = count(max(lengths - {rows}, default=0), "label")
        raise InputError(f"{name}: found {labels} for {count(rows, 'row')}.\nGive each row a label in each column.")
    return columns


def label_of(value: Any) -> str:
    if pd.isna(value):
        return MISSING
    # One gap turns a column of codes into floats.
    return str(int(value) if isinstance(value, float | np.floating) and float(value).is_integer() else value)


def make_quotas(
    columns: Sequence[str],
    census: Counter[Combination],
    k: int,
    bounds: Bounds | None,
    slack: float,
    exact_labels: bool,
) -> Quotas:
    """Quotas that some k suppliers meet, or an error that names the conflict."""
    combinations, total = sorted(census), census.total()
    if k > total:
        raise InputError(
            f"cannot choose {count(k, 'center')} from n_samples={total} suppliers.\nAsk for at most {total:,}."
        )
    groups = [(column, label) for at, column in enumerate(columns) for label in sorted({each[at] for each in census})]
    require_within(len(groups), MAX_GROUPS, where=listing(columns), unit="groups", remedy=_FEWER)
    indices = {group: index for index, group in enumerate(groups)}
    groups_of = np.array([[indices[group] for group in zip(columns, each, strict=True)] for each in combinations])
    type_sizes = np.array([census[each] for each in combinations])
    sizes = np.bincount(groups_of.ravel(), np.repeat(type_sizes, len(columns))).astype(np.int64)
    if not exact_labels:
        _require_one_spelling(groups)
    if bounds:
        low, high = _stated(bounds, groups, k)
    else:
        # In floats, 1.2 * 10 * 0.25 is a hair from 3 and could be rounded the wrong way.
        give, shares = Fraction(str(slack)), [Fraction(k * int(size), total) for size in sizes]
        low = [math.floor((1 - give) * share) for share in shares]
        high = [math.ceil((1 + give) * share) for share in shares]
    high = [min(most, k, int(size)) for most, size in zip(high, sizes, strict=True)]
    for (column, label), least, size in zip(groups, low, sizes, strict=True):
        if least > min(size, k):
            short = f"the group has {count(size, 'supplier')}" if least > size else f"k is {k}"
            raise InputError(
                f'the bounds cannot be met: "{column}={label}" needs at least {count(least, "center")}, '
                f"but {short}.\nLower its bound."
            )
    quotas = Quotas(k, groups, groups_of, type_sizes, np.array(low), np.array(high))
    require_satisfiable(quotas)
    return quotas


def missing_labels(groups: pd.DataFrame) -> list[str]:
    """A caution for each column of `FairCenters.groups_` that has gaps."""
    return [
        f'column "{column}" is empty in {count(size, "row")}; they count as the group "{MISSING}".'
        for column, size in groups.loc[groups["group"] == MISSING, ["column", "suppliers"]].to_numpy()
    ]


def _require_one_spelling(groups: list[tuple[str, str]]) -> None:
    spellings: dict[tuple[str, str], str] = {}
    for column, label in groups:
        if (twin := spellings.setdefault((column, label.casefold().strip()), label)) != label:
            raise InputError(
                f'groups, column "{column}": {listing([twin, label])} differ only in case or spacing.\n'
                f"Spell them alike, or give {argument('exact_labels', True)} if they are different groups."
            )


def _stated(bounds: Bounds, groups: list[tuple[str, str]], k: int) -> tuple[list[int], list[int]]:
    low, high, named = [0] * len(groups), [k] * len(groups), set()
    for name, ends in bounds.items():
        index = _find(name, groups)
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2
        if not is_pair or not all(end is None or (isinstance(end, Integral) and int(end) >= 0) for end in ends):
            raise InputError(f'the bounds of "{name}": expected two counts, found {ends!r}.\nGive (least, most).')
        if index in named:
            raise InputError(f'the bounds of "{"=".join(groups[index])}" are given twice.\nKeep one.')
        named.add(index)
        low[index] = int(ends[0] or 0)
        high[index] = max(k, low[index]) if ends[1] is None else int(ends[1])
        if low[index] > high[index]:
            raise InputError(
                f'the bounds cannot be met: "{name}" needs at least {ends[0]} and at most {ends[1]}.\n'
                "Put the lower bound first."
            )
    return low, high


def _find(name: Any, groups: list[tuple[str, str]]) -> int:
    """A group named by its label, by "column=label", or by the pair."""
    text = "=".join(map(label_of, name)) if isinstance(name, tuple) else label_of(name)
    full = ["=".join(group) for group in groups]
    matches = [full.index(text)] if text in full else [at for at, (_, label) in enumerate(groups) if label == text]
    if not matches:
        known = full if any(text.startswith(f"{column}=") for column, _ in groups) else [label for _, label in groups]
        raise InputError(f'the bounds name "{text}", but no supplier is in such a group.\n{suggestion(text, known)}')
    if len(matches) > 1:
        raise InputError(
            f'the bounds name "{text}", a label of several columns.\n'
            f"Write one of {listing(full[at] for at in matches)}."
        )
    return matches[0]
