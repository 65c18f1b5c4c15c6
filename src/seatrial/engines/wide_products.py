"""16-bit matrix products on a CPU that has no kernels for them.

There torch falls back on plain loops, and a backward pass takes a hundred times as long as in float32. Like the kernels
of a GPU, a product made here accumulates in float32 and is rounded once.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from seatrial.engines.devices import device_of

_ATEN = torch.ops.aten
_BY_COLUMNS = (_ATEN.mm.default, _ATEN.addmm.default)
_WHOLE = (
    _ATEN.bmm.default,
    _ATEN.baddbmm.default,
    _ATEN.convolution.default,
    _ATEN.convolution_backward.default,
    _ATEN._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
_WEIGHTS_AT_ONCE = 1 << 20
"""So many stay in the cache between being widened and being multiplied."""
_FEWEST_ROWS = 4
"""With fewer, as in decoding, torch's loop for `x @ W.T` is faster than widening W."""


def wide_products(model: nn.Module, *, autocast: bool = False) -> AbstractContextManager[Any]:
    """Around passes of `model`, backward ones too. It does nothing unless they would meet torch's slow loops."""
    types = {weight.dtype for weight in model.parameters()} | ({torch.bfloat16} if autocast else set())
    slow = types & _types_without_kernels() if device_of(model).type == "cpu" else None
    return _Widening(slow) if slow else nullcontext()


@cache
def _types_without_kernels() -> set[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return {torch.bfloat16, torch.float16}
    own = torch.ops.mkldnn
    checks = {torch.bfloat16: own._is_mkldnn_bf16_supported, torch.float16: own._is_mkldnn_fp16_supported}
    return {dtype for dtype, is_supported in checks.items() if not is_supported()}


class _Widening(TorchDispatchMode):
    def __init__(self, types: set[torch.dtype]) -> None:
        super().__init__()
        self._types = types

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        if (operator in _BY_COLUMNS or operator in _WHOLE) and not types and arguments[0].is_cpu:
            dtype = arguments[0].dtype
            if dtype in self._types and arguments[1].dtype == dtype:
                if operator in _WHOLE:
                    given, named = tree_map_only(Tensor, Tensor.float, (arguments, named))
                    return tree_map_only(Tensor, lambda each: each.to(dtype), operator(*given, **named))
                if len(arguments[-2]) >= _FEWEST_ROWS or arguments[-1].stride(0) != 1:
                    return _by_columns(operator, arguments, named)
        return operator(*arguments, **named)


def _by_columns(operator: Any, arguments: Any, named: Any) -> Tensor:
    """No more than a slice of the weights is ever in float32."""
    *bias, rows, weights = arguments
    product: Tensor = rows.new_empty(len(rows), weights.shape[1])
    wide, size = rows.float(), max(256, _WEIGHTS_AT_ONCE // max(1, len(weights)))
    for start in range(0, weights.shape[1], size):
        part = slice(start, start + size)
        added = (each.float().expand(product.shape)[:, part] for each in bias)
        product[:, part] = operator(*added, wide, weights[:, part].float(), **named)
    return product
