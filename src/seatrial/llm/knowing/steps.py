"""The supervised loop that the stages share."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from seatrial.core.chat import Example
from seatrial.core.errors import InputError
from seatrial.engines.language import Batch
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import must_change
from seatrial.engines.training import Plan, train


def passes(count: int, size: int, steps: int, random: np.random.Generator) -> np.ndarray:
    """(steps, size): row numbers below `count`, in shuffled passes, so that all are seen equally often."""
    needed = steps * size
    return np.concatenate([random.permutation(count) for _ in range(math.ceil(needed / count))])[:needed].reshape(
        steps, size
    )


def descend(
    model: LocalModel,
    batches: np.ndarray,
    loss: Callable[[list[int]], Tensor],
    rate: float,
    label: str,
    after_step: Callable[[], None] | None = None,
) -> list[float]:
    """One step of AdamW on each row of `batches`, for the weights that require gradients."""

    def batch(step: int) -> Batch:
        return {"rows": torch.from_numpy(batches[step])}

    def batch_loss(_: nn.Module, drawn: Batch) -> Tensor:
        return loss(drawn["rows"].tolist())

    weights = [weight for weight in model.model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=rate, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    plan = Plan(steps=len(batches), warmup=0.05, decay=0.4, dropout=False)
    with must_change(weights):
        history = train(model.model, optimizer, batch, plan, loss=batch_loss, after_step=after_step, label=label)
        if history.diverged or len(history.skipped) > len(batches) / 2:
            raise InputError(f"{label}: the gradient is not finite.\nLower the learning rate, or use a wider --dtype.")
    return history.losses


def completion_loss(model: LocalModel, examples: Sequence[Example]) -> Callable[[list[int]], Tensor]:
    """The mean loss of the completions' tokens, and of no token of a prompt."""
    prompts, replies = zip(*map(model.encode_example, examples), strict=True)

    def loss(rows: list[int]) -> Tensor:
        wanted = [replies[row] for row in rows]
        return -model.reply_log_probabilities([prompts[row] for row in rows], wanted).sum() / sum(map(len, wanted))

    return loss
