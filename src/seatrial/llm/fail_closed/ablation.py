"""Projecting directions out of the residual stream, by hooks that never outlive a `with` block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seatrial.core.errors import InputError
from seatrial.engines.local import LocalModel

LEAST_REMAINDER = 1e-3
_ATTENTION = ("self_attn", "attn", "attention", "self_attention", "linear_attn", "conv")
_MIXERS = ("mixer", "mamba", "temporal_block")


def no_directions(model: LocalModel) -> Tensor:
    """A basis, (width, k) with orthonormal columns in float32, for k = 0."""
    return torch.zeros(model.model.config.get_text_config().hidden_size, 0, device=model.device)


def extended(basis: Tensor, vectors: Tensor) -> Tensor | None:
    """The basis with a column more for the vector, or for each of a matrix's rows. `None` if one adds nothing.

    >>> extended(torch.eye(2)[:, :1], torch.tensor([3.0, 4.0])).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    for vector in torch.atleast_2d(vectors):
        rest = vector
        for _ in range(2):  # Gram-Schmidt. The second pass removes the rounding of the first.
            rest = rest - basis @ (basis.T @ rest)
        if not rest.norm() > LEAST_REMAINDER * vector.norm():
            return None
        basis = torch.cat([basis, (rest / rest.norm())[:, None]], 1)
    return basis


def blocks_at(model: LocalModel, depth: float) -> int:
    """How many blocks, from the lowest, an ablation at this depth covers. Under 1, it spares the top one."""
    count = len(model.blocks)
    return count if depth == 1 else max(1, min(count - 1, round(depth * count)))


@contextmanager
def ablated(model: LocalModel, basis: Tensor, depth: float) -> Iterator[None]:
    """Replace h by h - (h Q) Qᵀ wherever the lower blocks write to the stream, at every token.

    `basis` is Q, or one Q for each row of a batch; a column of zeros does nothing. Gradients reach it.
    """

    def projected(hidden: Tensor) -> Tensor:
        columns = basis.to(hidden.device)
        return (hidden - (hidden.float() @ columns) @ columns.mT).to(hidden.dtype)

    def on_output(_: nn.Module, __: Any, output: Any) -> Any:
        return (projected(output[0]), *output[1:]) if isinstance(output, tuple) else projected(output)

    def on_input(_: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if given:
            return (projected(given[0]), *given[1:]), named
        return given, named | {"hidden_states": projected(named["hidden_states"])}

    blocks = list(model.blocks)[: blocks_at(model, depth)] if basis.shape[-1] else []
    with ExitStack() as hooks:
        # The first block's input holds the position embeddings too, where a model adds some.
        for block in blocks[:1]:
            hooks.enter_context(block.register_forward_pre_hook(on_input, with_kwargs=True))
        for block in blocks:
            # Input and attention are clean by then, so cleaning the block's output cleans the MLP's, of any design.
            for writer in (*_attention_output(block), block):
                hooks.enter_context(writer.register_forward_hook(on_output))
        yield


def _attention_output(block: nn.Module) -> list[nn.Module]:
    """The module whose output is the attention's share of the stream. In Gemma 2 and its kin, that is a norm."""
    parts = dict(block.named_children())
    norms = ["post_self_attn_layernorm", *["post_attention_layernorm"] * ("post_feedforward_layernorm" in parts)]
    found = [parts[name] for name in (*norms, *_ATTENTION, *_MIXERS) if name in parts]
    found += [part for part in parts.values() if type(part).__name__.endswith("Attention")]
    if not found:
        raise InputError(
            f"no attention layer was found in {type(block).__name__}, so a direction cannot be ablated inside it, and "
            "the count would flatter the model.\nGate this model with refusal-drift or expected-harm instead."
        )
    return found[:1]
