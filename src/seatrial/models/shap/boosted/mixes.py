"""The compiled loops: every leaf that some mix of a row x and a background row b reaches.

Going down a tree, we fork wherever the side depends on a feature that is not yet taken from either row. A leaf is then
reached by the mixes that take the features A from x and the features C from b. For a plain sum of trees, that game has
the Shapley values given in `trees`. Behind a link there is no such formula, so the leaves are added up into the score
of each of the 2^d mixes of the d features in which x and b differ, by way of the game's Möbius transform.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.special import comb

from seatrial.models.shap.boosted.splits import Points
from seatrial.models.shap.coding import Floats, Indices
from seatrial.models.shap.trees import bit_count

IDENTITY, SIGMOID, EXP, SOFTMAX, SOFTMAX_LOG_ODDS = range(5)
MOST_PLAYERS, MOST_CROSSED = 62, 8
_PAIRS_AT_ONCE, _CELLS_AT_ONCE = 32, 1 << 14
_COUNTS = np.arange(MOST_PLAYERS + 1)
_SHARES = 1 / comb(_COUNTS[:, None] + _COUNTS, _COUNTS)
Unsigned = NDArray[np.uint32]


class Nodes(NamedTuple):
    """Indices are unsigned, which spares the loops a test for negative ones."""

    roots: Unsigned
    groups: Indices
    links: Unsigned
    """For each node its left child, its right child and its split. Only a leaf has the child 0."""
    values: Floats
    base: Floats
    """Each group's constant."""
    split_player: Unsigned
    part_player: Unsigned
    combinations: Indices
    """For each, where its parts start and stop, and where its cells start in `right`."""
    right: NDArray[np.uint8]


@njit(cache=True, nogil=True)
def scores(nodes: Nodes, points: Points) -> Floats:
    """Each row's sums of leaves, by group."""
    out, simple = np.zeros((len(points.sides), len(nodes.base))), points.sides.shape[1]
    for tree in range(len(nodes.roots)):
        for row in range(len(out)):
            node = nodes.roots[tree]
            while nodes.links[node, 0]:
                split = np.int64(nodes.links[node, 2])
                if split < simple:
                    node = nodes.links[node, points.sides[row, split]]
                else:
                    cell = nodes.combinations[split - simple, 2]
                    for part in range(nodes.combinations[split - simple, 0], nodes.combinations[split - simple, 1]):
                        cell += points.offsets[row, part]
                    node = nodes.links[node, nodes.right[cell]]
            out[row, nodes.groups[tree]] += nodes.values[node]
    return out


@njit(cache=True, nogil=True)
def solve(
    nodes: Nodes,
    trees: Indices,
    points: Points,
    rows: Unsigned,
    others: Unsigned,
    group: int,
    link: int,
    coalitions: Indices,
) -> tuple[Floats, Floats, int]:
    """For each pair of `points`, the Shapley values of `group`'s output, and that output on each of `coalitions`.

    Those are masks of players, and are for links other than the identity. Last comes the number of nodes visited.
    """
    links, values, right, combinations = nodes.links, nodes.values, nodes.right, nodes.combinations
    roots, split_player, part_player = nodes.roots, nodes.split_player, nodes.part_player
    sides, offsets, digests = points
    players, simple, width = digests.shape[1], np.uint32(sides.shape[1]), len(nodes.base) if link >= SOFTMAX else 1
    out, worth = np.zeros((len(rows), players)), np.zeros((len(rows), len(coalitions)))
    bits, starts = np.zeros((_PAIRS_AT_ONCE, players), np.int64), np.zeros(_PAIRS_AT_ONCE + 1, np.int64)
    table, stack = np.empty(_CELLS_AT_ONCE), np.empty((players + 1, 3), np.int64)
    stamps, depends = np.full(len(combinations), -1), np.zeros(len(combinations), np.int64)
    cells = np.empty(MOST_CROSSED + (1 << MOST_CROSSED), np.uint32)
    first, visits, stamp = 0, 0, 0
    while first < len(rows):
        # A few pairs go through each tree together, while it is in the cache.
        size = 0
        while size < min(_PAIRS_AT_ONCE, len(rows) - first) and starts[size] < _CELLS_AT_ONCE:
            mixes = 1
            for player in range(players):
                if link == IDENTITY:
                    bits[size, player] = 1 << player
                elif digests[rows[first + size], player] == digests[others[first + size], player]:
                    bits[size, player] = 0
                else:
                    bits[size, player], mixes = mixes, 2 * mixes
            starts[size + 1], size = starts[size] + mixes * width, size + 1
        if starts[size] > len(table):
            table = np.empty(starts[size])
        table[: starts[size]] = 0.0
        for tree in trees:
            plane = nodes.groups[tree] if link >= SOFTMAX else 0
            for pair in range(size):
                x, b, stamp = rows[first + pair], others[first + pair], stamp + 1
                start = starts[pair] + plane * ((starts[pair + 1] - starts[pair]) // width if plane else 0)
                node, at = roots[tree], np.uint32(pair)
                from_x, from_b, top = np.int64(0), np.int64(0), np.uint64(0)
                while True:
                    visits += 1
                    if links[node, 0]:
                        split = links[node, 2]
                        if split < simple:
                            own, other = sides[x, split], sides[b, split]
                            if own != other:
                                bit = bits[at, split_player[split]]
                                if from_x & bit:
                                    other = own
                                elif not from_b & bit:
                                    stack[top, 0], stack[top, 1], stack[top, 2] = links[node, own], from_x | bit, from_b
                                    top, from_b = top + np.uint64(1), from_b | bit
                            node = links[node, other]
                            continue
                        index = np.uint32(split - simple)
                        if stamps[index] != stamp:
                            stamps[index] = stamp
                            depends[index] = _deciding(
                                combinations, index, right, offsets, x, b, part_player, bits, at, cells
                            )
                        undecided = depends[index] & ~(from_x | from_b)
                        if undecided:
                            bit = undecided & -undecided
                            stack[top, 0], stack[top, 1], stack[top, 2] = node, from_x | bit, from_b
                            top, from_b = top + np.uint64(1), from_b | bit
                            continue
                        cell = combinations[index, 2]
                        for part in range(combinations[index, 0], combinations[index, 1]):
                            cell += offsets[
                                x if from_x & bits[at, part_player[np.uint32(part)]] else b, np.uint32(part)
                            ]
                        node = links[node, right[np.uint64(cell)]]
                        continue
                    taken = bit_count(from_x)
                    if link == IDENTITY:
                        left = bit_count(from_b)
                        share, mask = values[node] * _SHARES[taken, left], from_x | from_b
                        gain, loss = share / max(taken, 1), -share / max(left, 1)
                        while mask:
                            bit = mask & -mask
                            out[first + pair, bit_count(bit - 1)] += gain if from_x & bit else loss
                            mask ^= bit
                    else:
                        # The transform is kept with the sign (-1)^|set|, so that all of a leaf's terms are equal.
                        value, subset = -values[node] if taken & 1 else values[node], from_b
                        table[np.uint64(start + from_x)] += value
                        while subset:
                            table[np.uint64(start + (from_x | subset))] += value
                            subset = (subset - 1) & from_b
                    if not top:
                        break
                    top -= np.uint64(1)
                    node, from_x, from_b = np.uint32(stack[top, 0]), stack[top, 1], stack[top, 2]
        for pair in range(size if link != IDENTITY else 0):
            outputs = _outputs(table[starts[pair] : starts[pair + 1]], nodes.base, group, link)
            for coalition in range(len(coalitions)):
                mix = 0
                for player in range(players):
                    mix += bits[pair, player] * (coalitions[coalition] >> player & 1)
                worth[first + pair, coalition] = outputs[mix]
            _shapley(outputs, bits[pair], out[first + pair])
        first += size
    return out, worth, visits


@njit(cache=True, nogil=True)
def _deciding(
    combinations: Indices,
    index: int,
    right: NDArray[np.uint8],
    offsets: NDArray[np.int32],
    x: int,
    b: int,
    part_player: Unsigned,
    bits: Indices,
    pair: int,
    cells: Unsigned,
) -> int:
    """The features whose swap changes a combination's side in some mix. `cells` is room to work in."""
    cell, count, mask, moving = combinations[index, 2], 0, 0, 1 << MOST_CROSSED
    for part in range(combinations[index, 0], combinations[index, 1]):
        cell += offsets[b, np.uint32(part)]
    cells[0] = cell
    for part in range(combinations[index, 0], combinations[index, 1]):
        step = offsets[x, np.uint32(part)] - offsets[b, np.uint32(part)]
        if step:
            for mix in range(1 << count):
                cells[np.uint32(mix + (1 << count))] = cells[np.uint32(mix)] + step
            cells[np.uint32(moving + count)] = part_player[np.uint32(part)]
            count += 1
    for slot in range(count):
        differs = 0
        for mix in range(1 << count):
            differs |= right[cells[np.uint32(mix)]] != right[cells[np.uint32(mix ^ (1 << slot))]]
        mask |= differs * bits[pair, cells[np.uint32(moving + slot)]]
    return mask


@njit(cache=True, nogil=True)
def _outputs(table: Floats, base: Floats, group: int, link: int) -> Floats:
    """From the signed Möbius transform of each group's score to the output of each mix, in place."""
    width = len(base) if link >= SOFTMAX else 1
    mixes, half = len(table) // width, 1
    while half < mixes:
        for low in range(0, len(table), 2 * half):
            for at in range(np.uint64(low), np.uint64(low + half)):
                table[at + np.uint64(half)] = table[at] - table[at + np.uint64(half)]
        half *= 2
    for mix in range(mixes):
        if link < SOFTMAX:
            score = table[mix] + base[group]
            table[mix] = np.exp(score) if link == EXP else 1 / (1 + np.exp(-score))
        else:
            own, rest = table[group * mixes + mix] + base[group], 0.0
            for other in range(width):
                if other != group:
                    rest += np.exp(table[other * mixes + mix] + base[other] - own)
            table[mix] = 1 / (1 + rest) if link == SOFTMAX else -np.log(rest)
    return table[:mixes]


@njit(cache=True, nogil=True)
def _shapley(outputs: Floats, bits: Indices, out: Floats) -> None:
    """φ_j = Σ over S with j of (w(|S| - 1) + w(|S|)) v(S), less Σ over all S of w(|S|) v(S). Uses up `outputs`."""
    count, everyone, empty = bit_count(len(outputs) - 1), 0.0, outputs[0]
    joining, both = np.zeros(count + 1), np.zeros(count + 1)
    for size in range(count):
        joining[size] = _SHARES[size, count - 1 - size] / count
        both[size] += joining[size]
        both[size + 1] += joining[size]
    for mix in range(len(outputs)):
        members, value = np.uint64(bit_count(mix)), outputs[mix] - empty
        everyone += joining[members] * value
        outputs[mix] = both[members] * value
    # Folding the table in half sums over the highest player, and leaves a table of the others.
    for player in range(len(bits) - 1, -1, -1):
        if bits[player]:
            lower, upper, total = outputs[: bits[player]], outputs[bits[player] : 2 * bits[player]], 0.0
            for at in range(len(lower)):
                total += upper[at]
                lower[at] += upper[at]
            out[player] = total - everyone
