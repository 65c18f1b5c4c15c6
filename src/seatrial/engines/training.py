"""The training config and the training loop: any model, optimizer and loss, in one process or several."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from seatrial.core.checks import require_choice, require_positive, require_range
from seatrial.core.errors import InputError
from seatrial.core.progress import report_progress
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.devices import device_of, in_mode, launch_group, seeded
from seatrial.engines.language import Batch, next_token_loss
from seatrial.engines.precision import fingerprint, trainable_parameters

StepLoss = Callable[[int], Tensor | Iterator[Tensor]]
"""The loss of a step, from the step's number. It may come in parts, each of which is backpropagated before the next."""

PATIENCE = 10
"""A run has diverged when this many gradients in a row are not finite."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingConfig:
    """A training run, for `train` and for TRL's trainers. The last three fields are for `train` alone."""

    steps: int
    batch_size: int = 16
    learning_rate: float = 5e-4
    """The peak rate of AdamW."""
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    warmup_ratio: float = 0.0
    """The share of the steps over which the learning rate rises to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    """How it then falls towards zero."""
    decay_ratio: float = 1.0
    """The share of the steps, at the end, over which it falls."""
    seed: int = 0
    micro_batch_size: int | None = None
    """The most rows of a `DataParallelLoss` in one pass. The gradients of a larger batch are accumulated."""
    bfloat16: bool = False
    """Run the passes under autocast. The weights keep their type."""
    dropout: bool = True
    """Whether the model is in training mode."""

    def __post_init__(self) -> None:
        require_range(1, steps=self.steps, batch_size=self.batch_size)
        require_positive(learning_rate=self.learning_rate)
        require_choice(("constant", "linear", "cosine"), schedule=self.schedule)

    def adamw(self, model: nn.Module, *, fused: bool = True) -> Optimizer:
        """The optimizer for the weights that require gradients."""
        weights = trainable_parameters(model)
        return torch.optim.AdamW(
            weights, self.learning_rate, self.betas, weight_decay=self.weight_decay, fused=fused or None
        )

    def lr_factor(self, step: int) -> float:
        """What the learning rate is multiplied by at `step`, counted from 0.

        >>> config = TrainingConfig(steps=8, warmup_ratio=0.25, decay_ratio=0.5)
        >>> [config.lr_factor(step) for step in range(8)]
        [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
        """
        warmup, decay = (max(1, round(ratio * self.steps)) for ratio in (self.warmup_ratio, self.decay_ratio))
        left = 1.0 if self.schedule == "constant" else min(1.0, (self.steps - step) / decay)
        return min((step + 1) / warmup, (1 - math.cos(math.pi * left)) / 2 if self.schedule == "cosine" else left)


@dataclass(frozen=True, slots=True)
class DataParallelLoss:
    """A loss that is a mean over a batch's rows, so that micro-batches and torchrun's processes can share the rows."""

    batches: Callable[[int], Batch]
    """The whole batch of a step."""
    loss: Callable[[nn.Module, Batch], Tensor] = next_token_loss
    """It may run the model any number of times."""


def shuffled_batches(count: int, steps: int, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """(steps, batch_size): row indices below `count`, in one shuffled epoch after another."""
    needed = steps * batch_size
    epochs = [rng.permutation(count) for _ in range(math.ceil(needed / count))]
    return np.concatenate(epochs)[:needed].reshape(steps, batch_size)


@dataclass(slots=True)
class History:
    losses: list[float] = field(default_factory=list)
    """The training loss of each step."""
    evaluations: list[tuple[int, float, float]] = field(default_factory=list)
    """The steps done, the seconds of training so far, and what `evaluate` returned."""
    seconds: float = 0.0
    """The time of the steps, without evaluation and checkpoints."""
    skipped: list[int] = field(default_factory=list)
    """The steps that changed nothing, because their gradient was not finite."""

    @property
    def diverged(self) -> bool:
        """Whether the run stopped early for that reason."""
        return len(self.skipped) >= PATIENCE and self.skipped[-PATIENCE] == len(self.losses) - PATIENCE


def train(
    model: nn.Module,
    config: TrainingConfig,
    loss: StepLoss | DataParallelLoss,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    evaluate: Callable[[nn.Module], float] | None = None,
    evaluate_every: int | None = None,
    after_step: Callable[[], None] | None = None,
    extra_state: Mapping[str, Tensor] | None = None,
    checkpoints: Checkpoints | None = None,
    label: str = "Training",
) -> History:
    """Train `model` in place, on the device where it is.

    An `optimizer` replaces `config.adamw(model)`, and its own learning rates are the peaks. `evaluate` runs every
    `evaluate_every` steps and at the end, without dropout and gradients. `extra_state` holds any other tensors that
    change during training, such as a moving average, so that they are saved and restored too. Batches and dropout
    follow from the step's number, so a resumed run equals an unbroken one bit for bit.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer or config.adamw(model)]
    run = _Run(model, optimizers, loss, config, extra_state or {})
    with in_mode(model, training=config.dropout), seeded(config.seed, run.device), ExitStack() as stack:
        stack.callback(run.scale_rates, 1.0)
        stack.callback(model.zero_grad)
        if checkpoints:
            checkpoints = checkpoints.of_run(run.identity() | {"evaluate_every": evaluate_every})
            run.resume(checkpoints)
        history = run.history
        saved_at = history.seconds
        report_progress(label, len(history.losses), config.steps)
        while len(history.losses) < config.steps and not history.diverged:
            started = time.perf_counter()
            if run.step() and after_step:
                after_step()
            history.seconds += time.perf_counter() - started
            done = len(history.losses)
            last = done == config.steps or history.diverged
            if evaluate and (last or (evaluate_every and done % evaluate_every == 0)):
                with in_mode(model, training=False), torch.no_grad():
                    history.evaluations.append((done, history.seconds, float(evaluate(model))))
            if checkpoints and run.rank == 0 and (last or history.seconds - saved_at >= checkpoints.seconds):
                checkpoints.save(run.state())
                saved_at = history.seconds
            report_progress(label, done, config.steps)
        if run.group:
            run.group.wait_for_everyone()
    return history


class _WithLoss(nn.Module):
    """To DistributedDataParallel this is one forward pass, however often the loss runs the model."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Batch], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.model, batch)


@dataclass
class _Run:
    model: nn.Module
    optimizers: list[Optimizer]
    loss: StepLoss | DataParallelLoss
    config: TrainingConfig
    extra_state: Mapping[str, Tensor]

    def __post_init__(self) -> None:
        self.history, self.device = History(), device_of(self.model)
        self.weights = [weight for group in self._groups() for weight in group["params"]]
        self.rates = [float(group["lr"]) for group in self._groups()]
        self.group: Any = None
        if isinstance(self.loss, DataParallelLoss):
            self.group, module = launch_group(self.device), _WithLoss(self.model, self.loss.loss)
            self.forward = self.group.prepare(module) if self.group else module
        self.rank: int = self.group.process_index if self.group else 0
        self.processes: int = self.group.num_processes if self.group else 1

    @torch.enable_grad()
    def step(self) -> bool:
        """Take one step, unless the gradient is not finite."""
        step, config = len(self.history.losses), self.config
        torch.manual_seed(int(np.random.SeedSequence([config.seed, step, self.rank]).generate_state(1)[0]))
        self.model.zero_grad()
        total, parts = torch.zeros((), device=self.device), self._losses(step)
        forward = torch.autocast(self.device.type, torch.bfloat16, enabled=config.bfloat16)(next)
        while (loss := forward(parts, None)) is not None:
            loss.backward()
            total += loss.detach()
        self.history.losses.append(float(self.group.reduce(total, "mean") if self.group else total))
        norm = nn.utils.get_total_norm([weight.grad for weight in self.weights if weight.grad is not None])
        if not math.isfinite(norm):
            self.history.skipped.append(step)
            return False
        if config.max_grad_norm is not None and norm > config.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.weights, config.max_grad_norm, norm)
        self.scale_rates(config.lr_factor(step))
        for optimizer in self.optimizers:
            optimizer.step()
        return True

    def _losses(self, step: int) -> Iterator[Tensor]:
        """The parts of this process's loss."""
        if not isinstance(self.loss, DataParallelLoss):
            loss = self.loss(step)
            yield from [loss] if isinstance(loss, Tensor) else loss
            return
        batch = self.loss.batches(step)
        rows = len(next(iter(batch.values())))
        if rows < self.processes:
            raise InputError(f"a batch of {rows} cannot be shared by {self.processes} processes.\nRaise its size.")
        first, end = (rank * rows // self.processes for rank in (self.rank, self.rank + 1))
        size = self.config.micro_batch_size or rows
        for start in range(first, end, size):
            stop = min(start + size, end)
            part = {name: values[start:stop].to(self.device) for name, values in batch.items()}
            with self.group.no_sync(self.forward) if self.group and stop < end else nullcontext():
                # The processes' gradients are averaged, so parts of any size weigh as their rows do.
                yield self.forward(part) * ((stop - start) * self.processes / rows)

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self._groups(), self.rates, strict=True):
            group["lr"] = rate * factor

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def identity(self) -> dict[str, Any]:
        """Under the keys that stored checkpoints have."""
        config = self.config
        return {name: getattr(config, name) for name in ("steps", "bfloat16", "dropout", "seed")} | {
            "warmup": config.warmup_ratio,
            "decay": config.decay_ratio if config.schedule == "linear" else [config.schedule, config.decay_ratio],
            "clip": config.max_grad_norm,
            "model": fingerprint(self.model.parameters()),
            "batches": fingerprint(self.loss.batches(0).values()) if isinstance(self.loss, DataParallelLoss) else None,
            "optimizer": [type(optimizer).__name__ for optimizer in self.optimizers],
            "optimizer_settings": [
                {key: repr(value) for key, value in group.items() if key != "params"} for group in self._groups()
            ],
        }

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "carried": self.extra_state,
            "history": asdict(self.history),
        }

    def resume(self, checkpoints: Checkpoints) -> None:
        if self.group:  # Processes that disagreed would drift apart without a sign.
            found = torch.tensor(int(checkpoints.file.exists()), device=self.device)
            if 0 < int(self.group.reduce(found, "sum")) < self.processes:
                raise InputError("only some processes can see the checkpoint.\nChoose a folder that all share.")
        if (state := checkpoints.load()) is None:
            return
        self.model.load_state_dict(state["model"])
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)
        for name, values in self.extra_state.items():
            values.copy_(state["carried"][name])
        self.history = History(**state["history"])
