"""Which weights step together, and the change to each."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from seatrial.engines.full_precision import without_autocast
from seatrial.optim.blocks import Blocks
from seatrial.optim.rounding import store, widened, working_dtype
from seatrial.optim.shards import Route, from_owners, in_rounds, to_owners
from seatrial.optim.sorting import STACKED, Treatment
from seatrial.optim.update import MOMENTS, Matrices, State, directions

Item = TypeVar("Item")
# How many numbers of state may be copied to form a batch. On a CPU, batches pay only while they fit in the cache.
_BATCH_ON_CPU, _BATCH_ELSEWHERE = 1 << 19, 1 << 26


class Member(NamedTuple):
    """A parameter that has a gradient. If it is sharded, `weight` and `gradient` are this process's parts."""

    weight: Tensor
    gradient: Tensor
    state: State
    group: Mapping[str, Any]
    treatment: Treatment
    position: int
    """Among all of the optimizer's parameters."""
    route: Route | None


def take_step(members: Sequence[Member], accepted: Tensor | None) -> None:
    """`accepted` is the device's verdict on the gradients, or None if they are known to be finite."""
    for alike in _grouped(members, lambda member: (member.weight.device, member.weight.dtype)):
        device = alike[0].weight.device
        verdict = None if accepted is None else accepted.to(device)
        if verdict is not None:
            counters = [member.state["skipped"] for member in alike]
            torch._foreach_add_(counters, [(~verdict).to(counters[0].dtype)] * len(counters))
        unrouted = [member for member in alike if member.route is None and member.weight.numel()]
        with without_autocast(device.type):
            _step_adamw([member for member in unrouted if "basis" not in member.state], verdict)
            matrices = [member for member in unrouted if "basis" in member.state]
            for done in _updates(matrices, [member.gradient for member in matrices], verdict):
                _apply([matrices[index] for index in done], list(done.values()), verdict)
            _step_owned([(member, member.route) for member in alike if member.route], verdict)


def _step_owned(routed: Sequence[tuple[Member, Route]], accepted: Tensor | None) -> None:
    for alike in _grouped(routed, lambda pair: (pair[1].split.group, pair[0].gradient.dtype)):
        alike.sort(key=lambda pair: tuple(pair[1].shape))  # Equal shapes then share a round, and so a batch.
        for together in in_rounds((pair, pair[1]) for pair in alike):
            members, routes = [member for member, _ in together], [route for _, route in together]
            gradients = to_owners([member.gradient for member in members], routes)
            updates: dict[int, Tensor] = {}
            for done in _updates([member for member, route in together if route.is_mine], gradients, accepted):
                updates |= done
            wholes = [updates[index] for index in range(len(updates))]
            _apply(members, from_owners(wholes, routes, members[0].state["basis"]), accepted)


def _updates(
    members: Sequence[Member], gradients: Sequence[Tensor], accepted: Tensor | None
) -> Iterator[dict[int, Tensor]]:
    """The updates for these whole gradients, by the member's index, a batch at a time."""

    def kind(index: int) -> Hashable:
        member = members[index]
        return id(member.group), member.state["momentum"].shape[-3:], member.state["step"]

    for alike in _grouped(range(len(members)), kind):
        group, blocks = members[alike[0]].group, Blocks(*members[alike[0]].state["momentum"].shape[-3:])
        for batch in _bounded(alike, lambda index: members[index]):
            pieces = [piece for index in batch for piece in _pieces(members[index], gradients[index], blocks)]
            if len(pieces) > len(batch):  # One stack, which is too large to take at once.
                updates: Sequence[Tensor] = [torch.cat([directions([each], group, accepted)[0] for each in pieces])]
            else:
                updates = directions(pieces, group, accepted)
            yield {
                index: blocks.join(update, gradients[index], members[index].treatment)
                for index, update in zip(batch, updates, strict=True)
            }


def _pieces(member: Member, gradient: Tensor, blocks: Blocks) -> Iterator[Matrices]:
    state = member.state
    if member.treatment not in STACKED:
        yield Matrices(blocks.cut(gradient, member.treatment), {key: state[key] for key in MOMENTS}, state)
        return
    count = max(1, len(gradient) * _batch_size(member) // _state_size(member))
    for start in range(0, len(gradient), count):
        moments = {key: state[key][start : start + count].flatten(0, 1) for key in MOMENTS}
        yield Matrices(blocks.cut(gradient[start : start + count], member.treatment), moments, state)


def _apply(members: Sequence[Member], updates: Sequence[Tensor], accepted: Tensor | None) -> None:
    for pairs in _grouped(zip(members, updates, strict=True), lambda pair: id(pair[0].group)):
        group, values = pairs[0][0].group, [widened(member.weight) for member, _ in pairs]
        changes = [update for _, update in pairs]
        rate = float(group["lr"]) if accepted is None else accepted.to(values[0].dtype) * _rate(group, values[0])
        if group["weight_decay"]:
            torch._foreach_mul_(values, 1 - rate * group["weight_decay"])
        if accepted is None:
            torch._foreach_add_(values, changes, alpha=-rate)
        else:
            torch._foreach_mul_(changes, rate)
            torch._foreach_sub_(values, changes)
        for (member, _), updated in zip(pairs, values, strict=True):
            store(member.weight, updated, member.state["step"], member.position)


def _step_adamw(members: Sequence[Member], accepted: Tensor | None) -> None:
    for alike in _grouped(members, lambda member: (id(member.group), member.state["step"], _decay(member))):
        for batch in _bounded(alike, lambda member: member):
            first, group = batch[0], batch[0].group
            # The fused kernel walks memory in order, so all four tensors must be laid out alike.
            values = [widened(member.weight).contiguous() for member in batch]
            fused = accepted is not None or first.weight.device.type in ("cpu", "cuda")
            # torch counts the step itself, on these tensors.
            counts = (first.state["step"] - 1 - torch.stack([member.state["skipped"] for member in batch])).float()
            adamw(
                values,
                [member.gradient.to(working_dtype(member.weight)).contiguous() for member in batch],
                [member.state["exp_avg"] for member in batch],
                [member.state["exp_avg_sq"] for member in batch],
                [],
                list((counts if fused else counts.cpu()).unbind()),
                fused=fused or None,
                found_inf=None if accepted is None else (~accepted).float(),
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=float(group["lr"]) if accepted is None else _rate(group, counts),
                weight_decay=_decay(first),
                # A smaller gradient's square underflows, and it would be divided by eps alone.
                eps=max(group["eps"], torch.finfo(values[0].dtype).tiny ** 0.5),
                maximize=False,
            )
            for member, updated in zip(batch, values, strict=True):
                store(member.weight, updated, member.state["step"], member.position)


def _rate(group: Mapping[str, Any], like: Tensor) -> Any:
    """A learning rate that is a tensor on the device stays there."""
    rate = group["lr"]
    return rate.to(like).reshape(()) if isinstance(rate, Tensor) and not rate.is_cpu else float(rate)


def _decay(member: Member) -> float:
    decays = member.weight.ndim >= 2 or member.group["decay_vectors"]
    return float(member.group["weight_decay"]) if decays else 0.0


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    alike: dict[Hashable, list[Item]] = {}
    for item in items:
        alike.setdefault(key(item), []).append(item)
    return list(alike.values())


def _bounded(items: Sequence[Item], member_of: Callable[[Item], Member]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    total, most = 0, _batch_size(member_of(items[0]))
    for item in items:
        size = _state_size(member_of(item))
        if batch and total + size > most:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    yield batch


def _batch_size(member: Member) -> int:
    return _BATCH_ON_CPU if member.weight.is_cpu else _BATCH_ELSEWHERE


def _state_size(member: Member) -> int:
    """Roughly, since it is asked of every weight at every step."""
    state = member.state
    return int(state["momentum"].numel() + 2 * state["basis"].numel() if "basis" in state else member.weight.numel())
