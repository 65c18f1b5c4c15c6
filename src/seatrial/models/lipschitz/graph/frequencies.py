"""A round's linear steps at each frequency. A state is a stack of Hermitian matrices (frequencies, rows, rows).

A real signal's matrix at -w is the conjugate of that at w, so only one of each pair is held.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from threadpoolctl import threadpool_info

from seatrial.core.parallel import blas_threads, thread_map
from seatrial.models.lipschitz.graph.plan import Kernel, Plan, Round
from seatrial.models.lipschitz.network.steps import Array, Sum
from seatrial.models.lipschitz.network.windows import Sizes

Answer = TypeVar("Answer")
_BLOCK_ENTRIES = 1 << 17
_EXACT_WORK, _POWER_STEPS, _CANDIDATES = 1 << 23, 24, 4


class Frequencies(NamedTuple):
    indices: Array
    """(frequencies, axes)."""
    shares: Array
    """Each one's weight in a mean over the whole grid."""
    unpaired: Array
    """Whether it is its own negative."""
    holder: Array
    """For each frequency of the whole grid: which of those held is it or its negative."""
    negated: Array
    """And whether it is the negative."""


@lru_cache(maxsize=64)
def frequencies(grid: Sizes) -> Frequencies:
    own = np.arange(math.prod(grid))
    indices = np.indices(grid).reshape(len(grid), len(own)).T
    negative = _flat(-indices, grid)
    held = np.flatnonzero(own <= negative)
    unpaired = (own == negative)[held]
    holder = np.searchsorted(held, np.minimum(own, negative))
    return Frequencies(indices[held], (2 - unpaired) / len(own), unpaired, holder, own > negative)


def _flat(indices: Array, grid: Sizes) -> Array:
    return (indices % np.array(grid, np.int64)) @ np.array(
        [math.prod(grid[k + 1 :]) for k in range(len(grid))], np.int64
    )


def adjoint(matrices: Array) -> Array:
    return (matrices.conj() if matrices.dtype.kind == "c" else matrices).swapaxes(-1, -2)


def diagonals(matrices: Array) -> Array:
    """A view that can be written."""
    return np.einsum("fii->fi", matrices)


def in_blocks(function: Callable[[slice], Answer], count: int, width: int) -> Iterator[Answer]:
    """Over runs of frequencies that fit in cache, in order, on as many threads as BLAS may use."""
    length = max(1, _BLOCK_ENTRIES // width**2)
    blocks = [slice(start, min(start + length, count)) for start in range(0, count, length)]
    workers = _blas_workers() if len(blocks) > 7 else 1
    if workers == 1:
        yield from map(function, blocks)
        return
    errors: Any = np.geterr()

    def quietly(block: slice) -> Answer:
        with np.errstate(**errors):
            return function(block)

    at_once = workers * max(1, min(16, (1 << 23) // (length * width**2)))
    for start in range(0, len(blocks), at_once):
        with blas_threads(1):
            answers = thread_map(quietly, blocks[start : start + at_once], jobs=workers)
        yield from answers


def _blas_workers() -> int:
    return min((pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"), default=1)


def top_eigenvalue(matrices: Array, scale: Array | None = None) -> float:
    """An estimate of the largest eigenvalue, over the stack, of diag(scale) M diag(scale)."""
    count, width, _ = matrices.shape
    scale = np.ones(width) if scale is None else scale
    if count > _CANDIDATES and count * width**3 > _EXACT_WORK:
        start = np.random.default_rng(0).normal(size=(width, 1)).astype(matrices.dtype)

        def estimates(block: slice) -> Array:
            part, vectors = matrices[block] * (scale[:, None] * scale), start
            for _ in range(_POWER_STEPS):
                vectors = part @ vectors
                peaks = np.abs(vectors).max(axis=1, keepdims=True) + 1e-300
                vectors /= peaks
            return (adjoint(vectors) @ part @ vectors).real.ravel() / (np.abs(vectors) ** 2).sum(axis=(1, 2))

        matrices = matrices[np.argsort(-np.concatenate(list(in_blocks(estimates, count, width))))[:_CANDIDATES]]
    matrices = matrices * scale[:, None] * scale
    return float(np.linalg.eigvalsh(matrices).max()) if np.isfinite(matrices).all() else math.inf


class Transfer:
    """S -> the mean, over the frequencies that alias, of T S T', where T is a round's linear steps."""

    def __init__(self, plan: Plan, work: Round, precision: Any = np.float64, *, remember: bool = False):
        self.work, self._torus, self._real = work, np.array(plan.torus, np.int64), precision
        fine, coarse = map(plan.grid, work.spacings)
        self.fine, self.coarse = frequencies(fine), frequencies(coarse)
        self.aliases = math.prod(fine) // math.prod(coarse)
        self._types = [
            precision if max(each, default=1) <= 2 else np.result_type(precision, 1j) for each in (fine, coarse)
        ]
        lands = _flat(self.fine.indices, coarse)
        self._target, self._negated = self.coarse.holder[lands], self.coarse.negated[lands]
        self._order = np.argsort(self._target, kind="stable")
        self._kernels = {each.tensor: each.kind for each in work.operations if isinstance(each.kind, Kernel)}
        self._weights = {tensor: each.weights.astype(precision, copy=False) for tensor, each in self._kernels.items()}
        self._remembered: dict[int, dict[int, Array]] | None = {} if remember else None
        self._width = max([*work.widths, *(math.prod(each.weights.shape[:2]) for each in self._kernels.values())])

    def _spectra(self, block: slice) -> dict[int, Array]:
        """Each kernel's transform: (frequencies, groups, outputs, inputs)."""
        if self._remembered and block.start in self._remembered:
            return self._remembered[block.start]
        indices, spectra = self.fine.indices[self._order[block]], {}
        for tensor, kernel in self._kernels.items():
            weights = self._weights[tensor]
            if not kernel.offsets.any():
                spectra[tensor] = weights[None, ..., 0].astype(self._types[0], copy=False)
                continue
            # Whole turns are taken off in integers, so that an angle's error does not grow with the torus.
            angles = 2 * np.pi * (indices[:, None] * kernel.offsets % self._torus / self._torus).sum(axis=2)
            parts = [np.cos(angles)] if self._types[0] is self._real else [np.cos(angles), np.sin(angles)]
            flat = weights.reshape(-1, weights.shape[3]) @ np.stack(parts, axis=2).astype(self._real)
            spectra[tensor] = flat.view(self._types[0]).reshape(-1, *weights.shape[:3])
        if self._remembered is not None:
            self._remembered[block.start] = spectra
        return spectra

    def apply(self, spectra: dict[int, Array], stack: Array, after: Callable[..., Array] | None = None) -> Array:
        """T times `stack`, which is (frequencies, rows, columns). `after` may change each kernel's product."""
        rows = {tensor: stack[:, part] for tensor, part in self.work.entering.items()}
        for operation in self.work.operations:
            first, *others = (rows[source] for source in operation.sources)
            if isinstance(operation.kind, Kernel):
                made = _grouped(spectra[operation.tensor], first)
                rows[operation.tensor] = after(made, first) if after else made
            else:
                is_sum = operation.kind is Sum
                rows[operation.tensor] = sum(others, first) if is_sum else np.concatenate([first, *others], axis=1)
        return _stacked([rows[tensor] for tensor, _ in self.work.leaving])

    def apply_adjoint(self, spectra: dict[int, Array], stack: Array, channels: list[int]) -> Array:
        """As `apply` for the transpose of T, given the kernels' adjoints and each tensor's `channels`."""
        rows: dict[int, Array] = {}

        def add(tensor: int, part: Array) -> None:
            rows[tensor] = rows[tensor] + part if tensor in rows else part

        for tensor, part in self.work.leaving:
            add(tensor, stack[:, part])
        for operation in reversed(self.work.operations):
            pulled, start = rows.pop(operation.tensor), 0
            for source in operation.sources:
                if isinstance(operation.kind, Kernel):
                    add(source, _grouped(spectra[operation.tensor], pulled))
                elif operation.kind is Sum:
                    add(source, pulled)
                else:
                    add(source, pulled[:, start : (start := start + channels[abs(source)])])
        return _stacked([rows[tensor] for tensor in self.work.entering])

    def forward(self, state: Array | None, mend: Callable[[Array, Array], Array] | None = None) -> Array:
        """`None` is the input's identity. `mend` takes a block before and after T, and gives what is kept of it."""
        width = self.work.widths[1]
        total = np.zeros((len(self.coarse.shares), width, width), self._types[1])
        # A pair that lands on an unpaired frequency brings both of its members there.
        weights = (np.where(self.coarse.unpaired[self._target], 2 - self.fine.unpaired, 1) / self.aliases).astype(
            self._real
        )

        def moved(block: slice) -> tuple[Array, Array]:
            chosen, spectra = self._order[block], self._spectra(block)
            if state is None:
                identity = np.eye(self.work.widths[0], dtype=self._types[0])
                before = np.broadcast_to(identity, (len(chosen), *identity.shape))
            else:
                before = state[block] if self.aliases == 1 else state[chosen]
            part = self.apply(spectra, adjoint(self.apply(spectra, before)))
            part, target = mend(before, part) if mend else part, self._target[chosen]
            if self.aliases == 1:
                return target, part
            part = part * weights[chosen, None, None]
            np.conjugate(part, out=part, where=self._negated[chosen, None, None])
            starts = np.flatnonzero(np.diff(target, prepend=-1))
            part = np.array([each.sum(axis=0) for each in np.split(part, starts[1:])])
            if part.dtype.kind == "c":
                part.imag[self.coarse.unpaired[target[starts]]] = 0
            return target[starts], part

        for target, part in in_blocks(moved, len(self._order), self._width):
            total[target[0] : target[-1] + 1] += part if total.dtype.kind == "c" else part.real
        return total

    def backward(self, pull: Array, channels: list[int]) -> Array:
        """The gradient by the state before, from that by the state after. Both are of a mean over frequencies."""
        width = self.work.widths[0]
        total = np.empty((len(self._order), width, width), self._types[0])

        def moved(block: slice) -> None:
            chosen, spectra = self._order[block], {key: adjoint(each) for key, each in self._spectra(block).items()}
            part = pull[block]
            if self.aliases > 1:
                part = pull[self._target[chosen]].astype(self._types[0], copy=False)
                np.conjugate(part, out=part, where=self._negated[chosen, None, None])
            total[chosen] = self.apply_adjoint(spectra, adjoint(self.apply_adjoint(spectra, part, channels)), channels)

        list(in_blocks(moved, len(self._order), self._width))
        return total


def _stacked(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _grouped(spectrum: Array, rows: Array) -> Array:
    _, groups, outputs, inputs = spectrum.shape
    if groups == 1:
        return spectrum[:, 0] @ rows
    split = rows.reshape(len(rows), groups, inputs, -1)
    return (spectrum * split if inputs == 1 else spectrum @ split).reshape(len(rows), groups * outputs, -1)
