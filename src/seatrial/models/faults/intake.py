"""Tokens and window lengths, checked against the model that will read them."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from seatrial.core.errors import InputError

USUAL_CONTEXT = 128


def as_tokens(tokens: ArrayLike | Tensor, model: nn.Module) -> Tensor:
    """One row of token ids on the CPU. A tokenizer's batch of one is accepted."""
    try:
        row = torch.as_tensor(tokens).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"tokens must be integers, found a {type(tokens).__name__}.\nTokenize the text.") from error
    row = row[0] if row.ndim == 2 and len(row) == 1 else row
    if row.ndim != 1 or row.is_floating_point() or not len(row):
        raise InputError(
            f"tokens must be one row of integers, found {row.dtype} of shape {tuple(row.shape)}.\n"
            "Give the token ids of the whole text."
        )
    embeddings = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    least, most = int(row.min()), int(row.max())
    if least < 0 or most >= getattr(embeddings, "num_embeddings", most + 1):
        raise InputError(f"the model has no token {least if least < 0 else most:,}.\nUse the model's own tokenizer.")
    return row


def context_for(model: nn.Module, context: int | None) -> int:
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if context is None:
        return min(USUAL_CONTEXT, longest or USUAL_CONTEXT)
    if context < 2:
        raise InputError(f"context must be at least 2, found {context}.\nA window needs a token to predict.")
    if longest and context > longest:
        raise InputError(f"a context of {context:,} is over the model's {longest:,} positions.\nGive a shorter one.")
    return context
