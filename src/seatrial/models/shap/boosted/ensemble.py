"""A boosted model's games, solved from its trees once those are seen to give the model's own outputs."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit, softmax

from seatrial.core.parallel import thread_map
from seatrial.models.shap.boosted import mixes
from seatrial.models.shap.boosted.mixes import EXP, IDENTITY, SIGMOID, SOFTMAX, SOFTMAX_LOG_ODDS, Nodes
from seatrial.models.shap.boosted.splits import Forest, Points, Splitter, Unsolvable
from seatrial.models.shap.coding import Flags, Floats, Indices
from seatrial.models.shap.trees import Trees

_LINKS: dict[int, tuple[Any, Any]] = {
    IDENTITY: (np.asarray, np.asarray),
    SIGMOID: (expit, logit),
    EXP: (np.exp, np.log),
    SOFTMAX: (lambda scores: softmax(scores, axis=1), np.log),
}
_MOST_ENUMERATED = 22
_STEPS_A_MIX = 2
"""Work is counted in steps, of which a visit to a node is one. One takes about 5 ns."""
_MOST_EXACT_STEPS = 6e9
_POINTS_AT_ONCE, _ALL_AT_ONCE = 2048, 1 << 27
_NO_COALITIONS = np.empty(0, np.intp)


@dataclass(frozen=True, slots=True)
class Ensemble:
    nodes: Nodes
    splitter: Splitter
    link: int
    is_binary: bool
    """Whether there are two outputs for one score, of which the first falls as the second rises."""
    players: int
    jobs: int | None
    steps: float = 0.0
    """The mean work of solving one row against one background row."""

    @classmethod
    def of(cls, forest: Forest, owner: Indices, players: int, rows: Floats, outputs: Floats, jobs: int | None) -> Self:
        """Find the link and the constants with which the trees give `outputs` on the encoded `rows`."""
        splitter = Splitter(forest, owner)
        if not len(splitter.features):
            raise Unsolvable
        nodes = _nodes(forest, splitter)
        sums = mixes.scores(nodes, splitter.points(rows))
        is_binary = sums.shape[1] == 1 and outputs.shape[1] == 2 and np.allclose(outputs.sum(axis=1), 1)
        outputs = outputs[:, 1:] if is_binary else outputs
        # XGBoost and onnxruntime add up in single precision.
        rounding = 1e-9 if forest.precision is np.float64 else 2e-7 * len(forest.roots) ** 0.5
        for link, (forward, inverse) in _LINKS.items() if sums.shape == outputs.shape else ():
            with np.errstate(all="ignore"):
                rest = inverse(outputs) - sums
                rest = rest - rest[:, :1] if link == SOFTMAX else rest
                base = pd.DataFrame(rest).where(np.isfinite(rest)).median().to_numpy(copy=True)
                errors = np.abs(forward(sums + base) - outputs)
            if (errors <= rounding * np.abs(outputs).max() * (1 if link == IDENTITY else 4)).all():
                return cls(nodes._replace(base=base), splitter, link, is_binary, players, jobs)
        raise Unsolvable

    @property
    def lists_every_mix(self) -> bool:
        return self.link != IDENTITY

    def as_log_odds(self) -> Self:
        if self.link not in (SIGMOID, SOFTMAX):
            raise Unsolvable
        return replace(self, link=IDENTITY if self.link == SIGMOID else SOFTMAX_LOG_ODDS)

    def as_trees(self) -> Trees | None:
        """A plain sum whose splits are each on one column, in the form that is solved fastest. It takes `stacked`."""
        if self.link != IDENTITY or self.splitter.combinations:
            return None
        (left, right, split), roots = self.nodes.links.T.astype(np.intp), self.nodes.roots.astype(np.intp)
        parent, is_left, level, depth = np.full(len(left), -1), np.zeros(len(left), dtype=bool), roots, 0
        while len(inner := level[left[level] > 0]):
            parent[left[inner]] = parent[right[inner]] = inner
            is_left[left[inner]] = True
            level, depth = np.concatenate([left[inner], right[inner]]), depth + 1
        leaves = np.flatnonzero((left == 0) & (parent >= 0))
        value = np.zeros((len(leaves), len(self.nodes.base)))
        value[np.arange(len(leaves)), self.nodes.groups[np.searchsorted(roots, leaves, "right") - 1]] = (
            self.nodes.values[leaves]
        )
        value = np.hstack([-value, value]) if self.is_binary else value
        player, halves = self.splitter.features[self.nodes.split_player[split]], np.full(len(left), 0.5, np.float32)
        if (slots := min(depth, len(self.splitter.features))) > mixes.MOST_PLAYERS:
            return None
        return Trees(leaves, value, parent, is_left, split, player, halves, np.zeros(len(left), dtype=bool), slots)

    def stacked(self, rows: Floats, background: Floats) -> Any:
        return np.ascontiguousarray(self.splitter.points(np.concatenate([background, rows])).sides.T)

    def measured(self, rows: Floats, others: Floats) -> Self:
        """With its `steps`, as found on these pairs of encoded rows."""
        if len(self.splitter.features) > (mixes.MOST_PLAYERS if self.link == IDENTITY else _MOST_ENUMERATED):
            raise Unsolvable
        points, pairs = self.splitter.points(np.concatenate([rows, others])), np.arange(len(rows), dtype=np.uint32)
        visits = mixes.solve(
            self.nodes, self._trees(0), points, pairs[:64], pairs[:64] + len(rows), 0, IDENTITY, _NO_COALITIONS
        )[2]
        differing = (points.digests[: len(rows)] != points.digests[len(rows) :]).sum(axis=1)
        width = 0 if self.link == IDENTITY else len(self.nodes.base) if self.link >= SOFTMAX else 1
        return replace(self, steps=visits / len(pairs[:64]) + _STEPS_A_MIX * width * (2.0**differing).mean())

    def pair_values(self, rows: Floats, outputs: Indices, background: Floats) -> Floats:
        """The Shapley values of each row against each background row alone, as (rows, features, background)."""
        values = np.zeros((len(rows), self.players, len(background)))
        for start in range(0, len(background), _POINTS_AT_ONCE):
            part = background[start : start + _POINTS_AT_ONCE]
            others = np.broadcast_to(np.arange(len(part)), (len(rows), len(part)))
            values[:, self.splitter.features, start : start + len(part)] = self._by_row(rows, outputs, part, others)
        return values

    def own_pair_values(self, rows: Floats, outputs: Indices, backgrounds: Floats) -> Floats:
        """The same where each row has its own background: (rows, background, encoded columns)."""
        _, size, width = backgrounds.shape
        values, step = np.zeros((len(rows), self.players, size)), max(1, 4 * _POINTS_AT_ONCE // size)
        for part in (slice(start, start + step) for start in range(0, len(rows), step)):
            others = np.arange(len(rows[part]) * size).reshape(-1, size)
            values[part, self.splitter.features] = self._by_row(
                rows[part], outputs[part], backgrounds[part].reshape(-1, width), others
            )
        return values

    def worth(self, rows: Floats, outputs: Indices, coalitions: Flags, background: Floats, weights: Floats) -> Floats:
        """v(S) up to a constant, as (rows, coalitions). Only if it `lists_every_mix`."""
        points = self.splitter.points(np.concatenate([background, rows]))
        masks = coalitions[:, self.splitter.features] @ (1 << np.arange(len(self.splitter.features)))
        pieces = np.array_split(
            np.arange(len(background)), min(len(background), 1 + len(background) * len(masks) // (1 << 22))
        )

        def solve(row: int) -> Floats:
            parts = (
                weights[others] @ self._solve(points, len(background) + row, others, outputs[row], masks)[1]
                for others in pieces
            )
            return sum(parts, np.zeros(1))

        return np.array(thread_map(solve, range(len(rows)), jobs=self.jobs))

    def mean_values(self, rows: Floats, outputs: Indices, background: Floats) -> Floats | None:
        """The Shapley values against the whole background, unless that would take minutes."""
        background, counts = np.unique(np.nan_to_num(background, nan=np.inf), axis=0, return_counts=True)
        background[np.isinf(background)] = np.nan
        bytes_a_row = len(self.splitter.simple) + 4 * len(self.splitter.parts)
        work = len(rows) * len(background) * self.steps
        if len(background) * bytes_a_row > 4 * _ALL_AT_ONCE or (self.link != IDENTITY and work > 2 * _MOST_EXACT_STEPS):
            return None
        points, weights = self.splitter.points(np.concatenate([background, rows])), counts / counts.sum()
        solve = self._tree_by_tree if self.link == IDENTITY else self._row_by_row
        if (solved := solve(points, outputs, weights)) is None:
            return None
        values = np.zeros((len(rows), self.players))
        values[:, self.splitter.features] = solved
        return values

    def _row_by_row(self, points: Points, outputs: Indices, weights: Floats) -> Floats | None:
        size = len(weights)
        others, masses = _merged(points.digests[:size].sum(axis=1), weights)
        if len(outputs) * len(others) * self.steps > _MOST_EXACT_STEPS:
            return None

        def solve(row: int) -> Floats:
            return masses @ self._solve(points, size + row, others, outputs[row])[0]

        return np.array(thread_map(solve, range(len(outputs)), jobs=self.jobs))

    def _tree_by_tree(self, points: Points, outputs: Indices, weights: Floats) -> Floats | None:
        """In a plain sum each tree is a game of its own, in which most background rows are alike."""
        size, simple, links = len(weights), len(self.splitter.simple), self.nodes.links
        columns = [*np.ascontiguousarray(points.sides[:size].T), *np.ascontiguousarray(points.offsets[:size].T)]
        salts, kinds = np.random.default_rng(0).integers(2**63, size=len(columns)), []
        allowed = _MOST_EXACT_STEPS * len(self._trees(0)) / self.steps / len(outputs) * len(self.nodes.base)
        for start, stop in pairwise([*self.nodes.roots, len(links)]):
            splits = np.unique(links[start:stop, 2][links[start:stop, 0] > 0]).astype(np.intp)
            spans = self.nodes.combinations[splits[splits >= simple] - simple]
            used = [*splits[splits < simple], *(simple + part for low, high, _ in spans for part in range(low, high))]
            kinds.append(_merged(sum((columns[at] * salts[at] for at in used), np.zeros(size, np.int64)), weights))
            if (allowed := allowed - len(kinds[-1][0])) < 0:
                return None
        groups, signs = self._groups(outputs)

        def solve(tree: int) -> Floats:
            (others, masses), rows = kinds[tree], np.flatnonzero(groups == self.nodes.groups[tree])
            values = np.zeros((len(outputs), len(self.splitter.features)))
            for part in np.array_split(rows, 1 + len(rows) * len(others) // (1 << 17)):
                pairs = (
                    (size + part).repeat(len(others)).astype(np.uint32),
                    np.tile(others, len(part)).astype(np.uint32),
                )
                solved = mixes.solve(self.nodes, np.array([tree]), points, *pairs, 0, IDENTITY, _NO_COALITIONS)[0]
                values[part] = masses @ solved.reshape(len(part), len(others), values.shape[1])
            return values

        def total(trees: Indices) -> Floats:
            return sum(map(solve, trees), np.zeros(1))

        return signs[:, None] * sum(thread_map(total, np.array_split(np.arange(len(kinds)), 16), jobs=self.jobs))

    def _by_row(self, rows: Floats, outputs: Indices, background: Floats, others: Indices) -> Floats:
        points = self.splitter.points(np.concatenate([background, rows]))

        def solve(row: int) -> Floats:
            return self._solve(points, len(background) + row, others[row], outputs[row])[0].T

        return np.array(thread_map(solve, range(len(rows)), jobs=self.jobs))

    def _solve(
        self, points: Points, row: int, others: Indices, output: Any, coalitions: Indices = _NO_COALITIONS
    ) -> tuple[Floats, Floats]:
        group, sign = self._groups(output)
        pairs = np.full(len(others), row, np.uint32), others.astype(np.uint32)
        values, worth, _ = mixes.solve(
            self.nodes, self._trees(group), points, *pairs, int(group), self.link, coalitions
        )
        return sign * values, sign * worth

    def _groups(self, outputs: Any) -> tuple[Any, Any]:
        """The score behind each output, and the sign with which it moves that."""
        return (0 * outputs, 2.0 * outputs - 1) if self.is_binary else (outputs, np.ones_like(outputs))

    def _trees(self, group: int) -> Indices:
        return np.flatnonzero((self.nodes.groups == group) | (self.link >= SOFTMAX))


def _merged(digests: Any, weights: Floats) -> tuple[Indices, Floats]:
    """One row of each kind, and the kind's weight."""
    kind, distinct = pd.factorize(digests)
    rows = np.empty(len(distinct), np.intp)
    rows[kind] = np.arange(len(kind))
    return rows, np.bincount(kind, weights).astype(np.float64)


def _nodes(forest: Forest, splitter: Splitter) -> Nodes:
    numbers = {split: at for at, split in enumerate([*splitter.simple, *splitter.combinations])}
    splits = np.array([numbers.get(split, -1) for split in forest.splits])
    links = np.where(splits[:, None] < 0, 0, np.column_stack([np.concatenate(forest.children), splits]))
    sizes = [len(crossing.offsets) for crossing in splitter.crossings]
    spans = dict(zip(splitter.crossings, pairwise(np.cumsum([0, *sizes])), strict=True))
    tables = [split.right for split in splitter.combinations]
    starts = np.cumsum([0, *map(len, tables)])
    combinations = [
        (*spans[split.crossing], start) for split, start in zip(splitter.combinations, starts, strict=False)
    ]
    return Nodes(
        roots=np.array(forest.roots, np.uint32),
        groups=np.array(forest.groups, np.intp),
        links=links.astype(np.uint32),
        values=np.concatenate(forest.values),
        base=np.zeros(max(forest.groups) + 1),
        split_player=splitter.split_player.astype(np.uint32),
        part_player=splitter.part_player.astype(np.uint32),
        combinations=np.array(combinations, np.intp).reshape(-1, 3),
        right=np.concatenate([np.zeros(0, bool), *tables]).view(np.uint8),
    )
