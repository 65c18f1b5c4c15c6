"""Laying a graph on a torus, and ordering its steps into stages: linear steps, a shrinking of the torus, and a gate.

A tensor of rate p has its pixel i at position p i of the torus. An axis of one pixel has rate 0, so a vector is a
tensor like any other. A tensor is clean if its other multiples of p hold zeros, as a padded convolution needs.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from seatrial.models.lipschitz.network.builder import refusal
from seatrial.models.lipschitz.network.folding import varies_by_position
from seatrial.models.lipschitz.network.layers import Schedule, Stage
from seatrial.models.lipschitz.network.steps import (
    Activate,
    Array,
    Concatenation,
    Convolution,
    Dense,
    Graph,
    LayerNorm,
    MaxPool,
    Scale,
    Step,
    Sum,
    Weighted,
)
from seatrial.models.lipschitz.network.windows import Sizes, Window


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    """A convolution, dense step or scale, as taps on the torus."""

    weights: Array
    """(groups, outputs, inputs, taps)."""
    rounding: Array | None
    offsets: Array
    """(taps, axes): the position that each tap reads, from that of the output."""


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    tensor: int
    sources: tuple[int, ...]
    kind: Kernel | type[Sum] | type[Concatenation]


@dataclass(frozen=True, slots=True, eq=False)
class Gate:
    """A step y = m z + r w for its input z, where no channel of w is longer than that of z."""

    tensor: int
    source: int
    low: Array
    """By channel, m - r. For a max pool this is -high, so that m is 0."""
    high: Array
    clears: bool
    """Whether later padding rests on 0 being among the slopes."""

    def within(self, low: Array, high: Array) -> "Gate":
        """With other slopes. They are widened to hold 0 if it `clears`."""
        low, high = (np.broadcast_to(np.asarray(each, np.float64), self.low.shape) for each in (low, high))
        if self.clears:
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        return replace(self, low=low, high=high)

    @property
    def middle(self) -> Array:
        return (self.low + self.high) / 2

    @property
    def reach(self) -> Array:
        return np.maximum(self.high - self.middle, self.middle - self.low) * (1 + 2.0**-49)


@dataclass(frozen=True, slots=True, eq=False)
class Round:
    """A `Stage` with all that is needed to compute it."""

    entering: dict[int, slice]
    """The rows of each tensor in the stack, before the linear steps."""
    operations: tuple[Operation, ...]
    leaving: tuple[tuple[int, slice], ...]
    """The same after them. The gate's input comes first, and again if it is still needed."""
    spacings: tuple[Sizes, Sizes]
    """The rate at which the torus is sampled, before and after."""
    gate: Gate | None

    @property
    def widths(self) -> tuple[int, int]:
        return max(rows.stop for rows in self.entering.values()), self.leaving[-1][1].stop


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    graph: Graph
    torus: Sizes
    period: Sizes
    """Any torus must be a multiple of this. Only `torus` proves anything."""
    rounds: tuple[Round, ...]

    @property
    def gates(self) -> list[Gate]:
        return [each.gate for each in self.rounds if each.gate]

    @property
    def schedule(self) -> Schedule:
        stages = (
            Stage(
                tuple(operation.tensor for operation in each.operations),
                tuple(tensor for tensor, _ in each.leaving),
                each.spacings[1],
                each.gate.tensor if each.gate else None,
                bool(each.gate and each.gate.clears),
            )
            for each in self.rounds
        )
        return Schedule(self.torus, tuple(stages))

    def grid(self, spacing: Sizes) -> Sizes:
        return tuple(size // step if step else 1 for size, step in zip(self.torus, spacing, strict=True))


def require_bounded(graph: Graph) -> None:
    if norm := next((step for step in graph.steps if isinstance(step, LayerNorm)), None):
        advice = "Its slope reaches 1 / sqrt(epsilon) at a constant input, so only a local bound is of use."
        raise refusal(f'layer "{norm.name}"', "over all inputs, a layer norm", advice)


def plan(graph: Graph) -> Plan | None:
    """`None` if the tensors share no torus, as when a vector is reshaped to an image, or added to one."""
    require_bounded(graph)
    layout = _Layout(graph)
    if not all(layout.place(tensor, step) for tensor, step in enumerate(graph.steps, 1)):
        return None
    period = tuple(math.lcm(*filter(None, rates)) for rates in zip(*layout.rates, strict=True))
    torus = tuple(-(-least // step) * step for least, step in zip(layout.least, period, strict=True))
    return Plan(graph, torus, period, _rounds(layout, *_work(layout)))


def _window_of(step: Step, source: Sizes) -> Window | None:
    if isinstance(step, Dense) and len(source) > 1:
        return Window.of(source[1:], source[1:])
    return step.window if isinstance(step, Convolution | MaxPool) else None


def _live_taps(window: Window, axis: int) -> Array:
    """Those that do not always read padding."""
    reads = window.reads(axis)
    return np.flatnonzero(((reads >= 0) & (reads < window.inputs[axis])).any(axis=0))


def _is_gate(step: Step) -> bool:
    return isinstance(step, Activate | MaxPool) or (isinstance(step, Scale) and varies_by_position(step))


class _Layout:
    """Each tensor's rate, the least torus, and where zeros are needed and can be had."""

    def __init__(self, graph: Graph):
        self.graph, self.shapes = graph, graph.shapes
        self.rates = [tuple(int(size > 1) for size in graph.shape[1:])]
        self.least = list(graph.shape[1:])
        self.can_be_clean = [True]
        self.padded: set[int] = set()

    def place(self, tensor: int, step: Step) -> bool:
        source = self.shapes[step.sources[0]]
        rate, clean = self.rates[step.sources[0]], all(self.can_be_clean[each] for each in step.sources)
        if any(self.rates[each] != rate or self.shapes[each][1:] != source[1:] for each in step.sources):
            return False
        if isinstance(step, Convolution | MaxPool) and step.source_shape != source:
            return False
        window = _window_of(step, source)
        if window and len(source) > 1:
            if any(size == 1 < count for size, count in zip(window.inputs, window.outputs, strict=True)):
                return False
            if isinstance(step, Convolution):
                clean &= self._make_room(tensor, window, rate)
            rate = tuple(p * s * (n > 1) for p, s, n in zip(rate, window.strides, window.outputs, strict=True))
            self.least = [
                max(each) for each in zip(self.least, np.multiply(rate, window.outputs).tolist(), strict=True)
            ]
        elif step.shape[1:] != source[1:]:
            return False
        self.rates.append(rate)
        self.can_be_clean.append(clean or _is_gate(step) or not any(rate))
        return True

    def _make_room(self, tensor: int, window: Window, rate: Sizes) -> bool:
        """Keep the padding from wrapping round onto the image. Says whether a clean input gives a clean output."""
        stays_clean = True
        for axis, (size, count, stride) in enumerate(zip(window.inputs, window.outputs, window.strides, strict=True)):
            first, last = window.offsets(axis)[_live_taps(window, axis)][[0, -1]].tolist()
            end = (count - 1) * stride + last + 1
            if first < 0 or end > size:
                self.padded.add(tensor)
            self.least[axis] = max(self.least[axis], rate[axis] * max(size - first, end))
            stays_clean &= count == 1 or (count * stride + first >= size and last < stride)
        return stays_clean

    def kernel(self, step: Weighted) -> Kernel:
        source, rate = self.shapes[step.sources[0]], self.rates[step.sources[0]]
        offsets, window = np.zeros((1, len(rate)), np.int64), _window_of(step, source)
        live = [_live_taps(window, axis) for axis in range(len(window.inputs))] if window else []
        if window and len(source) > 1:
            offsets = np.array(list(product(*(window.offsets(axis)[taps] for axis, taps in enumerate(live))))) * rate

        def as_taps(values: Array) -> Array:
            if isinstance(step, Scale):
                return values.reshape(step.shape[0], -1).max(axis=1).reshape(-1, 1, 1, 1)
            groups = step.groups if isinstance(step, Convolution) else 1
            values = values.reshape(groups, step.shape[0] // groups, -1, *(window.kernel if window else ()))
            if window and len(offsets) < math.prod(window.kernel):
                taps: tuple[Any, ...] = (..., *np.ix_(*live))
                values = values[taps]
            return np.ascontiguousarray(values.reshape(*values.shape[:3], -1))

        return Kernel(as_taps(step.weight), None if step.rounding is None else as_taps(step.rounding), offsets)


def _work(layout: _Layout) -> tuple[list[Operation], list[Gate]]:
    steps, readers = layout.graph.steps, layout.graph.readers
    read = {steps[tensor - 1].sources[0] for tensor in layout.padded}
    masked = {tensor for tensor in read if not layout.can_be_clean[tensor]}
    wanted_clean, operations, gates = read - masked, [], []
    pooled: set[int] = set()
    for tensor, step in reversed(list(enumerate(steps, 1))):
        source, channels = step.sources[0], step.shape[0]
        clears = tensor in wanted_clean and len(step.shape) > 1
        if tensor in masked:
            gates.append(Gate(-tensor, tensor, np.zeros(channels), np.ones(channels), clears=True))
        if isinstance(step, MaxPool):
            gain = math.nextafter(math.sqrt(step.window.overlap), math.inf)
            # An activation that only the pool reads costs no multipliers of its own.
            if source and readers[source] == 1 and isinstance(before := steps[source - 1], Activate):
                pooled.add(source)
                source, gain = before.sources[0], gain * max(map(abs, before.activation.slopes)) * (1 + 2.0**-51)
            gates.append(Gate(tensor, source, np.full(channels, -gain), np.full(channels, gain), clears=False))
        elif _is_gate(step):
            if tensor not in pooled:
                gates.append(
                    Gate(tensor, source, np.zeros(channels), np.zeros(channels), clears).within(*_slopes(step))
                )
        else:
            if clears:
                wanted_clean.update(step.sources)
            sources = (-source,) if tensor in layout.padded and source in masked else step.sources
            kind = (
                layout.kernel(step) if isinstance(step, Weighted) else Sum if isinstance(step, Sum) else Concatenation
            )
            operations.append(Operation(tensor, sources, kind))
    return operations[::-1], gates[::-1]


def _slopes(step: Step) -> tuple[Array, Array]:
    if isinstance(step, Activate):
        low, high = step.activation.slopes
        return np.array(low), np.array(high)
    assert isinstance(step, Scale)
    doubt = 0.0 if step.rounding is None else 2 * step.rounding
    lows, highs = ((step.weight + sign * doubt).reshape(step.shape[0], -1) for sign in (-1, 1))
    # A range of no width would send its multiplier to infinity.
    room = 0.005 * np.abs(step.weight).reshape(step.shape[0], -1).max(axis=1)
    return lows.min(axis=1) - room, highs.max(axis=1) + room


def _rounds(layout: _Layout, operations: list[Operation], gates: list[Gate]) -> tuple[Round, ...]:
    """All that can be done on the finest torus comes first, so that the rest finds a smaller one."""
    rates, output = layout.rates, len(layout.graph.steps)

    def stacked(tensors: list[int]) -> tuple[tuple[int, slice], ...]:
        ends = np.cumsum([0, *(layout.shapes[abs(tensor)][0] for tensor in tensors)]).tolist()
        return tuple((tensor, slice(*ends[k : k + 2])) for k, tensor in enumerate(tensors))

    rounds, state, spacing, is_stuck = [], [0], rates[0], False
    while True:
        known, done = list(state), []
        for operation in operations:
            is_due = is_stuck or not isinstance(operation.kind, Kernel) or rates[abs(operation.sources[0])] == spacing
            if is_due and all(source in known for source in operation.sources):
                known.append(operation.tensor)
                done.append(operation)
        operations = [each for each in operations if each not in done]
        live = _needed(known, operations, gates, output)
        after = tuple(reduce(math.gcd, each) for each in zip(*(rates[abs(tensor)] for tensor in live), strict=True))
        gate = next((each for each in gates if each.source in live and (is_stuck or rates[each.source] == after)), None)
        is_last = not (operations or gates)
        # Rates such as 2 and 3 leave no step on the torus that they share. Any step is sound there, if looser.
        if is_stuck := not (done or gate or is_last or after != spacing):
            continue
        if gate:
            gates = [each for each in gates if each is not gate]
            live = [gate.source, *_needed(known, operations, gates, output)]
        rounds.append(Round(dict(stacked(state)), tuple(done), stacked(live), (spacing, after), gate))
        if is_last:
            return tuple(rounds)
        state, spacing = [gate.tensor, *live[1:]] if gate else live, after


def _needed(known: list[int], operations: list[Operation], gates: list[Gate], output: int) -> list[int]:
    read = {output, *(gate.source for gate in gates), *(source for each in operations for source in each.sources)}
    return [tensor for tensor in known if tensor in read]
