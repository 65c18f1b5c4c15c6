"""Which of the weights that a model multiplies by lie in no site, found by watching one pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from seatrial.core.errors import listing
from seatrial.engines.devices import device_of, in_mode
from seatrial.engines.language import logits_of
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.sites import find_sites
from seatrial.models.faults.tiles import Faults

MOST_UNREACHED = 0.01
"""Of the multiplied weights. A hybrid model's short convolutions, which its kernels apply directly, stay below it."""

_PRODUCTS = ("mm", "mv", "matmul", "linear", "convolution", "attention", "transformer", "rnn")
_COPIES = ("_to_copy", "clone", "index", "index_select", "cat", "stack")


def out_of_reach(model: nn.Module, window: Tensor) -> str | None:
    """In words, the products that no fault can enter, if they hold over 1% of the multiplied weights."""
    weights = {name: each for name, each in model.named_parameters() if each.ndim > 1}
    watcher, injector = _Watcher(weights), Injector(model, Faults(rate=0))
    with in_mode(model, training=False), torch.no_grad(), injector, watcher:
        logits_of(model, window[None].to(device_of(model)))
    reached = {
        id(getattr(site.layer, site.parameter or "weight")) for site in find_sites(model) if injector.tiles[site.name]
    }
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    body = {name: each for name, each in weights.items() if each is not getattr(head, "weight", None)}
    missed = [name for name, each in body.items() if name in watcher.multiplied and id(each) not in reached]
    size, lost = (
        sum(each.numel() for each in body.values() if id(each) in reached),
        sum(body[n].numel() for n in missed),
    )
    if lost <= MOST_UNREACHED * (size + lost):
        return None
    return f"faults reach {size / (size + lost):.0%} of the weights that it multiplies by, and not {listing(missed, 3)}"


class _Watcher(TorchDispatchMode):
    """Follows each weight through views, which share its storage, and through copies."""

    def __init__(self, weights: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.multiplied: set[str] = set()
        self._names = {_storage(each): {name} for name, each in weights.items()}
        self._copies: list[Tensor] = []  # Held, so that no activation takes the place of one.

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        output = operator(*arguments, **(named or {}))
        given = [each for one in arguments for each in (one if isinstance(one, list | tuple) else [one])]
        tensors = [each for each in given if isinstance(each, Tensor)]
        if names := set().union(*(self._names.get(_storage(each), ()) for each in tensors)):
            name = operator.overloadpacket.__name__
            if operator.namespace != "aten" or any(word in name for word in _PRODUCTS):
                self.multiplied |= names
            elif name in _COPIES and all(_storage(each) in self._names for each in tensors if each.is_floating_point()):
                self._names[_storage(output)] = names
                self._copies.append(output)
        return output


def _storage(values: Tensor) -> int:
    return values.untyped_storage().data_ptr()
