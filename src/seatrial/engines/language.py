"""Next-token prediction: tokens, windows, batches and the loss."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from seatrial.core.arguments import argument
from seatrial.core.checks import require_range
from seatrial.core.errors import InputError
from seatrial.engines.devices import device_of, in_mode

Batch = Mapping[str, Tensor]
"""Tensors with one row for each example."""

USUAL_CONTEXT = 128
_CAUSAL = "Give a causal language model, with its head."
_PIECE = 1 << 16
# Before a space between two words, where no common tokenizer joins the sides.
_SEAM = re.compile(r"(?<=\S)(?= \S)")


def encode(tokenizer: Any, text: str) -> Tensor:
    """The text's tokens in one row, with none added. A piece at a time: a tokenizer needs 100 bytes a character."""
    parts, start = [np.empty(0, np.int32)], 0
    while start < len(text):
        seam = _SEAM.search(text, start + _PIECE, start + 2 * _PIECE)
        end = seam.start() if seam else start + 2 * _PIECE
        ids = tokenizer(text[start:end], add_special_tokens=False, verbose=False)["input_ids"]
        parts.append(np.asarray(ids, dtype=np.int32))
        start = end
    return torch.from_numpy(np.concatenate(parts))


def as_tokens(tokens: ArrayLike | Tensor, model: Any) -> Tensor:
    """One row of token ids on the CPU. A tokenizer's batch of one is accepted."""
    require_causal(getattr(model, "config", None), "the model", type(model).__name__)
    try:
        row = torch.as_tensor(tokens).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"tokens must be integers, found a {type(tokens).__name__}.\nTokenize the text.") from error
    if row.dtype in (torch.uint16, torch.uint32, torch.uint64):  # Usual in a corpus, but torch cannot index by them.
        row = row.int() if row.dtype == torch.uint16 else row.long()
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


def require_causal(config: Any, source: str, kind: str = "") -> None:
    """BERT and BART also give logits for each token, and perplexities that mean nothing."""
    kinds = kind, *(getattr(config, "architectures", None) or ())
    is_encoder = any(each.endswith(("ForMaskedLM", "ForPreTraining")) for each in kinds)
    if is_encoder or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{source} is a {config.model_type} model, which does not predict the next token.\n{_CAUSAL}")


def require_unseen(tokens: Tensor, held_out: Tensor) -> None:
    common = torch.promote_types(tokens.dtype, held_out.dtype)
    if held_out.to(common).numpy().tobytes() in tokens.to(common).numpy().tobytes():
        raise InputError(
            "the held-out text is part of the training text, so its figures would flatter the trained model.\n"
            f"Give other text as {argument('held_out')}."
        )


def context_for(model: nn.Module | None, context: int | None) -> int:
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if context is None:
        return min(USUAL_CONTEXT, longest or USUAL_CONTEXT)
    require_range(2, context=context)
    if longest and context > longest:
        raise InputError(f"a context of {context:,} is over the model's {longest:,} positions.\nGive a shorter one.")
    return context


def require_windows(tokens: Tensor, context: int, least: int, name: str) -> None:
    if len(tokens) < least * context:
        raise InputError(
            f"{name} has {len(tokens):,} tokens, and at least {least * context:,} are needed for windows of "
            f"{context:,}.\nGive more text, or a shorter context."
        )


def spread_windows(tokens: Tensor, context: int, most: int | None = None) -> Tensor:
    """Up to `most` windows (count, context) that do not overlap, taken evenly from the whole text.

    >>> spread_windows(torch.arange(11), 2, most=3).tolist()
    [[0, 1], [2, 3], [6, 7]]
    """
    require_windows(tokens, context, 1, "the text")
    whole = len(tokens) // context
    kept = min(whole, most or whole)
    return tokens[: whole * context].reshape(whole, context)[torch.arange(kept) * whole // kept].long()


def random_batches(tokens: Tensor, context: int, size: int, seed: int = 0) -> Callable[[int], Batch]:
    """Each step's batch: `input_ids` (size, context) from random positions, and `window`, a serial number for each row.

    A batch depends on the seed and the step alone, so a resumed run needs no loader state.
    """
    require_windows(tokens, context, 1, "the training text")

    def batch(step: int) -> Batch:
        starts = np.random.default_rng([seed, step]).integers(len(tokens) - context + 1, size=size)
        positions = torch.from_numpy(starts)[:, None] + torch.arange(context)
        return {"input_ids": tokens[positions].long(), "window": torch.arange(size) + step * size}

    return batch


def logits_of(model: nn.Module, input_ids: Tensor) -> Tensor:
    """(rows, tokens, vocabulary), from a Transformers model or from a module that maps tokens to logits."""
    output = model(input_ids, use_cache=False) if hasattr(model, "save_pretrained") else model(input_ids)
    if not isinstance(logits := getattr(output, "logits", output), Tensor) or logits.ndim != 3:
        raise InputError(f"the model does not return logits of shape (rows, tokens, vocabulary).\n{_CAUSAL}")
    return logits


def window_losses(logits: Tensor, input_ids: Tensor) -> Tensor:
    """Each row's mean cross-entropy in nats. A window of n tokens holds n - 1 predictions."""
    # Rolling the targets, unlike slicing the logits, copies nothing large.
    each = functional.cross_entropy(logits.flatten(0, 1).float(), input_ids.roll(-1, 1).flatten(), reduction="none")
    return each.view_as(input_ids)[:, :-1].mean(dim=1)


def next_token_loss(model: nn.Module, batch: Batch) -> Tensor:
    return window_losses(logits_of(model, batch["input_ids"]), batch["input_ids"]).mean()


def held_out_losses(model: nn.Module, windows: Tensor, batch_size: int = 64) -> Tensor:
    """Each window's mean loss, with dropout off, in float64 on the CPU."""
    with in_mode(model, training=False), torch.no_grad():
        batches = windows.to(device_of(model)).split(batch_size)
        return torch.cat([window_losses(logits_of(model, ids), ids) for ids in batches]).cpu().double()
