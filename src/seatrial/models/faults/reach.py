"""Whether faults reach the products of a whole model. Otherwise a figure would make it look tougher than it is."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from seatrial.core.errors import listing
from seatrial.engines.devices import in_mode
from seatrial.engines.sharding import is_shard
from seatrial.engines.wide_products import wide_products
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.sites import find_sites, output_head
from seatrial.models.faults.tasks import Task, on_device
from seatrial.models.faults.tiles import Faults

MOST_UNREACHED = 0.01
"""Of the multiplied weights. A hybrid model's short convolutions, which its kernels apply directly, stay below it."""

_PRODUCTS = ("mm", "mv", "matmul", "linear", "convolution", "attention", "transformer", "rnn")
_COPIES = ("_to_copy", "clone", "index", "index_select", "cat", "stack")
_OWN_OPERATORS = ("aten", "c10d", "fsdp", "inductor", "prim")


def out_of_reach(model: nn.Module, task: Task) -> str | None:
    """In words, the products that no fault can enter, if they hold over 1% of the multiplied weights."""
    weights = {name: each for name, each in model.named_parameters() if each.ndim > 1}
    head = {*output_head(model).parameters()}
    watcher, injector, batch = _Watcher(model), Injector(model, Faults(rate=0)), on_device(next(task.batches(1)), model)
    parts = [
        (site.name, [getattr(site.layer, site.parameter)] if site.parameter else [*site.layer.parameters()])
        for site in find_sites(model)
    ]
    with in_mode(model, training=False), torch.no_grad(), injector._at([0]), wide_products(model), watcher:
        task.logits(model, batch)
    reached = {weight for name, own in parts if injector.tiles[name] for weight in own}
    body = {name: each for name, each in weights.items() if each not in head}
    missed = [name for name, each in body.items() if name in watcher.multiplied and each not in reached]
    size = sum(each.numel() for each in body.values() if each in reached)
    lost = sum(body[name].numel() for name in missed)
    if lost <= MOST_UNREACHED * (size + lost):
        return None
    return f"faults reach {size / (size + lost):.0%} of the weights that it multiplies by, and not {listing(missed, 3)}"


class _Watcher(TorchDispatchMode):
    """Follows each weight through views, which share its storage, and through copies."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.multiplied: set[str] = set()
        self._model = model
        self._names: dict[StorageWeakRef, set[str]] = {}
        self._find_weights()

    def _find_weights(self) -> None:
        for name, weight in self._model.named_parameters():
            if not is_shard(weight):
                self._names.setdefault(_storage(weight), set()).update([name] if weight.ndim > 1 else [])

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        output = operator(*arguments, **(named or {}))
        given = [each for one in arguments for each in (one if isinstance(one, list | tuple) else [one])]
        tensors = [each for each in given if isinstance(each, Tensor) and not is_shard(each)]
        # A sharded or offloaded weight is in its place only while its block runs.
        if any(isinstance(each, nn.Parameter) and _storage(each) not in self._names for each in tensors):
            self._find_weights()
        if names := set().union(*(self._names.get(_storage(each), ()) for each in tensors)):
            name = operator.overloadpacket.__name__
            if operator.namespace not in _OWN_OPERATORS or any(word in name for word in _PRODUCTS):
                self.multiplied |= names
            elif name in _COPIES and all(
                self._names.get(_storage(each)) for each in tensors if each.is_floating_point()
            ):
                self._names[_storage(output)] = names
        return output


def _storage(values: Tensor) -> StorageWeakRef:
    """It holds no memory, but keeps any other storage from taking this one's identity."""
    return StorageWeakRef(values.untyped_storage())
