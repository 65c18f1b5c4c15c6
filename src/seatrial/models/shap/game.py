"""The games whose Shapley values SHAP estimates: v(S) = the mean over background rows b of f(x on S, b elsewhere)."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np

from seatrial.core.parallel import thread_map
from seatrial.models.shap import trees
from seatrial.models.shap.coding import Flags, Floats, Indices, differ
from seatrial.models.shap.predictor import Predictor

_TREE_ROWS, _TREE_BACKGROUND, _TREE_COALITIONS = 25, 256, 512
_EXACT_BACKGROUND = 8192
_MOST_EXACT_STEPS = 3e9
# The most steps for one pair of rows with which boosted trees are solved: at all, for a large pool of background rows,
# and where the background's own noise dwarfs that of sampling the model.
_AFFORDABLE, _CHEAP, _AS_CHEAP_AS_SAMPLING = 100_000, 8_000, 8_000
_MOST_CHEAP_LEAVES = 30_000


@dataclass(frozen=True, slots=True)
class Games:
    """One game for each explained row, on one model."""

    model: Predictor
    rows: Floats
    encoded: Floats
    outputs: Indices
    """The output that is explained in each row."""

    @classmethod
    def of(cls, model: Predictor, rows: Floats, outputs: Indices) -> Self:
        return cls(model, rows, model.encode(rows), outputs)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: Any) -> Self:
        return replace(self, rows=self.rows[which], encoded=self.encoded[which], outputs=self.outputs[which])

    @property
    def players(self) -> int:
        return self.rows.shape[1]

    @property
    def is_solved(self) -> bool:
        """Whether `pair_values` are exact."""
        return self.model.trees is not None or self.model.solver(_AFFORDABLE) is not None

    @property
    def is_cheap(self) -> bool:
        if (forest := self.model.trees) is not None:
            return len(forest.leaves) <= _MOST_CHEAP_LEAVES
        return self.model.solver(_CHEAP) is not None

    def worth(self, coalitions: Flags, background: Floats, weights: Floats) -> Floats:
        """v(S) up to a constant, as (rows, coalitions), for an encoded background."""
        model, size = self.model, len(background)
        if (forest := model.trees) is not None:
            points, members = model.points(self.encoded, background), coalitions.T.astype(np.int64)
            parts = thread_map(
                lambda part: trees.coalition_values(forest, points, self.outputs, weights, members[:, part].copy()),
                blocks(len(coalitions), _TREE_COALITIONS),
                jobs=model.jobs,
            )
            return np.concatenate(parts, axis=1)
        if (solver := model.solver(_AFFORDABLE)) and solver.lists_every_mix:
            return solver.worth(self.encoded, self.outputs, coalitions, background, weights)
        row, coalition = np.divmod(np.arange(len(self) * len(coalitions)), len(coalitions))

        def average(part: slice) -> Floats:
            masks, other = coalitions[coalition[part]].repeat(size, axis=0), np.tile(np.arange(size), len(row[part]))
            mixed = model.mixed(self.encoded, background, row[part].repeat(size), other, masks, self.outputs)
            return mixed.reshape(-1, size) @ weights

        parts = thread_map(average, blocks(len(row), max(1, model.rows_a_call // size)), jobs=model.jobs)
        return np.concatenate(parts).reshape(len(self), -1)

    def pair_values(self, background: Floats, generator: np.random.Generator, walks: int = 1) -> Floats:
        """Shapley values against each background row alone, as (rows, players, background).

        Exact for trees; else the mean of `walks` random orders and their reverses.
        """
        others = self.model.encode(background)
        if solver := self.model.solver(_AFFORDABLE):
            return solver.pair_values(self.encoded, self.outputs, others)
        if (forest := self.model.trees) is None:
            return sum((self._walk(background, others, generator) for _ in range(walks)), np.zeros(1)) / walks
        values = np.empty((len(self), self.players, len(others)))

        def fill(tile: tuple[slice, slice]) -> None:
            rows, part = tile
            points = self.model.points(self.encoded[rows], others[part])
            values[rows, :, part] = trees.pair_values(forest, points, self.outputs[rows], self.players)

        tiles = product(blocks(len(self), _TREE_ROWS), blocks(len(others), _TREE_BACKGROUND))
        thread_map(fill, tiles, jobs=self.model.jobs)
        return values

    def own_pair_values(self, backgrounds: Floats, generator: np.random.Generator) -> Floats:
        """As `pair_values`, where each row has a background of its own: (rows, background, players)."""
        count, size, _ = backgrounds.shape
        background = backgrounds.reshape(count * size, -1)
        others = self.model.encode(background)
        if solver := self.model.solver(_AS_CHEAP_AS_SAMPLING):
            return solver.own_pair_values(self.encoded, self.outputs, others.reshape(count, size, -1))
        if (forest := self.model.trees) is None:
            return self._walk(background, others, generator, own_size=size)

        def solve(row: int) -> Floats:
            points = self.model.points(self.encoded[[row]], others[row * size : (row + 1) * size])
            return trees.pair_values(forest, points, self.outputs[[row]], self.players)

        return np.concatenate(thread_map(solve, range(count), jobs=self.model.jobs))

    def exact_values(self, background: Floats) -> Floats | None:
        """The Shapley values against the whole background, if the model is made of trees and that takes seconds."""
        if solver := self.model.solver(np.inf):
            return solver.mean_values(self.encoded, self.outputs, self.model.encode(background))
        if (forest := self.model.trees) is None:
            return None
        size = len(background)
        patterns = min(size, 2**forest.most_slots * (1 + size // _EXACT_BACKGROUND))
        # Counted for a fixed number of rows, so that the answer for one row does not depend on its company.
        if len(forest.leaves) * (size + 12 * patterns) > _MOST_EXACT_STEPS:
            return None

        def weighted(part: slice) -> Floats:
            points = self.model.points(self.encoded, others := self.model.encode(background[part]))
            return len(others) / size * trees.mean_values(forest, points, self.outputs, self.players)

        return np.sum(thread_map(weighted, blocks(size, _EXACT_BACKGROUND), jobs=self.model.jobs), axis=0)

    def _walk(self, background: Floats, others: Floats, generator: np.random.Generator, own_size: int = 0) -> Floats:
        """Go from b to x one feature at a time, in a random order and in its reverse, and average the steps.

        That is exact where features interact only in pairs. Features on which x and b agree need no step.
        With `own_size`, each row meets only that many background rows: the first row the first, and so on.
        """
        model, players = self.model, self.players
        own = model.head(self.encoded)[np.arange(len(self)), self.outputs]
        theirs = model.head(others)
        size = own_size or len(others)
        row, other = np.divmod(np.arange(len(self) * size), size)
        other += row * own_size

        def walk(work: tuple[slice, np.random.Generator]) -> Floats:
            x, b = row[work[0]], other[work[0]]
            moving = differ(self.rows[x], background[b])
            rank = (work[1].random(moving.shape) - moving).argsort(axis=1).argsort(axis=1).astype(np.int16)
            steps, stops = moving.sum(axis=1)[:, None], np.arange(players + 1, dtype=np.int16)
            # The reverse walk passes the complements of the forward walk's sets, so one difference serves both.
            lead = (own[x] - theirs[b, self.outputs[x]])[:, None] * np.where(stops < steps, -1.0, 1.0)
            pair, stop = np.nonzero((stops > 0) & (stops < steps))
            masks = rank[pair] < stops[stop, None]
            lead[pair, stop] = model.mixed(self.encoded, others, x[pair], b[pair], masks, self.outputs)
            lead[pair, stop] -= model.mixed(self.encoded, others, x[pair], b[pair], ~masks, self.outputs)
            return np.take_along_axis(np.diff(lead, axis=1), rank, axis=1) / 2

        parts = blocks(len(row), max(1, model.rows_a_call // players))
        walked = thread_map(walk, zip(parts, generator.spawn(len(parts)), strict=True), jobs=model.jobs)
        return np.concatenate(walked).reshape(len(self), size, players).transpose(0, 2, 1)


def blocks(length: int, most: int) -> list[slice]:
    """Slices of nearly one size, none longer than `most`."""
    count = -(-length // most)
    return [slice(index * length // count, (index + 1) * length // count) for index in range(count)]
