"""Reaching the products of a mixture's router and fused experts, which are no module's output.

Transformers keeps all experts' matrices in one 3-D parameter. While the module that owns it runs, each product with
a slice of it is caught as torch computes it, so the model's own code still does all the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seatrial.models.faults.sites import Site

Corrupt = Callable[[Site, Tensor, Tensor, int | None, Tensor | None], Tensor]
"""From a site, X, Y, the expert's number and the rows' windows, to the faulty Y."""

_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm}
_SAME_MATRIX = {Tensor.to, Tensor.type, Tensor.float, Tensor.t, Tensor.transpose, Tensor.contiguous}


@dataclass(frozen=True, eq=False)
class _Matrix:
    """One expert's, as a layer."""

    weight: Tensor
    """Inputs by outputs."""
    bias: Tensor | None

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight.T, self.bias)


class _Interceptor(TorchFunctionMode):
    def __init__(self, sites: Sequence[Site], corrupt: Corrupt, windows: Tensor | None) -> None:
        self._corrupt, self._windows = corrupt, windows
        weights = [(getattr(site.runner, str(site.parameter)), site.name) for site in sites]
        # Each entry holds its tensor, so that no other takes its id.
        self._known: dict[int, tuple[Tensor, str, int | None]] = {
            id(each): (each, name, None) for each, name in weights
        }

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        output = function(*arguments, **(named or {}))
        if arguments and (known := self._known.get(id(arguments[0]))):
            if function in _SAME_MATRIX:
                self._known[id(output)] = (output, *known[1:])
            elif function is Tensor.__getitem__ and (known[0].ndim, output.ndim) == (3, 2):
                self._known[id(output)] = (output, known[1], int(arguments[1]))
        elif len(arguments) > 1 and (known := self._known.get(id(arguments[1]))):
            inputs, (weight, name, expert) = arguments[0], known
            if function is functional.linear:
                bias = arguments[2] if len(arguments) > 2 else (named or {}).get("bias")
                return self._faulty(name, expert, _Matrix(weight.T, bias), inputs, output)
            if function in _PRODUCTS and weight.ndim == 2:
                return self._faulty(name, expert, _Matrix(weight, None), inputs, output)
            if function in _PRODUCTS and inputs.ndim == 3 and len(inputs) == len(weight):
                each = enumerate(zip(weight, inputs, output, strict=True))
                return torch.stack([self._faulty(name, index, _Matrix(w, None), x, y) for index, (w, x, y) in each])
        return output

    def _faulty(self, name: str, expert: int | None, matrix: _Matrix, inputs: Tensor, output: Tensor) -> Tensor:
        if not output.numel():
            return output
        layer: Any = matrix
        return self._corrupt(Site(name, layer, layer), inputs, output, expert, self._windows)


@contextmanager
def intercepted(
    owner: nn.Module, sites: Sequence[Site], corrupt: Corrupt, windows_now: Callable[[], Tensor | None]
) -> Iterator[None]:
    """Pass the products that `owner` makes with the parameters of `sites` through `corrupt`."""
    forward = owner.forward

    def run(windows: Tensor | None, *arguments: Any, **named: Any) -> Any:
        with _Interceptor(sites, corrupt, windows):
            return forward(*arguments, **named)

    def by_sequence(*arguments: Any, **named: Any) -> Any:
        """An expert's rows are the tokens routed to it. Mixed over a batch, a window's faults would depend on it."""
        windows = windows_now()
        if windows is None or len(arguments[0]) % len(windows):
            return run(None, *arguments, **named)
        parts = [
            run(
                windows[index : index + 1],
                *(each.chunk(len(windows))[index] for each in arguments),
                **{name: each.chunk(len(windows))[index] for name, each in named.items()},
            )
            for index in range(len(windows))
        ]
        return torch.cat(parts)

    with ExitStack() as stack:
        if "forward" in vars(owner):
            stack.callback(setattr, owner, "forward", forward)
        else:
            stack.callback(delattr, owner, "forward")
        # Transformers' interface for experts: a row of states, of expert numbers and of weights for each token.
        if is_routed := hasattr(owner, "is_transposed") and hasattr(owner, "config"):
            config: Any = owner.config
            stack.callback(setattr, config, "_experts_implementation", config._experts_implementation)
            config._experts_implementation = "eager"  # The others make all experts' products in one kernel.
        owner.forward = by_sequence if is_routed else lambda *arguments, **named: run(None, *arguments, **named)
        yield
