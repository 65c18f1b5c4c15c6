"""Training under torchrun: processes in lockstep, and a model's weights sharded over them with FSDP2.

Every process runs the whole method, measurements included. Only the rows of a training step are shared out. An adapter
is small and is added after sharding, so each process holds all of it.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError
from seatrial.core.lockstep import Processes, agreed, in_lockstep, is_follower, stepping
from seatrial.engines.activations import repeated_blocks
from seatrial.engines.devices import choose_device, device_of, launch_group

Module = TypeVar("Module", bound=nn.Module)
_own_rows: ContextVar[bool] = ContextVar("own_rows", default=False)


def is_shard(values: Tensor) -> bool:
    """Whether it is a `DTensor`, without the slow import of that class."""
    return hasattr(values, "device_mesh")


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_shard, model.parameters()))


def local(values: Any) -> Tensor:
    """This process's part of a tensor, or all of a plain one. Writing to it changes the tensor."""
    with torch.no_grad():
        part: Tensor = values.to_local() if is_shard(values) else values
        return part.data


def whole(values: Any) -> Tensor:
    """All of a tensor. If it is sharded, every process must ask."""
    found: Tensor = values.detach().full_tensor() if is_shard(values) else values.detach()
    return found


def placed_like(weight: Any, values: Tensor) -> Tensor:
    """Whole `values`, which every process has, sharded as `weight` is."""
    if not is_shard(weight):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)


def assign(weights: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    """Copy whole tensors into weights that may be sharded."""
    for weight, new in zip(weights, values, strict=True):
        local(weight).copy_(local(placed_like(weight, new)))


@contextmanager
def gathered(layer: nn.Module) -> Iterator[None]:
    """The layer has whole weights within the block, and its shards take over any change."""
    shards = {name: each for name, each in layer.named_parameters(recurse=False) if is_shard(each)}
    for name, weight in shards.items():
        setattr(layer, name, nn.Parameter(whole(weight), weight.requires_grad))
    try:
        yield
        assign(shards.values(), [getattr(layer, name).detach() for name in shards])
    finally:
        for name, weight in shards.items():
            setattr(layer, name, weight)


@contextmanager
def as_if_whole(model: nn.Module) -> Iterator[None]:
    """Each shard gives way to an empty tensor of the whole shape. PEFT would size an adapter to the shard."""
    with ExitStack() as stack:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if is_shard(weight):
                    stack.callback(setattr, module, name, weight)
                    setattr(module, name, nn.Parameter(local(weight).new_zeros(()).expand(weight.shape), False))
        yield


def twin(model: Module) -> Module:
    """A copy of the model's modules around the same weights. A sharded model's own weights freeze with the copy's."""
    shared: dict[int, Any]
    if is_sharded(model):  # FSDP2 puts each whole weight into these for the length of a pass.
        shared = {id(each._parameters): each._parameters for each in model.modules()}
    else:
        shared = {
            id(each): nn.Parameter(each.data, requires_grad=False) if each.requires_grad else each
            for each in model.parameters()
        }
    return copy.deepcopy(model, shared)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Under torchrun, its processes are in lockstep within the block."""
    if in_lockstep() or launch_group(device) is None:
        yield
        return
    with stepping(Processes(distributed.get_rank(), distributed.get_world_size(), _from_first)):
        yield


@cache
def _messages() -> Any:
    """The first process may wait for an endpoint for far longer than NCCL would wait for it."""
    return distributed.new_group(backend="gloo", timeout=timedelta(days=1))


def _from_first(value: Any) -> Any:
    box = [value]
    distributed.broadcast_object_list(box, 0, _messages())
    return box[0]


def wait_for_all() -> None:
    if in_lockstep():
        distributed.barrier(_messages())


def summed(values: Tensor) -> Tensor:
    """Over the processes, in place."""
    if in_lockstep():
        distributed.all_reduce(values)
    return values


@contextmanager
def own_rows() -> Iterator[None]:
    """Around the passes in which each process reads other rows."""
    token = _own_rows.set(True)
    try:
        yield
    finally:
        _own_rows.reset(token)


def _agree_on_logits(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
    """Two GPUs can round differently. One would then choose another token, and end its reply a pass sooner."""
    if not in_lockstep() or _own_rows.get() or logits.requires_grad:
        return logits
    assert agreed(logits.shape) == logits.shape, "the processes are out of step"
    distributed.broadcast(logits := logits.contiguous(), 0)
    return logits


@contextmanager
def across_processes(
    model: nn.Module, *, shard: bool = False, device: str | None = None, gather: bool = True
) -> Iterator[None]:
    """Under torchrun, the methods that train share each batch among the processes within this block.

    Every process must make the same calls. Without torchrun it does nothing.

    Args:
        model: The module to train: a `LocalModel`'s `model`.
        shard: Also split the weights among the processes, with FSDP2. Load the model on the CPU: it moves to `device`
            a block at a time, and is never whole there.
        device: With `shard`, such as "cuda". By default the best there is.
        gather: With `shard`, end with the whole model in the first process's main memory, where it can be saved.
    """
    target = choose_device(device) if shard else device_of(model)
    with joined(target), ExitStack() as stack:
        if shard:
            _shard(model, target)
        if in_lockstep() and (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
            stack.enter_context(head.register_forward_hook(_agree_on_logits))
        yield
        if shard and gather:
            _gather(model)
        wait_for_all()


class _Unit(nn.Module):
    """What FSDP2 manages in a module's stead, which so keeps its class, and can be made whole again."""

    def __init__(self, *held: nn.Module) -> None:
        super().__init__()
        self.held = nn.ModuleList(held)

    def forward(self, run: Callable[..., Any], *given: Any) -> Any:
        return run(*given)


def _shard(model: nn.Module, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if not in_lockstep():
        raise InputError(f"{argument('shard')} needs several processes.\nStart it with torchrun, or leave that out.")
    if getattr(model, "is_quantized", False):
        raise InputError(
            f"quantized weights cannot be sharded.\nLeave {argument('shard')} out, so that each process holds them all."
        )
    blocks = repeated_blocks(model)
    replicated = _unshardable(model, blocks)
    for weight in model.parameters():
        weight.data = weight.data.to(device) if weight in replicated else weight.data.contiguous()
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (distributed.get_world_size(),)),
        "reshard_after_forward": True,  # Between passes, all code then sees the same shards.
        "mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float32),
    }

    def manage(module: nn.Module, *inner: nn.Module) -> nn.Module:
        # The blocks' units are not in the model's tree, so FSDP2 would not see that they have their weights already.
        ignored = replicated | set(filter(is_shard, module.parameters()))
        unit: Any = fully_shard(_Unit(module, *inner), ignored_params=ignored, **settings)
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # An expert may get none of one process's rows.
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        plain = type(module).forward

        @wraps(plain)
        def forward(self: nn.Module, *given: Any, **named: Any) -> Any:
            # FSDP2 rebuilds the containers among a pass's inputs, and some models write to theirs.
            return unit(lambda *first: plain(self, *first, *given[1:], **named), *given[:1])

        # Not a hook, which PEFT would bypass. As a method, it follows the module into a `twin`.
        module.forward = MethodType(forward, module)
        managed: nn.Module = unit
        return managed

    manage(model, *map(manage, blocks))


def _unshardable(model: nn.Module, blocks: list[nn.Module]) -> set[nn.Parameter]:
    """FSDP2 takes no scalars, no weights that two blocks share, and only one type."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        sizes[weight.dtype] += weight.numel()
    usual = sizes.most_common(1)[0][0]
    users = Counter(weight for block in blocks for weight in block.parameters())
    return {each for each in model.parameters() if each.ndim == 0 or each.dtype != usual or users[each] > 1}


def _gather(model: nn.Module) -> None:
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        vars(module).pop("forward", None)
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in made:
                made[weight] = nn.Parameter(whole(weight).to("meta" if is_follower() else "cpu"), weight.requires_grad)
            setattr(module, name, made[weight])
    if not is_follower():
        model.cpu()
