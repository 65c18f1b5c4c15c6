"""oneDNN's products, where torch's default BLAS is slow: on AMD's processors."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_ROWS = range(4, 65)
"""A batch that decodes. With fewer rows or with many, the default BLAS is as fast."""
_NARROWEST = 1024
"""In a narrower model, looking at every call costs what the products save."""


@cache
def suits_onednn() -> bool:
    """On Intel's processors the default BLAS is the faster. Only AMD's have SSE4a; an older torch cannot say."""
    has_sse4a = hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("sse4a"))
    return has_sse4a and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def decoding_with_onednn(model: Any) -> AbstractContextManager[Any]:
    """Around generation. A wide float32 model's linear layers then take little more than half the time."""
    embedding = model.get_input_embeddings().weight
    is_suited = embedding.is_cpu and embedding.dtype == torch.float32 and embedding.shape[1] >= _NARROWEST
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return _Linear() if is_suited and is_plain and torch.backends.mkldnn.enabled and suits_onednn() else nullcontext()


class _Linear(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is nn.functional.linear and len(arguments) == 3 and type(arguments[1]) is nn.Parameter:
            rows, weight, bias = arguments
            is_dense = weight.is_cpu and rows.dtype == weight.dtype == torch.float32 and weight.is_contiguous()
            if is_dense and rows.shape[:-1].numel() in _ROWS:
                # The operator that torch's compiler calls. The public way into oneDNN copies the weights.
                return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")
        return function(*arguments, **named or {})
