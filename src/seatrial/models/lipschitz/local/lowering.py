"""A graph as the local bounds take it: in double precision, and with each max pool as a tournament of ReLUs."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.steps import Activate, Array, Graph, MaxPool, Step, Sum, Weighted


@dataclass(frozen=True, slots=True, eq=False)
class Selection(Weighted):
    """Each output is one neuron, or the difference of two. The weight is a sparse matrix."""

    def push(self, at: object, *moves: Array) -> Array:
        return np.asarray((self.weight @ moves[0].T).T)

    def pull(self, at: object, gradient: Array) -> tuple[Array]:
        return (np.asarray(gradient @ self.weight),)


def lowered(graph: Graph) -> Graph:
    """The same function, whose only steps that are not affine are activations and layer norms."""
    steps: list[Step] = []
    numbers = [0]
    for step in graph.steps:
        sources = tuple(numbers[each] for each in step.sources)
        if isinstance(step, MaxPool):
            _add_tournament(steps, step, sources[0])
        elif isinstance(step, Weighted):
            steps.append(replace(step, sources=sources, weight=np.asarray(step.weight, np.float64)))
        else:
            steps.append(replace(step, sources=sources))
        numbers.append(len(steps))
    return Graph(graph.shape, tuple(steps))


def _add_tournament(steps: list[Step], pool: MaxPool, source: int) -> None:
    """max(a, b) = b + relu(a - b), for half of the candidates at a time."""
    size = math.prod(pool.source_shape)

    def select(matrix: Array) -> int:
        outputs = matrix.shape[0]
        steps.append(Selection(pool.name, (source,), (outputs,), matrix, np.zeros(outputs), None))
        return len(steps)

    candidates = _window_members(pool)
    while True:
        half, neurons = -(-len(candidates) // 2), sparse.eye_array(size, format="csr")
        # With an odd count, the middle candidate plays twice.
        first, second = neurons[candidates[:half].ravel()], neurons[candidates[-half:].ravel()]
        size = half * pool.size
        steps.append(Activate(pool.name, (select(first - second),), (size,), Activation("relu")))
        steps.append(Sum(pool.name, (len(steps), select(second)), (size,)))
        if half == 1:
            return
        source, candidates = len(steps), np.arange(size).reshape(half, -1)


def _window_members(pool: MaxPool) -> Array:
    """(taps, outputs): the neuron that each tap reads. One that reads padding repeats another of its window."""
    neurons = np.arange(math.prod(pool.source_shape)).reshape(pool.shape[0], *pool.window.inputs)
    taps = list(pool.window.taps())
    members = np.full((len(taps), pool.shape[0], *pool.window.outputs), -1)
    for member, (_, written, read) in zip(members, taps, strict=True):
        member[:, *written] = neurons[:, *read]
    return np.where(members < 0, members.max(axis=0), members).reshape(len(taps), -1)


def absolute(step: Step) -> Step:
    """The affine step whose `push` takes a bound on each neuron's move to one on each output's."""
    if not isinstance(step, Weighted):
        return step
    return replace(step, weight=abs(step.weight) if step.rounding is None else abs(step.weight) + step.rounding)
