"""The check of a graph's certificate. It shares no code with the plan or the sweep, and trusts neither.

It first checks that the schedule computes the network: that each step finds its inputs, no image wraps round onto
itself, and all padding reads zeros. It then takes a few frequencies at a time through the whole network, depth first.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from scipy.linalg import get_blas_funcs

from seatrial.core.progress import report_progress
from seatrial.models.lipschitz.network.layers import Certificate, Schedule, Stage
from seatrial.models.lipschitz.network.steps import (
    Activate,
    Array,
    Concatenation,
    Convolution,
    Dense,
    Graph,
    MaxPool,
    Scale,
    Step,
    Sum,
)

_ROUNDOFF, _FLOOR = 2.0**-53, 2.0**-450
_MOST_POSITIONS, _ENTRIES_AT_ONCE = 1 << 28, 1 << 17


class _Unproved(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _Unproved


def verify_product(graph: Graph, certificate: Certificate, proves: Callable[[Any, Certificate], bool]) -> bool:
    """By the triangle inequality, where `proves` checks the norm of one dense step or convolution."""
    bounds, norms = [1.0], iter(certificate.norms or ())
    for step in graph.steps:
        parts, gain = [bounds[source] for source in step.sources], 1.0
        if isinstance(step, Dense | Convolution):
            if not ((proof := next(norms, None)) and proof.norms is None and proves(step, proof)):
                return False
            gain = proof.bound
        elif isinstance(step, Activate | Scale | MaxPool):
            gain = float(np.abs(_slopes(step)).max())
        elif not isinstance(step, Sum | Concatenation):
            return False
        joined = math.hypot(*parts) if isinstance(step, Concatenation) else sum(parts)
        bounds.append(gain and joined and gain * joined * (1 + 8 * len(parts) * _ROUNDOFF) + 2.0**-1020)
    return bounds[-1] <= certificate.bound


def verify_schedule(graph: Graph, certificate: Certificate) -> bool:
    assert certificate.schedule
    try:
        with np.errstate(all="ignore"):
            _Run(_Reading(graph, certificate.schedule).stages(certificate), certificate).check()
    except (_Unproved, np.linalg.LinAlgError):
        return False
    return True


def _slopes(step: Step) -> tuple[Any, Any]:
    """By channel. A pool's is a radius about 0: an output moves at most the root sum of squares of its window."""
    if isinstance(step, Activate):
        return step.activation.slopes
    if isinstance(step, MaxPool):
        radius = math.sqrt(math.prod(map(_most_shared, _reads(step), step.window.inputs))) * (1 + 2 * _ROUNDOFF)
        return -radius, radius
    _require(isinstance(step, Scale))
    assert isinstance(step, Scale)
    doubt = 0 if step.rounding is None else step.rounding
    lows, highs = (np.nextafter(step.weight + sign * doubt, sign * np.inf) for sign in (-1, 1))
    if step.rounding is None or not step.rounding.any():
        lows = highs = step.weight
    return lows.reshape(step.shape[0], -1).min(axis=1), highs.reshape(step.shape[0], -1).max(axis=1)


def _reads(step: Convolution | MaxPool) -> list[Array]:
    """For each axis, the input that each output reads with each tap."""
    each = step.window
    return [
        np.add.outer(stride * np.arange(count), dilation * np.arange(taps)) - before
        for count, taps, stride, dilation, before in zip(
            each.outputs, each.kernel, each.strides, each.dilations, each.before, strict=True
        )
    ]


def _most_shared(reads: Array, size: int) -> int:
    return int(np.unique(reads[(reads >= 0) & (reads < size)], return_counts=True)[1].max())


@dataclass(frozen=True, slots=True)
class _Tensor:
    shape: tuple[int, ...]
    rate: tuple[int, ...]
    """Its pixel i lies at position rate * i. An axis of rate 0 has one pixel."""
    clean: bool
    """Whether the other multiples of the rate hold zeros."""


@dataclass(slots=True)
class _Linear:
    tensor: int
    sources: tuple[int, ...]
    step: Step
    taps: Any = None
    """(taps, groups, outputs, inputs), if the step has weights."""
    positions: Any = None
    size: Any = None
    """A bound on the size of the weights' transform, and of their rounding over the step's share of error."""


@dataclass(slots=True)
class _Checked:
    entering: list[tuple[int, int]]
    kept: tuple[int, ...]
    grid: tuple[int, ...]
    width: int = 0
    steps: list[_Linear] = field(default_factory=list)
    error: float = 20 * _ROUNDOFF
    gate: tuple[Array, Array, Array] | None = None
    """m, r and E."""


class _Reading:
    def __init__(self, graph: Graph, schedule: Schedule):
        self.graph, self.schedule, self.torus = graph, schedule, schedule.torus
        _require(len(self.torus) == len(graph.shape) - 1 and min(self.torus, default=1) > 0)
        _require(math.prod(self.torus) <= _MOST_POSITIONS and len(self.torus) <= 3)
        self.tensors = {0: self._placed(graph.shape, tuple(int(size > 1) for size in graph.shape[1:]), clean=True)}

    def stages(self, certificate: Certificate) -> list[_Checked]:
        checked, grid, multipliers = [], self.torus, iter(certificate.multipliers)
        _require(not any(certificate.exponents))
        for stage in self.schedule.stages:
            entering = [(tensor, each.shape[0]) for tensor, each in self.tensors.items()]
            _require(len(stage.spacing) == len(self.torus) and stage.kept)
            smaller = tuple(map(self._count, self.torus, stage.spacing))
            _require(all(before % after == 0 for before, after in zip(grid, smaller, strict=True)))
            now, grid = _Checked(entering, stage.kept, smaller), smaller
            now.steps = [self._linear(tensor, now) for tensor in stage.steps]
            _require(self.tensors.keys() >= set(stage.kept))
            stack = [(tensor, self.tensors[tensor]) for tensor in stage.kept]
            for _, each in stack:
                _require(all(math.gcd(rate, step) == step for rate, step in zip(each.rate, stage.spacing, strict=True)))
            now.width = sum(each.shape[0] for _, each in stack)
            if stage.gate is not None:
                made, now.gate = self._gate(stage, next(multipliers, np.empty(0)))
                stack[0] = stage.gate, made
            self.tensors = dict(stack)
            _require(len(self.tensors) == len(stack))
            checked.append(now)
        _require(checked and list(self.tensors) == [len(self.graph.steps)])
        return checked

    @staticmethod
    def _count(size: int, rate: int) -> int:
        _require(rate == 0 or (rate > 0 and size % rate == 0))
        return size // rate if rate else 1

    def _placed(self, shape: tuple[int, ...], rate: tuple[int, ...], *, clean: bool) -> _Tensor:
        sizes = shape[1:] or (1,) * len(self.torus)
        _require(all(size <= self._count(*each) for size, *each in zip(sizes, self.torus, rate, strict=True)))
        return _Tensor(shape, rate, clean or not any(rate))

    def _step(self, tensor: int) -> Step:
        _require(0 < tensor <= len(self.graph.steps))
        return self.graph.steps[tensor - 1]

    def _strided(self, step: Convolution | MaxPool, source: _Tensor) -> tuple[int, ...]:
        _require(source.shape == step.source_shape)
        if len(source.shape) == 1:
            _require(len(step.shape) == 1)
            return source.rate
        axes = zip(source.rate, step.window.strides, step.window.outputs, strict=True)
        return tuple(rate * stride if count > 1 else 0 for rate, stride, count in axes)

    def _linear(self, tensor: int, stage: _Checked) -> _Linear:
        step = self._step(tensor)
        sources = step.sources
        if isinstance(step, Convolution) and -sources[0] in self.tensors and self._is_padded(step):
            sources = (-sources[0],)
        _require(tensor not in self.tensors and self.tensors.keys() >= set(sources))
        first, *others = (self.tensors[each] for each in sources)
        made, rate, clean = _Linear(tensor, sources, step), first.rate, all(each.clean for each in (first, *others))
        terms, positions = len(sources), [[0]] * len(self.torus)
        if isinstance(step, Sum | Concatenation):
            _require(all(each.rate == rate and each.shape[1:] == step.shape[1:] for each in (first, *others)))
        elif isinstance(step, Scale):
            by_channel = step.weight.reshape(step.shape[0], -1)
            _require(step.shape == first.shape and (by_channel == by_channel[:, :1]).all())
            pair = [each.reshape(len(by_channel), 1, 1, -1).max(axis=3, keepdims=True) for each in _weights(step)]
        elif isinstance(step, Dense):
            pair = [each.reshape(1, len(each), first.shape[0], -1) for each in _weights(step)]
            positions = [
                [p * at for at in range(size)] for p, size in zip(rate, first.shape[1:], strict=False)
            ] or positions
            rate = (0,) * len(rate)
        else:
            _require(isinstance(step, Convolution))
            assert isinstance(step, Convolution)
            rate = self._strided(step, first)
            live = [self._live(reads, size) for reads, size in zip(_reads(step), step.window.inputs, strict=True)]
            shape = (step.groups, step.shape[0] // step.groups, step.weight.shape[1], -1)
            taps: tuple[Any, ...] = np.ix_(*live)
            pair = [each[:, :, *taps].reshape(shape) for each in _weights(step)]
            _require(first.clean or not self._is_padded(step))
            if len(first.shape) > 1:
                positions = [p * reads[0, taps] for p, reads, taps in zip(first.rate, _reads(step), live, strict=True)]
                clean &= all(list(self._outside_stays_zero(step, live, first.rate, rate)))
        if not isinstance(step, Sum | Concatenation):
            terms = sum(pair[0].shape[2:])
            made.taps = np.ascontiguousarray(np.moveaxis(pair[0], 3, 0), np.float64)
            made.positions = np.array(list(product(*positions)), np.int64).reshape(len(made.taps), len(self.torus))
            doubt = sum(each.sum(axis=3) for each in pair[1:]) / (2 * (terms + 20) * _ROUNDOFF)
            made.size = (np.abs(made.taps).sum(axis=0) + doubt)[None]
        stage.error += 10 * (terms + 20) * _ROUNDOFF
        self.tensors[tensor] = self._placed(step.shape, rate, clean=clean)
        return made

    @staticmethod
    def _live(reads: Array, size: int) -> Array:
        """A tap that only ever reads padding adds nothing, and is left out."""
        return np.flatnonzero(((reads >= 0) & (reads < size)).any(axis=0))

    def _is_padded(self, step: Convolution) -> bool:
        used = (
            (each[:, self._live(each, size)], size) for each, size in zip(_reads(step), step.window.inputs, strict=True)
        )
        return any(reads.min() < 0 or reads.max() >= size for reads, size in used)

    def _outside_stays_zero(self, step: Convolution, live: list[Array], before: Any, after: Any) -> Iterator[bool]:
        """For each axis, by trying every position. It also checks that no padding wraps round onto the image."""
        window = step.window
        for axis, reads in enumerate(_reads(step)):
            size, count, reads = window.inputs[axis], self._count(self.torus[axis], before[axis]), reads[:, live[axis]]
            _require(((reads % count < size) == ((reads >= 0) & (reads < size))).all())
            outside = np.arange(window.outputs[axis], self._count(self.torus[axis], after[axis]))
            yield bool((np.add.outer(window.strides[axis] * outside, reads[0]) % count >= size).all())

    def _gate(self, stage: Stage, multipliers: Array) -> tuple[_Tensor, tuple[Array, Array, Array]]:
        assert stage.gate is not None
        source = self.tensors[stage.kept[0]]
        _require(
            np.shape(multipliers) == source.shape[:1] and ((multipliers >= 2.0**-400) & (multipliers < np.inf)).all()
        )
        if stage.gate < 0:
            _require(stage.gate == -stage.kept[0])
            (low, high), made = (0.0, 1.0), _Tensor(source.shape, source.rate, True)
        elif isinstance(step := self._step(stage.gate), MaxPool):
            low, high = _slopes(step)
            if step.sources[0] != stage.kept[0]:
                _require(
                    isinstance(before := self._step(step.sources[0]), Activate) and before.sources == stage.kept[:1]
                )
                high *= np.abs(_slopes(before)).max() * (1 + 2 * _ROUNDOFF)
            low, made = -high, self._placed(step.shape, self._strided(step, source), clean=True)
        else:
            _require(step.sources == stage.kept[:1] and step.shape == source.shape)
            (low, high), made = _slopes(step), _Tensor(source.shape, source.rate, source.clean or stage.clears)
            if isinstance(step, Scale):
                room = 0.005 * np.abs(step.weight).reshape(step.shape[0], -1).max(axis=1)
                low, high = low - room, high + room
            if stage.clears:
                low, high = np.minimum(low, 0), np.maximum(high, 0)
        middle = np.broadcast_to((low + high) / 2, source.shape[:1])
        return made, (middle, np.maximum(high - middle, middle - low) * (1 + 4 * _ROUNDOFF), multipliers)


def _weights(step: Scale | Dense | Convolution) -> list[Array]:
    return [step.weight] if step.rounding is None else [step.weight, step.rounding]


class _Run:
    def __init__(self, stages: list[_Checked], certificate: Certificate):
        assert certificate.schedule
        self.stages, self.bound = stages, certificate.bound
        self.grids = [certificate.schedule.torus, *(stage.grid for stage in stages)]
        self.torus, self.done = np.array(self.grids[0], np.int64), 0

    def check(self) -> None:
        last = len(self.stages)
        _require(2.0**-200 <= self.bound < 2.0**511)
        points = _points(self.grids[last])
        points = points[_against_negative(points, self.grids[last]) <= 0]
        for block in self._blocks(len(points), last):
            state = self._state(last, points[block])
            _factor(state, np.full(state.shape[1], self.bound**2 * (1 - 2 * _ROUNDOFF)), state.shape[1])

    def _blocks(self, count: int, stage: int) -> list[slice]:
        near = (each for each, grid in zip(self.stages, self.grids, strict=False) if grid == self.grids[stage])
        widest = max([self.stages[stage - 1].width, *(each.width for each in near)])
        length = max(1, min(256, _ENTRIES_AT_ONCE // widest**2))
        return [slice(start, start + length) for start in range(0, count, length)]

    def _state(self, count: int, points: Array) -> Array:
        """After the first `count` stages, at these frequencies of their last grid."""
        start = self.grids.index(self.grids[count])
        if start:
            state = _through_gate(self._mean_of_aliases(start, points), self.stages[start - 1].gate)
        else:
            state = np.tile(np.eye(self.stages[0].entering[0][1]), (len(points), 1, 1))
            self.done += len(points)
            report_progress("Verifying", self.done, math.prod(self.grids[0]) // 2 + 2 ** len(self.torus))
        for stage in self.stages[start:count]:
            state = _through_gate(self._through_steps(stage, points, state, 1), stage.gate)
        return state

    def _mean_of_aliases(self, count: int, points: Array) -> Array:
        """The matrix at a frequency's negative is its conjugate, so where both alias together, one is computed."""
        stage, fine, coarse = self.stages[count - 1], self.grids[count - 1], self.grids[count]
        shifts = _points(tuple(np.floor_divide(fine, coarse))) * coarse
        aliases, owners = (points[:, None] + shifts).reshape(-1, len(fine)), np.arange(len(points)).repeat(len(shifts))
        is_real = _against_negative(points, coarse) == 0
        weights = np.where(is_real[owners], 1 - _against_negative(aliases, fine), 1) / len(shifts)
        aliases, owners, weights = aliases[weights > 0], owners[weights > 0], weights[weights > 0]
        total = np.zeros((len(points), stage.width, stage.width), complex)
        for block in self._blocks(len(aliases), count - 1):
            moved = self._through_steps(stage, aliases[block], self._state(count - 1, aliases[block]), len(shifts))
            for owner, weight, matrix in zip(owners[block], weights[block], moved, strict=True):
                total[owner] += weight * matrix
        total.imag[is_real] = 0
        return total.real.copy() if is_real.all() else total

    def _through_steps(self, stage: _Checked, points: Array, state: Array, aliases: int) -> Array:
        transforms = {}
        for each in stage.steps:
            if each.taps is not None and each.positions.any():
                angles = 2 * np.pi * ((points[:, None] * each.positions % self.torus) / self.torus).sum(axis=2)
                flat = each.taps.reshape(len(each.taps), -1)
                transform = np.empty((len(points), flat.shape[1]), complex)
                transform.real, transform.imag = np.split(np.vstack([np.cos(angles), np.sin(angles)]) @ flat, 2)
                transforms[each.tensor] = transform.reshape(-1, *each.taps.shape[1:])
            elif each.taps is not None:
                transforms[each.tensor] = each.taps
        sizes = {each.tensor: each.size for each in stage.steps}
        moves = _times(stage, sizes, np.sqrt(np.einsum("fii->fi", state).real)[..., None], _FLOOR)[..., 0]
        state = _times(stage, transforms, _times(stage, transforms, state).conj().swapaxes(1, 2))
        state = (state + state.conj().swapaxes(1, 2)) / 2
        error = stage.error + 2 * aliases * _ROUNDOFF
        np.einsum("fii->fi", state)[:] += error * stage.width * moves**2 + _FLOOR**2
        return state


def _points(grid: tuple[int, ...]) -> Array:
    return np.indices(grid).reshape(len(grid), math.prod(grid)).T


def _against_negative(points: Array, grid: tuple[int, ...]) -> Array:
    """-1, 0 or 1, as each frequency comes before its negative, is its own negative, or comes after it."""
    if not grid:
        return np.zeros(len(points), int)
    return np.sign(np.ravel_multi_index(tuple(points.T), grid) - np.ravel_multi_index(tuple(-points.T), grid, "wrap"))


def _times(stage: _Checked, matrices: dict[int, Array], stack: Array, floor: float = 0.0) -> Array:
    ends = np.cumsum([channels for _, channels in stage.entering])
    rows = dict(zip((tensor for tensor, _ in stage.entering), np.split(stack, ends[:-1], axis=1), strict=True))
    for each in stage.steps:
        given = [rows[source] for source in each.sources]
        if isinstance(each.step, Sum):
            made = sum(given[1:], given[0])
        elif isinstance(each.step, Concatenation):
            made = np.concatenate(given, axis=1)
        else:
            matrix = matrices[each.tensor]
            split = given[0].reshape(len(stack), matrix.shape[1], matrix.shape[3], -1)
            made = (matrix @ split).reshape(len(stack), -1, stack.shape[2])
            if floor:
                made += floor * (1 + given[0].max(axis=1, keepdims=True))
        rows[each.tensor] = made
    return np.concatenate([rows[tensor] for tensor in stage.kept], axis=1)


def _factor(gram: Array, multipliers: Array, width: int) -> Array:
    factors = np.linalg.cholesky(np.diag(multipliers * (1 - _slack(width))) - gram)
    _require(np.isfinite(factors).all())
    return factors


def _slack(width: int) -> float:
    return 16 * (width + 2) ** 2 * _ROUNDOFF


def _through_gate(state: Array, gate: tuple[Array, Array, Array] | None) -> Array:
    if gate is None:
        return state
    (middle, reach, multipliers), width = gate, state.shape[1]
    count = len(middle)
    factors = _factor(state[:, :count, :count], multipliers, width)
    if middle.any() or count < width:
        solve, square = get_blas_funcs(("trsm", "herk" if state.dtype.kind == "c" else "syrk"), (state,))
        for matrix, factor in zip(state, factors, strict=True):
            upper = square(1.0, solve(1.0, factor, matrix[:count], lower=1), trans=2)
            matrix += upper + np.triu(upper, 1).conj().T
    scale = np.concatenate([middle, np.ones(width - count)])
    state *= np.outer(scale, scale)
    diagonal = np.einsum("fii->fi", state)
    diagonal[:, :count] += reach**2 * multipliers
    diagonal[:] = diagonal.real * (1 + _slack(width)) + _FLOOR**2
    return state
