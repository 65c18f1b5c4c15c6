"""Exact Shapley values for a model that is a sum of trees, with no call to the model.

A mix of a row x and a background row b reaches a leaf when it takes from x the a features on which b leaves the path,
and from b the c features on which x does. That game pays each of the first a!c!/(a+c)!/a of the leaf's value, and
charges each of the others a!c!/(a+c)!/c. The loops run over background rows or coalitions, so that they vectorise.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.special import comb
from sklearn import ensemble, tree

from seatrial.engines.model_columns import FORESTS
from seatrial.models.shap.coding import Flags, Floats, Indices

_MOST_SLOTS = 62
_MOST_TALLIED_SLOTS = 16
# Every leaf is visited for every row. In larger trees that is slower than asking the model.
_MOST_LEAVES_A_TREE = 1024
_TAKEN = np.arange(_MOST_SLOTS + 1)
_SHARES = 1 / comb(_TAKEN[:, None] + _TAKEN, _TAKEN)
_SINGLE = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor, tree.ExtraTreeClassifier, tree.ExtraTreeRegressor)


class Trees(NamedTuple):
    """All nodes of all trees. `value` has a row for each leaf and a column for each output."""

    leaves: Indices
    value: Floats
    parent: Indices
    is_left: Flags
    column: Indices
    player: Indices
    threshold: NDArray[np.float32]
    missing_left: Flags
    most_slots: int
    """At most this many players meet on one path."""


def flatten(model: Any, owner: Indices) -> Trees | None:
    """The trees of a model whose output is their sum, plus a constant. `owner` maps its columns to players."""
    if type(model) in _SINGLE or type(model) in FORESTS:
        members = [member.tree_ for member in getattr(model, "estimators_", [model])]
        scale = 1 / len(members)
    elif type(model) is ensemble.GradientBoostingRegressor and model.init in (None, "zero"):
        members, scale = [member.tree_ for member in model.estimators_[:, 0]], model.learning_rate
    else:
        return None
    most_slots = min(max(member.max_depth for member in members), len(np.unique(owner)))
    too_large = np.mean([member.n_leaves for member in members]) > _MOST_LEAVES_A_TREE
    if most_slots > _MOST_SLOTS or too_large or members[0].n_outputs > 1:
        return None

    def joined(part: str) -> NDArray[Any]:
        return np.concatenate([getattr(member, part) for member in members])

    sizes = np.array([member.node_count for member in members])
    start, left, right = np.repeat(sizes.cumsum() - sizes, sizes), joined("children_left"), joined("children_right")
    inner, leaves = np.flatnonzero(left >= 0), np.flatnonzero(left < 0)
    parent, is_left = np.full(len(left), -1), np.zeros(len(left), dtype=bool)
    parent[(left + start)[inner]] = parent[(right + start)[inner]] = inner
    is_left[(left + start)[inner]] = True
    # scikit-learn compares float32 values with float64 thresholds, which is to round the thresholds down.
    exact = joined("threshold")
    rounded = exact.astype(np.float32)
    threshold = np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    column, value = np.maximum(joined("feature"), 0), scale * joined("value")[leaves, 0]
    missing_left = joined("missing_go_to_left").astype(bool)
    return Trees(leaves, value, parent, is_left, column, owner[column], threshold, missing_left, int(most_slots))


def stacked(rows: Floats, background: Floats) -> NDArray[np.float32]:
    """The `points` that the loops take: a column for each background row, then one for each explained row."""
    return np.ascontiguousarray(np.concatenate([background, rows]).T, dtype=np.float32)


@njit(cache=True, nogil=True)
def _follow_path(trees: Trees, leaf: int, points: NDArray[np.float32], players: Indices, failed: Indices) -> int:
    """Give each player on the leaf's path a slot, and set its bit in `failed` for the points that turn away there."""
    for point in range(len(failed)):
        failed[point] = 0
    slots, node = 0, trees.leaves[leaf]
    while trees.parent[node] >= 0:
        split, slot = trees.parent[node], slots
        for earlier in range(slots):
            if players[earlier] == trees.player[split]:
                slot = earlier
        players[slot], slots = trees.player[split], max(slots, slot + 1)
        values, threshold = points[trees.column[split]], trees.threshold[split]
        if_left, if_right = (0, 1 << slot) if trees.is_left[node] else (1 << slot, 0)
        if trees.missing_left[split]:
            for point in range(len(failed)):
                failed[point] |= if_right if values[point] > threshold else if_left
        else:
            for point in range(len(failed)):
                failed[point] |= if_left if values[point] <= threshold else if_right
        node = split
    return slots


@njit(cache=True, nogil=True)
def bit_count(pattern: int) -> int:
    count = 0
    while pattern:
        pattern, count = pattern & (pattern - 1), count + 1
    return count


@njit(cache=True, nogil=True)
def _tally(failed: Indices, weights: Floats, slots: int, table: Floats, patterns: Indices, masses: Floats) -> int:
    """List the background's patterns and their weights, merging equal ones where `table` has room."""
    distinct = 0
    for point in range(len(weights)):
        pattern = failed[point]
        if slots > _MOST_TALLIED_SLOTS:
            patterns[distinct], masses[distinct], distinct = pattern, weights[point], distinct + 1
            continue
        if table[pattern] == 0:
            patterns[distinct], distinct = pattern, distinct + 1
        table[pattern] += weights[point]
    if slots <= _MOST_TALLIED_SLOTS:
        for index in range(distinct):
            masses[index], table[patterns[index]] = table[patterns[index]], 0.0
    return distinct


@njit(cache=True, nogil=True)
def pair_values(trees: Trees, points: NDArray[np.float32], outputs: Indices, features: int) -> Floats:
    """The Shapley values of each row against each background row alone, as (rows, features, background)."""
    size = points.shape[1] - len(outputs)
    out = np.zeros((len(outputs), features, size))
    players, failed = np.empty(_MOST_SLOTS, np.intp), np.empty(points.shape[1], np.intp)
    taken, gain, loss = np.empty(size, np.uint64), np.empty(size), np.empty(size)
    inverse, tabled = np.empty(size), np.empty((_MOST_SLOTS + 1, size))
    for leaf in range(len(trees.leaves)):
        slots, ready = _follow_path(trees, leaf, points, players, failed), 0
        for other in range(size):
            taken[other] = bit_count(failed[other])
            inverse[other] = 1.0 / max(np.float64(taken[other]), 1.0)
        for row in range(len(outputs)):
            own, value = failed[size + row], trees.value[leaf, outputs[row]]
            if value == 0:
                continue
            left = bit_count(own)
            share, charge = tabled[left], 1 / max(left, 1)
            if not ready >> left & 1:
                ready |= 1 << left
                for other in range(size):
                    share[other] = _SHARES[left, taken[other]]
            for other in range(size):
                worth = value * share[other] * ((failed[other] & own) == 0)
                gain[other], loss[other] = worth * inverse[other], worth * charge
            for slot in range(slots):
                bit, player = 1 << slot, players[slot]
                if own & bit:
                    for other in range(size):
                        out[row, player, other] -= loss[other]
                else:
                    for other in range(size):
                        out[row, player, other] += gain[other] * ((failed[other] & bit) != 0)
    return out


@njit(cache=True, nogil=True)
def mean_values(trees: Trees, points: NDArray[np.float32], outputs: Indices, features: int) -> Floats:
    """The mean of `pair_values` over the background. Rows that leave a path alike are counted together."""
    size = points.shape[1] - len(outputs)
    weights, out = np.full(size, 1 / size), np.zeros((len(outputs), features))
    players, failed = np.empty(_MOST_SLOTS, np.intp), np.empty(points.shape[1], np.intp)
    table, patterns, masses = np.zeros(1 << _MOST_TALLIED_SLOTS), np.empty(size, np.intp), np.empty(size)
    for leaf in range(len(trees.leaves)):
        slots = _follow_path(trees, leaf, points, players, failed)
        distinct = _tally(failed, weights, slots, table, patterns, masses)
        for row in range(len(outputs)):
            own, value = failed[size + row], trees.value[leaf, outputs[row]]
            left, total = bit_count(own), 0.0
            for index in range(distinct if value else 0):
                pattern = patterns[index]
                if pattern & own == 0:
                    taken = bit_count(pattern)
                    worth = value * masses[index] * _SHARES[left, taken]
                    total, gain = total + worth, worth / max(taken, 1)
                    for slot in range(slots):
                        out[row, players[slot]] += gain * (pattern >> slot & 1)
            for slot in range(slots):
                out[row, players[slot]] -= total / max(left, 1) * (own >> slot & 1)
    return out


@njit(cache=True, nogil=True)
def coalition_values(
    trees: Trees, points: NDArray[np.float32], outputs: Indices, weights: Floats, members: Indices
) -> Floats:
    """v(S), less the model's constant, as (rows, coalitions). `members` is (players, coalitions), of 0 and 1."""
    size, count = len(weights), members.shape[1]
    out = np.zeros((len(outputs), count))
    players, failed = np.empty(_MOST_SLOTS, np.intp), np.empty(points.shape[1], np.intp)
    table, patterns, masses = np.zeros(1 << _MOST_TALLIED_SLOTS), np.empty(size, np.intp), np.empty(size)
    held, arriving = np.empty(count, np.intp), np.empty(count)
    for leaf in range(len(trees.leaves)):
        slots = _follow_path(trees, leaf, points, players, failed)
        for coalition in range(count):
            held[coalition], arriving[coalition] = 0, 0.0
        for slot in range(slots):
            member = members[players[slot]]
            for coalition in range(count):
                held[coalition] |= member[coalition] << slot
        for index in range(_tally(failed, weights, slots, table, patterns, masses)):
            pattern, mass = patterns[index], masses[index]
            for coalition in range(count):
                arriving[coalition] += mass * (held[coalition] & pattern == pattern)
        for row in range(len(outputs)):
            own, value = failed[size + row], trees.value[leaf, outputs[row]]
            for coalition in range(count):
                out[row, coalition] += value * arriving[coalition] * (held[coalition] & own == 0)
    return out
