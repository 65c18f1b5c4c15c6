"""The steps of the loss that `torch.compile` must leave whole: the search, a repeatable gather, and checks."""

from typing import Any, cast

import torch
from torch import Tensor

from seatrial.core.errors import InputError
from seatrial.engines.neighbours import Kernel, nearest

_MAY_WAIT = (torch.Tag.cudagraph_unsafe,)
"""A wait for the device is an error while a CUDA graph is recorded, so these steps stay outside such graphs."""


@torch.library.custom_op("seatrial::nearest_points", mutates_args=(), tags=_MAY_WAIT)
def nearest_points(x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, p: float, kernel: str | None) -> Tensor:
    """(N, P1): the index of each point's neighbour. Points that are not finite are searched as zeros."""
    x, y = (each.nan_to_num(0.0, 0.0, 0.0).contiguous() for each in (x, y))
    if x.is_cpu and kernel is None:
        from seatrial.data.chamfer.loss_search import nearest_in_batch

        mine, theirs = ((a.numpy(force=True), b.contiguous().numpy()) for a, b in ((x, x_lengths), (y, y_lengths)))
        return torch.from_numpy(nearest_in_batch(*mine, *theirs, p, torch.get_num_threads()))
    return nearest(x, y, x_lengths=x_lengths, y_lengths=y_lengths, p=p, kernel=cast(Kernel, kernel or "torch"))


@nearest_points.register_fake
def _(x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, p: float, kernel: str | None) -> Tensor:
    return x.new_empty(x.shape[:2], dtype=torch.int64)


@nearest_points.register_vmap
def _(info: Any, axes: Any, *given: Any) -> tuple[Tensor, int]:
    """The mapped axis joins that of the clouds."""
    stacks = [
        each.expand(info.batch_size, *each.shape) if axis is None else each.movedim(axis, 0)
        for each, axis in zip(given[:4], axes, strict=False)
    ]
    return nearest_points(*(each.flatten(0, 1) for each in stacks), *given[4:]).view(stacks[0].shape[:3]), 0


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """rows[index], with a gradient that is summed in a fixed order."""
    # A compiler would sum with atomic additions. But `torch.func` finds no derivative for an operator of ours.
    if torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
        return cast(Tensor, _take_rows(rows, index))
    return rows.index_select(0, index) if rows.is_cpu else rows[index]  # Their gradients are those of `_sum_rows`.


@torch.library.custom_op("seatrial::take_rows", mutates_args=())
def _take_rows(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index)


@torch.library.custom_op("seatrial::sum_rows", mutates_args=(), tags=_MAY_WAIT)
def _sum_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """The transpose of `take_rows`."""
    sums = rows.new_zeros(count, rows.shape[1])
    # Each call is repeatable on its own kind of device, and uses atomic additions on the other.
    return sums.index_add_(0, index, rows) if rows.is_cpu else sums.index_put_((index,), rows, accumulate=True)


def _keep_index(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.count = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


_take_rows.register_fake(lambda rows, index: rows.new_empty(index.shape[0], rows.shape[1]))
_sum_rows.register_fake(lambda rows, index, count: rows.new_empty(count, rows.shape[1]))
_take_rows.register_autograd(
    lambda ctx, gradient: (_sum_rows(gradient, *ctx.saved_tensors, ctx.count), None), setup_context=_keep_index
)
_sum_rows.register_autograd(
    lambda ctx, gradient: (_take_rows(gradient, *ctx.saved_tensors), None, None), setup_context=_keep_index
)


def checked_range(values: Tensor, most: int | None, name: str) -> Tensor:
    """A copy of `values`, once they are seen to lie from 0 to `most`. Tensors on a device are waited for."""
    # The sum keeps a compiler from dropping the check, and derivatives go around it.
    return values + cast(Tensor, _zeros_if_within(values.detach(), most, name))


@torch.library.custom_op("seatrial::zeros_if_within", mutates_args=(), tags=_MAY_WAIT)
def _zeros_if_within(values: Tensor, most: int | None, name: str) -> Tensor:
    outside = ~(values >= 0) | (values > most if most is not None else values.isinf())
    if outside.any():
        rule = "a finite number, 0 or more" if most is None else f"a number of points from 0 to {most:,}"
        raise InputError(f"{name}[{int(outside.nonzero()[0, -1])}] is {values[outside][0].item()}.\nGive {rule}.")
    return torch.zeros_like(values)


_zeros_if_within.register_fake(lambda values, most, name: torch.empty_like(values))
_zeros_if_within.register_vmap(lambda _, axes, values, *rule: (_zeros_if_within(values.movedim(axes[0], 0), *rule), 0))
