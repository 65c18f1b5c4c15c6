"""Training a model to predict the same with and without faults."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Literal

from numpy.typing import ArrayLike
from torch import Tensor, nn

from seatrial.core.errors import InputError, warn
from seatrial.core.wording import count
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.language import random_batches
from seatrial.engines.precision import UNCHANGED, fingerprint, trainable_parameters
from seatrial.engines.training import DataParallelLoss, TrainingConfig, train
from seatrial.models.faults.intake import as_tokens, context_for
from seatrial.models.faults.objectives import HardeningLoss, Objective
from seatrial.models.faults.tiles import Faults


def usual_learning_rate(model: nn.Module) -> float:
    """A power law in the model's size, through 1.5e-3 at 170,000 weights and 1e-4 at distilgpt2's 82 million."""
    size = sum(weight.numel() for weight in model.parameters())
    return float(f"{min(3e-3, 1.5e-3 * (size / 170_000) ** -0.44):.1e}")


def harden(
    model: nn.Module,
    tokens: ArrayLike | Tensor,
    faults: Faults | None = None,
    *,
    objective: Objective = "output-kl",
    weight: float | None = None,
    steps: int = 300,
    batch_size: int = 16,
    context: int | None = None,
    learning_rate: float | None = None,
    micro_batch: int | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    checkpoint: str | PathLike[str] | None = None,
    seed: int = 0,
) -> list[float]:
    """Train `model` in place on a row of `tokens` under `faults`, and return each step's loss.

    The default minimises CE(p) + weight KL(p, q), with p the clean and q the faulty prediction. `weight`
    defaults to 2 there, and to 1 for the other objectives. Parameters with `requires_grad` off stay as they are.
    `precision` is the type that the passes use. The run is saved to `checkpoint` every five minutes, and resumes from
    it. Under torchrun, the processes share each batch.
    """
    faults = faults or Faults()
    if faults.kind == "bitflip":
        raise InputError("bit flips give no finite gradient.\nTrain on erase: checksums turn a flip into an erasure.")
    if not (weights := trainable_parameters(model)):
        raise InputError("every weight of the model is frozen.\nSwitch requires_grad on for those to train.")
    if any(each.element_size() < 4 for each in weights):
        raise InputError('small updates vanish in 16-bit weights.\nCall model.float(), and give precision="bfloat16".')
    if precision not in ("float32", "bfloat16"):
        raise InputError(f'unknown precision {precision!r}.\nChoose "float32" or "bfloat16".')
    rate = usual_learning_rate(model) if learning_rate is None else learning_rate
    if weight is None:
        weight = 2.0 if objective == "output-kl" else 1.0
    if not (rate > 0 and batch_size > 0 and weight >= 0):
        raise InputError(
            f"learning_rate and batch_size must be positive and weight not negative, found {rate}, {batch_size} "
            f"and {weight}."
        )
    tokens = as_tokens(tokens, model)
    batches = random_batches(tokens, context_for(model, context), batch_size, seed)
    loss = HardeningLoss(model, objective, faults, weight, seed)
    checkpoints, start = None, fingerprint(weights)
    if checkpoint is not None:
        identity = asdict(faults) | {"objective": objective, "weight": weight, "text": fingerprint([tokens])}
        checkpoints = Checkpoints(Path(checkpoint), identity=identity)
    with loss.dropout() as dropout:
        config = TrainingConfig(
            steps=steps,
            learning_rate=rate,
            betas=(0.9, 0.95),
            warmup_ratio=0.1,
            decay_ratio=0.9,
            micro_batch_size=micro_batch,
            bfloat16=precision == "bfloat16",
            dropout=dropout,
            seed=seed,
        )
        history = train(
            model,
            config,
            DataParallelLoss(batches, loss),
            after_step=loss.after_step,
            extra_state=loss.carried,
            checkpoints=checkpoints,
            label=f"Training on {objective}",
        )
    diverged = history.diverged or len(history.skipped) == steps
    if diverged or fingerprint(weights) == start:
        if checkpoints:
            checkpoints.file.unlink(missing_ok=True)  # It is of no use, and would block a run at another rate.
        if not diverged:
            raise InputError(UNCHANGED)
        raise InputError(f"training diverged by step {len(history.losses):,}.\nLower the learning rate or the weight.")
    if history.skipped:
        warn(f"{count(len(history.skipped), 'step')} had a gradient that was not finite, and changed nothing.")
    return history.losses
