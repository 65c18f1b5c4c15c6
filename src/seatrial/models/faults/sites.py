"""The matrix products of a model, each seen as Y = XW + b with one row a token and one column an output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from seatrial.core.errors import InputError, clipped, listing

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MIXTURE_PART = re.compile("expert|router|gate|gating|moe", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Site:
    name: str
    layer: Any
    """Holds the weight and the bias."""
    runner: nn.Module
    """Returns the product: the layer itself, or the `MultiheadAttention` that uses its weights without calling it."""
    parameter: str | None = None
    """Set where the product is no module's output, but is made inside `runner` from its parameter of this name."""

    @property
    def is_plain(self) -> bool:
        """Whether a hook sees the very X that is multiplied."""
        return self.runner is self.layer and not isinstance(self.layer, _CONVOLUTIONS)

    @property
    def matrix(self) -> Tensor:
        """W of a plain site, inputs by outputs."""
        return self.layer.weight.T if isinstance(self.layer, nn.Linear) else self.layer.weight

    def columns_last(self, output: Tensor) -> Tensor:
        """A view with the examples first and the outputs last."""
        if isinstance(self.layer, _CONVOLUTIONS):
            return output.movedim(-1 - len(self.layer.kernel_size), -1)
        return output.transpose(0, -2) if self._has_tokens_first else output

    def as_returned(self, product: Tensor) -> Tensor:
        """The inverse of `columns_last`."""
        if isinstance(self.layer, _CONVOLUTIONS):
            return product.movedim(-1, -1 - len(self.layer.kernel_size)).contiguous()
        return product.transpose(0, -2) if self._has_tokens_first else product

    @property
    def _has_tokens_first(self) -> bool:
        return not getattr(self.runner, "batch_first", True)


def find_sites(model: nn.Module, patterns: Sequence[str] = ()) -> list[Site]:
    """The products whose names match a glob; with none given, all but a language model's output head."""
    attentions = {each.out_proj: each for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    sites = []
    for name, layer in model.named_modules():
        kind = type(layer).__name__
        # Transformers' Conv1D is known by name, so that a plain torch model does not need that library.
        if (isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) and "Router" not in kind) or kind == "Conv1D":
            sites.append(Site(name, layer, attentions.get(layer, layer)))
        elif _MIXTURE_PART.search(kind):
            sites += [
                Site(name if own == "weight" else f"{name}.{own}", layer, layer, own)
                for own, weight in layer.named_parameters(recurse=False)
                if weight.ndim in (2, 3) and min(weight.shape[-2:]) > 1 and "bias" not in own
            ]
    for pattern in patterns:
        if not any(fnmatchcase(site.name, pattern) for site in sites):
            raise InputError(
                f'the site "{clipped(pattern)}" matches no matrix product of the model.\n'
                f"Give a name or a glob; the products are {listing((site.name for site in sites), 6)}."
            )
    if patterns:
        return [site for site in sites if any(fnmatchcase(site.name, pattern) for pattern in patterns)]
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if not (body := [site for site in sites if site.layer is not head]):
        raise InputError("the model has no linear layer or convolution to put faults in.\nGive one that has.")
    return body


def blocks_of(model: nn.Module, sites: Sequence[Site]) -> list[nn.Module]:
    """The repeated blocks that hold the sites: the members of the outermost `ModuleList`."""
    found: dict[nn.Module, None] = {}
    for site in sites:
        parent = model
        for part in site.name.split("."):
            child = getattr(parent, part)
            if isinstance(parent, nn.ModuleList):
                found[child] = None
                break
            parent = child
    if not found:
        raise InputError("no site lies in a ModuleList of blocks, whose outputs are the hidden states.\nChoose others.")
    return list(found)
