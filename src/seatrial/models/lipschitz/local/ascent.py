"""The dual of the semidefinite program on a ball, by alternating ascent. Its optimum gives the best multipliers.

In the dual, each neuron moves by a vector and not by a number, and a gate may add any vector of length reach * |d| to
its linear part. At the optimum, E_i is proportional to |d_i| / (reach_i |y_i|), where y is the gradient at its output.
"""

import math
from dataclasses import dataclass

import numpy as np

from seatrial.models.lipschitz.local.sectors import Gate, Sector, span_of
from seatrial.models.lipschitz.local.verifier import Norm
from seatrial.models.lipschitz.network.steps import Array, Graph

RANK = 12


def squares(vectors: Array, span: int = 1) -> Array:
    """For each neuron, the squared length of its run in (rank, neurons)."""
    each: Array = np.einsum("kn,kn->n", vectors, vectors)
    return each if span == 1 else each.reshape(-1, span).sum(axis=1).repeat(span)


@dataclass(slots=True, eq=False)
class Ascent:
    """A point of the dual. It is kept from one ball to the next, which starts near its optimum."""

    graph: Graph
    norm: Norm
    moves: dict[int, Array]
    """d at each gate, and the output's move under the key -1."""
    gradients: dict[int, dict[int, Array]]
    """For each gate and for the input: y at it, and at every other tensor that is still needed after it."""

    @classmethod
    def at_random(cls, graph: Graph, norm: Norm, random: np.random.Generator) -> "Ascent":
        sizes = {tensor: step.size for tensor, step in enumerate(graph.steps, 1) if isinstance(step, Gate)}
        sizes[-1] = math.prod(graph.shapes[-1])
        return cls(graph, norm, {tensor: random.normal(size=(RANK, size)) for tensor, size in sizes.items()}, {})

    def climb(self, sectors: dict[int, Sector], aim: Array | None, rounds: int) -> None:
        """Raise the sum of aim * (the output's move), or without an `aim`, that move's length."""
        for _ in range(rounds):
            output = self.moves[-1]
            self._backward(sectors, output / (np.abs(output).max() or 1.0) if aim is None else aim)
            self._forward(sectors)

    def _backward(self, sectors: dict[int, Sector], aim: Array) -> None:
        pulled = {len(self.graph.steps): aim}
        for tensor in range(len(self.graph.steps), 0, -1):
            step = self.graph.steps[tensor - 1]
            if isinstance(step, Gate):
                self.gradients[tensor] = dict(pulled)
                parts = [_turned(sectors[tensor], pulled.pop(tensor), self.moves[tensor], span_of(step))]
            else:
                parts = list(step.pull((), pulled.pop(tensor)))
            for source, part in zip(step.sources, parts, strict=True):
                pulled[source] = pulled[source] + part if source in pulled else part
        self.gradients[0] = pulled

    def _forward(self, sectors: dict[int, Sector]) -> None:
        gradient = self.gradients[0][0]
        lengths = squares(gradient)
        moves = [gradient / np.sqrt((lengths if self.norm == "max" else lengths.sum()) + 1e-300)]
        for tensor, step in enumerate(self.graph.steps, 1):
            if isinstance(step, Gate):
                move = self.moves[tensor] = moves[step.sources[0]]
                moves.append(_turned(sectors[tensor], move, self.gradients[tensor][tensor], span_of(step)))
            else:
                moves.append(step.push((), *(moves[source] for source in step.sources)))
        self.moves[-1] = moves[-1]


def _turned(sector: Sector, vectors: Array, toward: Array, span: int) -> Array:
    """The gate's output for `vectors` that goes furthest along `toward`."""
    ratio = np.sqrt(squares(vectors, span)) / np.sqrt(squares(toward, span) + 1e-300)
    return sector.linear(vectors) + sector.reach * ratio * toward
