"""The training config and the training loop: any model, optimizer and loss, in one process or several."""

import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice, require_positive, require_range
from seatrial.core.errors import InputError, warn
from seatrial.core.lockstep import in_lockstep, processes
from seatrial.core.progress import report_progress
from seatrial.engines.activations import recomputing
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.devices import device_of, in_mode, seeded
from seatrial.engines.language import Batch, next_token_loss
from seatrial.engines.memory import is_out_of_memory
from seatrial.engines.precision import ShardedAdamW, fingerprint, trainable_parameters
from seatrial.engines.sharding import assign, is_shard, joined, local, own_rows, summed
from seatrial.engines.wide_products import wide_products


@dataclass(frozen=True, slots=True)
class Terms:
    """A loss that is a sum over `count` rows, so that micro-batches and processes in lockstep can share them."""

    count: int
    loss: Callable[[slice], Tensor]
    """The terms of these rows, summed. It must run the model equally often whatever the rows."""


StepLoss = Callable[[int], Tensor | Terms | Iterator[Tensor | Terms]]
"""The loss of a step, from the step's number. It may come in parts, each of which is backpropagated before the next."""

PATIENCE = 10
"""A run has diverged when this many gradients in a row are not finite."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingConfig:
    """A training run."""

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
    """The most rows of `Terms` or a `DataParallelLoss` in one pass. The gradients of the passes are accumulated."""
    bfloat16: bool = False
    """Run the passes under autocast. The weights keep their type."""
    activation_checkpointing: bool = False
    dropout: bool = True
    """Whether the model is in training mode."""

    def __post_init__(self) -> None:
        require_range(1, steps=self.steps, batch_size=self.batch_size, micro_batch_size=self.micro_batch_size)
        require_positive(learning_rate=self.learning_rate)
        require_choice(("constant", "linear", "cosine"), schedule=self.schedule)

    def adamw(self, model: nn.Module, *, fused: bool = True) -> Optimizer:
        """The optimizer for the weights that require gradients."""
        weights = trainable_parameters(model)
        if any(map(is_shard, weights)):
            return ShardedAdamW(weights, lr=self.learning_rate, betas=self.betas, weight_decay=self.weight_decay)
        return torch.optim.AdamW(
            weights, self.learning_rate, self.betas, weight_decay=self.weight_decay, fused=fused or None
        )

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16)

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


class DivergedError(InputError):
    """Its checkpoint is of no use either."""


def require_finite(history: History, label: str) -> None:
    """Refuse a run that diverged, and warn of one that only skipped some steps."""
    if history.diverged or len(history.skipped) >= len(history.losses) / 2:
        raise DivergedError(
            f"{label} diverged: the gradient is not finite.\n"
            f"Lower the learning rate, or use a wider {argument('dtype')}."
        )
    if history.skipped:
        warn(f"{label}: {len(history.skipped):,} of the steps changed nothing, since their gradient was not finite.")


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

    Under torchrun the processes share the rows of a `DataParallelLoss`, and within `across_processes` those of `Terms`.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer or config.adamw(model)]
    run = _Run(model, optimizers, loss, config, extra_state or {})
    with in_mode(model, training=config.dropout), seeded(config.seed, run.device), ExitStack() as stack:
        if isinstance(loss, DataParallelLoss) and not in_lockstep():
            stack.enter_context(joined(run.device))
            run.start_alike()
        stack.enter_context(recomputing(model, enabled=config.activation_checkpointing))
        stack.enter_context(wide_products(model, autocast=config.bfloat16))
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
            with _saving_if_memory_runs_out(run, checkpoints):
                is_taken = run.step()
            if is_taken and after_step:
                after_step()
            history.seconds += time.perf_counter() - started
            done = len(history.losses)
            last = done == config.steps or history.diverged
            if evaluate and (last or (evaluate_every and done % evaluate_every == 0)):
                with in_mode(model, training=False), torch.no_grad():
                    history.evaluations.append((done, history.seconds, float(evaluate(model))))
            if checkpoints and (last or checkpoints.is_due(history.seconds - saved_at)):
                # Our own optimizer ends with the run, and its state is twice the size of the weights.
                checkpoints.save(run.state(with_optimizers=optimizer is not None or not last))
                saved_at = history.seconds
            report_progress(label, done, config.steps)
    return history


@contextmanager
def _saving_if_memory_runs_out(run: "_Run", checkpoints: Checkpoints | None) -> Iterator[None]:
    """Around a step. Until its loss is recorded, it has changed nothing but gradients, and perhaps the extra state."""
    done = len(run.history.losses)
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_intact = 0 < done == len(run.history.losses) and not run.extra_state
        if checkpoints and is_intact and is_out_of_memory(error) and not in_lockstep():
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            checkpoints.save(run.state(with_optimizers=True))
        raise


def restore_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """From a checkpoint. The kernels that it uses stay those that suit this run's weights."""
    kernels = [{key: group[key] for key in ("fused", "foreach") if key in group} for group in optimizer.param_groups]
    groups = [stored | own for stored, own in zip(state["param_groups"], kernels, strict=True)]
    optimizer.load_state_dict(state | {"param_groups": groups})


def shared_rows(count: int, micro_batch_size: int | None) -> list[slice | None]:
    """This process's rows in each pass. All make equally many passes, so one may have `None` in its last.

    >>> shared_rows(5, 2)
    [slice(0, 2, None), slice(2, 4, None), slice(4, 5, None)]
    """
    rank, total = processes().rank, processes().count
    first, end, most = rank * count // total, (rank + 1) * count // total, math.ceil(count / total)
    size = micro_batch_size or max(1, most)
    return [slice(start, min(start + size, end)) if start < end else None for start in range(first, first + most, size)]


@dataclass
class _Run:
    model: nn.Module
    optimizers: list[Optimizer]
    loss: StepLoss | DataParallelLoss
    config: TrainingConfig
    extra_state: Mapping[str, Tensor]

    def __post_init__(self) -> None:
        self.history, self.device = History(), device_of(self.model)
        self.weights: list[Tensor] = [
            weight
            for each in self.optimizers
            for group in ([{"params": each.weights}] if isinstance(each, ShardedAdamW) else each.param_groups)
            for weight in group["params"]
        ]
        self.rates = [float(group["lr"]) for group in self._groups()]

    def start_alike(self) -> None:
        """The caller may have built its model without a seed."""
        for values in (*self.model.parameters(), *self.model.buffers()) if in_lockstep() else ():
            if not is_shard(values):
                distributed.broadcast(first := values.data.contiguous(), 0)
                values.data.copy_(first)

    @torch.enable_grad()
    def step(self) -> bool:
        """Take one step, unless the gradient is not finite."""
        step, config = len(self.history.losses), self.config
        torch.manual_seed(int(np.random.SeedSequence([config.seed, step, processes().rank]).generate_state(1)[0]))
        self.model.zero_grad()
        total, parts = torch.zeros((), device=self.device), self._losses(step)
        forward = config.autocast(self.device)(next)
        while (loss := forward(parts, None)) is not None:
            loss.backward()
            total += loss.detach().to(self.device)
        self.history.losses.append(float(summed(total)) / processes().count)
        if in_lockstep():
            self._average_gradients()
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if not math.isfinite(norm := self._norm(gradients)):
            self.history.skipped.append(step)
            return False
        if config.max_grad_norm is not None and norm > config.max_grad_norm:
            factor = config.max_grad_norm / (norm + 1e-6)
            for gradient in map(local, gradients):
                gradient.mul_(factor.to(gradient.device))
        self.scale_rates(config.lr_factor(step))
        for optimizer in self.optimizers:
            optimizer.step()
        return True

    def _losses(self, step: int) -> Iterator[Tensor]:
        """The parts of this process's loss. The processes' gradients are averaged, as FSDP2 does it."""
        loss = self._terms(self.loss, step) if isinstance(self.loss, DataParallelLoss) else self.loss(step)
        for part in [loss] if isinstance(loss, Tensor | Terms) else loss:
            if isinstance(part, Tensor):
                yield part
                continue
            for rows in shared_rows(part.count, self.config.micro_batch_size):
                with own_rows():
                    own = part.loss(rows or slice(0, 1))
                yield own * (processes().count if rows else 0)

    def _terms(self, mean: DataParallelLoss, step: int) -> Terms:
        batch = mean.batches(step)
        count = len(next(iter(batch.values())))

        def loss(rows: slice) -> Tensor:
            part = {name: values[rows].to(self.device) for name, values in batch.items()}
            return mean.loss(self.model, part) * ((rows.stop - rows.start) / count)

        return Terms(count, loss)

    def _average_gradients(self) -> None:
        """Of the weights that every process holds whole. Its rows may have left some unused."""
        weights = [weight for weight in self.weights if not is_shard(weight)]
        if not weights:
            return
        used = summed(torch.tensor([int(weight.grad is not None) for weight in weights], device=self.device)).tolist()
        pending = []
        for weight in (weight for weight, users in zip(weights, used, strict=True) if users):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.div_(processes().count)
            pending.append(distributed.all_reduce(weight.grad, async_op=True))
        for work in pending:
            work.wait()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        norm = nn.utils.get_total_norm([each for each in gradients if not is_shard(each)])
        if not (shards := [local(each) for each in gradients if is_shard(each)]):
            return norm
        own = torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in shards]).square().sum()
        return (summed(own) + norm.to(own.device).square()).sqrt()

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
            "optimizer": [type(optimizer).__name__.removeprefix("Sharded") for optimizer in self.optimizers],
            "optimizer_settings": [
                {key: repr(value) for key, value in group.items() if key not in ("params", "fused", "foreach")}
                for group in self._groups()
            ],
        }

    def state(self, *, with_optimizers: bool) -> dict[str, Any]:
        """What training changes. The frozen weights are in the run's identity."""
        changing = {*self.weights, *self.model.buffers()}
        stored = self.model.state_dict(keep_vars=True)
        return {
            "model": {name: each for name, each in stored.items() if isinstance(each, Tensor) and each in changing},
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers if with_optimizers],
            "carried": self.extra_state,
            "history": asdict(self.history),
        }

    def resume(self, checkpoints: Checkpoints) -> None:
        if (state := checkpoints.load()) is None:
            return
        tensors = self.model.state_dict(keep_vars=True)
        assign([tensors[name] for name in state["model"]], state["model"].values())
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=False):
            restore_optimizer(optimizer, stored)
        assign(self.extra_state.values(), [state["carried"][name] for name in self.extra_state])
        self.history = History(**state["history"])
