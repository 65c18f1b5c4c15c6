"""The matrix products of a model, each seen as Y = XW + b with one row a token or position and one column an output."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from seatrial.core.errors import InputError, clipped, listing

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MIXTURE_PART = re.compile("expert|router|gate|gating|moe", re.IGNORECASE)
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+|_checkpoint_wrapped_module)(?=\.|$)")
_PROBE = 256
"""Rows of the identity are scaled by this, so that a layer's bias does not round its weights away."""


@dataclass(frozen=True)
class Site:
    name: str
    """As in the model without its wrappers, so that adding or merging an adapter moves no fault."""
    layer: Any
    """Holds the weight and the bias. With an adapter it is PEFT's wrapper, whose output the merged layer will give."""
    runner: nn.Module
    """Returns the product: the layer itself, or the `MultiheadAttention` that uses its weights without calling it."""
    parameter: str | None = None
    """Set where the product is no module's output, but is made inside `runner` from its parameter of this name."""

    @cached_property
    def base(self) -> Any:
        return _unwrapped(self.layer)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.base, "bias", None)

    @cached_property
    def is_convolution(self) -> bool:
        return isinstance(self.base, _CONVOLUTIONS)

    @property
    def is_quantized(self) -> bool:
        weight = getattr(self.base, "weight", None)
        if not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.element_size() < 2:
            return True
        return type(weight) not in (Tensor, nn.Parameter)

    @property
    def is_dense(self) -> bool:
        """Whether `weight` is all of W, as it is multiplied."""
        return (self.base is self.layer or self.layer.merged) and not self.is_quantized

    @cached_property
    def width(self) -> int | None:
        """The columns of Y, where the layer states them."""
        stated = (getattr(self.base, name, None) for name in ("out_features", "out_channels", "nf"))
        return next(filter(None, stated), None)

    def matrix(self, inputs: Tensor) -> Tensor:
        """W, inputs by outputs. For a convolution, the inputs are those of one group of channels."""
        layer = self.base
        if self.is_dense:
            return layer.weight.flatten(1).T if self.is_convolution or isinstance(layer, nn.Linear) else layer.weight
        if self.is_convolution:
            raise InputError(f'checksums cannot read the filters of "{self.name}".\nMerge its adapter first.')
        # Whatever the format of its weights, a linear layer shows them in what it makes of the identity.
        size = inputs.shape[-1]
        outputs = self.layer.forward(_PROBE * torch.eye(size + 1, size, dtype=inputs.dtype, device=inputs.device))
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return (outputs[:-1] - outputs[-1]) / _PROBE

    def version(self) -> list[Any]:
        """Changes when W or b does. A fused optimizer does not raise a tensor's version, so values are sampled too."""
        layer = self.layer
        held = [self.base.weight, self.bias] if self.is_dense else [*layer.parameters()]
        return [
            getattr(layer, name, None)
            for name in ("merged", "disable_adapters", "active_adapter")
            if layer is not self.base
        ] + [
            (each.data_ptr(), each.is_inference() or each._version, each.flatten()[:: 1 + each.numel() // 61].tolist())
            for each in held
            if each is not None and each.is_floating_point()
        ]

    def loaded(self) -> AbstractContextManager[None]:
        """Within it, weights that Accelerate offloads after each call are on the device again."""
        if not getattr(vars(self.base).get("_hf_hook"), "offload", False):
            return nullcontext()
        from accelerate.utils import align_module_device

        context: AbstractContextManager[None] = align_module_device(self.base)
        return context

    def columns_last(self, output: Tensor) -> Tensor:
        """A view with the examples first and the outputs last."""
        if self.is_convolution:
            return output.movedim(-1 - len(self.base.kernel_size), -1)
        return output.transpose(0, -2) if self._has_tokens_first else output

    def as_returned(self, product: Tensor) -> Tensor:
        """The inverse of `columns_last`."""
        if self.is_convolution:
            return product.movedim(-1, -1 - len(self.base.kernel_size)).contiguous()
        return product.transpose(0, -2) if self._has_tokens_first else product

    @cached_property
    def _has_tokens_first(self) -> bool:
        return not getattr(self.runner, "batch_first", True)


def _unwrapped(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(type(layer), "get_base_layer") else layer


def _is_product(layer: nn.Module) -> bool:
    """Other libraries' layers are known by name, so that a plain torch model needs none of them."""
    kind = type(layer).__name__
    is_packed = "Linear" in kind and hasattr(layer, "in_features") and next(layer.children(), None) is None
    return (isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) and "Router" not in kind) or kind == "Conv1D" or is_packed


def _all_sites(model: Any) -> Iterator[Site]:
    if hasattr(type(model), "get_base_model"):
        model = model.get_base_model()
    attentions: dict[Any, nn.Module] = {
        each.out_proj: each for each in model.modules() if isinstance(each, nn.MultiheadAttention)
    }
    in_adapters: set[nn.Module] = set()
    for path, layer in model.named_modules():
        if layer in in_adapters:
            continue
        name, base = _WRAPPING.sub("", path), _unwrapped(layer)
        if base is not layer:
            in_adapters |= {*layer.modules()} - (set() if _is_product(base) else {*base.modules()})
        if _is_product(base):
            yield Site(name, layer, attentions.get(layer, layer))
        elif _MIXTURE_PART.search(type(layer).__name__):
            for own, weight in layer.named_parameters(recurse=False):
                if weight.ndim in (2, 3) and min(weight.shape[-2:]) > 1 and "bias" not in own:
                    yield Site(name if own == "weight" else f"{name}.{own}", layer, layer, own)


def find_sites(model: nn.Module, patterns: Sequence[str] = ()) -> list[Site]:
    """The products whose names match a glob; with none given, all but a language model's output head."""
    sites = list(_all_sites(model))
    for pattern in patterns:
        if not any(fnmatchcase(site.name, pattern) for site in sites):
            raise InputError(
                f'the site "{clipped(pattern)}" matches no matrix product of the model.\n'
                f"Give a name or a glob; the products are {listing((site.name for site in sites), 6)}."
            )
    if patterns:
        return [site for site in sites if any(fnmatchcase(site.name, pattern) for pattern in patterns)]
    head = {*output_head(model).modules()}
    if not (body := [site for site in sites if site.layer not in head]):
        raise InputError("the model has no linear layer or convolution to put faults in.\nGive one that has.")
    return body


def output_head(model: Any) -> nn.Module:
    """That of a Transformers language model. Any other model gives an empty module."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return nn.Module() if head is None else head


def blocks_of(model: nn.Module, sites: Sequence[Site]) -> list[nn.Module]:
    """The repeated blocks that hold the sites: the members of the outermost `ModuleList`."""
    layers = {site.layer for site in sites}

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if not layers.isdisjoint(child.modules()):
                yield from [child] if isinstance(parent, nn.ModuleList) else within(child)

    if not (found := list(within(model))):
        raise InputError("no site lies in a ModuleList of blocks, whose outputs are the hidden states.\nChoose others.")
    return found
