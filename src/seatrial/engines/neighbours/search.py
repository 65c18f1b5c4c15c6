"""The search: a screen nominates a few rows, float64 decides among them, and a bound rules out the others.

The queries for which the bound is too weak go on to a finer screen, and in the end to brute force.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from seatrial.core.checks import require_range
from seatrial.core.errors import InputError
from seatrial.engines.full_precision import full_precision
from seatrial.engines.neighbours.backend import Backend, Kernel
from seatrial.engines.neighbours.exact import Found, brute_force, decide, scratch_bytes, take, within
from seatrial.engines.neighbours.rounding import Frame, power_error
from seatrial.engines.neighbours.screens import PairScreen, Screen, first_copies
from seatrial.engines.neighbours.tree import TreeScreen

if TYPE_CHECKING:
    from seatrial.engines.neighbours.triton_tree import TritonTree

_TREE_COLUMNS = 4
TRITON_TREE_COLUMNS = 3
"""With more, the kernel spills its registers."""
_TREE_ROWS = 32_768
"""In plain torch, scoring fewer rows than this moves less memory than walking a tree does."""
_BRUTE_FORCE_CELLS = 1 << 21
_MOST_FOR_TRITON = 16
"""Among more neighbours, two share a bucket too often."""

Stage = tuple[Callable[[], Screen], int]
"""A screen, made when it is first needed, and how many rows it nominates."""


def nearest(
    x: Tensor,
    y: Tensor,
    *,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    p: float = 2.0,
    kernel: Kernel = "torch",
) -> Tensor:
    """For each row of `x` (N, P1, D), the index of its nearest row of `y` (N, P2, D): (N, P1), in int64.

    The answer is that of brute force in float64, with the lowest index among ties. It is 0 for padding, for an empty
    cloud, and for a row at no finite distance from any other.

    Args:
        x: The queries, of any floating type and strides.
        y: The rows to search, on the same device.
        x_lengths: (N,) How many rows of each cloud of `x` are real. The others may hold anything.
        y_lengths: The same for `y`.
        p: The norm, from 1 to 2.
        kernel: "torch", or "triton" on CUDA.

    >>> nearest(torch.tensor([[[0.0], [4.0]]]), torch.tensor([[[3.0], [1.0], [5.0]]])).tolist()
    [[1, 0]]
    """
    search = _nearest_op if torch.compiler.is_compiling() else _nearest
    return search(x.detach(), y.detach(), x_lengths, y_lengths, float(p), kernel)


def _nearest(x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, p: float, kernel: str) -> Tensor:
    index = Index(y, Backend(y.device, cast(Kernel, kernel)), lengths=y_lengths, p=p)
    return index.search(x, lengths=x_lengths)[1][..., 0].to(x.device).contiguous()


# Opaque to `torch.compile`, which could not follow the stages, and would fuse arithmetic that the bounds count on.
_nearest_op = torch.library.custom_op("seatrial::nearest", _nearest, mutates_args=(), tags=torch.Tag.cudagraph_unsafe)
_nearest_op.register_fake(lambda x, *_: x.new_empty(x.shape[:2], dtype=torch.int64))


class Index:
    """The clouds `y` (N, P, D), with their `lengths`, for any number of searches in lp."""

    def __init__(self, y: Tensor, backend: Backend, *, lengths: Tensor | None = None, p: float = 2.0):
        require_range(1, 2, p=p)
        self._y, self._backend, self._p = backend.tensor(y), backend, float(p)
        self._lengths = _lengths_of(self._y, lengths, "y")
        self._screens: dict[object, Screen] = {}
        _, rows, columns = self._y.shape
        self._has_tree = columns <= _TREE_COLUMNS and rows >= _TREE_ROWS
        self._has_triton_tree = columns <= TRITON_TREE_COLUMNS and backend.kernel == "triton" and p in (1, 2)

    @property
    def prunes(self) -> bool:
        """Whether a search for one neighbour walks a tree, and so costs far less than a look at every row."""
        return self._has_tree or self._has_triton_tree

    def search(self, x: Tensor, k: int = 1, *, lengths: Tensor | None = None) -> Found:
        """Each row's `k` nearest, for `k` up to P. Where there is none, the distance is infinite and the index 0."""
        x, y = self._backend.tensor(x), self._y
        lengths = _lengths_of(x, lengths, "x")
        if x.shape[::2] != y.shape[::2]:
            raise InputError(
                f"x has the shape {tuple(x.shape)}, and y {tuple(y.shape)}.\nGive both as many clouds and columns."
            )
        if not x.numel() or not y.numel():
            rows = x.new_zeros((*x.shape[:2], k), dtype=torch.int64)
            return torch.full_like(rows, torch.inf, dtype=torch.float64), rows
        if self._has_triton_tree and k == 1:
            return self._triton_tree.search(x, lengths)
        wanted = within(lengths, x.shape[1]) & (self._lengths > 0)[:, None]
        with full_precision(self._backend.device):
            distances, rows = self._settle(x, wanted, k, self._stages(k))
        distances.masked_fill_(~wanted[..., None], torch.inf)
        return distances, rows.masked_fill_(distances.isinf(), 0)

    def _settle(self, x: Tensor, wanted: Tensor, k: int, stages: Sequence[Stage]) -> Found:
        """Each stage waits for the device once, to learn how many queries it left unsure."""
        y, (clouds, _, columns) = self._y, x.shape
        if not stages or x.shape[1] * y.numel() <= _BRUTE_FORCE_CELLS:
            return brute_force(x, y, self._lengths, k, self._p)
        screen, count = stages[0][0](), stages[0][1]
        cost = clouds * max(screen.bytes_per_query(count), 20 * count * columns)
        answers = []
        for part in x.split(max(1, scratch_bytes(self._backend.device) // cost), 1):
            candidates, floor = screen.nominate(part, count)
            answers.append((*decide(part, y, self._lengths, candidates, k, self._p), floor))
        distances, rows, floor = (torch.cat(each, 1) for each in zip(*answers, strict=True))
        unsure = wanted & ~(distances[..., -1] < floor * (1 - power_error(columns, torch.float64)))
        if most := int(unsure.sum(1).max()):
            again = unsure.byte().argsort(descending=True, stable=True)[:, :most]
            still = take(unsure, again)
            places = again[..., None].expand(-1, -1, k)
            for ours, finer in zip((distances, rows), self._settle(take(x, again), still, k, stages[1:]), strict=True):
                ours.scatter_(1, places, torch.where(still[..., None], finer, ours.gather(1, places)))
        return distances, rows

    def _stages(self, k: int) -> list[Stage]:
        y, p, device = self._y, self._p, self._backend.device

        def stage(name: object, count: int, make: Callable[[], Screen]) -> Stage:
            return lambda: self._screens.get(name) or self._screens.setdefault(name, make()), count

        def tree() -> Screen:
            return TreeScreen(y, self._shown, p)

        def triton() -> Screen:
            from seatrial.engines.neighbours.triton_screen import TritonScreen

            return TritonScreen(y, self._lengths, self._shown, self._frame, p)

        def single() -> Screen:
            return PairScreen(y, self._shown, self._frame, p, torch.float32, device)

        def double() -> Screen:
            return PairScreen(y, first_copies(y, self._shown, k), self._frame, p, torch.float64, y.device)

        stages = []
        if self._has_tree:
            stages = [stage("tree", beam * (128 + 16 * (k // 2)), tree) for beam in (1, 8)]
        elif self._backend.kernel == "triton" and k <= _MOST_FOR_TRITON and (y.shape[2] > _TREE_COLUMNS or p != 2):
            # In few columns, neighbours lie closer than float16 resolves.
            stages = [stage("triton", k + 7, triton)]
        return [*stages, stage("single", k + (31 if stages else 7), single), stage(("double", k), k + 63, double)]

    @cached_property
    def _shown(self) -> Tensor:
        return within(self._lengths, self._y.shape[1])

    @cached_property
    def _frame(self) -> Frame:
        return Frame.of(self._y, self._lengths)

    @cached_property
    def _triton_tree(self) -> "TritonTree":
        from seatrial.engines.neighbours.triton_tree import TritonTree

        return TritonTree(self._y, self._lengths, self._p)


def _lengths_of(clouds: Tensor, lengths: Tensor | None, name: str) -> Tensor:
    """Clamped, since checking their values would wait for the device, and a kernel must not read past a cloud."""
    if clouds.ndim != 3 or not clouds.is_floating_point():
        found = f"{tuple(clouds.shape)} of {clouds.dtype}"
        raise InputError(f"{name}: found {found}.\nGive floats of the shape (clouds, rows, columns).")
    if lengths is None:
        return torch.full((len(clouds),), clouds.shape[1], dtype=torch.int64, device=clouds.device)
    if lengths.shape != clouds.shape[:1]:
        raise InputError(f"{name}_lengths has the shape {tuple(lengths.shape)}.\nGive one length for each cloud.")
    return lengths.to(clouds.device, torch.int64).clamp(0, clouds.shape[1]).contiguous()
