"""The torch functions that a run calls on its input, as steps. Any other call, even a look at a value, is refused."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from seatrial.core.errors import InputError
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.builder import BROADCAST, PRODUCT, NetworkBuilder, real_array, refusal
from seatrial.models.lipschitz.network.windows import Window


def _clip(min: Any = None, max: Any = None) -> Activation:
    return Activation("clip", (-math.inf if min is None else min, math.inf if max is None else max))


# Each takes what follows the tensor in a call of torch's function of that name.
_ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    "relu": lambda inplace=False: Activation("relu"),
    "relu6": lambda inplace=False: _clip(0, 6),
    "leaky_relu": lambda negative_slope=0.01, inplace=False: Activation("leaky_relu", (negative_slope,)),
    "tanh": lambda: Activation("tanh"),
    "sigmoid": lambda: Activation("sigmoid"),
    "gelu": lambda approximate="none": Activation("gelu" if approximate == "none" else "gelu_tanh"),
    "silu": lambda inplace=False: Activation("silu"),
    "elu": lambda alpha=1.0, inplace=False: Activation("elu", (alpha,)),
    "hardtanh": lambda min_val=-1.0, max_val=1.0, inplace=False: _clip(min_val, max_val),
    "clamp": _clip,
}
_RESHAPES = ("flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze", "contiguous", "clone")
_LOOKS = ("size", "dim", "numel", "len", "shape", "ndim", "dtype", "device", "is_floating_point", "requires_grad")
_PRODUCTS = ("matmul", "bmm", "mm", "einsum")
_SPELLINGS = {"truediv": "div", "radd": "add", "rmul": "mul", "concat": "cat", "concatenate": "cat", "clip": "clamp"}
_SPELLINGS |= {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "idiv": "div"}


@dataclass(frozen=True, slots=True)
class _Made:
    tensor: int
    version: int
    value: Any
    """Held so that its id is not given to another."""


class Recorder(TorchFunctionMode):
    """Adds a step for each call that takes `rows`, or anything made from them."""

    def __init__(self, builder: NetworkBuilder, rows: Any):
        super().__init__()
        self.refused: InputError | None = None
        """Kept, since a forward may catch it."""
        self._builder, self._batch = builder, len(rows)
        self._made = {id(rows): _Made(0, rows._version, rows)}
        self._inside: list[tuple[str, bool]] = []
        self._name = ""

    def entering(self, name: str, part: Any) -> Callable[..., None]:
        is_layer = type(part).__module__.startswith("torch.nn")
        return lambda *_: self._inside.append((name, is_layer))

    def leaving(self, *_: Any) -> None:
        self._inside.pop()

    def end_at(self, output: Any) -> None:
        if self.refused:
            raise self.refused
        if id(output) not in self._made:
            advice = "Wrap the module in one that returns the tensor to be bounded."
            raise refusal(self._builder.source, "an output other than one tensor made from the input", advice)
        self._builder.current = self._tensor(output)

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        leaves: list[Any] = []
        fx.node.map_aggregate((arguments, keywords), leaves.append)
        flowing = [each for each in leaves if id(each) in self._made]
        called = (function.__self__ if function.__name__ == "__get__" else function).__name__.strip("_")
        if not flowing or called in _LOOKS:
            return function(*arguments, **keywords)
        module, is_layer = self._inside[-1] if self._inside else ("", False)
        self._name = module if is_layer and module else f"{module}.{called}".lstrip(".")
        try:
            tensors = [self._tensor(each) for each in flowing]
            # A step in place overwrites its input, but keeps its shape, which is all that is read of it.
            shapes = [tuple(each.shape) for each in flowing]
            result = function(*arguments, **keywords)
            self._builder.current = tensors[0]
            if not (getattr(function, "__module__", None) or "torch").startswith(("torch", "_torch")):
                raise self._refusal(called)
            self._add(_SPELLINGS.get(called, called), tensors, shapes, result, arguments, keywords)
            if id(result) not in self._made and any(result is each for each in leaves):
                raise self._refusal("a change of a constant in place")
        except InputError as error:
            self.refused = self.refused or error
            raise
        self._made[id(result)] = _Made(self._builder.current, result._version, result)
        return result

    def _refusal(self, what: str, *advice: str) -> InputError:
        return refusal(self._builder.place(self._name), what, *advice)

    def _tensor(self, value: Any) -> int:
        if (made := self._made[id(value)]).version != value._version:
            raise self._refusal("a tensor that was changed in place through another view of it", "Change a copy.")
        return made.tensor

    def _add(self, called: str, tensors: list[int], shapes: list[Any], result: Any, given: Any, keywords: Any) -> None:
        if called == "scaled_dot_product_attention" or (called in (*_PRODUCTS, "mul") and len(tensors) > 1):
            raise self._refusal(PRODUCT)
        handler = getattr(self, f"_on_{called.removesuffix('1d').removesuffix('2d').removesuffix('3d')}", None)
        arithmetic = called in ("add", "sub", "rsub", "mul", "div")
        if not (handler or arithmetic or called in (*_ACTIVATIONS, *_RESHAPES, "cat")):
            raise self._refusal(called)
        if not torch.is_tensor(result) or "out" in keywords or any(isinstance(each, torch.dtype) for each in given):
            raise self._refusal(f"this use of {called}")
        if result.shape[:1] != (self._batch,):
            raise self._refusal(f"a {called} that mixes the items of a batch")
        # Given one axis too few, torch takes the batch for the channels, and the channels for an axis of the image.
        if "pool" in called and not called.endswith(f"{len(shapes[0]) - 2}d"):
            raise self._refusal(f"a {called} across the channels", "Give it a batch of (channels, *sizes).")
        try:
            if called == "cat":
                self._concatenate(tensors, shapes, *given, **keywords)
            elif arithmetic:
                self._arithmetic(called, tensors, shapes, tuple(result.shape), *given, **keywords)
            else:
                first, rest = (given[0], given[1:]) if given else (keywords.pop("input"), ())
                if len(tensors) > 1 or id(first) not in self._made:
                    raise TypeError("the data is a later argument")
                if handler:
                    handler(shapes[0][1:], *rest, **keywords)
                elif called in _ACTIVATIONS:
                    self._builder.activation(self._name, _ACTIVATIONS[called](*rest, **keywords))
        except InputError:
            raise
        except (TypeError, ValueError, KeyError) as error:
            raise self._refusal(f"this use of {called}") from error
        if self._builder.width != math.prod(result.shape[1:]):
            raise self._refusal(f"this use of {called}")

    def _constant(self, values: Any, shape: Sequence[int]) -> Any:
        """A copy, as it broadcasts over one item."""
        array = real_array(values, self._builder.place(self._name))
        return np.broadcast_to(array, (1, *shape)).astype(np.float64)

    def _concatenate(self, made: list[int], shapes: list[Any], tensors: Any, dim: int = 0, axis: int = 0) -> None:
        if len(tensors) != len(made) or math.prod(shapes[0][: dim or axis]) != self._batch:
            raise self._refusal("a concatenation with constants, or along another axis than the channels,")
        self._builder.concatenate(self._name, made)

    def _arithmetic(self, called: str, tensors: list[int], shapes: Any, shape: Any, input: Any, other: Any) -> None:
        builder, name, is_first = self._builder, self._name, id(input) in self._made
        if any(each != shape for each in shapes):
            raise self._refusal(BROADCAST)
        if called == "div" and id(other) in self._made:
            raise self._refusal("a division by the data")
        if len(tensors) == 2:
            operands = [self._made[id(each)].tensor for each in (input, other)]
            builder.current, waiting = operands if called == "rsub" else operands[::-1]
            builder.scale(name, 1 if called == "add" else -1)
            builder.add(name, waiting)
            return
        values = self._constant(other if is_first else input, shape[1:])
        if called in ("sub", "rsub"):
            sign = 1 if is_first == (called == "sub") else -1
            builder.scale(name, sign)
            values = -sign * values
        {"mul": builder.scale, "div": builder.divide}.get(called, builder.shift)(name, values)

    # Each `_on_` method takes the shape of one item, then what follows the tensor in torch's function of that name.

    def _on_neg(self, _: Any) -> None:
        self._builder.scale(self._name, -1)

    def _on_linear(self, item: Any, weight: Any, bias: Any = None) -> None:
        if math.prod(item[:-1]) != 1:
            raise self._refusal("a linear layer that does not act on each item as one vector")
        self._builder.linear(self._name, weight.clone(), bias)

    def _on_conv(
        self,
        item: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        kernel = weight.shape[2:]
        strides, dilations = (_each_axis(each, len(kernel)) for each in (stride, dilation))
        if padding == "same":
            totals = [step * (taps - 1) for step, taps in zip(dilations, kernel, strict=True)]
            pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        else:
            pads = 2 * _each_axis(0 if padding == "valid" else padding, len(kernel))
        window = Window.of(item[1:], kernel, strides, dilations, pads)
        self._builder.convolution(self._name, weight.clone(), window, groups, bias)

    def _on_pad(self, item: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> None:
        if mode != "constant" or value:
            raise self._refusal(f"{'non-zero' if mode == 'constant' else mode} padding", "Pad with zeros.")
        spare = 2 * (len(item) - 1)
        if any(pad[spare:]):
            raise self._refusal("padding of the channels")
        pads = [*pad, *[0] * spare][:spare]
        self._builder.pad(self._name, item[1:], [*pads[-2::-2], *pads[::-2]])

    def _on_max_pool(
        self,
        item: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> None:
        self._builder.max_pool(self._name, _pool(item, kernel_size, stride, padding, dilation, ceil_mode))

    def _on_avg_pool(
        self,
        item: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        window = _pool(item, kernel_size, stride, padding, 1, ceil_mode)
        counts = window.counts(window.before if count_include_pad else None)
        self._builder.average_pool(self._name, window, divisor_override or counts)

    def _on_adaptive_avg_pool(self, item: Any, output_size: Any) -> None:
        window = self._adaptive(item, output_size)
        self._builder.average_pool(self._name, window, math.prod(window.kernel))

    def _on_adaptive_max_pool(self, item: Any, output_size: Any, return_indices: bool = False) -> None:
        self._builder.max_pool(self._name, self._adaptive(item, output_size))

    def _adaptive(self, item: Any, output_size: Any) -> Window:
        pairs = list(zip(item[1:], _each_axis(output_size, len(item) - 1), strict=True))
        if any(size % (wanted or size) for size, wanted in pairs):
            raise self._refusal("an adaptive pool with uneven windows", "Pool to a size that divides the input's.")
        kernel = [size // (wanted or size) for size, wanted in pairs]
        return Window.of(item[1:], kernel, kernel)

    def _on_mean(self, item: Any, dim: Any, keepdim: bool = False) -> None:
        self._on_adaptive_avg_pool(item, self._reduced(item, dim))

    def _on_amax(self, item: Any, dim: Any, keepdim: bool = False) -> None:
        self._on_adaptive_max_pool(item, self._reduced(item, dim))

    def _reduced(self, item: Any, dim: Any) -> list[int]:
        axes = {axis % (len(item) + 1) - 2 for axis in np.ravel(dim)}
        if min(axes) < 0:
            raise self._refusal("a mean or maximum over the channels")
        return [1 if axis in axes else size for axis, size in enumerate(item[1:])]

    def _on_batch_norm(
        self,
        item: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> None:
        if training:
            raise self._refusal("a batch norm that uses each batch's own statistics")
        mean, variance, gain, offset = (
            None if each is None else self._by_channel(each, item) for each in (running_mean, running_var, weight, bias)
        )
        self._builder.batch_norm(self._name, mean, variance, eps, gain, offset)

    def _by_channel(self, values: Any, item: Any) -> Any:
        return self._constant(values.reshape(-1, *[1] * (len(item) - 1)), item)

    def _on_layer_norm(
        self, item: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> None:
        if len(normalized_shape) > len(item):
            raise self._refusal("a layer norm over the batch")
        self._builder.layer_norm(self._name, math.prod(normalized_shape), eps)
        self._builder.scale(self._name, 1 if weight is None else self._constant(weight, item))
        self._builder.shift(self._name, 0 if bias is None else self._constant(bias, item))

    def _on_prelu(self, item: Any, weight: Any) -> None:
        leaks = weight.tolist() if weight.numel() == 1 else self._by_channel(weight, item)
        self._builder.activation(self._name, Activation("leaky_relu", tuple(np.ravel(leaks))))

    def _on_dropout(self, _: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> None:
        if training:
            raise self._refusal("dropout that stays on in evaluation mode")

    _on_alpha_dropout = _on_dropout

    def _on_softmax(self, item: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> None:
        self._head("softmax", item, dim)

    def _on_log_softmax(self, item: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> None:
        self._head("log-softmax", item, dim)

    def _head(self, kind: str, item: Any, dim: int | None) -> None:
        if dim not in (None, 1, -1) or (1, *item)[dim or 1] != math.prod(item) or (dim is None and len(item) > 1):
            raise self._refusal(f"a {kind} over part of the outputs or over the batch, as in attention,")
        self._builder.head(self._name, kind)


def _each_axis(given: Any, rank: int) -> list[Any]:
    values = list(given) if isinstance(given, Sequence) else [given]
    return values * rank if len(values) == 1 else values


def _pool(item: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Window:
    sizes, strides, pads, dilations = (
        _each_axis(each, len(item) - 1) for each in (kernel, stride or kernel, padding, dilation)
    )
    return Window.of(item[1:], sizes, strides, dilations, 2 * pads, ceil=ceil)
