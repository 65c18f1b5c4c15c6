"""The one training loop: any model, optimizer and loss, on one device or in several processes."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from seatrial.core.errors import InputError
from seatrial.core.progress import report_progress
from seatrial.engines.checkpoints import Checkpoints, load_state, save_state
from seatrial.engines.devices import device_of, in_mode, launch_group
from seatrial.engines.language import Batch, next_token_loss
from seatrial.engines.precision import fingerprint

Loss = Callable[[nn.Module, Batch], Tensor]
"""The mean loss of a batch's rows. It may run the model any number of times."""

PATIENCE = 10
"""A run has diverged when this many gradients in a row are not finite."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    steps: int
    warmup: float = 0.1
    """The share of the steps over which the learning rate rises to the optimizer's own."""
    decay: float = 0.9
    """The share of the steps, at the end, over which it falls in a line towards zero."""
    clip: float | None = 1.0
    """The largest norm of the whole gradient."""
    micro_batch: int | None = None
    """The most rows in one pass. The gradients of a larger batch are summed over several."""
    bfloat16: bool = False
    """Run the passes under autocast. The weights keep their type."""
    dropout: bool = True
    """Whether the model is in training mode."""
    evaluate_every: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"steps must be at least 1, found {self.steps}.")

    def rate_factor(self, step: int) -> float:
        """What the learning rate is multiplied by at `step`, counted from 0.

        >>> [Plan(steps=8, warmup=0.25, decay=0.5).rate_factor(step) for step in range(8)]
        [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
        """
        rising, falling = (max(1, round(share * self.steps)) for share in (self.warmup, self.decay))
        return min(1.0, (step + 1) / rising, (self.steps - step) / falling)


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
    optimizer: Optimizer | Sequence[Optimizer],
    batches: Callable[[int], Batch],
    plan: Plan,
    *,
    loss: Loss = next_token_loss,
    evaluate: Callable[[nn.Module], float] | None = None,
    after_step: Callable[[], None] | None = None,
    carried: Mapping[str, Tensor] | None = None,
    checkpoints: Checkpoints | None = None,
    label: str = "Training",
) -> History:
    """Train `model` in place, on the device where it is.

    `batches(step)` gives the whole batch, of which each process of a torchrun launch takes a part. `evaluate` runs
    every `plan.evaluate_every` steps and at the end, without dropout and gradients. `carried` holds any other
    tensors that change during training, such as a moving average, so that they are saved and restored too. Batches
    and dropout follow from the step's number, so a resumed run equals an unbroken one bit for bit.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    run = _Run(model, optimizers, loss, plan, carried or {})
    identity = run.identity(batches(0)) | dict(checkpoints.identity) if checkpoints else {}
    with ExitStack() as stack:
        stack.enter_context(in_mode(model, training=plan.dropout))
        gpus = [] if run.device.type == "cpu" else [run.device]
        stack.enter_context(torch.random.fork_rng(gpus, device_type=run.device.type))
        stack.callback(run.scale_rates, 1.0)
        stack.callback(model.zero_grad)
        if checkpoints and run.agree(checkpoints.file.exists()):
            run.restore(load_state(checkpoints.file, identity))
        history = run.history
        saved_at = history.seconds
        report_progress(label, len(history.losses), plan.steps)
        while len(history.losses) < plan.steps and not history.diverged:
            started = time.perf_counter()
            if run.step(batches(len(history.losses))) and after_step:
                after_step()
            history.seconds += time.perf_counter() - started
            done = len(history.losses)
            last = done == plan.steps or history.diverged
            if evaluate and (last or (plan.evaluate_every and done % plan.evaluate_every == 0)):
                with in_mode(model, training=False), torch.no_grad():
                    history.evaluations.append((done, history.seconds, float(evaluate(model))))
            if checkpoints and run.rank == 0:
                overdue = history.seconds - saved_at >= checkpoints.seconds
                if last or (done % checkpoints.every == 0 if checkpoints.every else overdue):
                    save_state(checkpoints.file, identity, run.state())
                    saved_at = history.seconds
            report_progress(label, done, plan.steps)
        if run.group:
            run.group.wait_for_everyone()
    return history


class _WithLoss(nn.Module):
    """To DistributedDataParallel this is one forward pass, however often the loss runs the model."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.model, batch)


class _Run:
    def __init__(
        self, model: nn.Module, optimizers: list[Optimizer], loss: Loss, plan: Plan, carried: Mapping[str, Tensor]
    ) -> None:
        self.model, self.optimizers, self.plan, self.carried = model, optimizers, plan, carried
        self.history, self.device = History(), device_of(model)
        self.weights = [weight for group in self._groups() for weight in group["params"]]
        self.rates = [float(group["lr"]) for group in self._groups()]
        self.group = launch_group(self.device)
        self.rank: int = self.group.process_index if self.group else 0
        self.processes: int = self.group.num_processes if self.group else 1
        self.forward = self.group.prepare(_WithLoss(model, loss)) if self.group else _WithLoss(model, loss)

    def step(self, batch: Batch) -> bool:
        """Take one step, unless the gradient is not finite."""
        number = len(self.history.losses)
        torch.manual_seed(int(np.random.SeedSequence([self.plan.seed, number, self.rank]).generate_state(1)[0]))
        self.model.zero_grad()
        self.history.losses.append(self._backward(batch))
        norm = nn.utils.get_total_norm([weight.grad for weight in self.weights if weight.grad is not None])
        if not math.isfinite(norm):
            self.history.skipped.append(number)
            return False
        if self.plan.clip is not None and norm > self.plan.clip:
            nn.utils.clip_grads_with_norm_(self.weights, self.plan.clip, norm)
        self.scale_rates(self.plan.rate_factor(number))
        for optimizer in self.optimizers:
            optimizer.step()
        return True

    def _backward(self, batch: Batch) -> float:
        rows = len(next(iter(batch.values())))
        if rows < self.processes:
            raise InputError(f"a batch of {rows} cannot be shared by {self.processes} processes.\nRaise its size.")
        first, end = (rank * rows // self.processes for rank in (self.rank, self.rank + 1))
        size = self.plan.micro_batch or rows
        total = torch.zeros((), device=self.device)
        for start in range(first, end, size):
            stop = min(start + size, end)
            part = {name: values[start:stop].to(self.device) for name, values in batch.items()}
            with self.group.no_sync(self.forward) if self.group and stop < end else nullcontext():
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.plan.bfloat16):
                    # The processes' gradients are averaged, so parts of any size weigh as their rows do.
                    loss = self.forward(part) * ((stop - start) * self.processes / rows)
                loss.backward()
            total += loss.detach()
        return float(self.group.reduce(total, "mean") if self.group else total)

    def agree(self, found: bool) -> bool:
        """Whether there is a checkpoint. Processes that disagreed would drift apart without a sign."""
        if self.group:
            finders = int(self.group.reduce(torch.tensor(int(found), device=self.device), "sum"))
            if 0 < finders < self.processes:
                raise InputError("only some processes can see the checkpoint.\nPut --out in a folder that all share.")
        return found

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self._groups(), self.rates, strict=True):
            group["lr"] = rate * factor

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def identity(self, first_batch: Batch) -> dict[str, Any]:
        plan = {name: value for name, value in asdict(self.plan).items() if name != "micro_batch"}
        return plan | {
            "model": fingerprint(self.model.parameters()),
            "batches": fingerprint(first_batch.values()),
            "optimizer": [type(optimizer).__name__ for optimizer in self.optimizers],
            "optimizer_settings": [
                {key: repr(value) for key, value in group.items() if key != "params"} for group in self._groups()
            ],
        }

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "carried": self.carried,
            "history": asdict(self.history),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)
        for name, values in self.carried.items():
            values.copy_(state["carried"][name])
        self.history = History(**state["history"])
