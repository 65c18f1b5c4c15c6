"""Which parameters are preconditioned, and on which side their inputs lie."""

from collections.abc import Iterator
from typing import Literal

from torch import Tensor, nn

Treatment = Literal["foam", "transposed", "experts", "transposed_experts", "adamw"]
"""FOAM on a weight stored outputs by inputs, or inputs by outputs; on each matrix of a stack of either; or AdamW."""
STACKED, TRANSPOSED = ("experts", "transposed_experts"), ("transposed", "transposed_experts")

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_HEAD_NAMES = ("head", "lm_head", "classifier", "score")
_LONGEST_KERNEL = 63


def treatments(model: nn.Module) -> dict[str, Treatment]:
    """What `FOAM(model)` does with each parameter of `model`, by its name.

    >>> treatments(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False)))
    {'0.weight': 'adamw', '1.weight': 'foam', '1.bias': 'adamw', '2.weight': 'adamw'}
    """
    treated = sort_parameters(model)
    return {name: treated[weight] for name, weight in model.named_parameters()}


def sort_parameters(model: nn.Module) -> dict[Tensor, Treatment]:
    treated: dict[Tensor, Treatment] = dict.fromkeys(model.parameters(), "adamw")
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if treatment := _by_owner(module, name, weight):
                treated[weight] = treatment
    # Last, so that a weight tied to an embedding is left out whoever else holds it.
    for module in _ends(model):
        treated.update(dict.fromkeys(module.parameters(), "adamw"))
    return treated


def by_shape(weight: Tensor) -> Treatment:
    """For a parameter that comes without its module. Depthwise kernels and broadcast vectors have a side of 1."""
    if weight.ndim < 2 or min(weight.shape[:2]) <= 1:
        return "adamw"
    return "experts" if weight.ndim == 3 and min(weight.shape[1:]) > _LONGEST_KERNEL else "foam"


def fits(weight: Tensor, treatment: Treatment) -> bool:
    return treatment == "adamw" or weight.ndim >= 2 + (treatment in STACKED)


def _by_owner(module: nn.Module, name: str, weight: Tensor) -> Treatment | None:
    if weight.ndim == 3 and min(weight.shape[1:]) > 1 and _holds_experts(module, len(weight)):
        # Transformers states the layout of its experts, but for Llama 4's.
        is_transposed = getattr(module, "is_transposed", _is_a(module, "Llama4TextExperts"))
        return "transposed_experts" if is_transposed else "experts"
    if isinstance(module, nn.MultiheadAttention):
        return "foam" if name.endswith("proj_weight") else None
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "foam" if name.startswith("weight_") and not name.endswith("_g") else None
    if name != "weight":
        return None
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        # The groups of a grouped convolution see different inputs, so they share no basis.
        return "foam" if module.groups == 1 else None
    if isinstance(module, nn.Linear):
        return "foam"
    return "transposed" if hasattr(module, "nf") and _is_a(module, "Conv1D") else None  # GPT-2's layer.


def _holds_experts(module: nn.Module, count: int) -> bool:
    is_named = getattr(module, "num_experts", None) == count or "Experts" in type(module).__name__
    return is_named and not isinstance(module, nn.modules.conv._ConvNd)


def _is_a(module: nn.Module, name: str) -> bool:
    """By the name of its class, so that Transformers need not be imported."""
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _ends(model: nn.Module) -> Iterator[nn.Module]:
    """The embeddings and the output head."""
    tables = [module for module in model.modules() if isinstance(module, _EMBEDDINGS)]
    yield from tables
    for module in model.modules():
        if hasattr(module, "get_output_embeddings") and (head := module.get_output_embeddings()) is not None:
            yield head
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if layers:
        name, last = layers[-1]
        # A table with as many rows as columns may be one of positions, whose size says nothing about a head.
        vocabularies = {table.num_embeddings for table in tables if table.num_embeddings != table.embedding_dim}
        if last.out_features in vocabularies or name.rpartition(".")[2] in _HEAD_NAMES:
            yield last
