"""Weights that are sharded over processes, as FSDP2 does it.

Each matrix has an owner, which alone holds its state and computes its update. One all-to-all brings the gradients of
many matrices to their owners, and another returns the updates. The experts of a stack are whole where they lie.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from seatrial.core.errors import InputError
from seatrial.engines.sharding import is_shard, whole
from seatrial.optim.sorting import STACKED, Treatment

Item = TypeVar("Item")
ROUND_SIZE = 1 << 26
"""How many numbers an owner receives in one all-to-all, unless a single matrix has more."""
_FLATTENED = frozenset(("_is_flat_param", "_fsdp_flattened", "ds_id"))
"""The marks that FSDP 1 and DeepSpeed's ZeRO-3 leave on a parameter."""


class Split(NamedTuple):
    """A tensor is cut along `dim`, as by `torch.chunk`, among the processes of `group`."""

    group: Any
    dim: int
    device: str
    """Where tensors must be to travel. NCCL takes none that were offloaded to the CPU."""

    def part(self, size: int, rank: int) -> tuple[int, int]:
        """The start and the length of a process's share, which may be empty."""
        chunk = math.ceil(size / self.group.size())
        start = min(size, rank * chunk)
        return start, min(size, start + chunk) - start

    def shape(self, sizes: Sequence[int], rank: int) -> torch.Size:
        return torch.Size(self.part(size, rank)[1] if dim == self.dim else size for dim, size in enumerate(sizes))

    def shard(self, values: Tensor, rank: int) -> Tensor:
        return values.narrow(self.dim, *self.part(values.shape[self.dim], rank))


class Route(NamedTuple):
    """How one tensor travels between its shards and its owner."""

    shape: Sequence[int]
    split: Split
    owner: int

    @property
    def is_mine(self) -> bool:
        return bool(self.owner == self.split.group.rank())


def split_of(weight: Any) -> Split | None:
    """None if this process has all of `weight`. Any other layout than one plain cut is refused."""
    if not _FLATTENED.isdisjoint(vars(weight)):
        raise InputError(
            "FOAM needs the shapes of the weights, and FSDP 1 or ZeRO-3 has flattened them.\n"
            "Shard with FSDP2 (torch.distributed.fsdp.fully_shard), or use AdamW."
        )
    if not is_shard(weight) or not (axes := _cut_axes(weight)):
        return None
    placement = weight.placements[axes[0]]
    if len(axes) > 1 or type(placement).__name__ != "Shard":
        raise InputError(
            f"a parameter of shape {tuple(weight.shape)} is placed as {weight.placements}, and FOAM takes those that "
            "are sharded over one dimension of their mesh.\n"
            "Use FSDP2 or HSDP without tensor or expert parallelism on top, or give it to torch.optim.AdamW."
        )
    mesh = weight.device_mesh
    return Split(mesh.get_group(axes[0]), placement.dim % weight.ndim, mesh.device_type)


def _cut_axes(weight: Any) -> list[int]:
    sizes = weight.device_mesh.shape
    return [
        axis for axis, placement in enumerate(weight.placements) if sizes[axis] > 1 and not placement.is_replicate()
    ]


def own_part(values: Any) -> Tensor:
    """Unlike `engines.sharding.local`, it gives a plain tensor itself, so that autograd sees when it changes."""
    part: Tensor = values.to_local() if is_shard(values) else values
    return part


def as_sharded(part: Tensor, shape: Sequence[int], weight: Any, dim: int | None = None) -> Tensor:
    """The DTensor of this process's `part`, placed as `weight` is, or with `dim` cut in place of the weight's."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = weight.placements
    if dim is not None:
        placements = [Shard(dim) if axis in _cut_axes(weight) else Replicate() for axis in range(len(placements))]
    stride = torch.empty(shape, device="meta").stride()
    sharded = DTensor.from_local(part, weight.device_mesh, placements, shape=torch.Size(shape), stride=stride)
    return sharded.to(part.device)  # from_local brings an offloaded part to the mesh's device.


def assembled(values: Any) -> Tensor:
    """All of a tensor, whose shards may have been offloaded. Every process must ask."""
    return whole(values.to(values.device_mesh.device_type) if is_shard(values) else values)


def assign_owners(weights: Iterable[tuple[Tensor, Treatment]], routes: dict[Tensor, Route]) -> None:
    """Add a route for each of `weights` that needs one: the largest first, to the process that owns the least."""
    loads: dict[Any, list[int]] = {}
    for route in routes.values():
        loads.setdefault(route.split.group, [0] * route.split.group.size())[route.owner] += math.prod(route.shape)
    for weight, treatment in sorted(weights, key=lambda pair: -pair[0].numel()):
        if weight not in routes and (split := split_of(weight)) and needs_owner(weight, treatment, split):
            load = loads.setdefault(split.group, [0] * split.group.size())
            routes[weight] = Route(weight.shape, split, owner := load.index(min(load)))
            load[owner] += weight.numel()


def needs_owner(weight: Tensor, treatment: Treatment, split: Split) -> bool:
    return treatment != "adamw" and weight.numel() > 0 and not (treatment in STACKED and split.dim == 0)


def in_rounds(routed: Iterable[tuple[Item, Route]]) -> list[list[Item]]:
    """Items that travel together. Every owner has a share of each round, so that all work at once."""
    queues: dict[int, list[list[Item]]] = {}
    sizes: dict[int, int] = {}
    for item, route in routed:
        size = math.prod(route.shape)
        if route.owner not in queues or sizes[route.owner] + size > ROUND_SIZE:
            queues.setdefault(route.owner, []).append([])
            sizes[route.owner] = 0
        queues[route.owner][-1].append(item)
        sizes[route.owner] += size
    return [[item for share in shares for item in share] for shares in zip_longest(*queues.values(), fillvalue=[])]


def to_owners(shards: Sequence[Tensor], routes: Sequence[Route]) -> list[Tensor]:
    """From this process's shard of each tensor, the whole of those that it owns."""
    group, mine = routes[0].split.group, [route for route in routes if route.is_mine]
    ranks = range(group.size())
    sent = [[shard for shard, route in zip(shards, routes, strict=True) if route.owner == rank] for rank in ranks]
    shapes = [[route.split.shape(route.shape, rank) for route in mine] for rank in ranks]
    received = _all_to_all(sent, shapes, routes[0].split, shards[0])
    return [torch.cat(parts, route.split.dim) for route, parts in zip(mine, zip(*received, strict=True), strict=True)]


def from_owners(wholes: Sequence[Tensor], routes: Sequence[Route], like: Tensor) -> list[Tensor]:
    """The reverse of `to_owners`. The tensors have the type and the device of `like`."""
    group, mine = routes[0].split.group, [route for route in routes if route.is_mine]
    ranks = range(group.size())
    sent = [[route.split.shard(each, rank) for each, route in zip(wholes, mine, strict=True)] for rank in ranks]
    shapes = [[each.split.shape(each.shape, group.rank()) for each in routes if each.owner == rank] for rank in ranks]
    received = [iter(parts) for parts in _all_to_all(sent, shapes, routes[0].split, like)]
    return [next(received[route.owner]) for route in routes]


def _all_to_all(
    sent: list[list[Tensor]], shapes: list[list[torch.Size]], split: Split, like: Tensor
) -> list[list[Tensor]]:
    """Send each process its list of tensors, and get from each a list of these shapes."""
    outgoing = torch.cat([like.new_empty(0), *(each.reshape(-1) for parts in sent for each in parts)]).to(split.device)
    sizes = [[shape.numel() for shape in expected] for expected in shapes]
    totals = [sum(each) for each in sizes]
    incoming, amounts = outgoing.new_empty(sum(totals)), [sum(map(Tensor.numel, each)) for each in sent]
    distributed.all_to_all_single(incoming, outgoing, totals, amounts, split.group)
    parts = iter(incoming.to(like.device).split([size for each in sizes for size in each]))
    return [[next(parts).view(shape) for shape in expected] for expected in shapes]
