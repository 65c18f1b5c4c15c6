"""How many centers each group may have, and whether any choice meets all of that at once."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from seatrial.core.errors import InputError, clipped, listing
from seatrial.data.fair_centers.scans import Rows

_SOLVER_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Quotas:
    """A supplier's *type* is its set of groups, one from each column. With one column, types are the groups."""

    k: int
    groups: list[tuple[str, str]]
    """Each group's column and label."""
    groups_of: Rows
    """(types, columns): the groups of each type."""
    sizes: Rows
    """The suppliers of each type."""
    low: Rows
    high: Rows

    @property
    def overlap(self) -> bool:
        return self.groups_of.shape[1] > 1

    @property
    def binding(self) -> bool:
        """Whether any k suppliers could break a bound."""
        sizes = self.membership() @ self.sizes
        return bool(
            (self.low > np.maximum(0, self.k - self.sizes.sum() + sizes)).any()
            or (self.high < np.minimum(sizes, self.k)).any()
        )

    def membership(self) -> Rows:
        """(groups, types): 1 where the type is in the group."""
        matrix = np.zeros((len(self.groups), len(self.sizes)), dtype=np.int64)
        matrix[self.groups_of, np.arange(len(self.sizes))[:, None]] = 1
        return matrix

    def counts(self, types: Rows) -> Rows:
        """How many of these suppliers each group has."""
        return np.bincount(self.groups_of[types].ravel(), minlength=len(self.groups))

    def met_by(self, types: Rows) -> bool:
        counts = self.counts(types)
        return bool(((self.low <= counts) & (counts <= self.high)).all())

    def lifted(self) -> "Quotas":
        """The same suppliers as one group, with no bounds."""
        one = np.zeros((1, 1), dtype=np.int64)
        return Quotas(self.k, [("group", "all")], one, self.sizes.sum(keepdims=True), one[0], one[0] + self.k)


def type_counts(quotas: Quotas, reach: NDArray[np.bool_] | None = None) -> Rows | None:
    """Counts of each type that meet the quotas and leave each pivot a place of a type that it can `reach`, if any do.

    Branch and bound over the counts is the parameterised search: there are at most types^k of them. The pivots' places
    are a flow, which is whole once the counts are.
    """
    types = len(quotas.sizes)
    reach = np.zeros((0, types), dtype=bool) if reach is None else reach
    pivot, kind = np.nonzero(reach)
    ones, links = np.ones(len(kind)), np.arange(len(kind))
    matrix = sparse.block_array(
        [
            [sparse.coo_array(np.vstack([np.ones(types), quotas.membership()])), None],
            [sparse.eye_array(types), sparse.coo_array((-ones, (kind, links)), shape=(types, len(kind)))],
            [None, sparse.coo_array((ones, (pivot, links)), shape=(len(reach), len(kind)))],
        ]
    )
    least = np.concatenate([[quotas.k], quotas.low, np.zeros(types), np.ones(len(reach))])
    most = np.concatenate([[quotas.k], quotas.high, np.full(types, np.inf), np.ones(len(reach))])
    answer = milp(
        np.zeros(types + len(kind)),
        constraints=LinearConstraint(matrix, least, most),
        integrality=np.arange(types + len(kind)) < types,
        bounds=Bounds(0, np.concatenate([quotas.sizes, ones])),
        options={"time_limit": _SOLVER_SECONDS},
    )
    if answer.x is not None:
        return np.rint(answer.x[:types]).astype(np.int64)
    # Only "infeasible" is a proof. A solver that gave up has shown nothing.
    if answer.status != 2:
        raise InputError(
            f"the bounds on {types:,} combinations of groups could not be decided ({answer.message}).\n"
            "Group by fewer columns, or widen the bounds."
        )
    return None


def require_satisfiable(quotas: Quotas) -> None:
    for column in dict.fromkeys(column for column, _ in quotas.groups):
        own = [index for index, group in enumerate(quotas.groups) if group[0] == column]
        if (least := quotas.low[own].sum()) > quotas.k:
            raise InputError(
                f'the bounds cannot be met: the lower bounds of "{column}" add up to {least}, over k = {quotas.k} '
                f"({_terms(quotas, own, quotas.low)}).\nLower one, or raise k."
            )
        if (most := quotas.high[own].sum()) < quotas.k:
            raise InputError(
                f'the bounds cannot be met: the upper bounds of "{column}", cut to the groups\' sizes, add up to '
                f"{most}, under k = {quotas.k} ({_terms(quotas, own, quotas.high)}).\nRaise one, or lower k."
            )
    if quotas.overlap and type_counts(quotas) is None:
        raise InputError(
            f"the bounds cannot be met: no {quotas.k} suppliers have {' and '.join(_conflict(quotas))}.\n"
            "Loosen one of these."
        )


def _terms(quotas: Quotas, indices: list[int], ends: Rows) -> str:
    return ", ".join(f"{ends[at]} of {listing([quotas.groups[at][1]])}" for at in indices if ends[at]) or "none of any"


def _conflict(quotas: Quotas) -> list[str]:
    """Bounds that conflict, and no longer do without any one of them."""
    kept = []
    for end, words, free in (("low", "at least", 0), ("high", "at most", quotas.k)):
        for index, group in enumerate(quotas.groups):
            ends = getattr(quotas, end).copy()
            if (bound := ends[index]) != free:
                ends[index] = free
                looser = replace(quotas, low=ends) if end == "low" else replace(quotas, high=ends)
                if type_counts(looser) is None:
                    quotas = looser
                else:
                    kept.append(f'{words} {bound} of "{clipped("=".join(group))}"')
    return kept
