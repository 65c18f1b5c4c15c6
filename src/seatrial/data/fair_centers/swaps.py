"""Local search for k suppliers that cover given clients: swap one center at a time, and weigh what stays wrong."""

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from seatrial.data.fair_centers.scans import Rows

Bits = NDArray[np.uint64]
_ONE = np.uint64(1)
_NEVER = 1 << 60
_CANDIDATES = 64


@njit(cache=True, nogil=True)
def mark(covers: Bits, starts: Rows, near: NDArray[np.int32], first: int) -> None:
    """Set bit `first + i` in the row of each supplier near member i."""
    for index in range(len(starts) - 1):
        member = first + index
        for link in range(starts[index], starts[index + 1]):
            covers[near[link], member >> 6] |= _ONE << np.uint64(member & 63)


@njit(cache=True, nogil=True, inline="always")
def _draw(state: Bits, below: int) -> int:
    """Knuth's linear congruential generator, which unlike numba's own is not shared with the caller."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(((state[0] >> np.uint64(32)) * np.uint64(below)) >> np.uint64(32))  # type: ignore[return-value]


@njit(cache=True, nogil=True)
def _tally(cover: Bits, slot: int, sign: int, weights: Rows, tallies: Rows, masks: Bits, losses: Rows) -> None:
    """Count a center in or out.

    `tallies` holds how many centers cover each member, and the sum of their slots, which names a sole one. `masks`
    marks the members with none and with one. A slot's loss is the weight that it alone covers.
    """
    for word in range(masks.shape[1]):
        bits = cover[word]
        while bits:
            member = 64 * word + np.int64(trailing_zeros(bits))
            bit = bits & ~(bits - _ONE)
            bits ^= bit
            if tallies[0, member] < 2:
                masks[tallies[0, member], word] ^= bit
            if tallies[0, member] == 1:
                losses[tallies[1, member]] -= weights[member]
            tallies[0, member] += sign
            tallies[1, member] += sign * slot
            if tallies[0, member] < 2:
                masks[tallies[0, member], word] ^= bit
            if tallies[0, member] == 1:
                losses[tallies[1, member]] += weights[member]


@njit(cache=True, nogil=True, inline="always")
def _fine(entering: int, leaving: int, groups_of: Rows, counts: Rows, limits: Rows, fines: Rows) -> int:
    """The weight of the bounds that a swap of these types breaks, less that of those it mends."""
    total = 0
    for column in range(groups_of.shape[1]):
        up, down = groups_of[entering, column], groups_of[leaving, column]
        if up != down:
            total += fines[up] * (int(counts[up] >= limits[1, up]) - int(counts[up] < limits[0, up]))
            total += fines[down] * (int(counts[down] <= limits[0, down]) - int(counts[down] > limits[1, down]))
    return total


@njit(cache=True, nogil=True)
def search(
    covers: Bits,
    starts: Rows,
    near: NDArray[np.int32],
    weights: Rows,
    types: Rows,
    groups_of: Rows,
    limits: Rows,
    fines: Rows,
    centers: Rows,
    state: Bits,
    steps: int,
) -> int:
    """Swap `centers` in place until they cover every member within the `limits` (2, groups). Returns the steps used.

    Each step makes the best swap that covers one uncovered member, even if it does harm, and then every uncovered
    member and broken bound gains weight. Bounds may break on the way, since no single swap leads from one fair set to
    another when they are tight. All `steps` used means that no cover was found.
    """
    members, k, words = len(starts) - 1, len(centers), (len(starts) + 62) // 64
    tallies, masks = np.zeros((2, members), dtype=np.int64), np.zeros((2, words), dtype=np.uint64)
    losses, uncovered = np.zeros(k, dtype=np.int64), np.zeros(members, dtype=np.int64)
    counts, is_open = np.zeros(len(fines), dtype=np.int64), np.zeros(len(types), dtype=np.int64)
    # What it costs to give up each slot for a supplier of each type, and the cheapest slot: made when first needed.
    costs, cheapest = np.zeros((len(groups_of), k), dtype=np.int64), np.zeros((2, len(groups_of)), dtype=np.int64)
    regained = np.zeros((2, k), dtype=np.int64)
    for member in range(members):
        masks[0, member >> 6] |= _ONE << np.uint64(member & 63)
    for slot in range(k):
        _tally(covers[centers[slot]], slot, np.int64(1), weights, tallies, masks, losses)
        is_open[centers[slot]] = 1
        for group in groups_of[types[centers[slot]]]:
            counts[group] += 1
    newest = dropped = -1
    visit = 0
    for step in range(steps):
        missed = broken = 0
        for word in range(words):
            bits = masks[0, word]
            while bits:
                uncovered[missed] = 64 * word + np.int64(trailing_zeros(bits))
                weights[uncovered[missed]] += 1
                missed += 1
                bits &= bits - _ONE
        for group in range(len(fines)):
            if not limits[0, group] <= counts[group] <= limits[1, group]:
                fines[group] += 1
                broken += 1
        if missed + broken == 0:
            return step
        # With only bounds to mend, the candidates are the neighbours of any member.
        member = uncovered[_draw(state, missed)] if missed else _draw(state, members)
        choices = starts[member + 1] - starts[member]
        best, best_slot, best_gain, ties = -1, -1, -_NEVER // 2, 0
        for turn in range(min(choices, _CANDIDATES) + 4 * (missed == 0)):
            if turn >= min(choices, _CANDIDATES):
                candidate = _draw(state, len(types))
            else:
                candidate = near[starts[member] + (turn if choices <= _CANDIDATES else _draw(state, choices))]
            if is_open[candidate] or candidate == dropped:
                continue
            kind = types[candidate]
            if cheapest[0, kind] != step + 1:
                cheapest[0, kind], least, offset = step + 1, _NEVER + 1, _draw(state, k)
                for index in range(k):
                    slot = index + offset - k * (index + offset >= k)
                    cost = losses[slot] + _fine(kind, types[centers[slot]], groups_of, counts, limits, fines)
                    costs[kind, slot] = _NEVER if slot == newest else cost
                    if costs[kind, slot] < least:
                        cheapest[1, kind], least = slot, costs[kind, slot]
            visit += 1
            gain, slot = 0, cheapest[1, kind]
            least = costs[kind, slot]
            for word in range(words):
                bits = covers[candidate, word] & masks[0, word]
                while bits:
                    gain += weights[64 * word + np.int64(trailing_zeros(bits))]
                    bits &= bits - _ONE
                bits = covers[candidate, word] & masks[1, word]
                while bits:
                    shared = 64 * word + np.int64(trailing_zeros(bits))
                    bits &= bits - _ONE
                    owner = tallies[1, shared]
                    regained[1, owner] = regained[1, owner] * (regained[0, owner] == visit) + weights[shared]
                    regained[0, owner] = visit
                    if costs[kind, owner] - regained[1, owner] < least:
                        slot, least = owner, costs[kind, owner] - regained[1, owner]
            if gain - least > best_gain:
                best_gain, ties = gain - least, 0
            if gain - least == best_gain:
                ties += 1
                if _draw(state, ties) == 0:
                    best, best_slot = candidate, slot
        if best < 0:
            newest = dropped = -1
            continue
        dropped, centers[best_slot], newest = centers[best_slot], best, best_slot if k > 2 else -1
        for supplier, sign in ((dropped, -1), (best, 1)):
            _tally(covers[supplier], best_slot, sign, weights, tallies, masks, losses)
            is_open[supplier] += sign
            for group in groups_of[types[supplier]]:
                counts[group] += sign
    return steps
